"""What the cooperations on a graph share."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedsgd import checks, files, graphs
from fedsgd.chains import second_singular_value
from fedsgd.cooperation.base import Cooperation
from fedsgd.samplers import Gradient

_SPECTRUM_UP_TO = 20_000  # Agents. With more, it could take longer than the training.


class OnGraph(Cooperation):
    """
    Args:
        graph: ring, path, star, grid, complete, double_ring, expander, a file, or a networkx graph.
        reweight: Scale agent k's gradient by p_k/π_k, where π_k is the weight that the graph gives
            it. Without this the method minimises Σ π_k·J_k, not the risk that is measured.
    """

    def __init__(self, graph: graphs.Graph = "ring", reweight: bool = True) -> None:
        self._network = graphs.resolved(graph)
        is_file = isinstance(graph, str | Path) and not isinstance(self._network, str)
        self.graph = files.existing("cooperation.graph", graph) if is_file else graph
        self.reweight = checks.switch("cooperation.reweight", reweight)

    def named_agents(self) -> int | None:
        return None if isinstance(self._network, str) else len(self._network)

    def adjacency(self) -> sparse.csr_array:
        return graphs.adjacency(self._network, self.agents)

    def matrix_and_law(self, links: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
        """The row-stochastic matrix to use on this adjacency matrix, and its left eigenvector π."""
        raise NotImplementedError

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        self.links = links = self.adjacency()
        self.edges = links.nnz // 2
        self.matrix, self.law = self.matrix_and_law(links)
        self.scales = (
            weights / torch.tensor(self.law).to(weights) if self.reweight else torch.ones_like(weights)
        )
        self.amplification = float(self.scales.max())

    def agent_labels(self) -> list[Any]:
        """What the given graph calls each agent."""
        if isinstance(given := self._network, str):
            return list(range(self.agents))
        return [given.nodes[node].get("label", node) for node in graphs.agents_of(given)]

    def scaled_gradient(self, w: Tensor, agent: Tensor) -> Gradient:
        gradient = self.learner.gradient(w, agent)
        return Gradient(self.scales[agent] * gradient.value, gradient.arrived)

    def summary(self) -> dict[str, Any]:
        value = second_singular_value(self.matrix) if self.agents <= _SPECTRUM_UP_TO else None
        return {"graph": {"agents": self.agents, "edges": self.edges, "second_singular_value": value}}
