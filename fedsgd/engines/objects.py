"""Opens Python objects: what each holds, and how to put earlier contents back."""

import contextlib
import enum
import functools
import logging
import pickle
import random
import re
import types
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from numbers import Number as PlainNumber
from pathlib import PurePath
from typing import Any, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple

import numpy as np
import torch

from fedsgd.engines.recorder import untraced
from fedsgd.engines.refusal import Untraceable

Members = dict[Any, Any]
Opener = Callable[[Any], Members]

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
_CONTAINERS = (dict, list, deque, set, torch.Tensor)  # Their subclasses may have attributes too.
_SAMPLED_ABOVE = 2**18
# torch's recurrent layers list their parameters here, and renew the lists whenever those are replaced.
_RECURRENT_CACHES = ("_flat_weights", "_flat_weight_refs")


def _for_each_type[T](function: Callable[[type], T]) -> Callable[[type], T]:
    """Each block looks at all watched objects again, so what depends only on the type is found once."""
    return functools.lru_cache(maxsize=1024)(function)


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


def _of_array(array: np.ndarray) -> Members:
    if array.dtype == object:
        return _attributes((), (), array)
    return {"contents": np.asarray(_sample(array)).tobytes()}


def _of_tensor(tensor: torch.Tensor) -> Members:
    with untraced():
        if tensor.requires_grad:  # Its values are the step's own state.
            return {"grad": tensor.grad if tensor.is_leaf else None}
        return _of_array(tensor.numpy())


def _of_function(function: types.FunctionType) -> Members:
    return {
        **dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)),
        "defaults": function.__defaults__,
        "keywords": function.__kwdefaults__,
        "attributes": vars(function),
    }


def _of_cell(cell: types.CellType) -> Members:
    with contextlib.suppress(ValueError):
        return {"value": cell.cell_contents}
    return {}


def _of_generator(get_state: Callable[[Any], Any], generator: Any) -> Members:
    with untraced():
        return {"random state": pickle.dumps(get_state(generator))}


def _named(names: Sequence[str], item: Any) -> Members:
    return {name: getattr(item, name) for name in names}


def _refuse_stream(item: Any) -> Members:
    raise Untraceable(f"it uses a {type(item).__name__}, which moves on in Python at each use")


def _attributes(slots: Sequence[str], left_out: Sequence[str], item: Any) -> Members:
    if not slots and not hasattr(item, "__dict__"):
        raise Untraceable(f"it uses a {type(item).__name__}, whose state cannot be seen")
    found = {name: getattr(item, name) for name in slots if hasattr(item, name)}
    found.update(getattr(item, "__dict__", ()))
    for name in left_out:
        found.pop(name, None)
    return found


# The first that fits a type opens it.
_OPENERS: dict[Any, Opener] = {
    (*_VALUES, *_FIXED): lambda _: {},
    (dict, frozendict): dict,
    (list, tuple, deque): lambda items: dict(enumerate(items)),
    set: lambda items: {"members": frozenset(items)},
    np.ndarray: _of_array,
    torch.Tensor: _of_tensor,
    types.FunctionType: _of_function,
    types.CellType: _of_cell,
    weakref.ref: lambda reference: {"target": reference()},
    **{kind: functools.partial(_named, names) for kind, names in _WRAPPED.items()},
    random.SystemRandom: _refuse_stream,
    **{kind: functools.partial(_of_generator, get_state) for kind, (get_state, _) in _GENERATORS.items()},
}


@_for_each_type
def _opener(kind: type) -> Opener:
    if kind is object:
        return lambda _: {}
    for kinds, opener in _OPENERS.items():
        if issubclass(kind, kinds):
            return opener
    if hasattr(kind, "__next__"):
        return _refuse_stream
    slots = [
        name
        for cls in kind.__mro__
        for name, slot in vars(cls).items()
        if "__slots__" in vars(cls) and isinstance(slot, types.MemberDescriptorType)
    ]
    return functools.partial(_attributes, slots, _RECURRENT_CACHES * issubclass(kind, torch.nn.RNNBase))


def _contents(item: Any) -> Members:
    return _opener(type(item))(item)


def members(item: Any) -> Members:
    """What the item holds, by name or position. Refuses an item whose state cannot be seen."""
    contents = _contents(item)
    if isinstance(item, _CONTAINERS) and hasattr(item, "__dict__"):
        contents["__dict__"] = vars(item)
    return contents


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
    changed = [key for key, old in before.items() if key not in after or not same(old, after[key])]
    return changed + [key for key in after if key not in before]
