"""What the cooperations on a graph share."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedsgd import checks, graphs
from fedsgd.chains import second_singular_value
from fedsgd.cooperation.base import Cooperation
from fedsgd.samplers import Gradient

_SPECTRUM_UP_TO = 20_000  # Agents. With more, it could take longer than the training.


class OnGraph(Cooperation):
    """
    Args:
        graph: ring, path, star, grid or complete; from Python, also any connected networkx graph.
        reweight: Scale agent k's gradient by p_k/π_k, where π_k is the weight that the graph gives
            it. Without this the method minimises Σ π_k·J_k, not the risk that is measured.
    """

    def __init__(self, graph: graphs.Graph = "ring", reweight: bool = True) -> None:
        graphs.named_agents(graph)
        self.graph, self.reweight = graph, checks.switch("cooperation.reweight", reweight)

    def named_agents(self) -> int | None:
        return graphs.named_agents(self.graph)

    def matrix_and_law(self, links: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
        """The row-stochastic matrix to use on this adjacency matrix, and its left eigenvector π."""
        raise NotImplementedError

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        links = graphs.adjacency(self.graph, self.agents)
        self.edges = links.nnz // 2
        self.matrix, self.law = self.matrix_and_law(links)
        self.scales = (
            weights / torch.tensor(self.law).to(weights) if self.reweight else torch.ones_like(weights)
        )
        self.amplification = float(self.scales.max())

    def scaled_gradient(self, w: Tensor, agent: Tensor) -> Gradient:
        gradient = self.learner.gradient(w, agent)
        return Gradient(self.scales[agent] * gradient.value, gradient.arrived)

    def summary(self) -> dict[str, Any]:
        value = second_singular_value(self.matrix) if self.agents <= _SPECTRUM_UP_TO else None
        return {"graph": {"agents": self.agents, "edges": self.edges, "second_singular_value": value}}
