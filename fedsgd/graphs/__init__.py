"""Who talks to whom, and with which weights."""

from fedsgd.graphs.matrices import (
    least_eigenvalue_bound,
    metropolis_hastings,
    metropolis_weights,
    plain_walk,
    walk_and_law,
    walk_matrix,
)
from fedsgd.graphs.topology import Graph, adjacency, agents_of, links_of, resolved

__all__ = [
    "Graph",
    "adjacency",
    "agents_of",
    "least_eigenvalue_bound",
    "links_of",
    "metropolis_hastings",
    "metropolis_weights",
    "plain_walk",
    "resolved",
    "walk_and_law",
    "walk_matrix",
]
