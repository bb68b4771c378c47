"""Notices Python-side state that a step changes or depends on.

A trace bakes in whatever lives in Python. That is right exactly when none of it changes, so the
watch records all that the parts can reach: their attributes, their classes, and the globals and
closures that their code names. A change made by the step means that it cannot be compiled. A
change made between two blocks, say by a callback, means that it must be traced again.
"""

import dis
import random
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fedsgd.engines.objects import Members, differences, is_value, members, refill, same
from fedsgd.engines.primitives import SharedTable, Table
from fedsgd.engines.refusal import Untraceable, is_library
from fedsgd.engines.scalars import STAND_INS, original

MAX_OBJECTS = 200_000
# What these return comes from outside the program, so no snapshot could show it changing.
_OUTSIDE_MODULES = frozenset({"time", "datetime", "secrets", "uuid", "posix", "nt", "socket", "subprocess"})
_OUTSIDE_NAMES = frozenset({"open", "input", "default_rng", "SystemRandom", "RandomState", "Random"})
# These run before training, never in the step.
_SETUP_METHODS = frozenset({"__init__", "__annotate_func__", "build", "prepare", "reset_parameters"})


class Unwatched:
    """Marks machinery of fedsgd's own, which changes during a trace on purpose."""


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those that use a name, in this code and in the functions defined inside it."""
    yield from (step for step in dis.get_instructions(code) if step.opcode in dis.hasname)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _imported(value: Any) -> Any:
    """What a `lazy import` stands for, unless that is not installed."""
    if isinstance(value, types.LazyImportType):
        with suppress(ImportError):
            return value.resolve()
    return value


def _subset(namespace: Any, names: frozenset[str] | None) -> Members:
    return {
        name: original(_imported(value))
        for name, value in vars(namespace).items()
        if (name in names if names is not None else callable(value) or not name.startswith(("__", "_abc_")))
    }


class Watch:
    """A snapshot of everything that can be reached from `roots`, a dict by name."""

    def __init__(self, roots: dict[str, Any], ignored: tuple[Any, ...] = (), strict: bool = True) -> None:
        """It passes over the `ignored` types and objects and, unless `strict`, what it cannot see into."""
        self._strict = strict
        self._ignored = (Unwatched, Table, SharedTable, *(x for x in ignored if isinstance(x, type)))
        self.math_imports: list[tuple[Any, str]] = []
        self._seen: dict[int, Any] = {id(x): x for x in ignored if not isinstance(x, type)}
        # What the step turns out to use too is searched again, by the step's stricter rules.
        self._only_in_setup: set[int] = set()
        #: A label, how to look at the contents and to put others back, and the contents as they were.
        self.records: list[tuple[str, Callable[[], Members], Callable[[Members], None], Members]] = []
        generators = {  # torch's is not among them, since the recorder sees each draw from it.
            "the generator of `random`": random.random.__self__,  # type: ignore[attr-defined]
            "the generator of `numpy.random`": np.random.mtrand._rand,
        }
        for label, root in (generators | roots).items():
            self.add(label, root)

    def __contains__(self, item: Any) -> bool:
        return id(item) in self._seen or isinstance(item, self._ignored)

    def add(self, label: str, root: Any, in_step: bool = True) -> None:
        """Watch `root` and all that it can reach."""
        pending = [(label, root, in_step)]
        while pending:
            label, item, in_step = pending.pop()
            if is_value(item) or (item in self and not (in_step and id(item) in self._only_in_setup)):
                continue
            self._seen[id(item)] = item
            (self._only_in_setup.discard if in_step else self._only_in_setup.add)(id(item))
            if len(self._seen) > MAX_OBJECTS:
                if not self._strict:
                    return
                raise Untraceable(f"it can reach over {MAX_OBJECTS:,} Python objects, too many to watch")
            if isinstance(item, type):
                if not is_library(item.__module__):
                    found = self._search(item.__name__, item, None).items()
                    pending += [(f"{item.__name__}.{k}", v, k not in _SETUP_METHODS) for k, v in found]
                    pending += [(base.__name__, base, True) for base in item.__bases__]
                continue
            if (
                isinstance(item, types.FunctionType)
                and item.__closure__ is None
                and is_library(item.__module__)
            ):
                continue
            try:
                contents = members(item)
            except Untraceable as refusal:
                if not self._strict:
                    continue
                refusal.args = (f"{refusal.args[0]} ({label})",)
                raise
            self.records.append((label, partial(members, item), partial(refill, item), contents))
            pending += [(_child(label, item, key), value, in_step) for key, value in contents.items()]
            pending.append((type(item).__name__, type(item), True))
            if isinstance(item, types.FunctionType):
                pending += self.named_by(item, in_step)

    def named_by(self, function: types.FunctionType, in_step: bool = True) -> list[tuple[str, Any, bool]]:
        """Watch the globals and module attributes that a user's function names, and list their values."""
        if is_library(function.__globals__.get("__name__")):
            return []
        steps = list(_instructions(function.__code__))
        names = frozenset(step.argval for step in steps)
        global_names = frozenset(step.argval for step in steps if step.opname.endswith("_GLOBAL"))
        found = {
            f"the global {k}": v
            for k, v in self._search("the global", _Globals(function), global_names).items()
        }
        modules = [*found.values(), *(sys.modules.get(s.argval) for s in steps if s.opname == "IMPORT_NAME")]
        visited = set()
        for module in modules:
            if isinstance(module, types.ModuleType) and module not in visited:
                visited.add(module)
                attributes = (
                    _subset(module, names)
                    if is_library(module.__name__)
                    else self._search(module.__name__, module, names)
                )
                modules += attributes.values()
                found |= {
                    f"{module.__name__}.{k}": v for k, v in attributes.items() if _may_hold_state(module, v)
                }
        outside = [label for label, value in found.items() if _comes_from_outside(value)]
        in_step = in_step and self._strict
        if in_step and (outside := outside + sorted(global_names & {"open", "input"})):
            place = f"{function.__qualname__}, line {function.__code__.co_firstlineno}"
            raise Untraceable(f"it uses {outside[0]}, whose result comes from outside the step ({place})")
        if in_step and "type" in global_names and global_names & {"int", "float"}:
            raise Untraceable(
                f"it may test a number with type(), where isinstance would compile ({function.__qualname__})"
            )
        return [(label, value, in_step) for label, value in found.items()]

    def _search(self, label: str, namespace: Any, names: frozenset[str] | None) -> Members:
        def put_back(contents: Members) -> None:
            for name in differences(contents, _subset(namespace, names)):
                if name in contents:
                    setattr(namespace, name, contents[name])
                else:
                    delattr(namespace, name)

        contents = _subset(namespace, names)
        functions = {
            name: value for name, value in contents.items() if isinstance(value, types.BuiltinFunctionType)
        }
        if not isinstance(namespace, type):
            self.math_imports += [
                (namespace, name) for name, value in functions.items() if value in STAND_INS
            ]
        self.records.append((label, partial(_subset, namespace, names), put_back, contents))
        return contents

    def holds_id_of(self, item: Any) -> bool:
        """Whether `id(item)` is among the watched keys, values or members of sets."""
        held = (x for *_, contents in self.records for x in (*contents, *contents.values()))
        return any(id(item) in x if isinstance(x, frozenset) else same(x, id(item)) for x in held)

    def change(self, within: tuple[str, ...] = ("",)) -> str | None:
        """The name of something that is no longer as it was, among those whose names start so."""
        for label, look, _, contents in self.records:
            if label.startswith(within) and (changed := differences(contents, look())):
                key = changed[0]
                named = isinstance(key, str) and key not in ("value", "contents", "random state", "members")
                return f"{label}{' ' if label == 'the global' else '.'}{key}" if named else label
        return None

    def check(self) -> None:
        if changed := self.change():
            raise Untraceable(f"it changes {changed}, which lives in Python")

    def restore(self) -> None:
        for _, _, put_back, contents in self.records:
            put_back(contents)


class _Globals:
    """A function's globals, as attributes."""

    def __init__(self, function: types.FunctionType) -> None:
        self.__dict__ = function.__globals__


def _comes_from_outside(value: Any) -> bool:
    if isinstance(value, types.ModuleType) or not callable(value):
        return False
    module = getattr(value, "__module__", None)
    return module in _OUTSIDE_MODULES or (
        is_library(module) and getattr(value, "__name__", "") in _OUTSIDE_NAMES
    )


def _may_hold_state(module: types.ModuleType, value: Any) -> bool:
    return not is_library(module.__name__) or _comes_from_outside(value)


def _child(label: str, item: Any, key: Any) -> str:
    if isinstance(item, types.CellType):
        return label
    return f"{label}.{key}" if isinstance(key, str) else f"{label}[{key if is_value(key) else '…'}]"
