"""How the rows' randomness reaches the model, through the sampler and the cooperation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedsgd.chains import Chain
from fedsgd.chains.hitting import future_sums
from fedsgd.theory.scheme import Pooling, Sampling


@dataclass
class Spread:
    """A long-run covariance, as the symmetric part of a sum of products AᵀB.

    `memory` is the total variance of the noise that is still on its way to being averaged out. For
    independent noise it is a quarter of the trace, and it grows with the square of the mixing time.
    """

    factors: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    memory: float = 0.0

    def add_independent(self, values: Tensor, weights: Tensor) -> None:
        if weights.any():
            self.factors.append((weights[:, None] * values, values))
            self.memory += (weights @ values.square().sum(1)).item() / 4

    def add_chained(
        self, chains: Sequence[Chain], values: Tensor, weights: Tensor, stride: float = 1
    ) -> None:
        """For centred `values` in the order (copy of the chain, state), of which a step takes `stride`."""
        ahead = _along(chains, values, future_sums) - values / 2
        self.factors.append((2 * weights[:, None] * values, ahead))
        self.memory += (weights @ ahead.square().sum(1)).item() / stride

    def trace(self) -> float:
        return sum((left.flatten() @ right.flatten()).item() for left, right in self.factors)

    def matrix(self, size: int) -> Tensor:
        total = sum((left.T @ right for left, right in self.factors), torch.zeros(size, size).double())
        return (total + total.T) / 2


def _along(
    chains: Sequence[Chain], values: Tensor, function: Callable[[Chain, np.ndarray], np.ndarray]
) -> Tensor:
    """`function` of each agent's chain and its rows of `values`. A shared chain takes all agents' at once."""
    if len(chains) > 1:
        parts = zip(chains, values.split([chain.states for chain in chains]), strict=True)
        return torch.cat([torch.from_numpy(function(chain, rows.numpy())) for chain, rows in parts])
    states, size = chains[0].states, values.shape[1]
    wide = function(chains[0], values.view(-1, states, size).transpose(0, 1).reshape(states, -1).numpy())
    return torch.from_numpy(wide).reshape(states, -1, size).transpose(0, 1).reshape(-1, size)


def _batch_partners(batch_size: int, chain: Chain, ahead: np.ndarray) -> np.ndarray:
    """Y such that the mean of consecutive states' values has the covariance sym E[value·Yᵀ]."""
    total = ahead / batch_size
    for lag in range(1, batch_size):
        ahead = chain.matrix @ ahead
        total = total + 2 * (batch_size - lag) / batch_size**2 * ahead
    return total


@dataclass
class NoisePath:
    """The rows at hand, by their `owners` and their probabilities `laws` among their owner's draws.

    `weights` are the p_k of all agents. If those are alike, the rows of a single owner stand for all.
    """

    sampling: Sampling
    pooling: Pooling
    weights: Tensor
    owners: Tensor
    laws: Tensor

    def spread(self, values: Tensor, means: Tensor) -> Spread:
        """Of one step's pooled estimate of Σ p_k·means_k, from each row's `values`."""
        sampling, pooling, weights, agents = self.sampling, self.pooling, self.weights, len(self.weights)
        visits = (
            torch.from_numpy(pooling.walk.stationary)
            if pooling.walk
            else torch.full_like(weights, (pooling.cohort or agents) / agents)
        )
        spread, reach = Spread(), weights**2 / (visits * pooling.local_steps)
        reach = reach.sum()[None] if len(means) == 1 else reach
        centred, shares = values - means[self.owners], reach[self.owners] * self.laws
        if sampling.chains:
            size = int(sampling.batch_size)
            spread.add_chained(sampling.chains, centred, shares / size, size)
            if sampling.p < 1:
                partners = _along(sampling.chains, centred, partial(_batch_partners, size))
                spread.factors.append((sampling.arrival_factor * shares[:, None] * centred, partners))
        else:
            spread.add_independent(centred, shares * sampling.row_factor)
        spread.add_independent(means, reach * sampling.arrival_factor)

        means = means.expand(agents, -1)
        if pooling.walk:
            scaled = (weights / visits)[:, None] * means
            spread.add_chained([pooling.walk], scaled - weights @ means, visits)
        elif pooling.cohort:
            factor = (agents - pooling.cohort) / (pooling.cohort * (agents - 1) * agents)
            scaled = agents * weights[:, None] * means
            spread.add_independent(scaled - weights @ means, torch.full_like(weights, factor))
        return spread
