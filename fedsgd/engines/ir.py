"""The traced step: a small, pure language of tensors with static shapes, for any back end.

| op | args | detail | value |
|---|---|---|---|
| constant | | number | a scalar |
| memory | | tensor | flat contents that do not change during a call |
| run | | | the number of the run |
| iota | | | 0, 1, 2, … |
| undefined | | | room for `scatter` to fill |
| view | base | strides, offset | base.flat[offset + strides·i] |
| gather | base, offsets | strides | base.flat[offsets[i] + strides·i] |
| scatter | base, offsets, values | strides, add | base, with values[i] put or added at those places |
| pointwise | operands | name, … | one operation on operands of equal shape |
| reduce | operand | name | sum, prod, max or min over the trailing dimensions |
| call | operands | call | a whole ATen operation, which only the batched engine records |
| check | operands | call | one that gives nothing, and may raise |
| output | call | place | one of the tensors that it gives |
| read, write | row[, value] | column | ordered effects on a table |
| loop | count, starts | region | carries that the region's `yields` replace each turn |
| each | count | region | independent turns, whose `emit`s are stacked or summed |
| index, carry | | place | a region's parameters |
| emit | value | place, summed | one turn's share of a result of `each` |
| result | loop or each | place | one of its outputs |
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# The pointwise operation that each reduction repeats.
COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_ORDERED = frozenset({"read", "write", "loop", "each", "index", "carry", "emit", "result"})


@dataclass(eq=False, repr=False)
class Node:
    graph: Graph
    region: Region
    op: str
    args: tuple[Node, ...]
    shape: Shape
    dtype: torch.dtype
    detail: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def apply(self, name: str, *others: Node | float) -> Node:
        """A pointwise operation with other operands, which take this one's dtype."""
        return self.graph.pointwise(name, *(self.graph.cast(x, self.dtype) for x in (self, *others)))

    def __add__(self, other: Node | float) -> Node:
        return self.apply("add", other)

    def __sub__(self, other: Node | float) -> Node:
        return self.apply("sub", other)

    def __mul__(self, other: Node | float) -> Node:
        return self.apply("mul", other)

    def __truediv__(self, other: Node | float) -> Node:
        return self.apply("div", other)

    def __and__(self, other: Node | float) -> Node:
        return self.apply("and", other)

    def __or__(self, other: Node | float) -> Node:
        return self.apply("or", other)

    def __xor__(self, other: Node | float) -> Node:
        return self.apply("xor", other)

    def __rshift__(self, other: Node | float) -> Node:
        return self.apply("shift_right", other)

    def where(self, then: Node, otherwise: Node | float) -> Node:
        return self.graph.pointwise("where", self, then, self.graph.cast(otherwise, then.dtype))

    def require(self, condition: Node, message: str) -> Node:
        """This value, but the kernel stops with `message` where the condition is false."""
        return self.graph.pointwise("require", self, condition, extra=(message,))


@dataclass(eq=False, repr=False)
class Region:
    """A straight-line body. Its nodes may use the nodes of the regions around it."""

    parent: Region | None = None
    owner: Node | None = None
    nodes: list[Node] = field(default_factory=list)
    carries: list[Node] = field(default_factory=list)
    yields: list[Node] = field(default_factory=list)
    known: dict[Any, Node] = field(default_factory=dict)

    def outwards(self) -> Iterator[Region]:
        region: Region | None = self
        while region:
            yield region
            region = region.parent

    def walk(self) -> Iterator[Node]:
        """All nodes in program order, each body before the loop that owns it."""
        for node in self.nodes:
            if node.op in ("loop", "each"):
                yield from node.detail.walk()
            yield node


class NonZeros(NamedTuple):
    """Row i of a matrix holds `numbers` at `columns`, from place starts[i] to ends[i] of both."""

    starts: Node
    ends: Node
    columns: torch.Tensor
    numbers: torch.Tensor


def dense_strides(shape: Sequence[int]) -> Shape:
    """Row-major strides, with 0 where a dimension has one element."""
    return _dense_strides(tuple(shape))


@lru_cache(maxsize=4096)  # Tracing asks for the same few all the time.
def _dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * (size != 1) for axis, size in enumerate(shape))


def is_assertion(node: Node) -> bool:
    """Whether it requires a condition of itself. That is evaluated though nothing uses its value."""
    return node.op == "pointwise" and node.detail[0] == "require" and node.args[0] is node.args[1]


def is_reshape(node: Node) -> bool:
    return (
        node.op == "view" and node.size == node.args[0].size and node.detail == (dense_strides(node.shape), 0)
    )


def unshaped(node: Node) -> Node:
    """The node that holds the same elements in the same order."""
    return node.args[0] if is_reshape(node) else node


def viewed(node: Node) -> Node:
    """The node whose elements this one shows."""
    return viewed(node.args[0]) if node.op == "view" else node


def addressing(node: Node) -> tuple[Node, Shape, int]:
    """Base, strides and offset, by which a view can be read without being copied."""
    if node.op == "view":
        return node.args[0], node.detail[0], node.detail[1]
    return node, dense_strides(node.shape), 0


def is_repeated(node: Node) -> bool:
    """Whether it lies in a true loop, and not only in conditionals."""
    return any(outer.owner and outer.owner.args[0].dtype != torch.bool for outer in node.region.outwards())


def result_of(emit: Node) -> Node:
    owner = emit.region.owner
    assert owner is not None
    return next(
        x for x in owner.region.nodes if x.op == "result" and (x.args[0], x.detail) == (owner, emit.detail[0])
    )


def neutral_element(reduction: str, dtype: torch.dtype) -> float:
    if reduction in ("sum", "prod"):
        return 1 if reduction == "prod" else -0.0  # Adding -0.0, unlike 0.0, can be optimised away.
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return math.inf if reduction == "min" else -math.inf
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min


@lru_cache(maxsize=4096)
def coordinates(base: Shape, shape: Shape, strides: Shape, offset: int) -> tuple[Shape, ...] | None:
    """A view's offset and strides as indices of its base, or None if a step can cross a dimension."""
    places = dense_strides(base)

    def digits(flat: int) -> Shape:
        return tuple(flat // place % size if place else 0 for place, size in zip(places, base, strict=True))

    start, steps = digits(offset), [digits(stride) for stride in strides]
    for axis, limit in enumerate(base):
        if (
            start[axis] + sum((size - 1) * step[axis] for size, step in zip(shape, steps, strict=True))
            >= limit
        ):
            return None
    return start, *steps


def _dot(left: Shape, right: Shape) -> int:
    return sum(a * b for a, b in zip(left, right, strict=True))


def is_constant(node: Node, value: float) -> bool:
    base = node.args[0] if node.op == "view" else node
    return base.op == "constant" and base.detail == value


class Graph:
    """Builds nodes in program order, and shares equal pure ones."""

    def __init__(self) -> None:
        self.root = self.region = Region()
        #: What is known of the matrices that were filled from sparse rows. A back end may ignore it.
        self.non_zeros: dict[Node, NonZeros] = {}

    @contextmanager
    def nested(self) -> Iterator[Region]:
        outer = self.region
        self.region = Region(outer)
        try:
            yield self.region
        finally:
            self.region = outer

    def add(
        self,
        op: str,
        args: Sequence[Node],
        shape: Shape,
        dtype: torch.dtype,
        detail: Any = None,
        use: Any = None,
    ) -> Node:
        # repr keeps 0.0 and -0.0 apart.
        identity = repr(detail) if op == "constant" else id(detail) if op == "memory" else detail
        key = (op, tuple(args), shape, dtype, identity, use)
        if op not in _ORDERED:
            for region in self.region.outwards():
                if key in region.known:
                    return region.known[key]
        node = Node(self, self.region, op, tuple(args), shape, dtype, detail)
        self.region.nodes.append(node)
        self.region.known[key] = node
        if op in ("loop", "each"):
            detail.owner = node
        return node

    def constant(self, value: float, dtype: torch.dtype) -> Node:
        kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
        return self.add("constant", (), (), dtype, kind(value))

    def zeros(self, size: int, dtype: torch.dtype) -> Node:
        return self.broadcast(self.constant(0, dtype), (size,))

    def iota(self, size: int) -> Node:
        return self.add("iota", (), (size,), torch.int64)

    def cast(self, value: Node | float, dtype: torch.dtype) -> Node:
        if not isinstance(value, Node):
            return self.constant(value, dtype)
        if value.dtype == dtype:
            return value
        if value.op == "view" and value.size > value.args[0].size:  # Convert before repeating.
            return self.view(self.cast(value.args[0], dtype), value.shape, *value.detail)
        return self.pointwise("cast", value, dtype=dtype)

    def view(self, base: Node, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Node:
        shape = tuple(shape)
        if not (shape or base.shape or base.op == "view"):  # Most of a trace is scalars.
            return base
        strides = tuple(stride * (size != 1) for size, stride in zip(shape, strides, strict=True))
        if is_reshape(base):
            base = base.args[0]
        if base.op == "view" and (places := coordinates(base.shape, shape, strides, offset)):
            inner_strides, inner_offset = base.detail
            start, *steps = (_dot(place, inner_strides) for place in places)
            return self.view(base.args[0], shape, steps, inner_offset + start)
        if (shape, strides, offset) == (base.shape, dense_strides(base.shape), 0):
            return base
        return self.add("view", (base,), shape, base.dtype, (strides, offset))

    def reshape(self, node: Node, shape: Sequence[int]) -> Node:
        return self.view(node, shape, dense_strides(shape))

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        strides = dense_strides(node.shape)
        return self.view(node, [node.shape[axis] for axis in order], [strides[axis] for axis in order])

    def broadcast(self, node: Node, shape: Sequence[int]) -> Node:
        return self.view(node, shape, (0,) * (len(shape) - len(node.shape)) + dense_strides(node.shape))

    def _own_constant(self, operand: Node, name: str, operands: Sequence[Node]) -> Node:
        """A real constant gets a node for each use, so that settings that are equal by chance stay two."""
        if operand.op != "constant" or not operand.dtype.is_floating_point:
            return operand
        use = name, *(other for other in operands if other.op != "constant")
        return self.add("constant", (), (), operand.dtype, operand.detail, use)

    def pointwise(
        self, name: str, *operands: Node, dtype: torch.dtype | None = None, extra: tuple[str, ...] = ()
    ) -> Node:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(name)
        if neutral is not None and is_constant(operands[1], neutral):
            return self.broadcast(operands[0], shape)
        if name in ("add", "mul") and neutral is not None and is_constant(operands[0], neutral):
            return self.broadcast(operands[1], shape)
        operands = tuple(self._own_constant(operand, name, operands) for operand in operands)
        dtype = dtype or (torch.bool if name in COMPARISONS else operands[name == "where"].dtype)
        if not shape:
            return self.add("pointwise", [self.reshape(x, ()) for x in operands], (), dtype, (name, *extra))
        # Compute only along the dimensions where an operand varies, and repeat the result.
        operands = tuple(self.broadcast(operand, shape) for operand in operands)
        strides = [x.detail[0] if x.op == "view" else dense_strides(shape) for x in operands]
        varying = [size if any(row[axis] for row in strides) else 1 for axis, size in enumerate(shape)]
        kept = [axis for axis, size in enumerate(varying) if size != 1]
        core, places = tuple(shape[axis] for axis in kept), dense_strides(shape)
        args = [self.view(operand, core, [places[axis] for axis in kept]) for operand in operands]
        return self.view(
            self.add("pointwise", args, core, dtype, (name, *extra)), shape, dense_strides(varying)
        )

    def reduce(self, name: str, node: Node, axes: Sequence[int]) -> Node:
        """Reduce over `axes`, which stay as dimensions of one element."""
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(node.shape))
        kept = [axis for axis, size in enumerate(shape) if size != 1]
        gone = [axis for axis in sorted(axes) if node.shape[axis] != 1]
        if not gone:
            return node
        strides = dense_strides(node.shape)
        operand = self.view(node, [node.shape[a] for a in kept + gone], [strides[a] for a in kept + gone])
        return self.reshape(
            self.add("reduce", (operand,), operand.shape[: len(kept)], node.dtype, name), shape
        )

    def gather(self, base: Node, offsets: Node, shape: Sequence[int], strides: Sequence[int]) -> Node:
        if base.op == "constant":
            return self.broadcast(base, shape)
        kept = [axis for axis, size in enumerate(shape) if size != 1]
        core = tuple(shape[axis] for axis in kept)
        args = unshaped(base), self.reshape(self.broadcast(offsets, shape), core)
        return self.reshape(
            self.add("gather", args, core, base.dtype, tuple(strides[a] for a in kept)), shape
        )

    def scatter(
        self, base: Node, offsets: Node, values: Node, strides: Sequence[int], add: bool = False
    ) -> Node:
        args = base, self.broadcast(offsets, values.shape), self.cast(values, base.dtype)
        return self.add("scatter", args, base.shape, base.dtype, (tuple(strides), add))

    def joined(self, pieces: Sequence[Node], axis: int = 0) -> Node:
        shape, start = list(pieces[0].shape), 0
        shape[axis] = sum(piece.shape[axis] for piece in pieces)
        whole, strides = self.add("undefined", (), tuple(shape), pieces[0].dtype), dense_strides(shape)
        for piece in pieces:
            whole = self.scatter(whole, self.constant(start * strides[axis], torch.int64), piece, strides)
            start += piece.shape[axis]
        return whole

    def loop(self, count: Node, starts: Sequence[Node], body: Callable[..., Iterable[Node]]) -> list[Node]:
        """The carries after `count` turns of `carries = body(index, *carries)`."""
        with self.nested() as region:
            region.carries = [self.add("carry", (), x.shape, x.dtype, i) for i, x in enumerate(starts)]
            ends = body(self.add("index", (), (), torch.int64), *region.carries)
            region.yields = [self._stored(*pair) for pair in zip(region.carries, ends, strict=True)]
        owner = self.add("loop", (count, *starts), (), torch.bool, region)
        return [self.add("result", (owner,), x.shape, x.dtype, i) for i, x in enumerate(starts)]

    def _stored(self, carry: Node, value: Node) -> Node:
        """What a loop's body yields for this carry, such that a back end can write it over the old value."""
        new = unshaped(value)
        is_stored = new is carry or (
            new.region is self.region and new.op in ("pointwise", "scatter", "result")
        )
        return new if is_stored else self.add("pointwise", (new,), new.shape, new.dtype, ("cast",))

    def checked_index(self, index: Node, size: int, wrap: bool = False) -> Node:
        """An int64 index that is certain to lie in 0 … size − 1. With `wrap`, -1 is the last."""
        index = self.cast(index, torch.int64)
        if index.op == "constant" and 0 <= index.detail < size:
            return index
        if wrap:
            index = index.apply("lt", 0).where(index + size, index)
        inside = index.apply("ge", 0) & index.apply("lt", size)
        return index.require(inside, f"an index is out of range for a dimension of size {size}")


@lru_cache(maxsize=4096)
def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)))
