"""Which loops are worth replaying, and whether their bodies can do without asking the GPU for a value."""

import re
from collections.abc import Iterator

import torch

from fedsgd.engines.ir import Graph, Node, Region

_DIFFERING = frozenset({"run", "read", "carry", "result"})
_SOLVER = re.compile("_?linalg_(?!vector_norm|cross)")


def is_conditional(loop: Node) -> bool:
    return loop.args[0].dtype == torch.bool


def _has_unknown_length(node: Node) -> bool:
    return node.op == "loop" and not is_conditional(node) and node.args[0].op != "constant"


def varying(graph: Graph) -> set[Node]:
    """The nodes outside any `each` whose value may differ among the runs."""
    found: set[Node] = set()
    for node in graph.root.walk():
        if node.op in _DIFFERING or not found.isdisjoint(node.args):
            found.add(node)
    return found


def step_loops(graph: Graph) -> list[Node]:
    """The innermost loops that all runs go through together, for a number of turns that is not yet known."""
    differing = varying(graph)

    def search(region: Region) -> Iterator[Node]:
        for node in region.nodes:
            if _has_unknown_length(node) and node.args[0] not in differing:
                yield from list(search(node.detail)) or [node]

    return list(search(graph.root))


def obstacle(loop: Node) -> str | None:
    """Why the host would have to wait for a value in the middle of a turn."""
    for node in loop.detail.walk():
        if _has_unknown_length(node):
            return "it has a loop whose length is known only as it runs"
        if node.op == "check" or (node.op == "call" and _SOLVER.match(node.detail.name)):
            return f"it calls {node.detail.name}, which checks its result on the CPU"
    return None
