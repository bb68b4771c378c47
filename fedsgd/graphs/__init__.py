"""Who talks to whom, and with which weights."""

from fedsgd.graphs.matrices import (
    least_eigenvalue_bound,
    metropolis_hastings,
    metropolis_weights,
    plain_walk,
)
from fedsgd.graphs.topology import Graph, adjacency, links_of, resolved

__all__ = [
    "Graph",
    "adjacency",
    "least_eigenvalue_bound",
    "links_of",
    "metropolis_hastings",
    "metropolis_weights",
    "plain_walk",
    "resolved",
]
