"""The small-step learning curve of any smooth risk: a mean path, and Gaussian scatter about it."""

from functools import cache, cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedsgd.objective import Risk
from fedsgd.theory.forms import probes
from fedsgd.theory.landscape import Landscape
from fedsgd.theory.newton import Curvature
from fedsgd.theory.optimum import solve
from fedsgd.theory.pooled_noise import NoisePath
from fedsgd.theory.scheme import NoTheory, Pooling, Sampling
from fedsgd.theory.small_step import SteadyState

#: The most that the neglected terms may amount to, as a share of the prediction.
TOLERANCE = 0.25
_PATH_PIECES = 16  # A path needs about this many Hessians, which share one budget.
_LEARNER_WORK = 4e8  # What setting up one more learner costs, however small it is.


class _Learner:
    """One model that small steps bring towards `optimum`. Matrices are along the Hessian's axes."""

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
        self.landscape = landscape = Landscape(risk, optimum, work)
        self._pooling, self._work, kept = pooling, work, landscape.kept
        if sampling.chain and len(kept) < risk.rows:
            raise NoTheory(f"following the chain through {risk.rows:,} rows would take too long")
        owners, shares = torch.repeat_interleave(sizes), risk.row_shares()
        totals = torch.bincount(owners, shares)
        laws = (shares / totals[owners])[kept] * (risk.rows / len(kept))
        path = NoisePath(sampling, pooling, weights, owners[kept], laws)

        def at(w: Tensor) -> tuple[Tensor, Tensor]:
            """The rows' gradients and the agents'."""
            rows = landscape.row_gradients(w, kept)
            if len(kept) < risk.rows:
                is_single = len(sizes) == 1
                return rows, Curvature(risk, w).gradient[None] if is_single else landscape.agent_gradients(
                    w, owners
                )
            return rows, w.new_zeros(len(sizes), len(w)).index_add_(0, path.owners, laws[:, None] * rows)

        gradients, pulls = at(optimum)
        spread = path.spread(gradients, pulls)
        curvatures, axes = landscape.curvatures, landscape.axes
        self.noise = axes.T @ spread.matrix(len(optimum)) @ axes
        self.is_noisy = bool(spread.memory)

        # Hessians times a small vector, by differences, show how much the rows' and agents' Hessians vary.
        nudge = 1e-4 * probes(risk, 1)[0]
        bends, agent_bends = (
            moved - still for moved, still in zip(at(optimum + nudge), (gradients, pulls), strict=True)
        )
        bend = (nudge @ landscape.hessian @ nudge).item()
        heard = max(self.noise.trace().item(), 1e-300)
        lag = 2 * (self.noise.diagonal() @ curvatures).item() / heard * spread.memory / heard
        if spread.memory and heard < 1e-9 * spread.memory:
            raise NoTheory("the noise cancels in the long run, which leaves nothing to first order")
        self._neglected = pooling.speed * (path.spread(bends, agent_bends).trace() / bend / 2 + lag)
        self._drift = torch.zeros_like(optimum)
        if (extra := pooling.local_steps - 1) and len(sizes) > 1:
            # Local steps lead each agent towards its own optimum, which moves the limit by lr·drift.
            self._neglected += (
                extra / 2 * (totals @ (agent_bends - totals @ agent_bends).square().sum(1)).item() / bend
            )
            scale = nudge.norm() / pulls.norm(dim=1).max().clamp(min=1e-300)
            pulled = landscape.row_gradients(optimum + scale * pulls[path.owners], kept) - gradients
            self._drift = extra / 2 * (landscape.risk.row_shares() @ pulled / scale) @ axes / curvatures
        self.is_plain = not self.is_noisy and pooling.local_steps == 1

    def covariance(self, lr: float) -> Tensor:
        """The Σ that solves HΣ + ΣH = μR."""
        curvatures = self.landscape.curvatures
        return lr * self._pooling.speed * self.noise / (curvatures[:, None] + curvatures)

    def limit(self, lr: float) -> Tensor:
        return self.landscape.optimum + self.landscape.axes @ (lr * self._drift)

    def neglected(self, lr: float) -> float:
        """An estimate of the terms of higher order in lr, as a share of the prediction."""
        landscape, pooling = self.landscape, self._pooling
        overshoot = lr * pooling.speed * landscape.curvatures[-1].item()
        if overshoot >= (2 if self.is_plain else 1):
            return np.inf
        if landscape.is_quadratic or not self.is_noisy:
            return lr * self._neglected
        # The Hessian changes over the scatter, which alters the pull back and moves the mean.
        variances, directions = torch.linalg.eigh(self.covariance(lr))
        noise = torch.randn(
            6, len(variances), dtype=torch.float64, generator=torch.Generator().manual_seed(0)
        )
        offsets = noise * variances.clamp(min=0).sqrt() @ (landscape.axes @ directions).T
        offsets = torch.cat([offsets, -offsets])
        pulls = landscape.gradients(landscape.optimum + offsets)
        stiffening = (pulls * offsets).sum() / (offsets @ landscape.hessian * offsets).sum() - 1
        shift = pulls.mean(0) @ landscape.axes / landscape.curvatures
        return lr * self._neglected + (stiffening.abs() + shift.square().sum() / variances.sum()).item()

    @cached_property
    def _for_paths(self) -> Landscape:
        near = self.landscape
        return near if near.is_quadratic else Landscape(near.whole, near.optimum, self._work / _PATH_PIECES)

    def path(self, lr: float, start: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The mean after each of `steps`, and the factor by which each axis has forgotten the start."""
        rate, updates = lr * self._pooling.gain, steps * self._pooling.local_steps
        left = (1 - rate * self.landscape.curvatures) ** updates[:, None]
        drift = lr * self._drift * (1 - left) @ self.landscape.axes.T
        return self._for_paths.descend(start, rate, updates) + drift, left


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
            learner = _Learner(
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
                    _Learner(
                        own, best.weights, sizes[agent, None], one, sampling, Pooling(), work / len(sizes)
                    )
                )
        landscapes = [self.landscape, *(learner.landscape for learner in self._learners)]
        is_exact = all(learner.is_plain for learner in self._learners) and all(
            one.is_quadratic and one.risk is one.whole for one in landscapes
        )
        self.is_noisy, self._speed = any(one.is_noisy for one in self._learners), pooling.speed
        self.noise_variance = float(np.mean([one.noise.trace().item() for one in self._learners]))
        self.kind = "exact" if is_exact else "approximate"
        self.neglected = cache(lambda lr: max(learner.neglected(lr) for learner in self._learners))

    @cached_property
    def step_limit(self) -> float:
        """About the largest lr at which the neglected terms are within `TOLERANCE`."""
        steepest = max(one.landscape.curvatures[-1].item() for one in self._learners)
        lr = 0.99 / (self._speed * steepest)
        while (neglected := self.neglected(lr)) > TOLERANCE:
            lr *= 0.5 if neglected == np.inf else min(0.9, 0.99 * TOLERANCE / neglected)
        return lr

    def _errors(self, learner: _Learner, lr: float, means: Tensor, left: Tensor) -> Tensor:
        """Rows of MSD and excess risk."""
        if not self.neglected(lr) <= TOLERANCE:
            raise NoTheory(
                f"lr is {lr:g}, and small-step theory holds here only up to about {self.step_limit:.2g}"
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
