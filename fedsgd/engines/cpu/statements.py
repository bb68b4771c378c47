"""Writes the loops of one statement: a stored value, a reduction, a scatter or a table access."""

from collections.abc import Callable, Sequence

import torch

from fedsgd.engines.cpu.arithmetic import compute
from fedsgd.engines.cpu.builder import TYPES, Builder, Value
from fedsgd.engines.cpu.expressions import Frame, Lanes
from fedsgd.engines.cpu.sweeps import positions, vector_groups, vector_kinds
from fedsgd.engines.ir import COMBINERS, Node, dense_strides, neutral_element, unshaped
from fedsgd.engines.places import Position, combine


def _fold(name: str, parts: list[Value], neutral: float) -> Value:
    """Combine all lanes of all parts, as a balanced tree."""
    parts = [
        part.shuffled(range(1 << (part.lanes - 1).bit_length()), neutral) if part.lanes > 1 else part
        for part in parts
    ]
    while len(parts) > 1 or parts[0].lanes > 1:
        widest, *parts = sorted(parts, key=lambda part: -part.lanes)
        if parts and parts[0].lanes == widest.lanes:
            parts.append(compute(name, widest, parts.pop(0)))
        else:
            half = widest.lanes // 2
            parts.append(compute(name, widest.shuffled(range(half)), widest.shuffled(range(half, 2 * half))))
    return parts[0]


class Statements:
    def __init__(self, builder: Builder, vector_bytes: int) -> None:
        self.builder, self.vector_bytes = builder, vector_bytes
        self._axes: dict[object, int] = {}

    def _width(self, dtype: torch.dtype) -> int:
        return self.vector_bytes // (4 if dtype == torch.float32 else 8)

    def _along_best_axis(
        self, key: object, shape: Sequence[int], write: Callable[[int | None], None]
    ) -> None:
        """Vectorise along the axis that takes the fewest instructions, found by trying each."""
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        if len(axes) > 1 and key not in self._axes:
            costs = {}
            for axis in reversed(axes):
                with self.builder.rehearsal():
                    write(axis)
                costs[axis] = self.builder.cost
            self._axes[key] = min(costs, key=costs.__getitem__)
        write(self._axes.get(key, axes[0]) if axes else None)

    def _sweep(self, frame: Frame, key: object, like: Node, visit: Callable[[Lanes, Position], None]) -> None:
        def write(axis: int | None) -> None:
            for group in vector_groups(self.builder, like.shape, axis, self._width(like.dtype)):
                for position, count in group:
                    visit(Lanes(frame, count), position)

        self._along_best_axis(key, like.shape, write)

    def fill(
        self, frame: Frame, target: Value, node: Node, *, define: bool = False, add: bool = False
    ) -> None:
        """Store or add the node's value at `target`. With `define`, compute it rather than copy it."""

        def visit(lanes: Lanes, position: Position) -> None:
            value = lanes.evaluate(node, position) if define else lanes.read(node, position)
            lanes.store(target, combine(position, dense_strides(node.shape)), value, add=add)

        self._sweep(frame, (node, define), node, visit)

    def copy(self, frame: Frame, target: Value, source: Value | None, like: Node) -> None:
        """Copy as many elements as `like` has, or with no source set them to zero."""
        kind = TYPES[like.dtype]
        for group in vector_groups(self.builder, (like.size,), 0, self._width(like.dtype)):
            for (place,), count in group:
                lanes = Lanes(frame, count)
                lanes.store(
                    target,
                    place,
                    lanes.load(source, kind, place) if source else self.builder.literal(0, kind),
                )

    def start_from(self, frame: Frame, node: Node, start: Node) -> None:
        """Give `node`'s buffer the value of `start`, unless it has taken over the very buffer."""
        start = unshaped(start)
        if start.op != "undefined" and frame.plan.home(start) is not frame.plan.home(node):
            self.fill(frame, frame.buffer(node), start)

    def scatter(self, frame: Frame, node: Node) -> None:
        (base, offsets, values), (strides, add) = node.args, node.detail
        self.start_from(frame, node, base)

        def visit(lanes: Lanes, position: Position) -> None:
            value, offset = lanes.read(values, position), lanes.read(offsets, position)
            lanes.store(frame.buffer(node), combine(position, strides), value, offset, add)

        self._sweep(frame, node, values, visit)

    def reduce(self, frame: Frame, node: Node) -> None:
        builder, (operand,) = self.builder, node.args
        name, neutral, kind = (
            COMBINERS[node.detail],
            neutral_element(node.detail, node.dtype),
            TYPES[node.dtype],
        )
        rank, width, strides = len(node.shape), self._width(node.dtype), dense_strides(node.shape)
        reduced = operand.shape[rank:]

        def start(count: int) -> Value:
            return builder.variable(builder.spread(builder.literal(neutral, kind), count))

        def accumulate(total: Value, position: Position, count: int) -> None:
            lanes, before = Lanes(frame, count), builder.load(total, kind, count)
            if name == "add" and (product := lanes.factors(operand, position)):
                builder.store(total, product[0].fma(product[1], before))
            else:
                builder.store(total, compute(name, before, lanes.read(operand, position)))

        def across_outputs(axis: int) -> None:
            for group in vector_groups(builder, node.shape, axis, width):
                totals = [start(count) for _, count in group]
                for inner in positions(builder, reduced):
                    for total, (outer, count) in zip(totals, group, strict=True):
                        accumulate(total, outer + inner, count)
                for total, (outer, count) in zip(totals, group, strict=True):
                    Lanes(frame, count).store(
                        frame.buffer(node), combine(outer, strides), builder.load(total, kind, count)
                    )

        def within_each_output(axis: int) -> None:
            for outer in positions(builder, node.shape):
                totals = {key: start(key[1]) for key in vector_kinds(reduced[axis], width)}
                for group in vector_groups(builder, reduced, axis, width):
                    for slot, (inner, count) in enumerate(group):
                        accumulate(totals[slot, count], outer + inner, count)
                parts = [builder.load(total, kind, count) for (_, count), total in totals.items()]
                Lanes(frame, 1).store(
                    frame.buffer(node), combine(outer, strides), _fold(name, parts, neutral)
                )

        def write(axis: int | None) -> None:
            assert axis is not None, "a reduction has at least two elements"
            across_outputs(axis) if axis < rank else within_each_output(axis - rank)

        self._along_best_axis(node, operand.shape, write)
