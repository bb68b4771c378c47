"""Writes the lines of a Triton function, with the barriers that its loads and stores need."""

import math
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

import torch

from fedsgd.engines.ir import Shape, broadcast_shapes

TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.bool: "tl.int1",
}

# What was touched, and whether it was written.
Accesses = set[tuple[Hashable, bool]]


@dataclass(frozen=True)
class Value:
    """A scalar or a block. A pointer has the dtype of what it points to."""

    name: str
    dtype: torch.dtype
    shape: Shape = ()
    literal: float | None = None

    def __str__(self) -> str:
        return self.name


def _conflict(earlier: Accesses, later: Accesses) -> bool:
    return any((key, True) in earlier or (writes and (key, False) in earlier) for key, writes in later)


def _row_major(pointer: Value) -> str:
    """Triton lays out each load and store by what it knows of the addresses, and moves values between
    threads wherever two layouts differ. These hints make all alike: the last axis counts as the most
    contiguous, and no address as aligned, so no access is ever widened on the strength of them.
    """
    if not pointer.shape:
        return pointer.name
    ranks = [2**axis for axis in range(len(pointer.shape))]
    return f"tl.max_contiguous(tl.multiple_of({pointer}, {[1] * len(ranks)}), {ranks})"


class Source:
    def __init__(self, rank: int = 1) -> None:
        """No tensor has more than `rank` dimensions longer than one."""
        self.rank = rank
        self.entry: list[str] = []
        self.lines: list[str] = []
        self._count = 0
        self._variables: set[str] = set()
        # The values of the expressions written so far: at the entry, and in each open block.
        self._known: list[dict[Hashable, Value]] = [{}, {}]
        self._since_barrier: Accesses = set()
        self._in_loops: list[Accesses] = []

    def line(self, text: str) -> None:
        self.lines.append("    " * (len(self._known) - 1) + text)

    def _fresh(self, dtype: torch.dtype, shape: Shape, literal: float | None = None) -> Value:
        self._count += 1
        return Value(f"v{self._count}", dtype, shape, literal)

    def recall(self, key: Hashable) -> Value | None:
        return next((known[key] for known in self._known if key in known), None)

    def remember(self, key: Hashable, value: Value) -> Value:
        self._known[-1][key] = value
        return value

    def _define(self, text: str, dtype: torch.dtype, shape: Shape) -> Value:
        value = self._fresh(dtype, shape)
        self.line(f"{value} = {text}")
        return value

    def variable(self, first: Value, shape: Shape) -> Value:
        """A value that may be assigned to."""
        variable = self._define(self.broadcast(first, shape).name, first.dtype, shape)
        self._variables.add(variable.name)
        return variable

    def assign(self, variable: Value, value: Value) -> None:
        self.line(f"{variable} = {self.broadcast(value, variable.shape)}")

    def pure(self, text: str, dtype: torch.dtype, shape: Shape) -> Value:
        """Equal expressions are written once, unless they name a variable."""
        if not self._variables.isdisjoint(re.findall(r"\w+", text)):
            return self._define(text, dtype, shape)
        return self.recall(text) or self.remember(text, self._define(text, dtype, shape))

    def apply(self, pattern: str, *operands: Value, dtype: torch.dtype | None = None) -> Value:
        """An elementwise expression. Its dtype is by default that of the last operand."""
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return self.pure(pattern.format(*operands), dtype or operands[-1].dtype, shape)

    def at_entry(
        self, text: str, dtype: torch.dtype, shape: Shape = (), literal: float | None = None
    ) -> Value:
        if text not in self._known[0]:
            self._known[0][text] = value = self._fresh(dtype, shape, literal)
            self.entry.append(f"    {value} = {text}")
        return self._known[0][text]

    def literal(self, number: float, dtype: torch.dtype) -> Value:
        """A bare number would become a float32 or an int32, and tl.full drops the sign of a zero."""
        if not dtype.is_floating_point:
            return self.at_entry(f"tl.full([], {int(number)}, {TYPES[dtype]})", dtype, literal=int(number))
        text = repr(float(number)) if math.isfinite(number) else f"float('{number}')"
        sign = " * -1" if text == "-0.0" else ""
        return self.at_entry(f"tl.full([], {text}, {TYPES[dtype]}){sign}", dtype, literal=number)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        return self.pure(f"tl.broadcast_to({value}, {list(shape)})", value.dtype, shape)

    def expanded(self, value: Value, is_own: Sequence[bool]) -> Value:
        """With a new axis of one element wherever `is_own` is false."""
        if all(is_own):
            return value
        sizes = iter(value.shape)
        subscript = ", ".join(":" if own else "None" for own in is_own)
        return self.pure(
            f"{value}[{subscript}]", value.dtype, tuple(next(sizes) if own else 1 for own in is_own)
        )

    def reshaped(self, value: Value, shape: Shape) -> Value:
        return (
            value
            if value.shape == shape
            else self.pure(f"tl.reshape({value}, {list(shape)})", value.dtype, shape)
        )

    def all_of(self, conditions: Sequence[Value]) -> Value:
        return reduce(partial(self.apply, "{} & {}"), conditions)

    def load(self, key: Hashable | None, pointer: Value, conditions: Sequence[Value]) -> Value:
        """Zero where a condition fails. `key` names the memory, unless the kernel never writes to it."""
        # Along an axis where the address stays the same, it is as valid as that of the first element.
        masks = [x for x in conditions if broadcast_shapes(x.shape, pointer.shape) == pointer.shape]
        text = f"tl.load({_row_major(pointer)}{f', {self.all_of(masks)}, 0' if masks else ''})"
        if key is None:
            return self.pure(text, pointer.dtype, pointer.shape)
        self._access(key, writes=False)
        return self._define(text, pointer.dtype, pointer.shape)

    def store(self, key: Hashable, pointer: Value, value: Value, conditions: Sequence[Value]) -> None:
        shape = broadcast_shapes(pointer.shape, value.shape, *(x.shape for x in conditions))
        pointer, mask = self.broadcast(pointer, shape), self.all_of(conditions) if conditions else None
        self._access(key, writes=True)
        self.line(f"tl.store({_row_major(pointer)}, {value}, {mask})")

    def _access(self, key: Hashable, writes: bool) -> None:
        """Triton chooses which thread touches an element, so any two accesses may be by different ones."""
        if _conflict(self._since_barrier, {(key, writes)}):
            self._barrier()
        for accesses in (self._since_barrier, *self._in_loops):
            accesses.add((key, writes))

    def _barrier(self) -> None:
        self.line("tl.debug_barrier()")
        self._since_barrier = set()

    @contextmanager
    def _block(self, header: str) -> Iterator[None]:
        before = set(self._since_barrier)
        self.line(header)
        self._known.append({})
        length = len(self.lines)
        yield
        if len(self.lines) == length:
            self.line("pass")
        self._known.pop()
        self._since_barrier |= before  # The block may not run.

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        with self._block(f"if {condition}:"):
            yield

    @contextmanager
    def counting(self, count: Value, disjoint: bool = False) -> Iterator[Value]:
        """A loop. If its turns are `disjoint`, none touches an element that another one writes."""
        if self._since_barrier:  # Once here, rather than in every turn.
            self._barrier()
        index = self._fresh(torch.int64, ())
        self._in_loops.append(set())
        with self._block(f"for {index} in range({count}):"):
            yield index
            if _conflict(self._since_barrier, self._in_loops.pop()) and not disjoint:
                self._barrier()
