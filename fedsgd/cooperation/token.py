"""One model that walks the graph."""

from typing import Literal

import numpy as np
from scipy import sparse
from torch import Tensor

from fedsgd import checks, graphs
from fedsgd.chains import Chain
from fedsgd.cooperation.base import Usage
from fedsgd.cooperation.on_graph import OnGraph
from fedsgd.engines import draw


class TokenWalk(OnGraph):
    """The agent that holds the token makes one update, and passes it on at random.

    The optimizer's state travels with the token. The first holder is drawn from the stationary law.

    Args:
        graph: ring, path, star, grid or complete; from Python, also any connected networkx graph.
        walk: `metropolis` visits all agents equally often. `lazy` is the same walk, but stays put
            half of the time, so it is never periodic. `plain` goes to a random neighbour.
        reweight: Scale agent k's gradient by p_k/π_k, where π is the walk's stationary law.
            Without this the token minimises Σ π_k·J_k, not the risk that is measured.
    """

    def __init__(
        self,
        graph: graphs.Graph = "ring",
        walk: Literal["lazy", "metropolis", "plain"] = "lazy",
        reweight: bool = True,
    ) -> None:
        super().__init__(graph, reweight)
        self.walk = checks.choice("cooperation.walk", walk, ("lazy", "metropolis", "plain"))

    def matrix_and_law(self, links: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
        if self.walk == "plain" and self.agents > 1:
            return graphs.plain_walk(links), np.diff(links.indptr) / links.nnz
        matrix = graphs.metropolis_hastings(links, np.ones(self.agents))
        if self.walk == "lazy":
            matrix = sparse.csr_array(sparse.eye_array(self.agents) + matrix) / 2
        return matrix, np.full(self.agents, 1 / self.agents)

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        self.chain, self.updates = Chain(self.matrix, self.law), 1

    def start(self, w: Tensor) -> Tensor:
        return self.chain.start(draw("token", 0, 0))

    def step(self, w: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        w = self.learner.apply(w, self.scaled_gradient(w, state))
        return w, self.chain.advance(state, draw("token", 0, self.learner.step))

    def samples_used(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return steps * (self.law @ usage.batches)

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        """The weights, whenever the token moves."""
        return steps * usage.weights * (self.law @ (1 - self.matrix.diagonal()))
