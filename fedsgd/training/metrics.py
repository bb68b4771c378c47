"""What is measured at each logged point, as torchmetrics classes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from fedsgd.objective import Risk


def with_buffers(weights: Tensor, buffers: Tensor | None) -> Tensor:
    return weights if buffers is None else torch.cat([weights, buffers], dim=-1)


class CurveMetric(Metric):
    """A function of a model's weights, averaged over agents and then over runs. A subclass writes `measure`.

    `update` takes weights of shape (runs, points, models, size), and each call adds more runs.
    `compute` gives two rows: the mean at each point, and its standard error (NaN for one run).
    """

    full_state_update = False
    values: list[Tensor]
    #: How many data rows it reads for each model. Costly metrics are measured at fewer points.
    rows = 0
    #: Whether it calls the model. If that changes its buffers, each row of weights then goes on with them.
    calls_model = False
    #: The agents whose mean stands for that of all, where training finds all of them too costly.
    sampled_agents: Tensor | None = None

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False)  # Processes may be at work on different trainings.
        self.add_state("values", default=[], dist_reduce_fx="cat")

    def measure(self, weights: Tensor) -> Tensor:
        """One value for each row of `weights`."""
        raise NotImplementedError(f"{type(self).__name__} must define measure(weights)")

    def measure_together(self, weights: Tensor) -> Tensor:
        """One value for each matrix of weights (n, models, size). Override it to compare agents."""
        if self.sampled_agents is not None and weights.shape[1] > 1:
            weights = weights[:, self.sampled_agents]
        return self.measure(weights.flatten(0, 1)).double().reshape(weights.shape[:-1]).mean(-1)

    def update(self, weights: Tensor, buffers: Tensor | None = None) -> None:
        weights = with_buffers(weights, buffers if self.calls_model else None)
        self.values.append(self.measure_together(weights.flatten(0, 1)).double().reshape(weights.shape[:2]))

    def compute(self) -> Tensor:
        values = dim_zero_cat(self.values)
        mean, runs = values.mean(0), len(values)
        return torch.stack([mean, ((values - mean).square().sum(0) / (runs * (runs - 1))).sqrt()])


class MSD(CurveMetric):
    """The mean squared distance ‖w − target‖². In training, the target is the optimum."""

    higher_is_better = False

    def __init__(self, target: Tensor) -> None:
        super().__init__()
        self.target = torch.as_tensor(target, dtype=torch.float64)

    def measure(self, weights: Tensor) -> Tensor:
        # It stores no differences. Through a matrix product, it would lose small distances to rounding.
        target = self.target.expand(1, weights.shape[-1])
        return torch.cdist(weights.double(), target, compute_mode="donot_use_mm_for_euclid_dist")[..., 0] ** 2


class Disagreement(CurveMetric):
    """The mean squared distance of the agents' models from their mean."""

    higher_is_better = False

    def measure_together(self, weights: Tensor) -> Tensor:
        return weights.double().var(1, correction=0).sum(-1)


class MeanLoss(CurveMetric):
    """The loss over the risk's rows, without the penalty."""

    higher_is_better, calls_model = False, True

    def __init__(self, risk: Risk) -> None:
        super().__init__()
        self.risk, self.rows = risk, risk.rows

    def measure(self, weights: Tensor) -> Tensor:
        return self.risk.for_each(self.risk.mean_loss, weights)


class MeanRisk(MeanLoss):
    """J(w), the penalty included."""

    def measure(self, weights: Tensor) -> Tensor:
        return self.risk.for_each(self.risk, weights)


class ExcessRisk(MeanRisk):
    """J(w) − J°."""

    def __init__(self, risk: Risk, least: float) -> None:
        super().__init__(risk)
        self.least = least

    def compute(self) -> Tensor:
        mean, error = super().compute()
        return torch.stack([mean - self.least, error])


def share_right(risk: Risk, predict: Callable[[Tensor], Tensor], w: Tensor) -> Tensor:
    return risk.mean((predict(risk.output(w)).reshape(risk.targets.shape) == risk.targets).to(w.dtype))


class Accuracy(CurveMetric):
    """The share of the risk's rows, by weight, whose target is `predict(output)`."""

    higher_is_better, calls_model = True, True

    def __init__(self, risk: Risk, predict: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.risk, self.rows, self.predict = risk, risk.rows, predict

    def measure(self, weights: Tensor) -> Tensor:
        return self.risk.for_each(partial(share_right, self.risk, self.predict), weights)
