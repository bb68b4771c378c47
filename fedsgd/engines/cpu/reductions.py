"""Writes the loops of a reduction, of which a matrix product is the one that matters most."""

from collections.abc import Sequence

from fedsgd.engines.cpu.arithmetic import compute
from fedsgd.engines.cpu.builder import TYPES, Value
from fedsgd.engines.cpu.expressions import Frame, Lanes, swept_shape, unstored_parts
from fedsgd.engines.cpu.sweeps import GROUP, positions, tiles, vector_groups, vector_kinds
from fedsgd.engines.ir import COMBINERS, Node, dense_strides, neutral_element
from fedsgd.engines.places import Position, combine
from fedsgd.engines.plan import Plan

# A tile repeats the code of its terms, which pays only if they are many and simple.
_FEWEST_TILED_TERMS, _MOST_TILED_OPERATIONS = 128, 1
_LONG_SUM = 32  # Vectors.


def _operations(plan: Plan, node: Node) -> int:
    """How many it takes to get one element from stored values."""
    return sum(part.op == "pointwise" for part in unstored_parts(plan, [node]))


class Reduction:
    """One `reduce` node in each of `frames`, with vectors of `width` lanes.

    Several outputs are summed at once, as a tile whose totals fill the registers, so that each value that is
    loaded serves a whole row or column of the tile.
    """

    def __init__(self, frames: Sequence[Frame], node: Node, width: int, registers: int) -> None:
        self._frames, self._node, self._width = frames, node, width
        self._builder, (self._operand,) = frames[0].builder, node.args
        self._name, self._kind = COMBINERS[node.detail], TYPES[node.dtype]
        self._neutral = neutral_element(node.detail, node.dtype)
        self._reduced = swept_shape(frames[0].plan, self._operand, len(node.shape))
        #: The axes of the outputs, and then those that are reduced.
        self.shape = node.shape + self._reduced
        self._is_tiled = (
            self._operand.size >= _FEWEST_TILED_TERMS
            and _operations(frames[0].plan, self._operand) <= _MOST_TILED_OPERATIONS
        )
        # Beside the totals, the registers hold a factor for each column, and one for the row.
        self._columns = GROUP if registers > 16 else 2
        self._rows = registers * 3 // 4 // self._columns

    def write(self, axis: int | None) -> None:
        """The lanes run along this axis of `shape`."""
        assert axis is not None, "a reduction has at least two elements"
        rank = len(self._node.shape)
        if axis >= rank:
            return self._within_outputs(axis - rank)
        for frame in self._frames:
            self._across_outputs(frame, axis)

    def _start(self, count: int) -> Value:
        return self._builder.variable(
            self._builder.spread(self._builder.literal(self._neutral, self._kind), count)
        )

    def _accumulate(self, total: Value, lanes: Lanes, position: Position) -> None:
        before = self._builder.load(total, self._kind, lanes.count)
        if self._name == "add" and (product := lanes.factors(self._operand, position)):
            self._builder.store(total, product[0].fma(product[1], before))
        else:
            self._builder.store(total, compute(self._name, before, lanes.read(self._operand, position)))

    def _store(self, frame: Frame, position: Position, value: Value) -> None:
        place = combine(position, dense_strides(self._node.shape))
        Lanes(frame, value.lanes).store(frame.buffer(self._node), place, value)

    def _across_outputs(self, frame: Frame, axis: int) -> None:
        """Each lane has an output of its own."""
        builder, shape = self._builder, self._node.shape
        others = [other for other in range(len(shape)) if other != axis]
        down = others[-1:] if self._is_tiled else []
        block = [size if other in down else 1 for other, size in enumerate(shape)]
        rest = [size // rows for size, rows in zip(shape, block, strict=True)]
        for group in vector_groups(builder, rest, axis, self._width, self._columns if down else GROUP):
            for rows in tiles(builder, block, [self._rows] * len(block)):
                outputs = [
                    (
                        tuple(combine(pair, (1, 1)) for pair in zip(at, row, strict=True)),
                        count,
                        self._start(count),
                    )
                    for row in rows
                    for at, count in group
                ]
                for inner in positions(builder, self._reduced):
                    lanes = {count: Lanes(frame, count) for _, count in group}
                    for at, count, total in outputs:
                        self._accumulate(total, lanes[count], at + inner)
                for at, count, total in outputs:
                    self._store(frame, at, builder.load(total, self._kind, count))

    def _within_outputs(self, axis: int) -> None:
        """The lanes share the terms of one output, and are combined at the end."""
        shape = self._node.shape
        last = [self._rows, self._columns][2 - min(2, len(shape)) :] if self._is_tiled else []
        for tile in tiles(self._builder, shape, [1] * (len(shape) - len(last)) + last):
            # A lone output takes several totals, so that its sums do not wait for each other.
            slots = 1 if last else GROUP * (2 if self._reduced[axis] >= _LONG_SUM * self._width else 1)
            partial = [total for frame in self._frames for total in self._partial(frame, tile, axis, slots)]
            values = iter(self._folded(partial))
            for frame in self._frames:
                for at in tile:
                    self._store(frame, at, next(values))

    def _partial(self, frame: Frame, tile: list[Position], axis: int, slots: int) -> list[Value]:
        """For each output, a vector whose lanes remain to be combined."""
        builder, kinds = self._builder, vector_kinds(self._reduced[axis], self._width, slots)
        totals = [{(slot, count): self._start(count) for slot, count in kinds} for _ in tile]
        for group in vector_groups(builder, self._reduced, axis, self._width, slots):
            for slot, (inner, count) in enumerate(group):
                lanes = Lanes(frame, count)
                for at, own in zip(tile, totals, strict=True):
                    self._accumulate(own[slot, count], lanes, at + inner)
        return [
            self._merged([builder.load(total, self._kind, count) for (_, count), total in own.items()])
            for own in totals
        ]

    def _merged(self, parts: list[Value]) -> Value:
        """One vector, with a power of two of lanes."""
        lanes = 1 << (max(part.lanes for part in parts) - 1).bit_length()
        parts = [self._padded(part, lanes) for part in parts]
        while len(parts) > 1:
            parts = [*parts[2:], compute(self._name, *parts[:2])]
        return parts[0]

    def _padded(self, part: Value, lanes: int) -> Value:
        if part.lanes == 1:
            return self._builder.vector(
                [part, *[self._builder.literal(self._neutral, part.kind)] * (lanes - 1)]
            )
        return part if part.lanes == lanes else part.shuffled(range(lanes), self._neutral)

    def _folded(self, vectors: list[Value]) -> list[Value]:
        """Combines the lanes of each vector by halves. The halves of two vectors share one instruction."""
        count, span = len(vectors), vectors[0].lanes
        while span > 1:
            span, lanes = span // 2, vectors[0].lanes * min(2, len(vectors))
            low = [place for place in range(lanes) if not place & span]
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [
                compute(self._name, *(x.shuffled([at + shift for at in low], y) for shift in (0, span)))
                for x, y in pairs
            ]
        return [vectors[place // vectors[0].lanes].lane(place % vectors[0].lanes) for place in range(count)]
