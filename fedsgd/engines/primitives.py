"""The primitives that join straight-line PyTorch code into a step: `loop`, `each` and `Table`.

The fourth, `draw`, is in `randomness`. Each call goes to the active machine, which either does it
at once (the eager engine) or records it (the tracer).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.engines import trees
from fedsgd.engines.ambient import Ambient
from fedsgd.errors import FedSGDError, SettingError

Index = int | Tensor

#: Starts the names of columns that change only the rounding, and whose contents are checked before use.
DISPENSABLE = "dispensable "
_CACHE_LINE_PAIR = 128


@dataclass(frozen=True)
class Column:
    """One tensor-valued field of a table. An `optional` one is dropped if the step never reads it."""

    name: str
    rows: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    optional: bool = False


class Memory(dict[Column, Tensor]):
    """The contents of all tables, each column as a tensor (runs, rows, ...), zero at first."""

    def __init__(self, runs: int) -> None:
        super().__init__()
        self.runs = runs

    def __missing__(self, column: Column) -> Tensor:
        size = column.rows * torch.Size(column.shape).numel()
        checks.fits_in_memory(
            f"The state '{column.name}' of {self.runs:,} runs",
            self.runs * (size * column.dtype.itemsize + _CACHE_LINE_PAIR),
            "Lower runs or the number of agents.",
        )
        self[column] = self._zeros(column, size).view(self.runs, column.rows, *column.shape)
        return self[column]

    def _zeros(self, column: Column, size: int) -> Tensor:
        # Threads work on different runs, and must not write to the same cache line.
        padded = size + -size % (_CACHE_LINE_PAIR // column.dtype.itemsize)
        return torch.zeros(self.runs, padded, dtype=column.dtype)[:, :size]


def required(value: Tensor, condition: Tensor, message: str) -> Tensor:
    """`value`, but the run stops with `message` where the condition is false."""
    if not condition.all():
        raise FedSGDError(f"The step stopped because {message}.")
    return value


class Machine:
    """Does each primitive at once, in Python, for one run. This defines what the primitives mean."""

    tracing = False

    def __init__(self, memory: Memory, seed: int = 0, run: int = 0) -> None:
        self.memory = memory
        self.seed: Index = seed
        self.run: Index = run
        #: What is added to the run's number in its draws, where other processes take the earlier runs.
        self.first_run: Index | None = None
        self.depth = 0
        self.ambient: Ambient | None = None

    def loop[T](self, count: Index, body: Callable[[Tensor, T], T], carry: T) -> T:
        # Values pass in and out as copies, so that changing one in place never reaches another.
        for index in range(int(count)):
            carry = body(torch.tensor(index), trees.copied(carry))
        return trees.copied(carry)

    def each(self, ids: Tensor, body: Callable[[Tensor], Any], is_summed: Callable[[str], bool]) -> Any:
        """`is_summed` says, for the path of each leaf, whether it is summed or stacked."""
        first = trees.copied(body(ids[0].clone()))
        kept = {path: [leaf] for path, leaf in trees.flatten(first).items()}
        for one in ids[1:]:
            for (path, rows), leaf in zip(
                kept.items(), trees.flatten(body(one.clone())).values(), strict=True
            ):
                rows.append(rows.pop() + leaf if is_summed(path) else leaf)
        leaves = (rows[0] if is_summed(path) else torch.stack(rows) for path, rows in kept.items())
        return trees.rebuild(first, leaves)

    def read(self, column: Column, row: Index) -> Tensor:
        return self.memory[column][self.run, row].clone()

    def write(self, column: Column, row: Index, value: Tensor) -> None:
        self.memory[column][self.run, row] = value

    def read_shared(self, values: Tensor, row: Index) -> Tensor:
        return values[row].clone()

    def require(self, value: Tensor, condition: Tensor, message: str) -> Tensor:
        return required(value, condition, message)

    def by_operators(self, function: Callable[[Any], Any], value: Tensor) -> Tensor:
        """`function(value)`, where the function uses only operators that `ir.Node` has too."""
        return function(value)

    def note_non_zeros(self, matrix: Tensor, starts: Tensor, ends: Tensor, *entries: Tensor) -> None:
        """A hint that the matrix is made of these rows of a CSR matrix's columns and numbers."""

    def branching[T](self, function: Callable[[T], T], carry: T) -> T:
        return trees.copied(function(carry))


_active: ContextVar[Machine | None] = ContextVar("machine", default=None)


def machine() -> Machine:
    """The active machine. Outside an engine, parts run on a throwaway eager one."""
    return _active.get() or Machine(Memory(1))


@contextmanager
def running_on(active: Machine) -> Iterator[None]:
    token = _active.set(active)
    try:
        yield
    finally:
        _active.reset(token)


@contextmanager
def carrying(values: list[Tensor]) -> Iterator[Ambient]:
    """Let these values follow the code through the primitives, as `ambient` describes."""
    active = machine()
    active.ambient = Ambient(values)
    try:
        yield active.ambient
    finally:
        active.ambient = None


def _with_carry[T](primitive: Callable[..., Any], body: Callable[..., T], carry: T) -> T:
    ambient = machine().ambient
    return ambient.through(primitive, body, carry) if ambient else primitive(body, carry)


def _nested(body: Callable[..., Any], *arguments: Any) -> Any:
    active = machine()
    active.depth += 1
    try:
        return trees.tensors(body(*arguments))
    finally:
        active.depth -= 1


def _check_layout(what: str, before: Any, after: Any) -> None:
    if trees.layout(before) != trees.layout(after):
        raise SettingError(
            f"{what} must keep its shapes and dtypes from step to step, but "
            f"{trees.layout(before)} became {trees.layout(after)}"
        )


def loop[T](count: Index, body: Callable[[Tensor, T], T], carry: T) -> T:
    """`carry = body(i, carry)` for i = 0 … count − 1. The count may be a tensor, and may be 0."""

    def checked(index: Tensor, before: T) -> T:
        after = _nested(body, index, before)
        _check_layout("State", before, after)
        return after

    return _with_carry(partial(machine().loop, count), checked, trees.tensors(carry))


def when[T](condition: bool | Tensor, body: Callable[[T], T], carry: T) -> T:
    """`body(carry)` if the condition holds, otherwise `carry`: a loop of one turn or none."""
    return loop(condition, lambda _, value: body(value), carry)


def each(ids: int | Tensor, body: Callable[[Tensor], Any], *, summed: bool = False) -> Any:
    """`body(id)` for each id, or for 0 … ids − 1, stacked in rows or summed in order.

    The calls must be independent: none may read or write a table row that another one writes.
    """
    ids = torch.arange(ids) if isinstance(ids, int) else ids
    active, turn = machine(), partial(_nested, body)
    if active.ambient:
        return active.ambient.across(partial(active.each, ids), turn, lambda _: summed)
    return active.each(ids, turn, lambda _: summed)


def branching[T](function: Callable[[T], T], carry: T) -> T:
    """`function(carry)`, where the function may use Python's `if` on the values of tensors.

    The tracer calls it once for each path, so it must not write to a table before its last `if`.
    """
    return _with_carry(machine().branching, function, carry)


class Table:
    """Rows of state that each run keeps for itself. The first write fixes what a row holds."""

    def __init__(self, name: str, rows: int) -> None:
        self.name, self.rows = name, rows
        self._blank: Any = None
        self._written = False

    def _column(self, path: str, leaf: Tensor) -> Column:
        return Column(self.name + path, self.rows, tuple(leaf.shape), leaf.dtype)

    def read(self, row: Index) -> Any:
        if not self._written:
            raise SettingError(f"The table '{self.name}' is read before anything was written to it")
        active = machine()
        return trees.map_tree(lambda path, leaf: active.read(self._column(path, leaf), row), self._blank)

    def write(self, row: Index, value: Any) -> None:
        value = trees.tensors(value)
        if not self._written:
            self._blank = trees.map_tree(lambda _, leaf: _Blank(leaf.shape, leaf.dtype), value)
            self._written = True
        _check_layout(f"The state in '{self.name}'", self._blank, value)
        active = machine()
        for path, leaf in trees.flatten(value).items():
            active.write(self._column(path, leaf), row, leaf)

    def contents(self, memory: Memory) -> Any:
        """Every row of every run, for use between blocks: tensors of shape (runs, rows, ...)."""
        return trees.map_tree(lambda path, leaf: memory[self._column(path, leaf)], self._blank)


@dataclass(frozen=True)
class _Blank:
    shape: torch.Size
    dtype: torch.dtype


class SharedTable:
    """Rows that all runs read, and that the caller may overwrite in `values` between blocks."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def read(self, row: Index) -> Tensor:
        return machine().read_shared(self.values, row)
