"""Undoes what a training changed in the user's own parts, before the next training uses them."""

import io
import random
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from fedsgd.engines.objects import Members, differences, is_value, members, refill
from fedsgd.engines.refusal import Untraceable, is_library
from fedsgd.engines.watch import Unwatched
from fedsgd.errors import SettingError
from fedsgd.parts import LINKS
from fedsgd.samplers import Sampler
from fedsgd.training.recipe import Recipe

_ATTRIBUTE = "_fedsgd_carryover"
# Other objects of libraries, such as loggers and files, are no part's state.
_HOLDERS = (dict, frozendict, list, tuple, set, deque, SimpleNamespace, np.ndarray, torch.Tensor, Sampler)
_GENERATORS = (random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState)

#: By an object's id: its name, the object, and what it holds. That is None for an iterator.
Contents = dict[int, tuple[str, Any, Members | None]]


def _is_users(item: Any) -> bool:
    return not is_library(type(item).__module__)


def _contents(name: str, part: Any) -> Contents:
    found: Contents = {}
    pending = [(name, part)]
    while pending:
        label, item = pending.pop()
        if is_value(item) or id(item) in found or isinstance(item, io.IOBase | Unwatched):
            continue
        if isinstance(item, Iterator):
            found[id(item)] = label, item, None
        elif isinstance(item, (*_HOLDERS, *_GENERATORS, torch.Generator)) or _is_users(item):
            # A tensor that NumPy cannot show, such as a sparse one, counts as a constant.
            with suppress(Untraceable, TypeError, RuntimeError):
                found[id(item)] = label, item, (held := members(item))
                pending += [(f"{name}.{key}" if item is part else label, x) for key, x in held.items()]
    return found


def _is_sampled(item: Any, held: Members) -> bool:
    """Of a large array, `members` gives only some entries."""
    return isinstance(item, np.ndarray | torch.Tensor) and 0 < len(held.get("contents", b"")) < item.nbytes


class Carryover(Unwatched):
    """What one training changes in a part. It stays on the part, which shows those changes until the next."""

    def __init__(self, name: str, part: Any) -> None:
        if earlier := vars(part).get(_ATTRIBUTE):
            earlier.undo()
        vars(part)[_ATTRIBUTE] = self
        self._name, self._part, self._before = name, part, _contents(name, part)
        self._changes: list[tuple[str, Any, Members | None, Members | None]] = []

    def close(self) -> None:
        """The training has ended, so any later change is the user's."""
        now = _contents(self._name, self._part)
        for key, (label, item, before) in self._before.items():
            if before is None:
                self._changes += [(label, item, None, None)] * (key in now)
            elif differences(before, after := members(item)):
                self._changes.append((label, item, before, after))
        self._before = {}

    def undo(self) -> None:
        held = _contents(self._name, self._part) if self._changes else {}
        for label, item, before, _ in self._changes:
            if id(item) in held and (before is None or _is_sampled(item, before)):
                raise SettingError(
                    f"An earlier training has moved {label} on, and it cannot be put back. "
                    f"Make a new {type(self._part).__name__} for each training, or set that up in prepare."
                )
        for _, item, before, after in self._changes:
            if before is None or after is None:
                continue
            if not (since := differences(after, now := members(item))):
                refill(item, before)
            elif not isinstance(item, list | deque):
                kept = {key: x for key, x in before.items() if key not in since}
                refill(item, kept | {key: now[key] for key in since if key in now})


def start_afresh(recipe: Recipe) -> list[Carryover]:
    """Built-in parts keep their state in tables, so only the user's own classes are followed."""
    parts = {name: getattr(recipe, name) for name in ("sampler", "cooperation", *LINKS)}
    name = "sampler"
    while not _is_users(parts[name]) and isinstance(source := getattr(parts[name], "source", None), Sampler):
        parts[name := f"{name}.source"] = source
    return [Carryover(name, part) for name, part in parts.items() if _is_users(part)]
