"""The eager engine's state in Python objects, as plain values that load without unpickling."""

import inspect
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd.engines.objects import differences, is_value
from fedsgd.engines.recorder import storage_id
from fedsgd.engines.refusal import Untraceable
from fedsgd.engines.watch import Watch
from fedsgd.errors import ResumeError

_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}
_GENERATORS: dict[type, Any] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.BitGenerator: (lambda g: g.state, lambda g, state: setattr(g, "state", state)),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
}


def _generator(item: Any) -> tuple[Any, Any]:
    """The item that holds a random state, and the functions that get and set it."""
    item = getattr(item, "bit_generator", item)
    return item, next((pair for kind, pair in _GENERATORS.items() if isinstance(item, kind)), None)


def _name(item: Any) -> str:
    """Enough to tell a constant, a function or a class from another that could stand in its place."""
    return repr(item) if is_value(item) else getattr(item, "__qualname__", type(item).__name__)


class Encoder:
    """Describes an object and all that it holds. What is `shared` is left for the next process to make."""

    def __init__(self, shared: Any = ()) -> None:
        self._shared, self._numbers, self._held = shared, dict[int, int](), list[Any]()
        self._storages: set[int] = set()

    def __call__(self, item: Any) -> Any:
        if type(item) in _PLAIN:
            return item
        if type(item) is tuple:
            return "tuple", [self(entry) for entry in item]
        if isinstance(item, np.generic):
            return "number", str(item.dtype), item.item()
        if is_value(item) or item in self._shared or inspect.isroutine(item) or inspect.isclass(item):
            return "kept", _name(item)
        if id(item) in self._numbers:
            return "same", self._numbers[id(item)]
        self._numbers[id(item)] = len(self._held)
        self._held.append(item)
        return self._contents(item)

    def _contents(self, item: Any) -> tuple[Any, ...]:
        if isinstance(item, Tensor):
            if storage_id(item) in self._storages:
                raise Untraceable("it keeps two tensors that share memory")
            self._storages.add(storage_id(item))
            return "tensor", item.detach(), item.requires_grad
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            return "array", torch.from_numpy(item.copy())
        if type(item) in (list, set, deque):
            return type(item).__name__, [self(entry) for entry in item], getattr(item, "maxlen", None)
        if type(item) in (dict, defaultdict, OrderedDict):
            factory = getattr(getattr(item, "default_factory", None), "__name__", None)
            return "dict", [(self(key), self(value)) for key, value in item.items()], factory
        holder, access = _generator(item)
        if access:
            return "generator", Encoder()(access[0](holder))
        if hasattr(item, "__dict__") and not isinstance(item, Iterable):
            return "object", _name(item), {name: self(value) for name, value in vars(item).items()}
        raise Untraceable(f"it keeps a {type(item).__name__}")


class Decoder:
    """Gives what `Encoder` described, by changing the `fresh` object that stands in its place, if any."""

    def __init__(self) -> None:
        self._made: list[Any] = []

    def __call__(self, saved: Any, fresh: Any = None) -> Any:
        if not isinstance(saved, tuple):
            return saved
        kind, *details = saved
        if kind == "same":
            return self._made[details[0]]
        if kind == "number":
            return np.dtype(details[0]).type(details[1])
        if kind == "tuple":
            return tuple(self._entries(details[0], fresh))
        if (kind == "generator" and fresh is None) or (
            kind in ("kept", "object") and _name(fresh) != details[0]
        ):
            what = "a generator" if kind == "generator" else details[0]
            raise ResumeError(
                f"Its optimizer came by {what} during training, which a checkpoint cannot hold."
            )
        return fresh if kind == "kept" else self._filled(kind, details, fresh)

    def _entries(self, saved: list[Any], fresh: Any) -> list[Any]:
        olds = list(fresh) if isinstance(fresh, list | tuple | deque) else []
        return [self(entry, old) for entry, old in zip(saved, olds + [None] * len(saved), strict=False)]

    def _filled(self, kind: str, details: list[Any], fresh: Any) -> Any:
        self._made.append(item := self._empty(kind, details, fresh))
        if kind == "generator":
            holder, access = _generator(item)
            access[1](holder, Decoder()(details[0]))
        elif kind == "object":
            vars(item).update({name: self(value, vars(item).get(name)) for name, value in details[1].items()})
        elif kind == "dict":
            olds = dict(item)
            item.clear()
            for key, value in details[0]:
                decoded = self(key)
                item[decoded] = self(value, olds.get(decoded))
        elif kind in ("list", "set", "deque"):
            entries = self._entries(details[0], fresh)
            item.clear()
            (item.update if kind == "set" else item.extend)(entries)
        return item

    @staticmethod
    def _empty(kind: str, details: list[Any], fresh: Any) -> Any:
        if kind == "tensor" and isinstance(fresh, torch.nn.Parameter):
            fresh.data = details[0].clone()
        elif kind == "tensor":
            return details[0].clone().requires_grad_(details[1])
        elif kind == "array":
            return details[0].numpy().copy()
        elif kind == "deque":
            return deque(maxlen=details[1])
        elif kind in _SEQUENCES:
            return _SEQUENCES[kind]()
        elif kind == "dict" and not isinstance(fresh, dict):
            factory = {made.__name__: made for made in (dict, list, int, float)}.get(details[1])
            if details[1] and not factory:
                raise ResumeError(
                    "Its optimizer made a defaultdict during training that a checkpoint cannot hold."
                )
            return defaultdict(factory) if factory else OrderedDict()
        return fresh


class PartsState:
    """What the steps have changed in the user's parts since this was made, and in the global generators."""

    def __init__(self, parts: dict[str, Any], ignored: tuple[Any, ...]) -> None:
        self._refusal = ""
        try:
            self.watch = Watch(parts, ignored)
        except Untraceable as refusal:
            self.watch, self._refusal = Watch(parts, ignored, strict=False), str(refusal)

    @staticmethod
    def _globals() -> list[Any]:
        return [random.random.__self__, np.random.mtrand._rand]  # type: ignore[attr-defined]

    def encoded(self) -> dict[str, Any]:
        """Raises `Untraceable` where that is not all of it."""
        if self._refusal:
            raise Untraceable(self._refusal)
        changes = {}
        for place, (label, look, _, before) in enumerate(self.watch.records):
            now = look()
            if (keys := differences(before, now)) and not label.startswith("the generator of"):
                if any(type(now.get(key, ...)) not in _PLAIN or type(key) not in _PLAIN for key in keys):
                    raise Untraceable(f"it changes {label}, where only plain numbers and words can be stored")
                changes[place] = label, {key: now[key] for key in keys}
        return {"changes": changes, "generators": Encoder()(self._globals())}

    def restore(self, saved: dict[str, Any]) -> None:
        Decoder()(saved["generators"], self._globals())
        for place, (label, values) in saved["changes"].items():
            if place >= len(self.watch.records) or self.watch.records[place][0] != label:
                raise ResumeError(f"Its steps changed {label}, which cannot be found now.")
            _, look, put_back, _ = self.watch.records[place]
            put_back(look() | values)
