"""Who talks to whom, and with which weights."""

from fedsgd.graphs.combination import RULES, Combination, combination_matrix, perron_vector, spectrum
from fedsgd.graphs.matrices import (
    least_eigenvalue_bound,
    metropolis_hastings,
    metropolis_weights,
    plain_walk,
    walk_and_law,
    walk_matrix,
)
from fedsgd.graphs.topology import (
    Graph,
    Graphs,
    Topology,
    adjacency,
    is_directed,
    is_file,
    links_of,
    resolved,
)

__all__ = [
    "RULES",
    "Combination",
    "Graph",
    "Graphs",
    "Topology",
    "adjacency",
    "combination_matrix",
    "is_directed",
    "is_file",
    "least_eigenvalue_bound",
    "links_of",
    "metropolis_hastings",
    "metropolis_weights",
    "perron_vector",
    "plain_walk",
    "resolved",
    "spectrum",
    "walk_and_law",
    "walk_matrix",
]
