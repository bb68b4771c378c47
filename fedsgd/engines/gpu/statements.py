"""Writes one statement: a stored value, a reduction, a scatter or a copy to a buffer."""

from collections.abc import Callable, Sequence

import torch

from fedsgd.engines.gpu.arithmetic import compute
from fedsgd.engines.gpu.expressions import Buffer, Elements, Scope, Storage
from fedsgd.engines.gpu.source import Value
from fedsgd.engines.gpu.tiles import Tile, index_of
from fedsgd.engines.ir import COMBINERS, Node, Shape, dense_strides, neutral_element, unshaped
from fedsgd.engines.places import Place, Position, combine

# Gives a tensor's elements at a position.
Formula = Callable[[Elements, Position], Value]


def value_of(node: Node) -> Formula:
    return lambda elements, position: elements.read(node, position)


def contents_of(buffer: Buffer, strides: Shape) -> Formula:
    return lambda elements, position: elements.load(buffer, combine(position, strides))


def _strides_in_base(node: Node) -> Shape:
    return node.detail[0] if node.op == "view" else dense_strides(node.shape)


def _may_collide(offsets: Node, strides: Shape) -> set[int]:
    """The dimensions of a scatter along which two elements may go to one place."""
    dimensions = {dimension for dimension, stride in enumerate(_strides_in_base(offsets)) if stride}
    reach = 0
    for dimension in sorted(set(range(len(strides))) - dimensions, key=strides.__getitem__):
        if strides[dimension] > reach:
            reach += strides[dimension] * (offsets.shape[dimension] - 1)
        else:
            dimensions.add(dimension)
    return dimensions


class Statements:
    def __init__(self, storage: Storage, scope: Scope) -> None:
        self.storage, self.scope, self.source = storage, scope, storage.source

    def where(self, condition: Value) -> Statements:
        return Statements(self.storage, self.scope.where(condition))

    def tile(self, shape: Shape) -> Tile:
        return Tile(self.source, self.scope.team, shape)

    def whole(self, shape: Shape, formula: Formula) -> Value:
        """A tensor that fits in one tile."""
        tile = self.tile(shape)
        value = formula(Elements(self.storage, self.scope, tile), tile.position)
        return self.source.broadcast(value, tile.block) if tile.axes else value

    def reshaped(self, node: Node, shape: Shape) -> Value:
        """The node's elements as a tensor of another shape, which fits in one tile."""
        if [size for size in shape if size > 1] == [size for size in node.shape if size > 1]:
            return self.whole(node.shape, value_of(node))
        copy = self.storage.allocate(self.scope, node.size, node.dtype)
        self.fill(copy, node.shape, value_of(node))
        return self.whole(shape, contents_of(copy, dense_strides(shape)))

    def scalar(self, node: Node) -> Value:
        return self.whole(node.shape, value_of(node))

    def fill(self, target: Buffer, shape: Shape, formula: Formula, add: bool = False) -> None:
        tile = self.tile(shape)
        with tile.loops():
            elements, place = (
                Elements(self.storage, self.scope, tile),
                combine(tile.position, dense_strides(shape)),
            )
            elements.store(target, place, formula(elements, tile.position), add=add)

    def new_buffer(self, node: Node) -> Buffer:
        self.storage.buffers[node] = self.storage.allocate(self.scope, node.size, node.dtype)
        return self.storage.buffers[node]

    def hold(self, node: Node, value: Value) -> None:
        """Let these registers be the node's value."""
        self.storage.held[node] = value, self.scope.team
        if node in self.storage.addressed:
            self.fill(self.new_buffer(node), node.shape, lambda *_: value)

    def define(self, node: Node, formula: Formula) -> None:
        if self.tile(node.shape).covers():
            self.hold(node, self.whole(node.shape, formula))
        else:
            self.fill(self.new_buffer(node), node.shape, formula)

    def reduce(self, node: Node) -> None:
        (operand,), rank = node.args, len(node.shape)
        # The operand is a view that puts the reduced dimensions last. Take them as they lie beneath it.
        strides = _strides_in_base(operand)
        order = sorted(range(len(strides)), key=lambda dimension: -strides[dimension])
        keeps_order = [dimension for dimension in order if dimension < rank] == list(range(rank))
        self.fold(node, node.detail, operand.shape, value_of(operand), order if keeps_order else None)

    def fold(
        self, node: Node, name: str, shape: Shape, formula: Formula, order: Sequence[int] | None
    ) -> None:
        """Define `node` by reducing a tensor over the dimensions that follow the node's own."""
        source, tile = self.source, Tile(self.source, self.scope.team, shape, order)
        kept, reduced = range(len(node.shape)), range(len(node.shape), len(shape))
        neutral = source.literal(neutral_element(name, node.dtype), node.dtype)

        def terms() -> Value:
            value, inside = (
                formula(Elements(self.storage, self.scope, tile), tile.position),
                tile.bounds(reduced),
            )
            return compute(source, "where", source.all_of(inside), value, neutral) if inside else value

        with tile.loops(kept):
            if tile.covers(reduced):
                total = terms()
            else:
                total = source.variable(neutral, tile.block)
                with tile.loops(reduced):
                    source.assign(total, compute(source, COMBINERS[name], total, terms()))
            total = tile.folded(name, total, reduced)
            if tile.covers(kept):
                return self.hold(node, total)
            part = tile.part(kept)
            place = combine(part.position, dense_strides(node.shape))
            Elements(self.storage, self.scope, part).store(self.new_buffer(node), place, total)

    def scatter(self, node: Node) -> None:
        (base, offsets, values), (strides, add) = node.args, node.detail
        if formula := self._spliced(node):
            return self.define(node, formula)
        earlier, plan = unshaped(base), self.storage.plan
        if (
            earlier.op == "scatter"
            and plan.home(earlier) is plan.home(node)
            and earlier not in self.storage.held
        ):
            target = self.storage.buffers[node] = self.storage.buffers[earlier]
        else:
            target = self.new_buffer(node)
            if earlier.op != "undefined":
                self.fill(target, earlier.shape, value_of(earlier))
        serial = _may_collide(offsets, strides)
        tile = Tile(self.source, self.scope.team, values.shape, serial=serial)
        with tile.loops(sorted(range(len(strides)), key=lambda dimension: dimension not in serial)):
            elements, position = Elements(self.storage, self.scope, tile), tile.position
            value, offset = elements.read(values, position), elements.read(offsets, position)
            elements.store(target.moved(offset), combine(position, strides), value, add)

    def _spliced(self, node: Node) -> Formula | None:
        """A vector with a known stretch replaced, as by `cat`, can stay in registers."""
        (base, offsets, values), (strides, add) = node.args, node.detail
        start = offsets.args[0] if offsets.op == "view" else offsets
        tile, steps = (
            self.tile(node.shape),
            [s for s, size in zip(strides, values.shape, strict=True) if size > 1],
        )
        if (
            add
            or start.op != "constant"
            or steps not in ([], [1])
            or len(tile.axes) != 1
            or not tile.covers()
        ):
            return None

        def formula(elements: Elements, position: Position) -> Value:
            source, place = self.source, combine(position, dense_strides(node.shape), -start.detail)
            inside = source.apply(
                f"({{0}} >= 0) & ({{0}} < {values.size})", index_of(source, place), dtype=torch.bool
            )
            within = Elements(self.storage, self.scope, elements.tile, [inside])
            new = within.read(values, tuple(place if size > 1 else Place() for size in values.shape))
            return compute(source, "where", inside, new, elements.read(base, position))

        return formula
