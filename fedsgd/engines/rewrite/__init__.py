"""Passes that give a graph with the same results, to rounding, and less work for a CPU."""

from fedsgd.engines.ir import Graph
from fedsgd.engines.rewrite.scaling import with_scaled_vectors
from fedsgd.engines.rewrite.splitting import Splitter
from fedsgd.engines.rewrite.unrolling import Unroller


def for_cpu(graph: Graph) -> Graph:
    graph = Splitter(Unroller(graph).rebuilt()).rebuilt()
    return with_scaled_vectors(graph) if graph.non_zeros else graph
