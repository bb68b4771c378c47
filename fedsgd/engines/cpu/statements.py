"""Writes the loops of one statement: a stored value, a reduction, a scatter or a table access."""

from collections.abc import Callable, Sequence, Set

import torch

from fedsgd.engines.cpu.builder import TYPES, Builder, Value
from fedsgd.engines.cpu.expressions import Frame, Lanes, Turns, swept_shape
from fedsgd.engines.cpu.reductions import Reduction
from fedsgd.engines.cpu.sweeps import vector_groups
from fedsgd.engines.ir import Node, Shape, dense_strides, unshaped
from fedsgd.engines.places import Place, Position, combine

_LITTLE_WORK = 30  # Instructions.
_FEWEST_LANES = 6  # Fewer indices are found sooner one by one.


class Statements:
    def __init__(self, builder: Builder, vector_bytes: int) -> None:
        self.builder, self.vector_bytes = builder, vector_bytes
        self._axes: dict[object, int] = {}

    def _width(self, dtype: torch.dtype) -> int:
        return self.vector_bytes // (4 if dtype == torch.float32 else 8)

    def _best_axis(
        self, key: object, shape: Sequence[int], write: Callable[[int | None], None]
    ) -> int | None:
        """The axis along which vectors take the fewest instructions, found by trying each."""
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        if len(axes) > 1 and key not in self._axes:
            costs = {}
            for axis in reversed(axes):
                with self.builder.rehearsal():
                    write(axis)
                costs[axis] = self.builder.cost
            self._axes[key] = min(costs, key=costs.__getitem__)
        return self._axes.get(key, axes[0]) if axes else None

    def _sweep(
        self,
        frame: Frame,
        key: object,
        shape: Shape,
        dtype: torch.dtype,
        visit: Callable[[Lanes, Position], None],
    ) -> None:
        def write(axis: int | None) -> None:
            for group in vector_groups(self.builder, shape, axis, self._width(dtype)):
                for position, count in group:
                    visit(Lanes(frame, count), position)

        write(self._best_axis(key, shape, write))

    def fill(
        self, frame: Frame, target: Value, node: Node, *, define: bool = False, add: bool = False
    ) -> None:
        """Store or add the node's value at `target`. With `define`, compute it rather than copy it."""

        def visit(lanes: Lanes, position: Position) -> None:
            value = lanes.evaluate(node, position) if define else lanes.read(node, position)
            lanes.store(target, combine(position, dense_strides(node.shape)), value, add=add)

        self._sweep(frame, (node, define), swept_shape(frame.plan, node, define=define), node.dtype, visit)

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

        self._sweep(frame, node, values.shape, values.dtype, visit)

    def reduce(self, frames: Sequence[Frame], node: Node) -> None:
        registers = 32 if self.vector_bytes == 64 else 16
        alone, together = (
            Reduction(x, node, self._width(node.dtype), registers) for x in (frames[:1], frames)
        )
        together.write(self._best_axis(node, alone.shape, alone.write))

    def pointwise(self, frames: Sequence[Frame], varying: Set[Node], node: Node) -> None:
        """A single number gets a lane for each frame, unless it is an index that takes little work.

        Those come from addresses and go into addresses, and moving them through lanes would cost more.
        """
        place = (Place(),) * len(node.shape)
        is_real = node.dtype.is_floating_point
        is_shared = node.size == 1 and len(frames) >= (2 if is_real else _FEWEST_LANES)
        if is_shared and not is_real:
            with self.builder.rehearsal():
                Lanes(frames[0], 1).evaluate(node, place)
            is_shared = self.builder.cost > _LITTLE_WORK
        if is_shared:
            value = Turns(frames, varying).evaluate(node, place)
        for lane, frame in enumerate(frames):
            if is_shared:
                self.builder.store(frame.buffer(node), value.lane(lane))
            else:
                self.fill(frame, frame.buffer(node), node, define=True)
