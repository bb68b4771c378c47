"""How a tensor's elements lie in a Triton block, and the loops over a tensor that is too large for one.

With one lane, a tile (a, b) is simply the block (a, b). With several it is (1, …, a, b/t, lanes, t),
for t threads to a lane. Triton hands out threads from the last axis backwards, so each lane gets
its own neighbouring threads, and the leading axes stay in their registers. All blocks of lanes,
scalars too, have the same rank and the same last two axes. They thus share one layout, and Triton
never has to move values between threads.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from fedsgd.engines.gpu.arithmetic import fold, only_one
from fedsgd.engines.gpu.layout import Team, padded
from fedsgd.engines.gpu.source import Source, Value
from fedsgd.engines.ir import Shape
from fedsgd.engines.places import Place, Position


def block_shape(source: Source, team: Team, sizes: Shape) -> Shape:
    if team.lanes == 1:
        return sizes
    *outer, last = (1,) * (source.rank - len(sizes)) + sizes
    return (*outer, -(-last // team.threads), team.lanes, team.threads)


def count_along(source: Source, team: Team, block: Shape, axis: int) -> Value:
    """0, 1, 2, … along one axis of a block."""
    axis %= len(block)
    spanned = {axis} if team.lanes == 1 else {axis, len(block) - 2, len(block) - 1}
    shape = tuple(size if place in spanned else 1 for place, size in enumerate(block))
    size, step = torch.Size(shape).numel(), torch.Size(shape[axis + 1 :]).numel()
    if team.lanes == 1:
        subscript = ", ".join(":" if place == axis else "None" for place in range(len(block)))
        text = f"tl.arange(0, {size})[{subscript}]"
    else:
        text = f"(tl.reshape(tl.arange(0, {size}), {list(shape)}) // {step} % {block[axis]})"
    return source.at_entry(f"{text}.to(tl.int64)", torch.int64, shape)


def index_of(source: Source, place: Place, start: Value | None = None) -> Value:
    """The place as a number, added to `start` if that is given, which may be a pointer."""
    constant = place.constant + sum(int(x.literal) * factor for x, factor in place.counters if x.literal)
    terms = [
        counter if factor == 1 else source.apply("{} * {}", counter, source.literal(factor, torch.int64))
        for counter, factor in place.counters
        if counter.literal is None
    ]
    if constant or not (terms or start):
        terms.append(source.literal(constant, torch.int64))
    total = start or terms.pop(0)
    for term in terms:
        total = source.apply("{} + {}", total, term, dtype=total.dtype)
    return total


class Tile:
    """The part of a tensor that a team handles at a time.

    `order` lists the tensor's dimensions as they lie in the block, and the `serial` ones are taken
    one index at a time, in order.
    """

    def __init__(
        self,
        source: Source,
        team: Team,
        shape: Shape,
        order: Sequence[int] | None = None,
        serial: Collection[int] = (),
    ) -> None:
        self.source, self.team, self.shape, self._serial = source, team, shape, serial
        self._sizes, room = [1] * len(shape), team.capacity
        order = range(len(shape)) if order is None else order
        least = team.threads if team.lanes > 1 else 1  # The last axis takes all of a lane's threads.
        for dimension in reversed(order):
            if dimension not in serial and shape[dimension] > 1:
                self._sizes[dimension] = min(padded(shape[dimension]), room)
                room, least = max(1, room // max(least, self._sizes[dimension])), 1
        self._starts: dict[int, Value] = {}
        self._arrange(order)

    def _arrange(self, order: Sequence[int]) -> None:
        #: The dimensions that are axes of the tile.
        self.axes = [dimension for dimension in order if self._sizes[dimension] > 1]
        self.sizes = tuple(self._sizes[dimension] for dimension in self.axes)
        self.block = block_shape(self.source, self.team, self.sizes)
        #: Each axis's own indices.
        self.counts = [self._count(axis) for axis in range(len(self.axes))]

    def _in_block(self, axis: int) -> int:
        return axis if self.team.lanes == 1 else axis + self.source.rank - len(self.axes)

    def _count(self, axis: int) -> Value:
        count = count_along(self.source, self.team, self.block, self._in_block(axis))
        if self.team.lanes == 1 or axis < len(self.axes) - 1:
            return count
        thread = count_along(self.source, self.team, self.block, -1)
        return self.source.at_entry(f"{count} * {self.team.threads} + {thread}", torch.int64, count.shape)

    def _chosen(self, dimensions: Sequence[int] | None) -> Sequence[int]:
        return range(len(self.shape)) if dimensions is None else dimensions

    def covers(self, dimensions: Sequence[int] | None = None) -> bool:
        """Whether one tile holds these dimensions whole, by default all."""
        return all(self._sizes[dimension] >= self.shape[dimension] for dimension in self._chosen(dimensions))

    @contextmanager
    def loops(self, dimensions: Sequence[int] | None = None) -> Iterator[None]:
        """Opens a loop over each of these dimensions that takes several tiles."""
        with ExitStack() as stack:
            for dimension in self._chosen(dimensions):
                if not self.covers([dimension]):
                    count = self.source.literal(
                        -(-self.shape[dimension] // self._sizes[dimension]), torch.int64
                    )
                    loop = self.source.counting(count, disjoint=dimension not in self._serial)
                    self._starts[dimension] = stack.enter_context(loop)
            yield

    def _place(self, dimension: int) -> Place:
        counters = [(self._starts[dimension], self._sizes[dimension])] if dimension in self._starts else []
        if dimension in self.axes:
            counters.append((self.counts[self.axes.index(dimension)], 1))
        return Place(counters=tuple(counters))

    @property
    def position(self) -> Position:
        return tuple(map(self._place, range(len(self.shape))))

    def bounds(self, dimensions: Sequence[int] | None = None) -> list[Value]:
        """The conditions that tell elements from padding along these dimensions, by default all."""
        limits = []
        for dimension in self._chosen(dimensions):
            if self.shape[dimension] % self._sizes[dimension]:
                limits.append((index_of(self.source, self._place(dimension)), self.shape[dimension]))
            if self.team.lanes > 1 and [dimension] == self.axes[-1:] and self.sizes[-1] < self.team.threads:
                limits.append((self.counts[-1], self.sizes[-1]))
        return [self.source.apply(f"{{}} < {limit}", index, dtype=torch.bool) for index, limit in limits]

    def part(self, dimensions: range) -> Tile:
        """This tile without the dimensions that follow these, which must lie in order."""
        part = copy.copy(self)
        part.shape = self.shape[: len(dimensions)]
        part._arrange(dimensions)
        return part

    def folded(self, name: str, value: Value, dimensions: Collection[int]) -> Value:
        """A block of this tile reduced over some dimensions, as a block of a tile of the others."""
        source, team, value = self.source, self.team, self.source.broadcast(value, self.block)
        gone = [axis for axis, dimension in enumerate(self.axes) if dimension in dimensions]
        for axis in reversed(gone):
            value = fold(source, name, value, self._in_block(axis), keep=team.lanes > 1)
        if team.lanes == 1:
            return value
        left = tuple(size for axis, size in enumerate(self.sizes) if axis not in gone)
        if len(self.axes) - 1 in gone:
            value = source.broadcast(fold(source, name, value, -1, keep=True), value.shape)
            if left:  # Every thread has all of the axis that is now the last, and keeps its own part.
                shape, is_own = self._across_threads(left)
                value = only_one(source, source.reshaped(value, shape), is_own, self._sum(-3))
        return source.reshaped(value, block_shape(source, team, left))

    def placed(self, value: Value, axes: Sequence[int]) -> Value:
        """A block of another tile, whose axes are these of this one, made to broadcast against it."""
        source, team = self.source, self.team
        if team.lanes == 1:
            return source.expanded(value, [axis in axes for axis in range(len(self.axes))])
        if axes[-1] != len(self.axes) - 1:  # Every thread needs all of the axis that was the last.
            shape, is_own = self._across_threads(tuple(self.sizes[axis] for axis in axes))
            value = source.reshaped(value, (*shape[:-3], 1, *shape[-2:]))
            value = source.broadcast(only_one(source, value, is_own, self._sum(-1)), shape)
        sizes = tuple(size if axis in axes else 1 for axis, size in enumerate(self.sizes))
        return source.reshaped(value, block_shape(source, team, sizes))

    def _sum(self, axis: int) -> Callable[[Value], Value]:
        return partial(fold, self.source, "sum", axis=axis, keep=True)

    def _across_threads(self, sizes: Shape) -> tuple[Shape, Value]:
        """A block that gives each thread all of the last axis, and where the thread's own part lies in it."""
        source, team = self.source, self.team
        width = min(sizes[-1], team.threads)
        shape = (
            *block_shape(source, team, (*sizes[:-1], sizes[-1] // width, 1))[:-3],
            width,
            *self.block[-2:],
        )
        counts = (count_along(source, team, shape, axis) for axis in (-3, -1))
        return shape, source.apply("{} == {}", *counts, dtype=torch.bool)
