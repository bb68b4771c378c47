"""Evaluates a node at one position, for a few lanes, by following the graph down to stored values."""

import math
from collections.abc import Sequence, Set

import torch

from fedsgd.engines.cpu.arithmetic import compute, from_library
from fedsgd.engines.cpu.builder import TYPES, Builder, Value
from fedsgd.engines.cpu.sweeps import first_lane
from fedsgd.engines.interface import Interface, is_literal
from fedsgd.engines.ir import Node, Region, Shape, dense_strides, is_reshape
from fedsgd.engines.places import Place, Position, behind, combine
from fedsgd.engines.plan import Plan
from fedsgd.engines.primitives import Column

_STACK_BYTES = 512


class Frame:
    """The buffers of one turn of a region. Turns that are written side by side each have their own."""

    def __init__(
        self, builder: Builder, plan: Plan, interface: Interface, region: Region, outer: Frame | None
    ) -> None:
        self.builder, self.plan, self.interface = builder, plan, interface
        self.region, self.outer = region, outer
        self.index = builder.literal(0, "i64")
        self._buffers: dict[Node, Value] = {}

    def inner(self, region: Region) -> Frame:
        return Frame(self.builder, self.plan, self.interface, region, self)

    def of(self, region: Region) -> Frame:
        return self if region is self.region or self.outer is None else self.outer.of(region)

    def allocate(self, size: int, dtype: torch.dtype) -> Value:
        length = size * dtype.itemsize
        if length <= _STACK_BYTES:  # LLVM turns these into registers.
            return self.builder.at_entry(f"alloca [{length} x i8], align {64 if length > 8 else 8}", "ptr")
        return self.builder.at_entry(
            f"getelementptr i8, ptr %scratch, i64 {self.interface.scratch(length)}", "ptr"
        )

    def input(self, key: Node | Column) -> Value:
        return Value(self.builder, f"%input{self.interface.input(key)}", "ptr")

    def buffer(self, node: Node) -> Value:
        if node.op == "memory":
            return self.input(node)
        home = self.plan.home(node)
        # A carry outlives its loop, as the result.
        frame = self.of(home.region.parent if home.op == "carry" and home.region.parent else home.region)
        if home not in frame._buffers:
            frame._buffers[home] = self.allocate(home.size, home.dtype)
        return frame._buffers[home]

    def constant(self, node: Node) -> Value:
        kind = TYPES[node.dtype]
        if is_literal(node):
            return self.builder.literal(node.detail, kind)
        place = self.interface.constant(node)
        address = self.builder.at_entry(f"getelementptr double, ptr %constants, i64 {place}", "ptr")
        return self.builder.at_entry(f"load double, {address}", "double").cast(kind)


def unstored_parts(plan: Plan, nodes: Sequence[Node], within: str | None = None) -> set[Node]:
    """What is evaluated on the way from these to stored values, or only through one kind of operation."""
    pending, found = [*nodes], set[Node]()
    while pending:
        if (node := pending.pop()) not in found and not plan.is_stored(node):
            found.add(node)
            pending += node.args if within in (None, node.op) else ()
    return found


def _is_in_order(plan: Plan, node: Node) -> bool:
    """Whether it takes elements in the order in which they lie in memory, or one number."""
    if node.op == "view":
        return not any(node.detail[0]) or (is_reshape(node) and plan.is_stored(node.args[0]))
    return node.op == "pointwise"


def swept_shape(plan: Plan, node: Node, start: int = 0, *, define: bool = False) -> Shape:
    """The node's shape from axis `start` on, as one long row if a vector may run from row to row."""
    shape, parts = node.shape[start:], node.args if define else (node,)
    if len(shape) < 2 or shape[-1] == 1 or (define and node.op != "pointwise"):
        return shape
    is_one_row = all(_is_in_order(plan, part) for part in unstored_parts(plan, parts, "pointwise"))
    return (1,) * (len(shape) - 1) + (math.prod(shape),) if is_one_row else shape


class Lanes:
    """Evaluates nodes for `count` neighbouring elements, each node and position once."""

    def __init__(self, frame: Frame, count: int) -> None:
        self.frame, self.count = frame, count
        self.builder, self.plan = frame.builder, frame.plan
        self._known: dict[tuple[Node, Position], Value] = {}
        self._loaded: dict[tuple[Node, Place], Value] = {}

    def read(self, node: Node, position: Position) -> Value:
        if (node, position) not in self._known:
            self._known[node, position] = (
                self._stored(node, combine(position, dense_strides(node.shape)))
                if self.plan.is_stored(node)
                else self.evaluate(node, position)
            )
        return self._known[node, position]

    def _stored(self, node: Node, place: Place) -> Value:
        if node.op in ("index", "run"):
            return self.frame.of(node.region).index
        if (node, place) not in self._loaded:
            self._loaded[node, place] = self.load(self.frame.buffer(node), TYPES[node.dtype], place)
        return self._loaded[node, place]

    def evaluate(self, node: Node, position: Position) -> Value:
        """The node's own definition, whether or not it is also stored."""
        match node.op:
            case "constant":
                return self.frame.constant(node)
            case "undefined":
                return self.builder.literal(0, TYPES[node.dtype])
            case "iota":
                return self._counted(position[0])
            case "view" if self.plan.is_stored(node.args[0]):
                return self._stored(node.args[0], combine(position, *node.detail))
            case "view":
                return self.read(*behind(node, position))
            case "gather":
                base, offsets = node.args
                return self._gathered(base, combine(position, node.detail), self.read(offsets, position))
        return self._pointwise(node, position)

    def _gathered(self, base: Node, place: Place, offsets: Value) -> Value:
        return self.load(self.frame.buffer(base), TYPES[base.dtype], place, offsets)

    def _compute(self, name: str, *operands: Value) -> Value:
        return compute(name, *operands)

    def _counted(self, place: Place) -> Value:
        first = first_lane(self.builder, place)
        if not place.step or self.count == 1:
            return first
        steps = ", ".join(f"i64 {lane * place.step}" for lane in range(self.count))
        return first + Value(self.builder, f"<{steps}>", "i64", self.count)

    def factors(self, node: Node, position: Position) -> list[Value] | None:
        """The two factors, if the node is a real product that is computed here and so can be fused."""
        if self.plan.is_stored(node) or not node.dtype.is_floating_point:
            return None
        if node.op == "view":
            return None if self.plan.is_stored(node.args[0]) else self.factors(*behind(node, position))
        is_product = node.op == "pointwise" and node.detail == ("mul",)
        return [self.read(factor, position) for factor in node.args] if is_product else None

    def _pointwise(self, node: Node, position: Position) -> Value:
        name, *message = node.detail
        if name in ("add", "sub"):
            left, right = node.args
            if product := self.factors(right, position):
                return (-product[0] if name == "sub" else product[0]).fma(
                    product[1], self.read(left, position)
                )
            if product := self.factors(left, position):
                addend = self.read(right, position)
                return product[0].fma(product[1], -addend if name == "sub" else addend)
        operands = [self.read(argument, position) for argument in node.args]
        if name == "cast":
            return operands[0].cast(TYPES[node.dtype])
        if name == "require":
            code = self.frame.interface.failure(message[0])
            holds = operands[1].apply("xor", 1).any().apply("xor", 1)
            self.builder.branch(holds, self.builder.fresh("holds"), f"failure{code}", likely=True)
            return operands[0]
        return self._compute(name, *operands)

    def _addresses(
        self, pointer: Value, kind: str, place: Place, offsets: Value | None
    ) -> tuple[list[Value], int]:
        """Addresses, and how many lanes lie side by side at each."""
        first = self.builder.offset(pointer, kind, first_lane(self.builder, place))
        if offsets is not None and offsets.lanes == 1:
            first, offsets = self.builder.offset(first, kind, offsets), None
        if offsets is None and place.step in (0, 1):
            return [first], self.count if place.step else 1
        shifts = [self.builder.literal(lane * place.step, "i64") for lane in range(self.count)]
        if offsets is not None:
            shifts = [offsets.lane(lane) + shift for lane, shift in enumerate(shifts)]
        return [self.builder.offset(first, kind, shift) for shift in shifts], 1

    def load(self, pointer: Value, kind: str, place: Place, offsets: Value | None = None) -> Value:
        addresses, lanes = self._addresses(pointer, kind, place, offsets)
        return self.builder.vector([self.builder.load(address, kind, lanes) for address in addresses])

    def store(
        self, pointer: Value, place: Place, value: Value, offsets: Value | None = None, add: bool = False
    ) -> None:
        addresses, lanes = self._addresses(pointer, value.kind, place, offsets)
        # Lanes that may share an address go one at a time, in order.
        for lane in range(self.count // lanes):
            address = addresses[lane % len(addresses)]
            part = self.builder.spread(value, lanes) if lanes > 1 else value.lane(lane)
            self.builder.store(address, self.builder.load(address, value.kind, lanes) + part if add else part)


class Turns(Lanes):
    """Evaluates one element in several frames, which have a lane each. Only `varying` values differ."""

    def __init__(self, frames: Sequence[Frame], varying: Set[Node]) -> None:
        super().__init__(frames[0], len(frames))
        self._alone, self._varying = [Lanes(frame, 1) for frame in frames], varying

    def _stored(self, node: Node, place: Place) -> Value:
        differing = self._alone if node in self._varying else self._alone[:1]
        return self.builder.vector([turn._stored(node, place) for turn in differing])

    def _gathered(self, base: Node, place: Place, offsets: Value) -> Value:
        differing = self._alone if base in self._varying or offsets.lanes > 1 else self._alone[:1]
        return self.builder.vector(
            [turn._gathered(base, place, offsets.lane(lane)) for lane, turn in enumerate(differing)]
        )

    def _compute(self, name: str, *operands: Value) -> Value:
        # A turn must round as it would alone, where `compute` takes this one from the C library.
        return from_library(name, *operands) if name == "log" else compute(name, *operands)
