"""Graphs by name or from networkx, as adjacency matrices."""

import math
from typing import TypeAlias

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fedsgd import checks
from fedsgd.errors import SettingError

Graph: TypeAlias = str | nx.Graph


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


NAMED = {
    "ring": nx.cycle_graph,
    "path": nx.path_graph,
    "star": lambda agents: nx.star_graph(agents - 1),
    "grid": _grid,
    "complete": _complete,
}


def named_agents(graph: Graph) -> int | None:
    """How many agents the graph fixes. A name fits any number."""
    if isinstance(graph, nx.Graph):
        return len(graph)
    checks.choice("cooperation.graph", str(graph), NAMED)
    return None


def adjacency(graph: Graph, agents: int) -> sparse.csr_array:
    """Ones where two agents are neighbours. Self-loops, parallel edges and edge weights are ignored.

    Nodes 0 … K − 1 are the agents of those numbers. Any other nodes count in the graph's own order.
    """
    network = NAMED[graph](agents) if isinstance(graph, str) else graph
    if network.is_directed():
        raise SettingError("cooperation.graph must be undirected; use graph.to_undirected()")
    if len(network) != agents:
        raise SettingError(f"cooperation.graph has {len(network)} nodes, but the data has {agents} agents")
    nodes = list(range(agents)) if set(network) == set(range(agents)) else list(network)
    links = nx.to_scipy_sparse_array(network, nodelist=nodes, weight=None, dtype=np.float64)
    links = sparse.csr_array((links - sparse.diags_array(links.diagonal())) != 0, dtype=np.float64)
    pieces, labels = connected_components(links, directed=False)
    if pieces > 1:
        raise SettingError(
            f"cooperation.graph is disconnected: it has {pieces} components, "
            f"and no path joins {nodes[0]!r} to {nodes[np.argmax(labels != labels[0])]!r}"
        )
    return links
