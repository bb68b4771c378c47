"""Evaluates a node over one tile, by following the graph down to values in registers or in memory."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from fedsgd.engines.gpu.arithmetic import cast, compute, only_one
from fedsgd.engines.gpu.layout import Team
from fedsgd.engines.gpu.source import TYPES, Source, Value
from fedsgd.engines.gpu.tiles import Tile, index_of
from fedsgd.engines.interface import Interface, is_literal
from fedsgd.engines.ir import Node, dense_strides
from fedsgd.engines.places import Place, Position, behind, combine
from fedsgd.engines.plan import Plan
from fedsgd.engines.primitives import Column


@dataclass(frozen=True)
class Scope:
    """The turns being written. Lanes take part only where all of `active` hold.

    `failure` is the variable that keeps the code of each lane's first failure. A lane goes on after
    one, with zero for any index that was out of range.
    """

    team: Team
    lane: Value
    active: tuple[Value, ...]
    failure: Value

    def where(self, condition: Value) -> Scope:
        return replace(self, active=(*self.active, condition))


@dataclass(frozen=True)
class Buffer:
    """Elements in memory, `step` apart. `key` names it for barriers, and is None if nothing writes to it."""

    pointer: Value
    key: Hashable | None
    step: int = 1
    #: Where the elements start, as counters and their factors.
    start: tuple[tuple[Value, int], ...] = ()

    def moved(self, counter: Value, elements: int = 1) -> Buffer:
        return replace(self, start=(*self.start, (counter, elements * self.step)))

    def address(self, source: Source, place: Place) -> Value:
        return index_of(source, combine((Place(counters=self.start), place), (1, self.step)), self.pointer)


@dataclass
class Storage:
    """Where each stored node of the plan lies: in registers, in a buffer, or in both.

    A value in registers can be read only as it lies there. `addressed` collects those that are read
    in some other way, and they get a buffer too when the kernel is written again.
    """

    source: Source
    plan: Plan
    addressed: set[Node]
    interface: Interface = field(default_factory=Interface)
    held: dict[Node, tuple[Value, Team]] = field(default_factory=dict)
    buffers: dict[Node, Buffer] = field(default_factory=dict)

    def input(self, key: Node | Column) -> Value:
        return Value(f"input{self.interface.input(key)}", key.dtype)

    def allocate(self, scope: Scope, size: int, dtype: torch.dtype) -> Buffer:
        """So many elements for each lane, arranged so that neighbouring threads use neighbouring ones."""
        lanes = scope.team.lanes
        start = self.interface.scratch(lanes * size * dtype.itemsize)
        pointer = self.source.at_entry(f"(scratch + {start}).to(tl.pointer_type({TYPES[dtype]}))", dtype)
        if lanes == 1:
            return Buffer(pointer, start)
        lane_step, step = (1, lanes) if scope.team.threads < 4 else (size, 1)
        return Buffer(pointer, start, step, ((scope.lane, lane_step),))

    def buffer(self, node: Node) -> Buffer:
        if node.op == "memory":
            return Buffer(self.input(node), None)
        if node not in self.buffers:
            self.addressed.add(node)
            return Buffer(Value("missing", node.dtype), None)
        return self.buffers[node]

    def constant(self, node: Node) -> Value:
        if is_literal(node):
            return self.source.literal(node.detail, node.dtype)
        place = self.interface.constant(node)
        return self.source.at_entry(f"tl.load(constants + {place}).to({TYPES[node.dtype]})", node.dtype)


class Elements:
    """Evaluates nodes for the elements of a tile at which all of `only` hold."""

    def __init__(self, storage: Storage, scope: Scope, tile: Tile, only: Sequence[Value] = ()) -> None:
        self.storage, self.scope, self.tile = storage, scope, tile
        self.source, self.plan = storage.source, storage.plan
        self.conditions = (*scope.active, *tile.bounds(), *only)

    def read(self, node: Node, position: Position) -> Value:
        if self.plan.is_stored(node):
            return self.stored(node, combine(position, dense_strides(node.shape)))
        key = (node, position, self.conditions)
        return self.source.recall(key) or self.source.remember(key, self.evaluate(node, position))

    def evaluate(self, node: Node, position: Position) -> Value:
        """The node's own definition, whether or not it is also stored."""
        match node.op:
            case "constant":
                return self.storage.constant(node)
            case "undefined":
                return self.source.literal(0, node.dtype)
            case "iota":
                return index_of(self.source, position[0])
            case "view" if self.plan.is_stored(node.args[0]):
                return self.stored(node.args[0], combine(position, *node.detail))
            case "view":
                return self.read(*behind(node, position))
            case "gather":
                buffer = self.storage.buffer(node.args[0]).moved(self.read(node.args[1], position))
                return self.load(buffer, combine(position, node.detail))
        name, *message = node.detail
        operands = [self.read(argument, position) for argument in node.args]
        if name == "cast":
            return cast(self.source, operands[0], node.dtype)
        if name == "require":
            return self._required(operands[0], operands[1], message[0])
        return compute(self.source, name, *operands)

    def _required(self, value: Value, condition: Value, message: str) -> Value:
        source, failure = self.source, self.scope.failure
        fails = source.apply("{} == 0", condition)
        fails = source.all_of([fails, *self.conditions])
        if self.tile.axes and fails.shape:
            fails = self.tile.folded("max", fails, self.tile.axes)
        code = source.literal(self.storage.interface.failure(message), torch.int32)
        source.assign(failure, source.apply("tl.where({0} & ({2} == 0), {1}, {2})", fails, code, failure))
        if value.dtype.is_floating_point:
            return value
        return compute(source, "where", condition, value, source.literal(0, value.dtype))

    def stored(self, node: Node, place: Place) -> Value:
        """The element of a stored node at this place in row-major order."""
        if node in self.storage.held:
            value, team = self.storage.held[node]
            if node.size == 1:
                return value
            if team == self.scope.team and (found := self._from_registers(node, value, place)):
                return found
        return self.load(self.storage.buffer(node), place)

    def _from_registers(self, node: Node, value: Value, place: Place) -> Value | None:
        own, tile = Tile(self.source, self.scope.team, node.shape), self.tile
        if not place.counters:
            return self._picked(own, value, place.constant)
        strides = dense_strides(node.shape)
        by_factor = {factor: counter for counter, factor in place.counters}
        counters = [by_factor.get(strides[dimension]) for dimension in own.axes]
        if place.constant or len(place.counters) != len(counters) or not set(counters) <= set(tile.counts):
            return None
        axes = [tile.counts.index(counter) for counter in counters if counter]
        lengths = [(tile.shape[tile.axes[a]], node.shape[d]) for a, d in zip(axes, own.axes, strict=True)]
        crosses_rows = any(wanted > length for wanted, length in lengths[1:])
        if axes != sorted(axes) or tuple(tile.sizes[axis] for axis in axes) != own.sizes or crosses_rows:
            return None
        return tile.placed(value, axes)

    def _picked(self, own: Tile, value: Value, index: int) -> Value:
        flat = index_of(self.source, combine(own.position, dense_strides(own.shape)))
        is_it = self.source.all_of(
            [self.source.apply(f"{{}} == {index}", flat, dtype=torch.bool), *own.bounds()]
        )
        return only_one(self.source, value, is_it, partial(own.folded, "sum", dimensions=own.axes))

    def load(self, buffer: Buffer, place: Place) -> Value:
        return self.source.load(buffer.key, buffer.address(self.source, place), self.conditions)

    def store(self, buffer: Buffer, place: Place, value: Value, add: bool = False) -> None:
        if add:
            value = compute(self.source, "add", self.load(buffer, place), value)
        self.source.store(buffer.key, buffer.address(self.source, place), value, self.conditions)
