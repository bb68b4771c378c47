"""Many copies of a stateful Python object, such as an optimizer: one for each slot of each run.

Eagerly these are real objects. For a trace, their state is lifted into tables. An object passes
through *phases*: not yet built, fresh from its first call, warmed up. Within a phase its structure
and its unchanging values are fixed, and its tensors and changing numbers are table rows. Each
phase is traced apart, and ends by storing the number of the next, so the kernel follows the same
finite-state machine as the object. If the phases never repeat, the object cannot be compiled.
"""

import types
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd.engines import trees
from fedsgd.engines.objects import Members, is_value, members, refill
from fedsgd.engines.primitives import Column, Index, branching, machine, when
from fedsgd.engines.recorder import storage_id, untraced
from fedsgd.engines.refusal import Untraceable
from fedsgd.engines.scalars import Number, tensor_of
from fedsgd.engines.tracer import Tracer
from fedsgd.engines.watch import Unwatched, Watch

MAX_PHASES = 12


class _Walk:
    """Visits what an object owns, and replaces each leaf by `visit(path, leaf)`."""

    def __init__(self, shared: Watch, visit: Callable[[str, Any], Any]) -> None:
        self.shared, self.visit = shared, visit
        self.paths: dict[int, str] = {}
        self.structure: dict[str, Any] = {}
        self.containers: list[tuple[Any, Members]] = []

    def __call__(self, item: Any, path: str = "") -> Any:
        if is_value(item) or type(item) is Number:
            return self.visit(path, item)
        if isinstance(item, tuple):
            self.structure[path] = type(item), len(item)
            items = [self(entry, f"{path}/{place}") for place, entry in enumerate(item)]
            if all(new is old for new, old in zip(items, item, strict=True)):
                return item
            return item._make(items) if hasattr(item, "_make") else tuple(items)
        if item in self.shared or isinstance(item, type | types.ModuleType):
            self.structure[path] = id(item)
            self.shared.add(path, item)
            return item
        if id(item) in self.paths:
            self.structure[path] = self.paths[id(item)]
            return item
        self.paths[id(item)] = path
        if isinstance(item, Tensor):
            self(vars(item), f"{path}/attributes")
            return self.visit(path, item)
        self._watch_code_of(item)
        self.structure[path] = type(item), getattr(item, "__code__", None), getattr(item, "__name__", None)
        contents = {key: self(value, f"{path}/{self._label(key)}") for key, value in members(item).items()}
        refill(item, contents)
        self.containers.append((item, contents))
        return item

    def _watch_code_of(self, item: Any) -> None:
        self.shared.add(type(item).__name__, type(item))
        if isinstance(item, types.FunctionType):
            for label, value, _ in self.shared.named_by(item):
                self.shared.add(label, value)

    def _label(self, key: Any) -> str:
        if isinstance(key, Tensor) and id(key) in self.paths:
            return self.paths[id(key)].strip("/").replace("/", ".")
        if not is_value(key):
            raise Untraceable(f"it keeps state in a dict whose keys are of type {type(key).__name__}")
        return (
            str(key) if isinstance(key, int) or (isinstance(key, str) and key.isidentifier()) else repr(key)
        )


@dataclass
class _Phase:
    replica: Any = None
    containers: list[tuple[Any, Members]] = field(default_factory=list)
    fixed: dict[str, Any] = field(default_factory=dict)
    lifted: dict[str, Column] = field(default_factory=dict)


class Replicas[Replica](Unwatched):
    """`slots` independent objects in each run. Each is made by `build(carry)` at its first use."""

    def __init__(self, name: str, slots: int, build: Callable[[Any], Replica]) -> None:
        self.name, self.slots, self.build = name, slots, build
        self.live: dict[tuple[int, int], Replica] = {}
        self._phase_column = Column(f"{name}/phase", slots, (), torch.int64, optional=True)
        self._phases = [_Phase()]

    def reset(self, slot: Index) -> None:
        """Discard the object, so that the next use builds a new one."""
        active = machine()
        if active.tracing:
            active.write(self._phase_column, slot, torch.tensor(0))
        else:
            self.live.pop((int(active.run), int(slot)), None)

    def use[T](self, slot: Index, action: Callable[[Replica, T], T], carry: T) -> T:
        """`action(object, carry)`, which may change the object and returns a new carry."""
        active = machine()
        if not isinstance(active, Tracer):
            key = int(active.run), int(slot)
            if key not in self.live:
                self.live[key] = self.build(carry)
            return action(self.live[key], carry)
        trace_phase = partial(self._trace_phase, active, slot, action)
        if (result := self._if_stateless(active, trace_phase, carry)) is not None:
            return result

        def advance(number: int, value: T) -> T:
            value, following, rows = trace_phase(number, value)
            for column, row in rows.items():
                active.write(column, slot, row)
            if following != number:
                active.write(self._phase_column, slot, torch.tensor(following))
            return value

        current = active.read(self._phase_column, slot)
        for number, _ in enumerate(self._phases):  # The list grows as phases lead to new ones.
            carry = when(current == number, partial(branching, partial(advance, number)), carry)
        return carry

    def _if_stateless[T](self, tracer: Tracer, trace_phase: Callable[..., Any], carry: T) -> T | None:
        """The result, if every phase gives the very same one. Such an object needs no table."""
        number, visited, outcomes = 0, set[int](), set[tuple[Any, ...]]()
        while number not in visited and len(outcomes) < 2:
            visited.add(number)
            traced, question = tracer.follow(partial(trace_phase, number), carry)
            if question is not None:
                return None
            result, number, _ = traced  # type: ignore[misc]
            outcomes.add(tuple(map(tracer.node, trees.flatten(result).values())))
        return result if len(outcomes) == 1 else None

    def _trace_phase[T](
        self, tracer: Tracer, slot: Index, action: Callable[[Replica, T], T], number: int, carry: T
    ) -> tuple[T, int, dict[Column, Tensor]]:
        phase = self._phases[number]
        replica = self._enter(tracer, phase, slot) if number else self.build(carry)
        result = action(replica, carry)
        following, rows = self._leave(tracer, phase, replica)
        return result, self._number_of(following), rows

    def _enter(self, tracer: Tracer, phase: _Phase, slot: Index) -> Replica:
        def load(path: str, leaf: Any) -> Any:
            if path not in phase.lifted:
                return leaf
            row = tracer.read(phase.lifted[path], slot)
            if not isinstance(leaf, Tensor):
                return Number(row)
            with untraced():  # The tensor object stays, since optimizers key their state by it.
                leaf.data, leaf.grad = row, None
            return leaf

        for container, contents in phase.containers:
            refill(container, contents)
        return _Walk(tracer.watch, load)(phase.replica)

    def _leave(self, tracer: Tracer, before: _Phase, replica: Replica) -> tuple[_Phase, dict[Column, Tensor]]:
        after, rows = _Phase(replica), {}
        storages: dict[int, str] = {}

        def store(path: str, leaf: Any) -> Any:
            if is_value(leaf):
                is_number = isinstance(leaf, int | float | np.int64) and not isinstance(leaf, bool)
                # A number stays a constant of the kernel until it is first seen to change.
                if not is_number or before.fixed.get(path, repr(leaf)) == repr(leaf):
                    after.fixed[path] = repr(leaf)
                    return leaf
            if isinstance(leaf, Tensor) and storages.setdefault(storage_id(leaf), path) != path:
                raise Untraceable(f"its tensors {storages[storage_id(leaf)]} and {path} share memory")
            if isinstance(leaf, Tensor) and leaf.is_leaf and leaf.grad is not None:
                raise Untraceable(f"it keeps a .grad on its own tensor {path}")
            row = tensor_of(leaf)
            after.fixed[path] = Tensor if isinstance(leaf, Tensor) else Number
            after.lifted[path] = Column(
                self.name + path, self.slots, tuple(row.shape), row.dtype, optional=True
            )
            rows[after.lifted[path]] = row
            return leaf

        walk = _Walk(tracer.watch, store)
        walk(replica)
        after.containers, after.fixed = walk.containers, after.fixed | walk.structure
        return after, rows

    def _number_of(self, new: _Phase) -> int:
        for number, phase in enumerate(self._phases):
            if (phase.fixed, phase.lifted) == (new.fixed, new.lifted):
                return number
        if len(self._phases) == MAX_PHASES:
            last = self._phases[-1]
            paths = [path for path, value in new.fixed.items() if last.fixed.get(path, ...) != value]
            paths += [path for path, column in new.lifted.items() if last.lifted.get(path) != column]
            raise Untraceable(f"the state of its {self.name} keeps changing in form, at {[*paths, '/'][0]}")
        self._phases.append(new)
        return len(self._phases) - 1
