"""What each agent's stochastic gradient does on average, when its weights have a Gaussian scatter.

The weights are split into groups that do not act on each other, as (groups, agents, size of a group).
Gaussian least squares has a group for each axis of its covariance, and all else has a single one.
"""

import math
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fedsgd.objective import Risk
from fedsgd.theory.forms import linear_form, output_bends
from fedsgd.theory.landscape import Landscape
from fedsgd.theory.lms import LMS
from fedsgd.theory.newton import Curvature
from fedsgd.theory.scheme import NoTheory, Sampling

# In multiplications' worth: the Python of one call, and autograd's for a row or an agent.
_CALL_COST, _ROW_COST, _AGENT_COST = 3e6, 1000, 3e5
_SHARED_ROWS = 2**13  # Of the sample that stands for endless data, where the agents are alike.


class Moments(NamedTuple):
    """The means of each agent's gradient and Hessian, and the covariance of its gradient's noise."""

    gradients: np.ndarray
    hessians: np.ndarray
    noise: np.ndarray


class AgentRisks(Protocol):
    #: The common optimum and the Hessian there, by group.
    optimum: np.ndarray
    hessian: np.ndarray
    is_quadratic: bool
    is_noisy: bool
    #: Of a call of `moments`, and of `excess` for one point.
    cost: float
    excess_cost: float

    def grouped(self, w: Tensor) -> np.ndarray: ...

    def moments(self, means: np.ndarray, covariances: np.ndarray) -> Moments: ...

    def excess(self, errors: np.ndarray) -> np.ndarray:
        """J − J° at the optimum plus these errors, which are (points, groups, size of a group)."""


def _quadratic(hessian: np.ndarray, errors: np.ndarray) -> np.ndarray:
    by_group = errors.swapaxes(0, 1)
    return (by_group @ hessian * by_group).sum((0, 2)) / 2


class GaussianAgents:
    """Least squares on endless Gaussian features, in closed form."""

    is_quadratic, is_noisy, cost = True, True, _CALL_COST

    def __init__(self, lms: LMS) -> None:
        self._lms = lms
        self.optimum, self.hessian = lms.turned_optimum[:, None], lms.curvatures[:, None, None]
        self.excess_cost = 10.0 * len(self.optimum)

    def grouped(self, w: Tensor) -> np.ndarray:
        return self._lms.turned(w.numpy())[:, None]

    def moments(self, means: np.ndarray, covariances: np.ndarray) -> Moments:
        gradients, noise = self._lms.gradient_moments(means[..., 0].T, covariances[..., 0, 0].T)
        hessians = np.broadcast_to(self.hessian[:, None], covariances.shape)
        return Moments(gradients.T[..., None], hessians, noise.T[..., None, None])

    def excess(self, errors: np.ndarray) -> np.ndarray:
        return _quadratic(self.hessian, errors)


class RowAgents:
    """A linear model on rows that agents of these `sizes` hold. One size stands for agents that are alike.

    Means over the scatter are taken at a few outputs of each row, which is exact for a quadratic loss.
    """

    def __init__(
        self, risk: Risk, optimum: Tensor, sizes: Tensor, agents: int, sampling: Sampling, work: float
    ) -> None:
        self._landscape = Landscape(risk, optimum, work / 10)
        if sizes.max() == 1:  # Every batch is then the agent's whole data.
            sampling = replace(sampling, batch_size=math.inf)
        self.is_quadratic, self._sampling = self._landscape.is_quadratic, sampling
        self.is_noisy = bool(sampling.row_factor or sampling.arrival_factor)
        if are_alike := len(sizes) < agents:  # Each takes its part of the sample.
            shuffled = torch.randperm(risk.rows, generator=torch.Generator().manual_seed(0))
            risk = risk.on_rows(shuffled[:_SHARED_ROWS])
            sizes = torch.arange(agents + 1).mul(risk.rows).floor_divide(agents).diff()
        if (form := linear_form(risk)) is None:
            raise NoTheory("on a network, it covers only linear models")
        owners, shares = torch.repeat_interleave(sizes), risk.row_shares()
        totals = torch.bincount(owners, shares)
        self._shares, self._laws = shares.numpy(), (shares / totals[owners]).numpy()
        self._design, self._outputs = form.design.numpy(), len(form.places)
        # Inside, the weights are in the order (output, feature).
        self._order, self._risk, size = form.places.flatten().numpy(), risk, len(optimum)
        self._spans = [slice(*ends) for ends in pairwise([0, *sizes.cumsum(0).tolist()])]
        self._origin = risk.output(torch.zeros_like(optimum)).detach()
        self.optimum = self.grouped(optimum)
        passes = (2 * self._outputs + 1) * (self._outputs + 1)
        self.cost = (
            passes * (3 * _CALL_COST + _ROW_COST * self._outputs * risk.rows) + 8 * risk.rows * size**2
        )
        self.cost += _AGENT_COST * agents * (1 + self._outputs**2)
        self.excess_cost: float = size**2 if self.is_quadratic else self._landscape.risk.rows * (size + 300)

        self._tilts: np.ndarray | float = 0.0
        at_optimum = self.moments(self.optimum.repeat(agents, 0)[None], np.zeros((1, agents, size, size)))
        self.hessian = np.tensordot(totals.numpy(), at_optimum.hessians[0], 1)[None]
        # A part of a sample has a minimiser of its own, and this moves that onto the true one.
        self._tilts = at_optimum.gradients[0] if are_alike else 0.0

    def grouped(self, w: Tensor) -> np.ndarray:
        return w.numpy()[self._order][None]

    @cached_property
    def _nodes(self) -> list[tuple[float, np.ndarray]]:
        """Weights and points for the mean over N(0, I): Gauss and Hermite's three, or two on each axis."""
        reach = max(3, self._outputs)
        axes = np.sqrt(reach) * np.vstack([np.eye(self._outputs), -np.eye(self._outputs)])
        centre = [(1 - self._outputs / reach, 0 * axes[0])] * (self._outputs < reach)
        return [*centre, *((0.5 / reach, axis) for axis in axes)]

    def _derivatives(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each row's loss in its outputs, times its share of the risk."""
        loss = partial(self._risk.loss_of, self._landscape.optimum)
        output = self._origin + torch.from_numpy(outputs).view_as(self._origin)
        return Curvature(loss, output).gradient.numpy().reshape(outputs.shape), output_bends(
            loss, output
        ).numpy()

    def _summed(self, span: slice, blocks: np.ndarray) -> np.ndarray:
        """Σ blocks[row] ⊗ hhᵀ over an agent's rows h."""
        design = self._design[span]
        return np.block(
            [[design.T * entry @ design for entry in row] for row in blocks[span].transpose(1, 2, 0)]
        )

    def _row_moments(self, means: np.ndarray, covariances: np.ndarray) -> list[np.ndarray]:
        """Of each row's slope, its outer square and its bend, times the row's chance among its agent's."""
        outputs, width = self._outputs, self._design.shape[1]
        centres, spreads = [], []
        for span, mean, covariance in zip(self._spans, means, covariances, strict=True):
            design = self._design[span]
            centres.append(design @ mean.reshape(outputs, width).T)
            halves = np.tensordot(design, covariance.reshape(outputs, width, outputs, width), (1, 1))
            spreads.append(np.einsum("nabj,nj->nab", halves, design))
        centre, spread = np.concatenate(centres), np.concatenate(spreads)
        variances, axes = np.linalg.eigh(spread) if outputs > 1 else (spread[:, 0], np.ones_like(spread))
        roots, totals = axes * np.sqrt(variances.clip(0))[:, None], [np.zeros(())] * 3
        shares = self._shares[:, None]
        for weight, node in self._nodes if spread.any() else [(1.0, np.zeros(outputs))]:
            slopes, bends = self._derivatives(centre + roots @ node)
            slopes, chances = slopes / shares, weight * self._laws[:, None, None]
            terms = slopes[..., None], slopes[..., None] * slopes[:, None], bends / shares[..., None]
            totals = [total + chances * term for total, term in zip(totals, terms, strict=True)]
        return totals

    def moments(self, means: np.ndarray, covariances: np.ndarray) -> Moments:
        means, covariances, l2, sampling = means[0], covariances[0], self._risk.model.l2, self._sampling
        slopes, squares, bends = self._row_moments(means, covariances)

        def mean_square(gradients: np.ndarray, hessians: np.ndarray) -> np.ndarray:
            return gradients[..., None] * gradients[:, None] + hessians @ covariances @ hessians

        gradients = np.stack([(slopes[span, :, 0].T @ self._design[span]).ravel() for span in self._spans])
        hessians = np.stack([self._summed(span, bends) for span in self._spans])
        noise = np.zeros_like(hessians)
        if sampling.row_factor:
            of_rows = np.stack([self._summed(span, squares) for span in self._spans])
            noise = sampling.row_factor * (of_rows - mean_square(gradients, hessians))
        gradients, hessians = gradients + l2 * means - self._tilts, hessians + l2 * np.eye(means.shape[1])
        noise += sampling.arrival_factor * mean_square(gradients, hessians)
        return Moments(gradients[None], hessians[None], noise[None])

    def excess(self, errors: np.ndarray) -> np.ndarray:
        if self.is_quadratic:
            return _quadratic(self.hessian, errors)
        points = (self.optimum + errors)[:, 0, self._order.argsort()]
        return self._landscape.excess(torch.from_numpy(points)).numpy()
