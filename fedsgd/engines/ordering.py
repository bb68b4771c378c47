"""Rules for the operations that sort, or that run along an axis.

A value's place is found by counting those that precede it. That takes n² comparisons, but they
have no branches and need no memory, which beats a true sort on the short vectors that are allowed.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsgd.engines.ir import Graph, Node, dense_strides
from fedsgd.engines.operations import RULES, rule
from fedsgd.engines.refusal import Untraceable

LONGEST_SORT = 1024


def _moved(g: Graph, x: Node, source: int, target: int) -> Node:
    order = list(range(len(x.shape)))
    order.insert(target % len(order), order.pop(source))
    return g.permute(x, order)


def _part(g: Graph, x: Node, start: int, length: int) -> Node:
    """x[..., start : start + length]."""
    return g.view(x, (*x.shape[:-1], length), dense_strides(x.shape), start)


def _ranks(g: Graph, x: Node, descending: bool) -> Node:
    """Each value's place along the last axis. Ties keep their order, and NaN is the largest."""
    size = x.shape[-1]
    own, other = g.reshape(x, (*x.shape, 1)), g.reshape(x, (*x.shape[:-1], 1, size))
    low, high = (own, other) if descending else (other, own)

    def is_less(a: Node, b: Node) -> Node:
        return a.apply("lt", b) | (a.apply("eq", a) & b.apply("ne", b))

    is_earlier = g.iota(size).apply("lt", g.reshape(g.iota(size), (size, 1)))
    precedes = is_less(low, high) | (is_earlier & is_less(high, low).apply("xor", True))
    return g.reshape(g.reduce("sum", g.cast(precedes, torch.int64), [len(x.shape)]), x.shape)


def _sorted(g: Graph, x: Node, axis: int, descending: bool, start: int, length: int) -> tuple[Node, Node]:
    """A stretch of the sorted values, and where each came from."""
    x = _moved(g, g.reshape(x, x.shape or (1,)), axis, -1)
    if x.shape[-1] > LONGEST_SORT:
        raise Untraceable(f"it sorts more than {LONGEST_SORT:,} values at once")
    ranks, strides = _ranks(g, x, descending), (*dense_strides(x.shape)[:-1], 0)

    def placed(values: Node) -> Node:
        room = g.add("undefined", (), x.shape, values.dtype)
        return _moved(g, _part(g, g.scatter(room, ranks, values, strides), start, length), -1, axis)

    return placed(x), placed(g.broadcast(g.iota(x.shape[-1]), x.shape))


def _stretch(g: Graph, out: Any, x: Node, axis: int, descending: bool, start: int) -> list[Node]:
    length = out[0].numel() * (x.shape or (1,))[axis] // x.size
    return [g.reshape(node, out[0].shape) for node in _sorted(g, x, axis, descending, start, length)]


@rule("sort")
def _sort(g: Graph, out: Any, x: Node, *options: Any) -> list[Node]:
    return _stretch(g, out, x, *options[-2:], 0)  # type: ignore[call-arg]


@rule("topk")
def _topk(g: Graph, out: Any, x: Node, k: int, axis: int, largest: bool, is_sorted: bool) -> list[Node]:
    if not is_sorted:
        raise Untraceable("it leaves the order of topk open, with sorted=False")
    return _stretch(g, out, x, axis, largest, 0)


@rule("kthvalue")
def _kth(g: Graph, out: Any, x: Node, k: int, axis: int, keepdim: bool) -> list[Node]:
    return _stretch(g, out, x, axis, False, k - 1)


@rule("median")
def _median(g: Graph, out: Any, x: Node, axis: int | None = None, keepdim: bool = False) -> Any:
    """As in torch, it is the lower of two middle values, and NaN if there is any."""
    if axis is None:
        return _median(g, (out, out), g.reshape(x, (x.size,)), 0)[0]
    middle, place = _stretch(g, out, x, axis, False, ((x.shape or (1,))[axis] - 1) // 2)
    largest, its_place = RULES["max"](g, out, x, axis)
    has_nan = largest.apply("ne", largest)
    return has_nan.where(largest, middle), has_nan.where(its_place, place)


def _running(name: str, g: Graph, out: Tensor, x: Node, axis: int, dtype: Any) -> Node:
    """Each value takes in the one that lies 1, 2, 4, … places before it."""
    x = _moved(g, g.reshape(g.cast(x, out.dtype), x.shape or (1,)), axis, -1)
    size, gap = x.shape[-1], 1
    while gap < size:
        combined = _part(g, x, gap, size - gap).apply(name, _part(g, x, 0, size - gap))
        x = g.scatter(x, g.constant(gap, torch.int64), combined, dense_strides(x.shape))
        gap *= 2
    return g.reshape(_moved(g, x, -1, axis), out.shape)


RULES |= {"cumsum": partial(_running, "add"), "cumprod": partial(_running, "mul")}


@rule("_cdist_forward")
def _distances(g: Graph, out: Tensor, x: Node, y: Node, order: float, mode: Any) -> Node:
    gaps = g.reshape(x, (*x.shape[:-1], 1, x.shape[-1])) - g.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    return RULES["linalg_vector_norm"](g, out, gaps, order, -1)
