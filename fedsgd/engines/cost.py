"""Whether a step would be faster batched than fused, on the CPU.

It is an estimate from the fused engine's graph, and no timing, so that a run always makes the same choice.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fedsgd.engines.ir import Graph, Node, Region, is_repeated, viewed

# Seconds, fitted to dense layers on one Zen core. All but the call are for four bytes of a value.
_FUSED_ELEMENT, _FUSED_PRODUCT = 0.06e-9, 0.026e-9
_BATCHED_ELEMENT, _BATCHED_PRODUCT, _BATCHED_CALL = 0.22e-9, 0.021e-9, 2e-6
# The fused engine does not tile products, so they take twice as long with operands of this many bytes.
_SPILLING_BYTES = 2**22
# torch gives a thread no less of one operation than this.
_THREADS_SHARE = 50e-6


class _Work(NamedTuple):
    node: Node
    #: How many of it could be done at once in each run, and how often that happens in a step.
    lanes: int
    turns: int


def _all_work(region: Region, lanes: int = 1, turns: int = 1) -> Iterator[_Work]:
    """A loop of unknown length counts as one turn, and what lies in no loop counts as nothing."""
    for node in region.nodes:
        if node.op in ("loop", "each"):
            count = node.args[0].detail if node.args[0].op == "constant" else 1
            inner = (lanes * count, turns) if node.op == "each" else (lanes, turns * count)
            yield from _all_work(node.detail, *inner)
        elif node.op in ("pointwise", "gather", "reduce", "scatter", "read", "write") and is_repeated(node):
            yield _Work(node, lanes, turns)


def _is_product(node: Node) -> bool:
    """Whether it holds the terms of a product of two matrices, each of which it uses many times over."""
    is_repeating = all(viewed(factor).size < node.size for factor in node.args)
    return node.op == "pointwise" and node.detail == ("mul",) and len(node.shape) > 2 and is_repeating


def _seconds(node: Node) -> tuple[float, float]:
    """In one lane, fused and batched."""
    if node.op == "reduce" and _is_product(viewed(node.args[0])):
        return 0, 0
    sized = node.args[-1] if node.op in ("reduce", "scatter", "write") else node
    words = sized.size * sized.dtype.itemsize / 4
    if not _is_product(node):
        return words * _FUSED_ELEMENT, words * _BATCHED_ELEMENT
    operand_bytes = sum(viewed(factor).size for factor in node.args) * node.dtype.itemsize
    return words * _FUSED_PRODUCT * (1 + min(1, operand_bytes / _SPILLING_BYTES)), words * _BATCHED_PRODUCT


def is_faster_batched(graph: Graph, runs: int, threads: int) -> bool:
    """The fused engine shares only whole runs among threads, where torch shares out each operation."""
    fused = batched = 0.0
    for node, lanes, turns in _all_work(graph.root):
        alone, together = _seconds(node)
        fused += turns * lanes * -(-runs // threads) * alone
        together *= lanes * runs
        batched += turns * (_BATCHED_CALL + together / max(1, min(threads**0.75, together / _THREADS_SHARE)))
    return batched < fused
