"""Loops over the elements of a tensor, with one axis taken a vector at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fedsgd.engines.cpu.builder import Builder, Value
from fedsgd.engines.places import Place, Position

_GROUP = 4  # Vectors handled side by side, so that their sums do not wait for each other.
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


def _split(size: int, width: int) -> tuple[int, list[int]]:
    """How many turns a loop over whole groups takes, and the lanes of each vector left over."""
    turns = size // (_GROUP * width) if size >= 2 * _GROUP * width else 0
    whole, last = divmod(size - turns * _GROUP * width, width)
    return turns, [width] * whole + [last] * (last > 0)


def vector_kinds(size: int, width: int) -> list[tuple[int, int]]:
    """Every (number within its group, lanes) that `vector_groups` will yield."""
    turns, rest = _split(size, width)
    kinds = [(slot, width) for slot in range(_GROUP) if turns]
    return list(dict.fromkeys(kinds + [(place % _GROUP, lanes) for place, lanes in enumerate(rest)]))


def vector_groups(
    builder: Builder, shape: Sequence[int], axis: int | None, width: int
) -> Iterator[list[tuple[Position, int]]]:
    """Covers `shape` with groups of (position, lanes), where the lanes run along `axis`."""
    if axis is None:
        yield from ([(position, 1)] for position in positions(builder, shape))
        return
    turns, rest = _split(shape[axis], width)
    for outer in positions(builder, [*shape[:axis], *shape[axis + 1 :]]):

        def at(start: int, *counters: tuple[Value, int], outer: Position = outer) -> Position:
            return (*outer[:axis], Place(start, 1, counters), *outer[axis:])

        if turns:
            with builder.counting(turns) as counter:
                yield [(at(slot * width, (counter, _GROUP * width)), width) for slot in range(_GROUP)]
        vectors = [(at((turns * _GROUP + place) * width), lanes) for place, lanes in enumerate(rest)]
        yield from (vectors[start : start + _GROUP] for start in range(0, len(vectors), _GROUP))
