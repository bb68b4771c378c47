"""Graphs by name or from networkx, as adjacency matrices."""

import math
from pathlib import Path
from typing import Any, TypeAlias

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fedsgd import checks
from fedsgd.errors import SettingError
from fedsgd.graphs.files import read_graph

Graph: TypeAlias = str | Path | nx.Graph


def _grid(agents: int) -> nx.Graph:
    """Rows of ⌈√K⌉ agents, of which the last may be short."""
    width = math.isqrt(agents - 1) + 1
    graph = nx.empty_graph(agents)
    graph.add_edges_from((k - 1, k) for k in range(agents) if k % width)
    graph.add_edges_from((k - width, k) for k in range(width, agents))
    return graph


def _complete(agents: int) -> nx.Graph:
    checks.fits_in_memory(
        f"A complete graph on {agents:,} agents", 300 * agents**2, "Choose a sparser graph."
    )
    return nx.complete_graph(agents)


def _expander(agents: int) -> nx.Graph:
    """Two rings, one of them in a fixed random order. Its spectral gap stays wide as it grows."""
    graph = nx.cycle_graph(agents)
    nx.add_cycle(graph, np.random.default_rng(0).permutation(agents).tolist())
    return graph


NAMED = {
    "ring": nx.cycle_graph,
    "path": nx.path_graph,
    "star": lambda agents: nx.star_graph(agents - 1),
    "grid": _grid,
    "double_ring": lambda agents: nx.circulant_graph(agents, [1, 2]),
    "expander": _expander,
    "complete": _complete,
}


def resolved(graph: Graph) -> str | nx.Graph:
    """A name, which fits any number of agents, or the graph itself."""
    if isinstance(graph, nx.Graph) or (isinstance(graph, str) and graph in NAMED):
        return graph
    if not isinstance(graph, str | Path) or not Path(graph).expanduser().is_file():
        raise SettingError(
            f"cooperation.graph must be a file or one of {', '.join(NAMED)}; got {str(graph)[:200]!r}"
        )
    return read_graph("cooperation.graph", graph)


def links_of(matrix: sparse.csr_array) -> sparse.csr_array:
    """Ones where the matrix has an entry off its diagonal."""
    return sparse.csr_array((matrix - sparse.diags_array(matrix.diagonal())) != 0, dtype=np.float64)


def agents_of(graph: nx.Graph) -> list[Any]:
    """Nodes 0 … K − 1 are the agents of those numbers. Any other nodes count in the graph's own order."""
    return list(range(len(graph))) if set(graph) == set(range(len(graph))) else list(graph)


def adjacency(graph: str | nx.Graph, agents: int) -> sparse.csr_array:
    """Ones where two agents are neighbours. Self-loops, parallel edges and edge weights are ignored."""
    network = NAMED[graph](agents) if isinstance(graph, str) else graph
    if network.is_directed():
        raise SettingError("cooperation.graph must be undirected; use graph.to_undirected()")
    if len(network) != agents:
        raise SettingError(f"cooperation.graph has {len(network)} nodes, but the data has {agents} agents")
    nodes = agents_of(network)
    links = nx.to_scipy_sparse_array(network, nodelist=nodes, weight=None, dtype=np.float64)
    links = links_of(links)
    pieces, labels = connected_components(links, directed=False)
    if pieces > 1:
        raise SettingError(
            f"cooperation.graph is disconnected: it has {pieces} components, "
            f"and no path joins {nodes[0]!r} to {nodes[np.argmax(labels != labels[0])]!r}"
        )
    return links
