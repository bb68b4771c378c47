"""Opens Python objects: what each holds, and how to put earlier contents back."""

import contextlib
import enum
import functools
import logging
import operator
import pickle
import random
import re
import types
import weakref
from collections import deque
from numbers import Number as PlainNumber
from pathlib import PurePath
from typing import Any, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple

import numpy as np
import torch

from fedsgd.engines.recorder import untraced
from fedsgd.engines.refusal import Untraceable

Members = dict[Any, Any]

_VALUES = (PlainNumber, str, bytes, range, frozenset, enum.Enum, PurePath, np.generic, np.dtype, re.Pattern)
_VALUES += (type(None), type(...), sentinel, slice, torch.dtype, torch.device, torch.Size)  # type: ignore[assignment]
_FIXED = (type, types.ModuleType, logging.Logger, np.ufunc, types.MethodDescriptorType, types.GenericAlias)
_FIXED += (types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType)  # type: ignore[assignment]
_FIXED += (TypeVar, ParamSpec, TypeVarTuple, TypeAliasType)  # type: ignore[assignment]
_WRAPPED = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    np.random.Generator: ("bit_generator",),
}
_GENERATORS: dict[type, Any] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (lambda g: g.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.BitGenerator: (lambda g: g.state, lambda g, state: setattr(g, "state", state)),
    torch.Generator: (lambda g: g.get_state().numpy(), lambda g, state: g.set_state(torch.from_numpy(state))),
}
_SAMPLED_ABOVE = 2**18
# torch's recurrent layers list their parameters here, and renew the lists whenever those are replaced.
_RECURRENT_CACHES = ("_flat_weights", "_flat_weight_refs")


# Each block looks at all watched objects again, so what depends only on the type is worked out once.
_for_each_type = functools.lru_cache(maxsize=1024)


@_for_each_type
def _is_value_type(kind: type) -> bool:
    return issubclass(kind, _VALUES)


def is_value(item: Any) -> bool:
    """Whether the item cannot change, and compares by what it holds."""
    return _is_value_type(type(item))


def same(left: Any, right: Any) -> bool:
    return left is right or (is_value(left) and type(left) is type(right) and bool(left == right))


def _sample(array: np.ndarray) -> np.flatiter | np.ndarray:
    return array.flat[:: 1 + array.size // _SAMPLED_ABOVE]


@_for_each_type
def _slots(kind: type) -> list[str]:
    return [
        name
        for cls in kind.__mro__
        for name, slot in vars(cls).items()
        if "__slots__" in vars(cls) and isinstance(slot, types.MemberDescriptorType)
    ]


def members(item: Any) -> Members:
    """What the item holds, by name or position. Refuses an item whose state cannot be seen."""
    is_container = isinstance(item, dict | list | deque | set | torch.Tensor)
    return _contents(item) | ({"__dict__": vars(item)} if is_container and hasattr(item, "__dict__") else {})


def _contents(item: Any) -> Members:
    if is_value(item) or isinstance(item, _FIXED) or type(item) is object:
        return {}
    if isinstance(item, dict | frozendict):
        return dict(item)
    if isinstance(item, list | tuple | deque):
        return dict(enumerate(item))
    if isinstance(item, set):
        return {"members": frozenset(item)}
    if isinstance(item, np.ndarray) and item.dtype != object:
        return {"contents": np.asarray(_sample(item)).tobytes()}
    if isinstance(item, torch.Tensor):
        with untraced():
            if item.requires_grad:  # Its values are the step's own state.
                return {"grad": item.grad if item.is_leaf else None}
            return _contents(item.numpy())
    if isinstance(item, types.FunctionType):
        cells = dict(zip(item.__code__.co_freevars, item.__closure__ or (), strict=True))
        return {
            **cells,
            "defaults": item.__defaults__,
            "keywords": item.__kwdefaults__,
            "attributes": vars(item),
        }
    if isinstance(item, types.CellType):
        with contextlib.suppress(ValueError):
            return {"value": item.cell_contents}
        return {}
    if isinstance(item, weakref.ref):
        return {"target": item()}
    for kind, names in _WRAPPED.items():
        if isinstance(item, kind):
            return {name: getattr(item, name) for name in names}
    if isinstance(item, random.SystemRandom) or hasattr(type(item), "__next__"):
        raise Untraceable(f"it uses a {type(item).__name__}, which moves on in Python at each use")
    for kind, (get_state, _) in _GENERATORS.items():
        if isinstance(item, kind):
            with untraced():
                return {"random state": pickle.dumps(get_state(item))}
    slots = _slots(type(item))
    if not slots and not hasattr(item, "__dict__"):
        raise Untraceable(f"it uses a {type(item).__name__}, whose state cannot be seen")
    caches = _RECURRENT_CACHES if isinstance(item, torch.nn.RNNBase) else ()
    return {
        **{name: getattr(item, name) for name in slots if hasattr(item, name)},
        **{name: value for name, value in getattr(item, "__dict__", {}).items() if name not in caches},
    }


def refill(item: Any, contents: Members) -> None:
    """Make `members(item)` equal `contents` again."""
    present, contents = _contents(item), {k: v for k, v in contents.items() if not same(k, "__dict__")}
    if not differences(contents, present):
        return
    if isinstance(item, dict | set):
        item.clear()
        item.update(contents["members"] if isinstance(item, set) else contents)
    elif isinstance(item, list | deque):
        item.clear()
        item.extend(contents.values())
    elif "grad" in contents and isinstance(item, torch.Tensor):
        item.grad = contents["grad"]
    elif isinstance(item, np.ndarray | torch.Tensor):
        with untraced():
            array = np.asarray(item)
        array.flat[:: 1 + array.size // _SAMPLED_ABOVE] = np.frombuffer(contents["contents"], array.dtype)
    elif isinstance(item, types.CellType):
        item.cell_contents = contents.get("value")
    elif "random state" in contents:
        set_state = next(pair[1] for kind, pair in _GENERATORS.items() if isinstance(item, kind))
        with untraced():
            set_state(item, pickle.loads(contents["random state"]))
    else:
        for name in differences(contents, present):
            if name in contents:
                object.__setattr__(item, name, contents[name])
            else:
                object.__delattr__(item, name)


def differences(before: Members, after: Members) -> list[Any]:
    """The keys whose values were added, removed or replaced."""
    if before.keys() == after.keys() and all(map(operator.is_, before.values(), map(after.get, before))):
        return []
    changed = [key for key, old in before.items() if key not in after or not same(old, after[key])]
    return changed + [key for key in after if key not in before]
