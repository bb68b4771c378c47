"""Loops over the elements of a tensor, with one axis taken a vector at a time."""

import itertools
from collections.abc import Iterator, Sequence

from fedsgd.engines.cpu.builder import Builder, Value
from fedsgd.engines.places import Place, Position

GROUP = 4  # Vectors handled side by side, so that their sums do not wait for each other.
_UNROLLED_UP_TO = 3


def first_lane(builder: Builder, place: Place) -> Value:
    """The index in the first lane."""
    total = builder.literal(place.constant, "i64")
    for counter, factor in place.counters:
        total = counter * factor + total
    return total


def positions(builder: Builder, shape: Sequence[int]) -> Iterator[Position]:
    """Opens a nest of loops, and yields wherever the caller should write its body."""
    if not shape:
        yield ()
    elif shape[0] <= (_UNROLLED_UP_TO if len(shape) == 1 else 1):
        for index in range(shape[0]):
            yield from ((Place(index), *rest) for rest in positions(builder, shape[1:]))
    else:
        with builder.counting(shape[0]) as counter:
            yield from ((Place(0, 0, ((counter, 1),)), *rest) for rest in positions(builder, shape[1:]))


def _stretches(builder: Builder, size: int, most: int) -> Iterator[list[Place]]:
    """Covers an axis with about equal stretches of at most so many places."""
    length = -(-size // -(-size // most))
    if size > length:
        with builder.counting(size // length) as counter:
            yield [Place(place, 0, ((counter, length),)) for place in range(length)]
    if left := size % length if size > length else size:
        yield [Place(place) for place in range(size - left, size)]


def tiles(builder: Builder, shape: Sequence[int], sides: Sequence[int]) -> Iterator[list[Position]]:
    """Covers `shape` with blocks that have at most these sides."""
    if not shape:
        yield [()]
        return
    for places in _stretches(builder, shape[0], sides[0]):
        for inner in tiles(builder, shape[1:], sides[1:]):
            yield [(place, *rest) for place, rest in itertools.product(places, inner)]


def _split(size: int, width: int, group: int) -> tuple[int, list[int]]:
    """How many turns a loop over whole groups takes, and the lanes of each vector left over."""
    turns = size // (group * width) if size >= 2 * group * width else 0
    whole, last = divmod(size - turns * group * width, width)
    return turns, [width] * whole + [last] * (last > 0)


def vector_kinds(size: int, width: int, group: int) -> list[tuple[int, int]]:
    """Every (number within its group, lanes) that `vector_groups` will yield."""
    turns, rest = _split(size, width, group)
    kinds = [(slot, width) for slot in range(group) if turns]
    return list(dict.fromkeys(kinds + [(place % group, lanes) for place, lanes in enumerate(rest)]))


def vector_groups(
    builder: Builder, shape: Sequence[int], axis: int | None, width: int, group: int = GROUP
) -> Iterator[list[tuple[Position, int]]]:
    """Covers `shape` with groups of (position, lanes), where the lanes run along `axis`."""
    if axis is None:
        yield from ([(position, 1)] for position in positions(builder, shape))
        return
    turns, rest = _split(shape[axis], width, group)
    for outer in positions(builder, [*shape[:axis], *shape[axis + 1 :]]):

        def at(start: int, *counters: tuple[Value, int], outer: Position = outer) -> Position:
            return (*outer[:axis], Place(start, 1, counters), *outer[axis:])

        if turns:
            with builder.counting(turns) as counter:
                yield [(at(slot * width, (counter, group * width)), width) for slot in range(group)]
        vectors = [(at((turns * group + place) * width), lanes) for place, lanes in enumerate(rest)]
        yield from (vectors[start : start + group] for start in range(0, len(vectors), group))
