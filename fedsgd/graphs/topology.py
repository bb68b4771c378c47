"""Graphs by name, from files or from networkx, as adjacency matrices."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fedsgd import checks
from fedsgd.errors import SettingError
from fedsgd.graphs.families import FAMILIES, NAMED, RANDOM, Phases
from fedsgd.graphs.files import is_table, read_graph
from fedsgd.parts import called_with, wants

# Not `type` statements: the command line would then take a list of graphs for one name.
Graph: TypeAlias = str | Path | nx.Graph  # noqa: UP040
#: One graph, or several that are taken in turn.
Graphs: TypeAlias = Graph | Sequence[Graph]  # noqa: UP040

_NAMES = (*NAMED, *FAMILIES)
_DRAWN_LINKS = 2_000_000  # How long the search for a connected random graph goes on.
_MOST_DRAWS = 1000


def is_file(graph: Any) -> bool:
    return isinstance(graph, Path) or (isinstance(graph, str) and graph not in _NAMES)


def resolved(graph: Graph, radius: float | None = None, directed: bool = False) -> str | nx.Graph:
    """A name, which fits any number of agents, or the graph itself."""
    if isinstance(graph, nx.Graph | str) and not is_file(graph):
        return graph
    if not isinstance(graph, str | Path) or not Path(graph).expanduser().is_file():
        raise SettingError(
            f"cooperation.graph must be a file or one of {', '.join(_NAMES)}; got {str(graph)[:200]!r}"
        )
    return read_graph("cooperation.graph", graph, radius, directed)


def links_of(matrix: sparse.sparray) -> sparse.csr_array:
    """Ones where the matrix has an entry off its diagonal."""
    matrix = sparse.csr_array(matrix, dtype=np.float64)
    links = (matrix - sparse.diags_array(matrix.diagonal())) != 0
    return sparse.csr_array(links, dtype=np.float64).sorted_indices()


def union_of(phases: Phases) -> sparse.csr_array:
    """Ones where any of the matrices has an entry off its diagonal."""
    return links_of(sum(phases[1:], phases[0]))


def is_directed(links: sparse.csr_array) -> bool:
    return bool((links != links.T).nnz)


def agents_of(graph: nx.Graph) -> list[Any]:
    """Nodes 0 … K − 1 are the agents of those numbers. Any other nodes count in the graph's own order."""
    return list(range(len(graph))) if set(graph) == set(range(len(graph))) else list(graph)


def _takes(graph: Graph, parameter: str) -> bool:
    if is_file(graph):
        return parameter in ("radius", "directed") and is_table(str(graph))
    return isinstance(graph, str) and graph in FAMILIES and wants(FAMILIES[graph], parameter)


def _node_labels(graph: nx.Graph) -> list[Any]:
    return [graph.nodes[node].get("label", node) for node in agents_of(graph)]


class Topology:
    """Who hears whom at each step. Self-loops, parallel edges and edge weights are ignored.

    An edge from l to k means that l sends to k. `OnGraph` describes the arguments.
    """

    def __init__(
        self,
        graph: Graphs,
        *,
        probability: float | None = None,
        radius: float | None = None,
        degree: int | None = None,
        directed: bool = False,
    ) -> None:
        listed = list(graph) if isinstance(graph, list | tuple) else [graph]
        if not listed:
            raise SettingError("cooperation.graph is an empty list")
        if probability is not None and checks.non_negative("cooperation.probability", probability) > 1:
            raise SettingError(f"cooperation.probability must be at most 1, got {probability!r}")
        given = {
            "probability": probability,
            "radius": None if radius is None else checks.positive("cooperation.radius", radius),
            "degree": None if degree is None else checks.count("cooperation.degree", degree),
            "directed": checks.switch("cooperation.directed", directed) or None,
        }
        self.parameters = {name: value for name, value in given.items() if value is not None}
        self._graphs = [resolved(one, radius, directed) for one in listed]
        for name in self.parameters:
            if not any(_takes(one, name) for one in listed):
                takers = [family for family in FAMILIES if _takes(family, name)]
                takers += {"radius": ["a file of positions"], "directed": ["an edge list"]}.get(name, [])
                raise SettingError(f"cooperation.{name} is only for these graphs: {', '.join(takers)}")
        self._nodes, self._labels = self._common_nodes()

    def _common_nodes(self) -> tuple[list[Any] | None, list[Any] | None]:
        given = [one for one in self._graphs if isinstance(one, nx.Graph)]
        if not given:
            return None, None
        nodes, labels = agents_of(given[0]), _node_labels(given[0])
        for other in given[1:]:
            # Files renumber their nodes, and keep the old names as labels.
            if set(other) != set(nodes) or [other.nodes[x].get("label", x) for x in nodes] != labels:
                raise SettingError("The graphs in cooperation.graph must all have the same nodes")
        return nodes, labels

    @property
    def agents(self) -> int | None:
        """Their number, unless all graphs are named and so fit any."""
        return None if self._nodes is None else len(self._nodes)

    def labels(self, agents: int) -> list[Any]:
        """What the given graph calls each agent."""
        return self._labels or list(range(agents))

    def _drawn(self, graph: str | nx.Graph, agents: int, rng: np.random.Generator) -> Phases:
        if isinstance(graph, str) and graph in FAMILIES:
            return called_with(FAMILIES[graph], agents, rng, **self.parameters)
        network, nodes = (
            (NAMED[graph](agents), range(agents)) if isinstance(graph, str) else (graph, self._nodes)
        )
        return [nx.to_scipy_sparse_array(network, nodelist=nodes, weight=None).T]

    def phases(self, agents: int, seed: int = 0) -> Phases:
        """An adjacency matrix for each step of a period. Random graphs are drawn until they are connected."""
        if self.agents not in (None, agents):
            raise SettingError(
                f"cooperation.graph has {self.agents} nodes, but the data has {agents} agents. "
                f"If the rows are dealt out, set data.agents to {self.agents}."
            )
        is_random = any(isinstance(one, str) and one in RANDOM for one in self._graphs)
        rng = np.random.default_rng([seed, *b"graph"])  # Apart from the data's draws.
        for draws in range(1, _MOST_DRAWS + 1):
            phases = [links_of(phase) for one in self._graphs for phase in self._drawn(one, agents, rng)]
            union = union_of(phases)
            pieces, places = connected_components(union, connection="strong")
            if pieces == 1:
                return phases
            if not is_random or draws * (agents + union.nnz) > _DRAWN_LINKS:
                break
        first, other = (self.labels(agents)[k] for k in (0, np.argmax(places != places[0])))
        ways = " both ways" * is_directed(union)
        tried = f". So were all {draws:,} that were drawn" * is_random
        raise SettingError(
            f"cooperation.graph is disconnected: it has {pieces} components, and no path joins {first!r} to "
            f"{other!r}{ways}{tried}"
            + "".join(f". Raise cooperation.{name}" for name in self.parameters.keys() - {"directed"})
        )

    def undirected(self, agents: int, seed: int = 0) -> sparse.csr_array:
        """The adjacency matrix, for a use that needs one fixed graph with links both ways."""
        is_arrowed = any(isinstance(one, nx.Graph) and one.is_directed() for one in self._graphs)
        phases = [] if is_arrowed else self.phases(agents, seed)
        if len(phases) != 1 or is_directed(phases[0]):
            raise SettingError(
                "cooperation.graph must be undirected here, and must not vary in time"
                + "; use graph.to_undirected()" * is_arrowed
            )
        return phases[0]


def adjacency(graph: Graph, agents: int, seed: int = 0) -> sparse.csr_array:
    """Ones where two agents of an undirected graph are neighbours."""
    return Topology(graph).undirected(agents, seed)
