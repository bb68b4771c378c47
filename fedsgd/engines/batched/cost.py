"""How long the batched engine would take, and whether it would beat the fused one on the CPU.

These are estimates from either engine's graph, and no timings, so that a run always makes the same choice.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fedsgd.engines.batched import static
from fedsgd.engines.batched.calls import PRODUCTS
from fedsgd.engines.gpu.choice import GPU_START
from fedsgd.engines.ir import Graph, Node, Region, is_repeated, viewed

# Seconds, fitted to dense layers on one Zen core. All but the call are for four bytes of a value.
_FUSED_ELEMENT, _FUSED_PRODUCT = 0.06e-9, 0.012e-9
_BATCHED_ELEMENT, _BATCHED_PRODUCT, _BATCHED_CALL = 0.22e-9, 0.021e-9, 2e-6
# The fused engine tiles products for registers but not for caches, so they take twice as long with operands
# of this many bytes.
_SPILLING_BYTES = 2**24
# torch gives a thread no less of one operation than this.
_THREADS_SHARE = 50e-6
# For a GPU these are not fitted, but assumed: 1 TB/s, 10 TFLOP/s, and a launch for every ten operations
# and a third of the traffic once they are compiled.
_GPU_ELEMENT, _GPU_PRODUCT, _GPU_CALL, _REPLAYED_CALL = 8e-12, 0.2e-12, 10e-6, 0.3e-6
_GPU_LIBRARIES, _COMPILING, _FUSED_SHARE = 2.0, 30.0, 1 / 3
_OPERATIONS = frozenset({"pointwise", "gather", "reduce", "scatter", "read", "write", "call"})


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
        elif node.op in _OPERATIONS and is_repeated(node):
            yield _Work(node, lanes, turns)


def _is_product(node: Node) -> bool:
    """Whether it holds the terms of a product of two matrices, each of which it uses many times over."""
    is_repeating = all(viewed(factor).size < node.size for factor in node.args)
    return node.op == "pointwise" and node.detail == ("mul",) and len(node.shape) > 2 and is_repeating


def _multiplications(call: Node) -> int:
    """Those of a matrix product or a convolution that was kept whole, or else 0."""
    name, operands = call.detail.name, call.args
    if name in PRODUCTS:
        left, right = operands[-2:]
        return left.size * (right.shape[-1] if len(right.shape) > 1 else 1)
    if name == "convolution":
        return _output_size(call) * operands[1].size // operands[1].shape[0]
    if name == "convolution_backward":
        return 2 * operands[0].size * operands[2].size // operands[2].shape[0]
    return 0


def _output_size(call: Node) -> int:
    return next(x.size for x in call.region.nodes if x.op == "output" and x.args[0] is call)


def _words(node: Node) -> tuple[float, float]:
    """In one lane, the elements that it goes through and the products that it adds up, in fours of bytes."""
    if node.op == "call":
        largest = max(node.args, key=lambda operand: operand.size)
        width = largest.dtype.itemsize / 4
        return largest.size * width, _multiplications(node) * width
    if node.op == "reduce" and _is_product(viewed(node.args[0])):
        return 0, 0
    sized = node.args[-1] if node.op in ("reduce", "scatter", "write") else node
    words = sized.size * sized.dtype.itemsize / 4
    return (0, words) if _is_product(node) else (words, 0)


def _batched_on_cpu(graph: Graph, runs: int, threads: int) -> float:
    """A step's seconds. torch shares out each operation among the threads."""
    seconds = 0.0
    for node, lanes, turns in _all_work(graph.root):
        elements, products = _words(node)
        together = lanes * runs * (elements * _BATCHED_ELEMENT + products * _BATCHED_PRODUCT)
        seconds += turns * (_BATCHED_CALL + together / max(1, min(threads**0.75, together / _THREADS_SHARE)))
    return seconds


def is_faster_batched(graph: Graph, runs: int, threads: int) -> bool:
    """On the CPU, where the fused engine shares only whole runs among threads."""
    fused = 0.0
    for node, lanes, turns in _all_work(graph.root):
        elements, products = _words(node)
        if products:
            operand_bytes = sum(viewed(factor).size for factor in node.args) * node.dtype.itemsize
            products *= 1 + min(1, operand_bytes / _SPILLING_BYTES)
        fused += turns * lanes * -(-runs // threads) * (elements * _FUSED_ELEMENT + products * _FUSED_PRODUCT)
    return _batched_on_cpu(graph, runs, threads) < fused


def batched_seconds_on_cpu(graph: Graph, runs: int, steps: int, threads: int) -> float:
    return steps * _batched_on_cpu(graph, runs, threads)


def _on_gpu(graph: Graph, runs: int, steps: int) -> tuple[float, float]:
    """The seconds one operation at a time, and compiled."""
    calls = moving = multiplying = 0.0
    for node, lanes, turns in _all_work(graph.root):
        elements, products = _words(node)
        calls += steps * turns
        moving += steps * turns * lanes * runs * elements * _GPU_ELEMENT
        multiplying += steps * turns * lanes * runs * products * _GPU_PRODUCT
    compiled = _COMPILING + calls * _REPLAYED_CALL + _FUSED_SHARE * moving + multiplying
    return max(calls * _GPU_CALL, moving + multiplying), compiled


def is_worth_compiling(graph: Graph, runs: int, steps: int) -> bool:
    """Whether compiling the batched step for a GPU would save more time than it takes."""
    plain, compiled = _on_gpu(graph, runs, steps)
    return compiled < plain


def batched_seconds_on_gpu(graph: Graph, runs: int, steps: int) -> float:
    plain, compiled = _on_gpu(graph, runs, steps)
    can_compile = not any(map(static.obstacle, static.step_loops(graph)))
    return GPU_START + _GPU_LIBRARIES + (min(plain, compiled) if can_compile else plain)
