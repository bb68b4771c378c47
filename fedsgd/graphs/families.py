"""Graphs by name, which fit any number of agents."""

import math
from collections.abc import Callable

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from fedsgd import checks
from fedsgd.errors import SettingError

#: One matrix for each step of a period, with a one at (k, l) where agent k hears agent l.
Phases = list[sparse.csr_array]

_BYTES_AN_EDGE = 300


def _require_room(agents: int, edges: float) -> None:
    checks.fits_in_memory(
        f"A graph of {agents:,} agents and {edges:,.0f} edges",
        2 * _BYTES_AN_EDGE * edges,
        "Choose a sparser graph.",
    )


def _heard(agents: int, listeners: np.ndarray, senders: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(senders)), (listeners, senders)), shape=(agents, agents))


def _both_ways(agents: int, pairs: np.ndarray) -> sparse.csr_array:
    return _heard(agents, pairs.ravel(), pairs[:, ::-1].ravel())


def _grid(agents: int) -> nx.Graph:
    """Rows of ⌈√K⌉ agents, of which the last may be short."""
    width = math.isqrt(agents - 1) + 1
    graph = nx.empty_graph(agents)
    graph.add_edges_from((k - 1, k) for k in range(agents) if k % width)
    graph.add_edges_from((k - width, k) for k in range(width, agents))
    return graph


def _complete(agents: int) -> nx.Graph:
    _require_room(agents, agents * (agents - 1) / 2)
    return nx.complete_graph(agents)


def _expander(agents: int) -> nx.Graph:
    """Two rings, one of them in a fixed random order. Its spectral gap stays wide as it grows."""
    graph = nx.cycle_graph(agents)
    nx.add_cycle(graph, np.random.default_rng(0).permutation(agents).tolist())
    return graph


def pairs_within(positions: np.ndarray, radius: float) -> np.ndarray:
    """The pairs of rows that are at most `radius` apart, also where rounding puts them just beyond it."""
    tree, reach = KDTree(positions), radius * (1 + 1e-12)
    _require_room(len(positions), tree.count_neighbors(tree, reach) / 2)
    return tree.query_pairs(reach, output_type="ndarray")


def _erdos_renyi(agents: int, rng: np.random.Generator, probability: float | None = None) -> Phases:
    """The default is twice the threshold ln K/K of being connected."""
    pairs = agents * (agents - 1) // 2
    count = rng.binomial(pairs, min(1, 2 * math.log(agents) / agents) if probability is None else probability)
    _require_room(agents, count)
    # The pair k > l has the number k(k − 1)/2 + l.
    numbers, firsts = rng.choice(pairs, count, replace=False), np.arange(agents).cumsum() - np.arange(agents)
    larger = firsts.searchsorted(numbers, side="right") - 1
    return [_both_ways(agents, np.column_stack([larger, numbers - firsts[larger]]))]


def _geometric(agents: int, rng: np.random.Generator, radius: float | None = None) -> Phases:
    """Points in the unit square. The default disc has twice the area at which they become connected."""
    radius = radius or math.sqrt(2 * math.log(1 + agents) / (math.pi * agents))
    return [_both_ways(agents, pairs_within(rng.random((agents, 2)), radius))]


def _small_world(agents: int, rng: np.random.Generator, probability: float = 0.1, degree: int = 4) -> Phases:
    """Watts and Strogatz (1998): a ring with `degree` neighbours, whose edges move with this probability."""
    if degree % 2:
        raise SettingError(f"cooperation.degree must be even for small_world, got {degree}")
    _require_room(agents, agents * min(degree, agents) / 2)
    graph = nx.watts_strogatz_graph(agents, min(degree, agents), probability, seed=int(rng.integers(2**63)))
    return [_both_ways(agents, np.array(graph.edges, dtype=int).reshape(-1, 2))]


def _one_peer_exponential(agents: int, _: np.random.Generator, degree: int | None = None) -> Phases:
    """Agent k sends to k + 1, at the next step to k + 2, then k + 4, …, for at most `degree` hops."""
    senders, hops = np.arange(agents), range(max(1, agents - 1).bit_length())[:degree]
    return [_heard(agents, (senders + 2**hop) % agents, senders) for hop in hops]


def _exponential(agents: int, rng: np.random.Generator, degree: int | None = None) -> Phases:
    first, *others = _one_peer_exponential(agents, rng, degree)
    return [sum(others, first)]


def _matchings(agents: int, rng: np.random.Generator, degree: int | None = None) -> Phases:
    """`degree` random pairings of the agents. With an odd number of agents, one sits out."""
    count = degree or 2 * agents.bit_length()
    _require_room(agents, count * agents / 2)
    orders = (rng.permutation(agents)[agents % 2 :] for _ in range(count))
    return [_both_ways(agents, order.reshape(-1, 2)) for order in orders]


NAMED: dict[str, Callable[[int], nx.Graph]] = {
    "ring": nx.cycle_graph,
    "path": nx.path_graph,
    "star": lambda agents: nx.star_graph(agents - 1),
    "grid": _grid,
    "double_ring": lambda agents: nx.circulant_graph(agents, [1, 2]),
    "expander": _expander,
    "complete": _complete,
}
#: These take a generator too, and the parameters that they name.
FAMILIES: dict[str, Callable[..., Phases]] = {
    "erdos_renyi": _erdos_renyi,
    "geometric": _geometric,
    "small_world": _small_world,
    "exponential": _exponential,
    "one_peer_exponential": _one_peer_exponential,
    "matchings": _matchings,
}
RANDOM = frozenset({"erdos_renyi", "geometric", "small_world", "matchings"})
