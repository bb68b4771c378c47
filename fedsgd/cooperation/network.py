"""Methods in which every agent keeps a model and mixes it with its neighbours'."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedsgd import graphs
from fedsgd.cooperation.base import Usage
from fedsgd.cooperation.on_graph import OnGraph
from fedsgd.engines import each, loop
from fedsgd.samplers import Gradient


class NetworkMethod(OnGraph):
    """A subclass writes `start` and `step` on agents stacked in rows, with the methods below.

    The combination matrix W is the graph's Metropolis matrix.
    """

    stacked = True

    def matrix_and_law(self, links: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
        return graphs.metropolis_weights(links), np.full(self.agents, 1 / self.agents)

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        bounds = torch.tensor(self.matrix.indptr, dtype=torch.int64)
        self._starts, self._lengths = bounds[:-1], bounds.diff()
        self._neighbours = torch.tensor(self.matrix.indices, dtype=torch.int64)
        self._shares = torch.tensor(self.matrix.data, dtype=weights.dtype)

    def mix(self, rows: Tensor) -> Tensor:
        """W·rows, at a cost in proportion to the edges."""

        def combine(agent: Tensor) -> Tensor:
            def add(place: Tensor, total: Tensor) -> Tensor:
                link = self._starts[agent] + place
                return total + self._shares[link] * rows[self._neighbours[link]]

            return loop(self._lengths[agent], add, rows.new_zeros(rows.shape[1:]))

        return each(self.agents, combine)

    def gradient(self, w: Tensor) -> Tensor:
        """Each agent's gradient at its own row of w, on its next batch. It is zero if none arrived."""
        return each(self.agents, lambda k: self.scaled_gradient(w[k], k).value)

    def adapt(self, w: Tensor) -> Tensor:
        """Each row of w after one update on its agent's next batch. It stays if none arrived."""
        return each(self.agents, lambda k: self.learner.apply(w[k], self.scaled_gradient(w[k], k), k))

    def apply(self, w: Tensor, directions: Tensor) -> Tensor:
        """Each row of w after its agent's optimizer has taken that row of `directions` as a gradient."""
        return each(self.agents, lambda k: self.learner.apply(w[k], Gradient(directions[k]), k))


class DIGing(NetworkMethod):
    """Gradient tracking (Nedić, Olshevsky and Shi, 2017): w ← Ww − lr·z and z ← Wz + ∇_new − ∇_old.

    With exact gradients it reaches the optimum at a constant step. The optimizer is handed z.
    """

    suits_constraints = False

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        # Stability needs lr·δ < (1 + λ)²/2, with λ the least eigenvalue of W. Plain descent allows 2.
        self.amplification *= 4 / (1 + graphs.least_eigenvalue_bound(self.matrix)) ** 2

    def start(self, w: Tensor) -> tuple[Tensor, Tensor]:
        gradient = self.gradient(w)
        return gradient, gradient

    def step(self, w: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        tracked, previous = state
        w = self.apply(self.mix(w), tracked)
        gradient = self.gradient(w)
        return w, (self.mix(tracked) + gradient - previous, gradient)

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        """w and z, each way along every edge."""
        return steps * 4 * self.edges * usage.weights
