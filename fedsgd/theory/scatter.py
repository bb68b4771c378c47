"""One model under small steps: where its mean goes, and how its runs scatter about that."""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from fedsgd.objective import Risk
from fedsgd.theory.descent import descend
from fedsgd.theory.forms import probes
from fedsgd.theory.landscape import Landscape
from fedsgd.theory.newton import Curvature
from fedsgd.theory.pooled_noise import NoisePath
from fedsgd.theory.scheme import NoTheory, Pooling, Sampling

_PATH_TOLERANCE = 0.5  # On the logarithm of the error, while it falls.


class Scatter:
    """For rows that agents of these `sizes` and `weights` hold. Matrices are along the Hessian's axes."""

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
        if sampling.chains and len(kept) < risk.rows:
            raise NoTheory(f"following the chain through {risk.rows:,} rows would take too long")
        self._owners, shares = torch.repeat_interleave(sizes), risk.row_shares()
        self._totals = torch.bincount(self._owners, shares)
        laws = (shares / self._totals[self._owners])[kept] * landscape.boosts
        self._path = NoisePath(sampling, pooling, weights, self._owners[kept], laws)
        # Hessians are only ever applied to this, by a difference of gradients.
        self._nudge = 1e-4 * probes(risk, 1)[0]

        gradients, pulls = self._gradients(optimum)
        self._feedback, unlikeness = self._variation(optimum, gradients, pulls)
        residual = self._totals @ pulls
        gradients, pulls = gradients - residual, pulls - residual
        spread = self._path.spread(gradients, pulls)
        self.noise = landscape.axes.T @ spread.matrix(len(optimum)) @ landscape.axes
        self.is_noisy, heard = bool(spread.memory), max(self.noise.trace().item(), 1e-300)
        if heard < 1e-9 * spread.memory:
            raise NoTheory("the noise cancels in the long run, which leaves nothing to first order")
        lag = 2 * (self.noise.diagonal() @ landscape.curvatures).item() / heard * spread.memory / heard

        extra = (pooling.local_steps - 1) / 2
        # The server scales what local steps achieve, which is not quite the same as scaling each of them.
        self._feedback += extra * abs(1 - pooling.gain) * landscape.curvatures[-1].item()
        self._first_neglected = self._feedback + pooling.speed * lag + extra * unlikeness
        self._drift = extra * self._pull_of_agents(gradients + residual, pulls) if extra else 0 * optimum
        self._local_noise: Tensor
        self._local_noise, self._local_bias = (
            self._within_rounds(gradients, pulls, residual) if extra else (0 * self.noise, 0.0)
        )
        #: Whether it is exact gradient descent.
        self.is_descent = not (self.is_noisy or extra) and self._feedback < 1e-9 * landscape.curvatures[0]
        self._feedback_at = cache(lambda w: self._variation(w, *self._gradients(w))[0])

    def _gradients(self, w: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the kept rows, and those of the agents."""
        landscape, path, agents = self.landscape, self._path, len(self._totals)
        rows = landscape.row_gradients(w, landscape.kept)
        if landscape.risk is landscape.whole:
            return rows, w.new_zeros(agents, len(w)).index_add_(0, path.owners, path.laws[:, None] * rows)
        if agents == 1:
            return rows, Curvature(landscape.whole, w).gradient[None]
        return rows, landscape.agent_gradients(w, self._owners)

    def _variation(self, w: Tensor, gradients: Tensor, pulls: Tensor) -> tuple[float, float]:
        """Per unit of lr: the share of an error that returns as noise, and how agents' Hessians vary."""
        moved, moved_pulls = self._gradients(w + self._nudge)
        bends, agent_bends = moved.sub_(gradients), moved_pulls - pulls
        common = self._totals @ agent_bends
        bend = max((self._nudge @ common).item(), 1e-300)
        feedback = self._pooling.speed * self._path.spread(bends, agent_bends).trace() / 2
        return feedback / bend, (self._totals @ (agent_bends - common).square().sum(1)).item() / bend

    def _pull_of_agents(self, gradients: Tensor, pulls: Tensor) -> Tensor:
        """H⁻¹·Σ p_k·H_k·∇J_k. Local steps lead agents to their own optima, and so move the limit this way."""
        landscape, longest = self.landscape, pulls.norm(dim=1).max()
        if not longest:
            return torch.zeros_like(landscape.optimum)
        scale = self._nudge.norm() / longest
        moved = landscape.row_gradients(landscape.optimum + scale * pulls[self._path.owners], landscape.kept)
        return (
            landscape.risk.row_shares() @ (moved - gradients) / scale @ landscape.axes / landscape.curvatures
        )

    def _within_rounds(self, gradients: Tensor, pulls: Tensor, residual: Tensor) -> tuple[Tensor, float]:
        """Per unit of lr²: how far an agent strays in its local steps, and the square of the bias from that.

        Neither averages out over the agents. The bias is that of a chain, which ties a row's Hessian to
        the noise before it.
        """
        landscape, path = self.landscape, replace(self._path, pooling=Pooling(), weights=self._totals.sqrt())
        noise = landscape.axes.T @ path.spread(gradients, pulls).matrix(len(residual)) @ landscape.axes
        bias = 0.0
        if path.sampling.chains:
            moved, moved_pulls = self._gradients(landscape.optimum + self._nudge)
            bends = path.spread(moved - residual - gradients, moved_pulls - residual - pulls).trace()
            bias = (
                bends / self._nudge.square().sum() * (noise.diagonal() / landscape.curvatures**2).sum() / 4
            ).item()
        return (self._pooling.local_steps - 1) / 2 * noise, bias

    def covariance(self, lr: float) -> Tensor:
        """The Σ that solves HΣ + ΣH = μR."""
        curvatures = self.landscape.curvatures
        return lr * self._pooling.speed * self.noise / (curvatures[:, None] + curvatures)

    def limit(self, lr: float) -> Tensor:
        return self.landscape.optimum + self.landscape.axes @ (lr * self._drift)

    def neglected(self, lr: float) -> float:
        """An estimate of the steady state's terms of higher order in lr, as a share of it."""
        landscape = self.landscape
        if lr * self._pooling.speed * landscape.curvatures[-1] >= (2 if self.is_descent else 1):
            return math.inf
        covariance = self.covariance(lr)
        msd = (covariance.trace() + (lr * self._drift).square().sum()).clamp(min=1e-300)
        first = lr * self._first_neglected + lr**2 * self._local_bias / msd.item()
        if landscape.is_quadratic or covariance.trace().sqrt() < 1e-3 * self._nudge.norm():
            return first
        # The Hessian changes over the scatter, which alters the pull back and moves the mean.
        variances, directions = torch.linalg.eigh(covariance + lr**2 * self._local_noise)
        noise = torch.randn(
            4, len(variances), dtype=torch.float64, generator=torch.Generator().manual_seed(0)
        )
        offsets = noise * variances.clamp(min=0).sqrt() @ (landscape.axes @ directions).T
        offsets = torch.cat([offsets, -offsets])
        pulls = landscape.gradients(landscape.optimum + offsets)
        stiffening = (pulls * offsets).sum() / (offsets @ landscape.hessian * offsets).sum() - 1
        shift = pulls.mean(0) @ landscape.axes / landscape.curvatures
        return first + (stiffening.abs() + shift.square().sum() / msd).item()

    def path(self, lr: float, start: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The mean after each of `steps`, and the share of the start that each axis then still holds."""
        if not self._path.sampling.starts_stationary:
            raise NoTheory("the chain does not start from its stationary law")
        rate, updates = lr * self._pooling.gain, steps * self._pooling.local_steps
        left = (1 - rate * self.landscape.curvatures) ** updates[:, None]
        means = (
            descend(self.landscape, start, rate, updates, self._work)
            + lr * self._drift * (1 - left) @ self.landscape.axes.T
        )
        if not self.is_descent:
            # Noise that grows with the error slows its fall, and the miss adds up along the way.
            squares = (torch.stack([start, means[-1]]) - self.landscape.optimum).square().sum(1)
            fall = (squares[0] / (squares[1] + self.covariance(lr).trace()).clamp(min=1e-300)).log().item()
            at_start = self._feedback if self.landscape.is_quadratic else self._feedback_at(start)
            if lr * max(self._feedback * fall, 3 * at_start) > _PATH_TOLERANCE:
                raise NoTheory("the steps are too noisy on the way to follow")
        return means, left
