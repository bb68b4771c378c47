"""The small-step learning curve of any smooth risk: a mean path, and Gaussian scatter about it."""

from functools import cache, cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedsgd.objective import Risk
from fedsgd.theory.landscape import Landscape
from fedsgd.theory.optimum import solve
from fedsgd.theory.scatter import Scatter
from fedsgd.theory.scheme import NoTheory, Pooling, Sampling
from fedsgd.theory.small_step import SteadyState

#: The most that the neglected terms may amount to, as a share of the prediction.
TOLERANCE = 0.2
_LEARNER_WORK = 4e8  # What setting up one more learner costs, however small it is.


class Approximation:
    """Predicts the errors against `optimum`, for rows that agents of these `sizes` and `weights` hold."""

    def __init__(
        self,
        risk: Risk,
        optimum: Tensor,
        sizes: Tensor,
        weights: Tensor,
        sampling: Sampling,
        pooling: Pooling,
        work: float,
    ) -> None:
        one = torch.ones(1, dtype=torch.float64)
        if not pooling.alone or len(sizes) == 1:
            learner = Scatter(
                risk, optimum, sizes, one if pooling.alone else weights, sampling, pooling, work
            )
            self._learners, self.landscape = [learner], learner.landscape
        else:
            if len(sizes) * _LEARNER_WORK > work:
                raise NoTheory(f"solving each of {len(sizes):,} agents' own problems would take too long")
            self._learners, self.landscape = [], Landscape(risk, optimum, work / 4)
            for agent, rows in enumerate(torch.arange(risk.rows).split(sizes.tolist())):
                own = risk.within(rows)
                if (best := solve(own)).weights is None:
                    raise NoTheory(f"for agent {agent} on its own, {best.reason}")
                self._learners.append(
                    Scatter(
                        own, best.weights, sizes[agent, None], one, sampling, Pooling(), work / len(sizes)
                    )
                )
        landscapes = [self.landscape, *(learner.landscape for learner in self._learners)]
        self.is_sampled = any(one.risk is not one.whole for one in landscapes)
        is_descent = all(learner.is_descent for learner in self._learners)
        is_exact = is_descent and not self.is_sampled and all(one.is_quadratic for one in landscapes)
        self.is_noisy, self._speed = any(one.is_noisy for one in self._learners), pooling.speed
        self.noise_trace = float(np.mean([one.noise.trace().item() for one in self._learners]))
        self.kind = "exact" if is_exact else "approximate"
        self.neglected = cache(lambda lr: max(learner.neglected(lr) for learner in self._learners))

    @cached_property
    def largest_lr(self) -> float:
        """About the largest lr at which the neglected terms are within `TOLERANCE`."""
        steepest = max(one.landscape.curvatures[-1].item() for one in self._learners)
        lr = 0.99 / (self._speed * steepest)
        while (neglected := self.neglected(lr)) > TOLERANCE:
            lr *= 0.5 if neglected == np.inf else min(0.9, 0.99 * TOLERANCE / neglected)
        return lr

    def _errors(self, learner: Scatter, lr: float, means: Tensor, left: Tensor) -> Tensor:
        """Rows of MSD and excess risk."""
        if not self.neglected(lr) <= TOLERANCE:
            raise NoTheory(
                f"lr is {lr:g}, and small-step theory holds here only up to about {self.largest_lr:.2g}"
            )
        common, axes, covariance = self.landscape, learner.landscape.axes, learner.covariance(lr)
        costs = axes.T @ common.hessian @ axes * covariance
        msd = (means - common.optimum).square().sum(1) + (1 - left**2) @ covariance.diagonal()
        return torch.stack(
            [msd, common.excess(means) + (costs.sum() - (left @ costs * left).sum(1)) / 2], dim=1
        )

    def steady_state(self, lr: float) -> SteadyState:
        forgotten = torch.zeros_like(self.landscape.optimum)[None]
        errors = [self._errors(one, lr, one.limit(lr)[None], forgotten)[0] for one in self._learners]
        return SteadyState(*torch.stack(errors).mean(0).tolist())

    def curve(self, lr: float, steps: np.ndarray, start: Tensor) -> pd.DataFrame:
        counts = torch.tensor(steps)
        errors = torch.stack([self._errors(one, lr, *one.path(lr, start, counts)) for one in self._learners])
        msd, excess = errors.mean(0).T.numpy()
        return pd.DataFrame({"step": steps, "msd": msd, "excess_risk": excess})
