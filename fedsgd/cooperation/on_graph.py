"""What the cooperations on a graph share."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedsgd import checks, files, graphs
from fedsgd.cooperation.base import Cooperation
from fedsgd.samplers import Gradient

_SPECTRUM_UP_TO = 20_000  # Agents. With more, it could take longer than the training.


def _absolute(graph: Any) -> Any:
    """With whole paths, so that a saved config works from any folder."""
    if isinstance(graph, list | tuple):
        return [_absolute(one) for one in graph]
    return files.existing("cooperation.graph", graph) if graphs.is_file(graph) else graph


class OnGraph(Cooperation):
    """
    Args:
        graph: ring, path, star, grid, complete, double_ring, expander, erdos_renyi, geometric, small_world,
            exponential, one_peer_exponential, matchings, a file, a networkx graph, or a list taken in turn.
        reweight: Scale agent k's gradient by p_k/π_k, where π_k is the weight that the graph gives
            it. Without this the method minimises Σ π_k·J_k, not the risk that is measured.
        probability: Of an edge in erdos_renyi, or that an edge of small_world is moved.
        radius: How far a link reaches in geometric, or between the positions in a file.
        degree: The neighbours in small_world, the hops in the exponential graphs, or how many matchings.
        directed: Whether a line of an edge list means only that its first node sends to its second.
    """

    def __init__(
        self,
        graph: graphs.Graphs = "ring",
        reweight: bool = True,
        *,
        probability: float | None = None,
        radius: float | None = None,
        degree: int | None = None,
        directed: bool = False,
    ) -> None:
        self.topology = graphs.Topology(
            graph, probability=probability, radius=radius, degree=degree, directed=directed
        )
        self.graph, self.reweight = _absolute(graph), checks.switch("cooperation.reweight", reweight)
        self.probability, self.radius, self.degree, self.directed = probability, radius, degree, directed

    def named_agents(self) -> int | None:
        return self.topology.agents

    def connect(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Work out the matrix to use. Gives its links, and its left eigenvector π."""
        raise NotImplementedError

    def second_singular_value(self) -> float:
        """Of the matrix in use."""
        raise NotImplementedError

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        self.links, self.law = self.connect()
        #: On a directed graph, each direction counts.
        self.edges = self.links.nnz // (1 if graphs.is_directed(self.links) else 2)
        self.scales = (
            weights / torch.tensor(self.law).to(weights) if self.reweight else torch.ones_like(weights)
        )
        self.amplification = float(self.scales.max())

    def agent_labels(self) -> list[Any]:
        """What the given graph calls each agent."""
        return self.topology.labels(self.agents)

    def scaled_gradient(self, w: Tensor, agent: Tensor) -> Gradient:
        gradient = self.learner.gradient(w, agent)
        return Gradient(self.scales[agent] * gradient.value, gradient.arrived)

    def summary(self) -> dict[str, Any]:
        value = self.second_singular_value() if self.agents <= _SPECTRUM_UP_TO else None
        return {"graph": {"agents": self.agents, "edges": self.edges, "second_singular_value": value}}
