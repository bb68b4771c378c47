"""The points at which the metrics are measured, and the results."""

import math

import pandas as pd
import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from fedsgd.engines.randomness import setup_generator
from fedsgd.training.metrics import CurveMetric, ExcessRisk, MeanRisk
from fedsgd.training.regret import Regret
from fedsgd.training.share import Share

MEASURING_SECONDS = 2.0
_FEWEST_SAMPLED = 100


def _collection(metrics: dict[str, CurveMetric]) -> MetricCollection:
    """Risk and excess risk are measured once, for both."""
    risk, excess = metrics.get("risk"), metrics.get("excess_risk")
    shared = ["risk", "excess_risk"] if (type(risk), type(excess)) == (MeanRisk, ExcessRisk) else []
    groups = [[name] for name in metrics if name not in shared] + [shared] * bool(shared)
    return MetricCollection(dict(metrics), compute_groups=groups or False)


def _over_all_runs(metric: Metric, share: Share) -> Tensor:
    with metric.sync_context(
        lambda state, group: share.gather(state.clone()), distributed_available=lambda: share.holders > 1
    ):
        return metric.compute()


class Curves:
    """Step 0 and up to `points` evenly spaced steps, and what was measured there."""

    def __init__(self, metrics: dict[str, CurveMetric], steps: int, points: int) -> None:
        self.metrics, points = metrics, min(points, steps)
        self.steps = [steps * point // points for point in range(points + 1)]
        self.rows: list[dict[str, float]] = []
        #: Costly metrics take one point in `stride`. Points are measured `group` at a time.
        self.stride = self.group = 1
        summed = {name: metric for name, metric in metrics.items() if isinstance(metric, Regret)}
        self.excess = next((metric.excess for metric in summed.values()), None)
        self._summed = _collection(dict(summed))
        self._cheap = _collection(
            {name: m for name, m in metrics.items() if not m.rows and name not in summed}
        )
        self._costly = _collection({name: metric for name, metric in metrics.items() if metric.rows})

    def thin_out(self, runs: int, models: int, size: int, training_seconds: float) -> int:
        """Keep measuring within its budget, and give the number of each run's models that are measured.

        Costs are estimated, not timed, so a run repeats exactly.
        """
        rows = sum(self.metrics[group[0]].rows for group in self._costly.compute_groups.values())
        seconds, budget = runs * rows * (5 + 0.08 * size) * 1e-9, max(MEASURING_SECONDS, training_seconds)
        # Every agent's model on every agent's rows would grow as the square of the agents.
        sampled = min(models, max(_FEWEST_SAMPLED, int(budget / seconds))) if seconds else models
        agents = setup_generator(0, "measured agents").choice(models, sampled, replace=False)
        for metric in self._costly.values():
            metric.sampled_agents = torch.from_numpy(agents) if sampled < models else None
        self.stride = max(1, math.ceil(len(self.steps) * sampled * seconds / budget))
        return sampled

    def record(
        self, share: Share, weights: Tensor, regrets: Tensor | None, buffers: Tensor | None
    ) -> list[dict[str, float]]:
        """Measure the next logged points from weights (runs, points, models, size), and give their rows.

        `buffers` are those that go with the weights, packed, if the model changes any.
        """
        first, last = len(self.rows), len(self.steps) - 1
        rows: list[dict[str, float]] = [
            {"step": step} for step in self.steps[first : first + weights.shape[1]]
        ]
        places = range(len(rows))
        due = [place for place in places if first + place == 0 or (last - first - place) % self.stride == 0]
        totals = weights if regrets is None else regrets[:, :, None, None]
        for collection, chosen, inputs in (
            (self._cheap, list(places), weights),
            (self._costly, due, weights),
            (self._summed, list(places), totals),
        ):
            if len(collection) and chosen:
                collection.reset()
                # At step 0 all models are usually the same, and two of them show the same mean and spread.
                is_start = self.steps[first + chosen[-1]] == 0 and len(rows) == 1
                given = [inputs] if buffers is None else [inputs, buffers]
                are_same = is_start and all(bool((x == x[:1, :, :1]).all()) for x in given)
                first_input, *others = (x[:2, :, :1] if are_same else x[:, chosen] for x in given)
                collection.update(first_input, **({"buffers": others[0]} if others else {}))
                for name, metric in collection.items(copy_state=False):
                    means, errors = _over_all_runs(metric, share)
                    for place, mean, error in zip(chosen, means.tolist(), errors.tolist(), strict=True):
                        rows[place] |= {name: mean, f"{name}_stderr": error}
        self.rows += rows
        return rows

    def frame(self) -> pd.DataFrame:
        columns = ["step", *(name + suffix for name in self.metrics for suffix in ("", "_stderr"))]
        return pd.DataFrame(self.rows, columns=columns)
