"""Writes LLVM IR as text, one scalar or vector instruction at a time.

No fast-math flag is ever set. Sums are reordered and products fused only where this package says
so, which keeps results independent of what LLVM's optimiser decides.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.bool: "i1",
}
BRANCH_HINTS = ('!0 = !{!"branch_weights", i32 1, i32 2000}', '!1 = !{!"branch_weights", i32 2000, i32 1}')
_BITS = {"double": 64, "float": 32, "i64": 64, "i32": 32, "i8": 8, "i1": 1}
_FLOATS = {"double": "f64", "float": "f32"}
_INSTRUCTIONS = {  # For floats, integers and booleans.
    "add": ("fadd", "add", "or"),
    "sub": ("fsub", "sub", "xor"),
    "mul": ("fmul", "mul", "and"),
    "div": ("fdiv", "sdiv", "and"),
    "fmod": ("frem", "srem", ""),
    "shift_left": ("", "shl", ""),
    "shift_right": ("", "ashr", ""),
    **{name: ("", name, name) for name in ("and", "or", "xor")},
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    **{name: (f"fcmp o{name}", f"icmp s{name}", f"icmp u{name}") for name in ("lt", "le", "gt", "ge")},
}


@dataclass(frozen=True)
class Value:
    """A register or literal. With one lane, it stands for the same value in every lane."""

    builder: Builder
    name: str
    kind: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return self.kind if self.lanes == 1 else f"<{self.lanes} x {self.kind}>"

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOATS

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def apply(self, operation: str, other: Value | float) -> Value:
        left, right = self.builder.alike(self, other)
        instruction = _INSTRUCTIONS[operation][0 if self.is_float else 2 if self.kind == "i1" else 1]
        kind = "i1" if "cmp" in instruction else self.kind
        return self.builder.value(f"{instruction} {left}, {right.name}", kind, left.lanes)

    def __add__(self, other: Value | float) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.apply("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self.apply("mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.apply("div", other)

    def __neg__(self) -> Value:
        return self.builder.value(f"fneg {self}", self.kind, self.lanes) if self.is_float else self * -1

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        """self · factor + addend, rounded once where the processor can."""
        return self.builder.intrinsic("fmuladd", self, factor, addend)

    def select(self, then: Value | float, otherwise: Value) -> Value:
        otherwise, then = self.builder.alike(otherwise, then, lanes=self.lanes)
        # LLVM would turn some into branches, which random data defeats.
        return self.builder.value(
            f"select {self}, {then}, {otherwise}, !unpredictable !{{}}", then.kind, then.lanes
        )

    def convert(self, instruction: str, kind: str) -> Value:
        target = Value(self.builder, "", kind, self.lanes)
        return self.builder.value(f"{instruction} {self} to {target.type}", kind, self.lanes)

    def cast(self, kind: str) -> Value:
        """The same number in another type, as torch converts it."""
        if kind == self.kind:
            return self
        if kind == "i1":
            return self.apply("ne", 0)
        widens = _BITS[kind] > _BITS[self.kind]
        if self.kind == "i1":
            return self.convert("uitofp" if kind in _FLOATS else "zext", kind)
        if self.is_float and kind not in _FLOATS:  # A NaN must give some number, not LLVM's poison.
            return self.builder.value(f"freeze {self.convert('fptosi', kind)}", kind, self.lanes)
        if self.is_float:
            return self.convert("fpext" if widens else "fptrunc", kind)
        if (self.kind, kind) == ("i64", "double") and self.lanes > 1 and not self.builder.converts_vectors:
            return self._double_from_halves()
        return self.convert("sitofp" if kind in _FLOATS else "sext" if widens else "trunc", kind)

    def _double_from_halves(self) -> Value:
        """Each half becomes the low bits of a large double. Only their sum is rounded, as `sitofp` would."""
        high = self.apply("shift_right", 32).apply("and", 2**32 - 1).apply("xor", 0x4530000080000000)
        low = self.apply("and", 2**32 - 1).apply("or", 0x4330000000000000)
        offset = 2.0**84 + 2.0**63 + 2.0**52
        return high.convert("bitcast", "double") - offset + low.convert("bitcast", "double")

    def lane(self, place: int) -> Value:
        return (
            self if self.lanes == 1 else self.builder.value(f"extractelement {self}, i32 {place}", self.kind)
        )

    def shuffled(self, places: Sequence[int], following: Value | float = 0) -> Value:
        """The chosen lanes of this value and, past its last, of `following`."""
        if len(places) == 1:
            return self.lane(places[0])
        _, other = self.builder.alike(self, following)
        mask = ", ".join(f"i32 {min(place, 2 * self.lanes - 1)}" for place in places)
        return self.builder.value(
            f"shufflevector {self}, {other}, <{len(places)} x i32> <{mask}>", self.kind, len(places)
        )

    def any(self) -> Value:
        return (
            self
            if self.lanes == 1
            else self.builder.call(f"llvm.vector.reduce.or.v{self.lanes}i1", "i1", 1, self)
        )


class Builder:
    """The body of one function. `cost` counts instructions, each times how often it will run."""

    def __init__(self, converts_vectors: bool) -> None:
        #: Whether the processor turns a vector of 64-bit integers into doubles, and not lane by lane.
        self.converts_vectors = converts_vectors
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.cost = 0.0
        self._repeats = 1.0
        self._names = 0

    def fresh(self, prefix: str = "%v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def statement(self, text: str) -> None:
        self.lines.append(text)
        self.cost += self._repeats

    def value(self, text: str, kind: str, lanes: int = 1) -> Value:
        name = self.fresh()
        self.statement(f"{name} = {text}")
        return Value(self, name, kind, lanes)

    def at_entry(self, text: str, kind: str) -> Value:
        name = self.fresh()
        self.entry.append(f"{name} = {text}")
        return Value(self, name, kind)

    def literal(self, number: float, kind: str) -> Value:
        if kind in _FLOATS:
            rounded = number if kind == "double" else struct.unpack("f", struct.pack("f", number))[0]
            return Value(self, "0x" + struct.pack(">d", rounded).hex().upper(), kind)
        return Value(self, str(bool(number)).lower() if kind == "i1" else str(int(number)), kind)

    def spread(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return Value(self, f"splat ({value})", value.kind, lanes)
        vector = f"<{lanes} x {value.kind}>"
        self.cost -= 2 * self._repeats  # A processor spreads a value as it loads it.
        first = self.value(f"insertelement {vector} poison, {value}, i32 0", value.kind, lanes)
        return self.value(
            f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer", value.kind, lanes
        )

    def alike(self, first: Value, *others: Value | float, lanes: int = 1) -> list[Value]:
        """The operands with equally many lanes, and with plain numbers in the type of the first."""
        values = [x if isinstance(x, Value) else self.literal(x, first.kind) for x in (first, *others)]
        lanes = max(lanes, *(value.lanes for value in values))
        return [self.spread(value, lanes) for value in values]

    def vector(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        result = Value(self, "poison", scalars[0].kind, len(scalars))
        for place, scalar in enumerate(scalars):
            result = self.value(f"insertelement {result}, {scalar}, i32 {place}", result.kind, result.lanes)
        return result

    def call(self, function: str, kind: str, lanes: int, *arguments: Value) -> Value:
        returned = Value(self, "", kind, lanes).type
        signature = ", ".join(argument.type for argument in arguments)
        self.declarations[function] = (
            f"declare {returned} @{function}({signature}) nounwind willreturn memory(none)"
        )
        return self.value(f"call {returned} @{function}({', '.join(map(str, arguments))})", kind, lanes)

    def intrinsic(self, name: str, first: Value, *others: Value | float) -> Value:
        arguments = self.alike(first, *others)
        lanes = arguments[0].lanes
        suffix = ("" if lanes == 1 else f"v{lanes}") + _FLOATS[first.kind]
        return self.call(f"llvm.{name}.{suffix}", first.kind, lanes, *arguments)

    def offset(self, pointer: Value, kind: str, elements: Value) -> Value:
        return self.value(f"getelementptr {_in_memory(kind)}, {pointer}, {elements}", "ptr")

    def load(self, pointer: Value, kind: str, lanes: int = 1) -> Value:
        stored = Value(self, "", _in_memory(kind), lanes)
        loaded = self.value(
            f"load {stored.type}, {pointer}, align {_BITS[stored.kind] // 8}", stored.kind, lanes
        )
        return loaded.cast(kind)

    def store(self, pointer: Value, value: Value) -> None:
        value = value.cast(_in_memory(value.kind))
        self.statement(f"store {value}, {pointer}, align {_BITS[value.kind] // 8}")

    def variable(self, start: Value) -> Value:
        """The address of a mutable value, which LLVM will keep in a register."""
        address = self.at_entry(f"alloca {Value(self, '', _in_memory(start.kind), start.lanes).type}", "ptr")
        self.store(address, start)
        return address

    def branch(self, condition: Value, then: str, otherwise: str, likely: bool | None = None) -> None:
        """Jump to one of two labels, and carry on at the first."""
        hint = "" if likely is None else f", !prof !{int(likely)}"
        self.statement(f"br {condition}, label %{then}, label %{otherwise}{hint}")
        self.lines.append(f"{then}:")

    @contextmanager
    def only_if(self, condition: Value, rare: bool = False) -> Iterator[None]:
        done, repeats = self.fresh("done"), self._repeats
        self.branch(condition, self.fresh("then"), done, likely=False if rare else None)
        self._repeats *= not rare
        yield
        self._repeats = repeats
        self.lines += [f"br label %{done}", f"{done}:"]

    @contextmanager
    def counting(self, count: Value | int) -> Iterator[Value]:
        """A loop whose counter goes from 0 to count − 1."""
        counter, head, done = self.variable(self.literal(0, "i64")), self.fresh("head"), self.fresh("done")
        repeats = self._repeats
        self._repeats *= count if isinstance(count, int) else 1
        self.lines += [f"br label %{head}", f"{head}:"]
        index = self.load(counter, "i64")
        self.branch(index.apply("lt", count), self.fresh("body"), done)
        yield index
        self.store(counter, index + 1)
        self._repeats = repeats
        self.lines += [f"br label %{head}", f"{done}:"]

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Discard the instructions written inside, and leave only their cost."""
        lines, self.lines, self.cost = self.lines, [], 0.0
        yield
        self.lines = lines


def _in_memory(kind: str) -> str:
    return "i8" if kind == "i1" else kind
