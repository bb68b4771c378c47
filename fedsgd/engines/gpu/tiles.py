"""How a tensor's elements lie in a Triton block, and the loops over a tensor that is too large for one.

With one lane, a tile (a, b) is simply the block (a, b). With several it is (a, b/t, lanes, t), for
t threads to a lane. Triton hands out threads from the last axis backwards, so each lane gets its
own neighbouring threads, and the leading axes stay in their registers.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from fedsgd.engines.gpu.arithmetic import fold
from fedsgd.engines.gpu.layout import Team, padded
from fedsgd.engines.gpu.source import Source, Value
from fedsgd.engines.ir import Shape
from fedsgd.engines.places import Place, Position


def block_shape(team: Team, sizes: Shape) -> Shape:
    if team.lanes == 1:
        return sizes
    if not sizes:
        return (team.lanes, 1)
    threads = min(team.threads, sizes[-1])
    return (*sizes[:-1], sizes[-1] // threads, team.lanes, threads)


def count_along(source: Source, shape: Shape, axis: int) -> Value:
    """0, 1, 2, … along one axis of a block."""
    counts = source.at_entry(f"tl.arange(0, {shape[axis]}).to(tl.int64)", torch.int64)
    subscript = ", ".join(":" if place == axis else "None" for place in range(len(shape)))
    own = tuple(size if place == axis else 1 for place, size in enumerate(shape))
    return source.at_entry(f"{counts}[{subscript}]", torch.int64, own)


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
        for dimension in reversed(order):
            self._sizes[dimension] = 1 if dimension in serial else min(padded(shape[dimension]), room)
            room //= self._sizes[dimension]
        self._starts: dict[int, Value] = {}
        self._arrange(order)

    def _arrange(self, order: Sequence[int]) -> None:
        #: The dimensions that are axes of the tile.
        self.axes = [dimension for dimension in order if self._sizes[dimension] > 1]
        self.sizes = tuple(self._sizes[dimension] for dimension in self.axes)
        self.block = block_shape(self.team, self.sizes)
        #: Each axis's own indices.
        self.counts = [self._count(axis) for axis in range(len(self.axes))]

    def _chosen(self, dimensions: Sequence[int] | None) -> Sequence[int]:
        return range(len(self.shape)) if dimensions is None else dimensions

    def _count(self, axis: int) -> Value:
        count = count_along(self.source, self.block, axis)
        if self.team.lanes == 1 or axis < len(self.axes) - 1 or self.block[-1] == 1:
            return count
        thread = count_along(self.source, self.block, len(self.block) - 1)
        shape = (*count.shape[:-1], self.block[-1])
        return self.source.at_entry(f"{count} * {self.block[-1]} + {thread}", torch.int64, shape)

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
        return [
            self.source.apply(
                f"{{}} < {self.shape[d]}", index_of(self.source, self._place(d)), dtype=torch.bool
            )
            for d in self._chosen(dimensions)
            if self.shape[d] % self._sizes[d]
        ]

    def part(self, dimensions: range) -> "Tile":
        """This tile without the dimensions that follow these, which must lie in order."""
        part = copy.copy(self)
        part.shape = self.shape[: len(dimensions)]
        part._arrange(dimensions)
        return part

    def folded(self, name: str, value: Value, dimensions: Collection[int]) -> Value:
        """A block of this tile reduced over some dimensions, as a block of a tile of the others."""
        source, value = self.source, self.source.broadcast(value, self.block)
        gone = [axis for axis, dimension in enumerate(self.axes) if dimension in dimensions]
        loses_last = self.team.lanes > 1 and len(self.axes) - 1 in gone
        for axis in reversed(gone):
            value = fold(source, name, value, axis)
        if not loses_last:
            return value
        value = fold(source, name, value, len(value.shape) - 1)
        if len(value.shape) == 1:
            return source.expanded(value, [True, False])
        *outer, lanes, threads = block_shape(self.team, value.shape[:-1])
        return source.last_two_swapped(source.reshaped(value, (*outer, threads, lanes)))

    def placed(self, value: Value, axes: Sequence[int]) -> Value:
        """A block of another tile, whose axes are these of this one, made to broadcast against it."""
        source, is_own = self.source, [axis in axes for axis in range(len(self.axes))]
        if self.team.lanes == 1:
            return source.expanded(value, is_own)
        if is_own[-1]:
            return source.expanded(value, [*is_own, True, True])
        *outer, last, lanes, threads = value.shape
        value = source.reshaped(source.last_two_swapped(value), (*outer, last * threads, lanes))
        return source.expanded(value, [*is_own, True, False])


def index_of(source: Source, place: Place, start: Value | None = None) -> Value:
    """The place as a number, added to `start` if that is given, which may be a pointer."""
    terms = [
        counter if factor == 1 else source.apply("{} * {}", counter, source.literal(factor, torch.int64))
        for counter, factor in place.counters
    ]
    if place.constant or not (terms or start):
        terms.append(source.literal(place.constant, torch.int64))
    total = start or terms.pop(0)
    for term in terms:
        total = source.apply("{} + {}", total, term, dtype=total.dtype)
    return total
