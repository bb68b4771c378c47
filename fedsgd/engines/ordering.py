"""Rules for the operations that sort, select by rank, or run along an axis.

None has a branch for each value, so all of them vectorise. In every order, NaN is the largest value.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsgd.engines.ir import Graph, Node, dense_strides
from fedsgd.engines.operations import RULES, rule
from fedsgd.engines.refusal import Untraceable

# Up to this many values, comparing each with every other is fastest, unless there are many such rows.
_COUNTED_UP_TO, _MANY_ROWS = 32, 8


def _moved(g: Graph, x: Node, source: int, target: int) -> Node:
    order = list(range(len(x.shape)))
    order.insert(target % len(order), order.pop(source))
    return g.permute(x, order)


def _part(g: Graph, x: Node, start: int, length: int) -> Node:
    """x[..., start : start + length]."""
    return g.view(x, (*x.shape[:-1], length), dense_strides(x.shape), start)


def _entry(g: Graph, numbers: Sequence[int], place: Node) -> Node:
    table = g.add("memory", (), (len(numbers),), torch.int64, torch.tensor(numbers))
    return g.gather(table, place, (), ())


def _is_less(a: Node, b: Node) -> Node:
    return a.apply("lt", b) | (a.apply("eq", a) & b.apply("ne", b))


def _precedes(a: Node, b: Node, is_earlier: Node, descending: bool) -> Node:
    """Ties keep their order."""
    low, high = (b, a) if descending else (a, b)
    return _is_less(low, high) | (is_earlier & _is_less(high, low).apply("xor", True))


def _placed(g: Graph, values: Node, places: Node, size: int) -> Node:
    """Each value at its place along a last axis of this size."""
    shape = (*places.shape[:-1], size)
    room, strides = g.add("undefined", (), shape, values.dtype), (*dense_strides(shape)[:-1], 0)
    return g.scatter(room, places, g.broadcast(values, places.shape), strides)


def _by_counting(g: Graph, x: Node, descending: bool) -> tuple[Node, Node]:
    """A value's place is the number of those that precede it."""
    size = x.shape[-1]
    own, other = g.reshape(x, (*x.shape, 1)), g.reshape(x, (*x.shape[:-1], 1, size))
    precedes = _precedes(other, own, g.iota(size).apply("lt", g.reshape(g.iota(size), (size, 1))), descending)
    ranks = g.reshape(g.reduce("sum", g.cast(precedes, torch.int64), [len(x.shape)]), x.shape)
    return _placed(g, x, ranks, size), _placed(g, g.iota(size), ranks, size)


def _exchanges(size: int) -> list[tuple[int, int, int]]:
    """Batcher's merge exchange. At a stage (bit, wanted, gap), i meets i + gap if i & bit is wanted."""
    powers = [2**k for k in reversed(range((size - 1).bit_length()))]
    return [
        stage
        for bit in powers
        for stage in [(bit, 0, bit), *((bit, bit, larger - bit) for larger in powers if larger > bit)]
    ]


def _by_network(g: Graph, x: Node, descending: bool) -> tuple[Node, Node]:
    """The sorted axis goes first, so that each exchange is one of whole rows."""
    x = _moved(g, x, -1, 0)
    size, stages = x.shape[0], _exchanges(x.shape[0])
    own = g.reshape(g.iota(size), (size, *(1,) * (len(x.shape) - 1)))

    def exchange(turn: Node, *arrays: Node) -> list[Node]:
        bit, wanted, gap = (_entry(g, numbers, turn) for numbers in zip(*stages, strict=True))
        is_first = (own & bit).apply("eq", wanted) & (own + gap).apply("lt", size)
        is_second = ((own - gap) & bit).apply("eq", wanted) & own.apply("ge", gap)
        offsets = is_first.where(own + gap, is_second.where(own - gap, own)) * (x.size // size)
        others = [g.gather(one, offsets, x.shape, (0, *dense_strides(x.shape)[1:])) for one in arrays]
        is_earlier = arrays[1].apply("lt", others[1]) if len(arrays) > 1 else is_first
        is_swapped = _precedes(arrays[0], others[0], is_earlier, descending).apply("xor", is_first)
        return [is_swapped.where(other, one) for one, other in zip(arrays, others, strict=True)]

    # Most callers want only the values, and then the second network is dropped.
    count = g.constant(len(stages), torch.int64)
    values, places = (
        g.loop(count, [x], exchange)[0],
        g.loop(count, [x, g.broadcast(own, x.shape)], exchange)[1],
    )
    return _moved(g, values, 0, -1), _moved(g, places, 0, -1)


def _sorted(g: Graph, x: Node, descending: bool) -> tuple[Node, Node]:
    """Along the last axis: the values, and where each came from."""
    is_short = x.shape[-1] == 1 or (x.shape[-1] <= _COUNTED_UP_TO and x.size < _MANY_ROWS * x.shape[-1])
    return (_by_counting if is_short else _by_network)(g, x, descending)


def _count(g: Graph, marks: Node) -> Node:
    return g.reduce("sum", g.cast(marks, torch.int64), [len(marks.shape) - 1])


def _kth_smallest(g: Graph, x: Node, k: int) -> Node:
    """Along the last axis, which keeps one entry. It halves the range of the values that are left."""
    size, last = x.shape[-1], [len(x.shape) - 1]
    if size <= _COUNTED_UP_TO or not x.dtype.is_floating_point:
        return _part(g, _sorted(g, x, descending=False)[0], k - 1, 1)
    is_number, most = x.apply("eq", x), torch.finfo(x.dtype).max
    numbers = is_number.where(x, torch.inf)

    def halve(_: Node, low: Node, high: Node) -> list[Node]:
        middle = (low * 0.5 + high.apply("min", most) * 0.5).apply("max", low)
        is_below = numbers.apply("le", middle.apply("lt", high).where(middle, low))
        is_enough = _count(g, is_below).apply("ge", k)
        below = g.reduce("max", is_below.where(numbers, -torch.inf), last)
        above = g.reduce("min", is_below.where(g.constant(torch.inf, x.dtype), numbers), last)
        return [is_enough.where(low, above), is_enough.where(below, high)]

    def go_on(turn: Node, low: Node, high: Node) -> list[Node]:
        """A turn rules out at least one value, and about log₂ size turns are usual."""
        is_open = g.reshape(g.reduce("max", low.apply("lt", high), range(len(x.shape))), ())
        turns = _entry(g, (size.bit_length(), 2, 2, 4, 8, 32, size), turn)
        return g.loop(is_open.where(turns, 0), [low, high], halve)

    found, _ = g.loop(g.constant(7, torch.int64), [g.reduce(x, numbers, last) for x in ("min", "max")], go_on)
    return _count(g, is_number).apply("ge", k).where(found, torch.nan)


def _is_same(a: Node, b: Node) -> Node:
    return a.apply("eq", b) | (a.apply("ne", a) & b.apply("ne", b))


def _last(g: Graph, x: Node, axis: int) -> Node:
    return _moved(g, g.reshape(x, x.shape or (1,)), axis, -1)


def _back(g: Graph, out: Any, nodes: Sequence[Node], axis: int) -> list[Node]:
    return [g.reshape(_moved(g, node, -1, axis), out[0].shape) for node in nodes]


@rule("sort")
def _sort(g: Graph, out: Any, x: Node, *options: Any) -> list[Node]:
    axis, descending = options[-2:]
    return _back(g, out, _sorted(g, _last(g, x, axis), descending), axis)


@rule("topk")
def _topk(g: Graph, out: Any, x: Node, k: int, axis: int, largest: bool, is_sorted: bool) -> list[Node]:
    if not is_sorted:
        raise Untraceable("it leaves the order of topk open, with sorted=False")
    x = _last(g, x, axis)
    if (size := x.shape[-1]) <= max(_COUNTED_UP_TO, 2 * k):
        return _back(g, out, [_part(g, node, 0, k) for node in _sorted(g, x, largest)], axis)
    edge = _kth_smallest(g, x, size + 1 - k if largest else k)
    is_inside, is_edge = _is_less(edge, x) if largest else _is_less(x, edge), _is_same(x, edge)
    inside, edges = (_running_total(g, "add", g.cast(marks, torch.int64)) for marks in (is_inside, is_edge))
    # Those beyond the k-th all land in one more place, which is then cut off.
    places = is_inside.where(inside - 1, is_edge.where(_count(g, is_inside) + edges - 1, k)).apply("min", k)
    chosen, origins = (_part(g, _placed(g, one, places, k + 1), 0, k) for one in (x, g.iota(size)))
    values, order = _sorted(g, chosen, largest)
    return _back(g, out, [values, RULES["gather"](g, out, origins, len(x.shape) - 1, order)], axis)


@rule("kthvalue")
def _kth(g: Graph, out: Any, x: Node, k: int, axis: int, keepdim: bool = False) -> list[Node]:
    value = _kth_smallest(g, x := _last(g, x, axis), k)
    first = g.reduce("min", _is_same(x, value).where(g.iota(x.shape[-1]), x.shape[-1]), [len(x.shape) - 1])
    return _back(g, out, [value, first], axis)


@rule("median")
def _median(g: Graph, out: Any, x: Node, axis: int | None = None, keepdim: bool = False) -> Any:
    """As in torch, it is the lower of two middle values, and NaN if there is any."""
    if axis is None:
        return _median(g, (out, out), g.reshape(x, (x.size,)), 0)[0]
    middle, place = _kth(g, out, x, ((x.shape or (1,))[axis] + 1) // 2, axis)
    largest, its_place = RULES["max"](g, out, x, axis)
    has_nan = largest.apply("ne", largest)
    return has_nan.where(largest, middle), has_nan.where(its_place, place)


def _running_total(g: Graph, name: str, x: Node) -> Node:
    """Along the last axis, each value takes in the one that lies 1, 2, 4, … places before it."""
    size, gap = x.shape[-1], 1
    while gap < size:
        combined = _part(g, x, gap, size - gap).apply(name, _part(g, x, 0, size - gap))
        x = g.scatter(x, g.constant(gap, torch.int64), combined, dense_strides(x.shape))
        gap *= 2
    return x


def _running(name: str, g: Graph, out: Tensor, x: Node, axis: int, dtype: Any) -> Node:
    return _back(g, [out], [_running_total(g, name, _last(g, g.cast(x, out.dtype), axis))], axis)[0]


RULES |= {"cumsum": partial(_running, "add"), "cumprod": partial(_running, "mul")}


@rule("_cdist_forward")
def _distances(g: Graph, out: Tensor, x: Node, y: Node, order: float, mode: Any) -> Node:
    gaps = g.reshape(x, (*x.shape[:-1], 1, x.shape[-1])) - g.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    return RULES["linalg_vector_norm"](g, out, gaps, order, -1)
