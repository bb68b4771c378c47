"""Chooses the metrics and the points at which to measure them, and keeps the results."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import pandas as pd
import torch
from torch import Tensor
from torchmetrics import MetricCollection

from fedsgd import checks
from fedsgd.errors import SettingError
from fedsgd.samplers import FullBatch
from fedsgd.theory.problem import Problem
from fedsgd.training.metrics import MSD, Accuracy, CurveMetric, ExcessRisk, MeanLoss, MeanRisk
from fedsgd.training.regret import Regret, StepExcess
from fedsgd.training.setup import Setup

Metrics = Sequence[str | tuple[str, CurveMetric]] | Mapping[str, CurveMetric]

STANDARD = ("risk", "excess_risk", "msd", "accuracy", "test_loss", "test_accuracy")
# Regret is measured at every step, which slows training, so it has to be asked for.
ON_REQUEST = ("regret",)
MEASURING_SECONDS = 2.0


def _predictor(problem: Problem) -> Callable[[Tensor], Tensor] | None:
    predict = getattr(problem.evaluated.module, "predict", None)
    if problem.task == "binary":
        return predict or (lambda output: torch.where(output > 0, 1, -1))
    if problem.task == "multiclass":
        return predict or partial(torch.argmax, dim=-1)
    if problem.task or problem.risk.targets.is_floating_point() or problem.risk.targets.dim() > 1:
        return None
    # Whole-number targets beside one score for each class are class indices.
    scores = problem.evaluated.output(problem.evaluated.weights(), problem.risk.features[:1])
    return predict or (
        partial(torch.argmax, dim=-1) if isinstance(scores, Tensor) and scores.numel() > 1 else None
    )


def _standard(name: str, setup: Setup) -> CurveMetric | None:
    problem, optimum = setup.problem, setup.optimum
    if problem.process and problem.process.no_risk:
        return None
    if name == "regret":
        in_full = isinstance(setup.recipe.sampler, FullBatch)
        return (
            None
            if (best := optimum().point) is None
            else Regret(StepExcess(problem.risk, best, in_full=in_full))
        )
    if name == "msd":
        return None if (weights := optimum().weights) is None else MSD(weights)
    if name == "excess_risk":
        return None if (least := optimum().risk) is None else ExcessRisk(problem.risk, least)
    risk = problem.test_risk if name.startswith("test_") else problem.risk
    if risk is None:
        return None
    if name.endswith("accuracy"):
        return None if (predict := _predictor(problem)) is None else Accuracy(risk, predict)
    return MeanRisk(risk) if name == "risk" else MeanLoss(risk)


def metric_names(asked: Metrics | str | None) -> list[str]:
    """Those that a setting may give."""
    entries = STANDARD if asked is None else asked.split(",") if isinstance(asked, str) else asked
    return [entry if isinstance(entry, str) else entry[0] for entry in entries]


def standard_names(asked: Metrics | None) -> list[str]:
    """Those of `metric_names` that stand for fedsgd's own metrics."""
    if asked is None:
        return list(STANDARD)
    return [] if isinstance(asked, Mapping) else [entry for entry in asked if isinstance(entry, str)]


def choose_metrics(setup: Setup) -> dict[str, CurveMetric]:
    """By default, all standard metrics that apply. The optimum is solved for only if one needs it."""
    asked: Metrics | None = setup.recipe.metrics
    chosen = {}
    for entry in STANDARD if asked is None else asked.items() if isinstance(asked, Mapping) else asked:
        if isinstance(entry, str):
            name, metric = entry, _standard(checks.choice("metrics", entry, STANDARD + ON_REQUEST), setup)
            if metric is None and asked is not None:
                lack = (
                    "there are no held-out rows; see data.test_fraction"
                    if name.startswith("test_") and not setup.problem.test_risk
                    else "the model is no classifier"
                )
                reason = setup.optimum().reason if name in ("risk", "msd", "excess_risk", "regret") else lack
                raise SettingError(f"metrics: this problem has no {name}, because {reason}")
        else:
            name, metric = entry
            if not isinstance(metric, CurveMetric) or name in ("step", "samples", "scalars"):
                raise SettingError(
                    f"metrics: {name!r} must be a CurveMetric, not named step, samples or scalars"
                )
        if metric is not None:
            chosen[name] = metric
    return chosen


def _collection(metrics: dict[str, CurveMetric]) -> MetricCollection:
    """Risk and excess risk are measured once, for both."""
    risk, excess = metrics.get("risk"), metrics.get("excess_risk")
    shared = ["risk", "excess_risk"] if (type(risk), type(excess)) == (MeanRisk, ExcessRisk) else []
    groups = [[name] for name in metrics if name not in shared] + [shared] * bool(shared)
    return MetricCollection(dict(metrics), compute_groups=groups or False)


class Curves:
    """Step 0 and up to `points` evenly spaced steps, and what was measured there."""

    def __init__(self, metrics: dict[str, CurveMetric], steps: int, points: int) -> None:
        self.metrics, points = metrics, min(points, steps)
        self.steps = [steps * point // points for point in range(points + 1)]
        self.rows: list[dict[str, float]] = []
        self.stride = 1
        summed = {name: metric for name, metric in metrics.items() if isinstance(metric, Regret)}
        self.excess = next((metric.excess for metric in summed.values()), None)
        self._summed = _collection(dict(summed))
        self._cheap = _collection(
            {name: m for name, m in metrics.items() if not m.rows and name not in summed}
        )
        self._costly = _collection({name: metric for name, metric in metrics.items() if metric.rows})

    def thin_out(self, models: int, size: int, training_seconds: float) -> None:
        """Keep measuring within its budget. Costs are estimated, not timed, so a run repeats exactly."""
        rows = sum(self.metrics[group[0]].rows for group in self._costly.compute_groups.values())
        seconds = len(self.steps) * models * rows * (5 + 0.08 * size) * 1e-9
        self.stride = max(1, math.ceil(seconds / max(MEASURING_SECONDS, training_seconds)))

    def record(self, weights: Tensor, regrets: Tensor | None) -> list[dict[str, float]]:
        """Measure the next logged points from weights (runs, points, models, size), and give their rows."""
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
                are_same = is_start and bool((inputs == inputs[:1, :, :1]).all())
                collection.update(inputs[:2, :, :1] if are_same else inputs[:, chosen])
                for name, (means, errors) in collection.compute().items():
                    for place, mean, error in zip(chosen, means.tolist(), errors.tolist(), strict=True):
                        rows[place] |= {name: mean, f"{name}_stderr": error}
        self.rows += rows
        return rows

    def frame(self) -> pd.DataFrame:
        columns = ["step", *(name + suffix for name in self.metrics for suffix in ("", "_stderr"))]
        return pd.DataFrame(self.rows, columns=columns)
