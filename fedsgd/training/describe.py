"""Turns the objects of a training back into the flat settings of config.yaml."""

import inspect
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsgd.data import AgentData
from fedsgd.parts import (
    FACTORIES,
    LINKS,
    NESTED,
    SUPPLIED,
    UNRECORDED,
    built_in_class,
    kind_of,
    parameters,
)
from fedsgd.samplers import Sampler
from fedsgd.settings import RunSettings
from fedsgd.training.simulation import Simulation

_LARGEST_ARRAY = 10_000


def plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, np.ndarray | np.generic | torch.Tensor) and np.prod(value.shape) <= _LARGEST_ARRAY:
        return plain(value.tolist())
    if isinstance(value, list | tuple) and UNRECORDED not in (entries := [plain(entry) for entry in value]):
        return entries
    return UNRECORDED


def _class_name(kind: str, cls: Any) -> str:
    if not inspect.isclass(cls) or "<" in cls.__qualname__:
        return UNRECORDED
    is_built_in = built_in_class(kind, cls.__name__) is cls
    return cls.__name__ if is_built_in else f"{cls.__module__}.{cls.__qualname__}"


def _state(part: Any) -> dict[str, Any]:
    """The plain attributes of an object and, if it is a module, its tensors."""
    state = {name: kept for name, value in vars(part).items() if (kept := plain(value)) != UNRECORDED}
    state |= {
        name: getattr(value, "__code__", value.__name__)
        for name, value in vars(part).items()
        if inspect.isroutine(value)
    }
    if isinstance(part, torch.nn.Module):
        tensors = [*part.parameters(), *part.buffers()]
        state["layers"] = [
            repr(part),
            *(len(x._forward_hooks | x._forward_pre_hooks) for x in part.modules()),
        ]
        state["tensors"] = [(x.dtype, x.requires_grad, x.tolist()) for x in tensors]
    return state


def is_rebuilt(part: Any, arguments: dict[str, Any]) -> bool:
    """Whether these arguments give the same object, which a subclass or a later change may prevent."""
    try:
        with torch.random.fork_rng(devices=[]):
            twin = type(part)(**arguments)
    except Exception:  # The arguments were a guess, so any error only means that it was wrong.
        return False
    state, is_module = _state(part), isinstance(part, torch.nn.Module)
    # Training leaves attributes on the other parts, but only the seed in place of what their class has.
    added = vars(part).keys() - vars(twin).keys()
    if any(is_module or (hasattr(type(part), name) and name != "seed") for name in added):
        return False
    return all(state.get(name) == value for name, value in _state(twin).items() if name != "trainer")


def _part(key: str, kind: str, cls: Any, values: dict[str, Any]) -> dict[str, Any]:
    """A part's class and its arguments."""
    settings = {key: _class_name(kind, cls)}
    for name, value in values.items():
        if isinstance(value, Sampler):
            settings |= _instance(f"{key}.{name}", kind, value)
        elif NESTED.get(name) in FACTORIES and value is not None:
            settings |= _factory(f"{key}.{name}", value)
        elif name not in SUPPLIED.get(kind, ()):
            # Data stays out of the folder, however small.
            is_data = name.endswith(("features", "targets", "agent_ids")) and np.ndim(value) > 0
            settings[f"{key}.{name}"] = UNRECORDED if is_data else plain(value)
    return settings


def arguments_of(part: Any) -> dict[str, Any]:
    """A guess that each argument is kept in the attribute of its name, which `is_rebuilt` can check."""
    return {name: vars(part).get(name, UNRECORDED) for name in parameters(type(part))}


def _instance(key: str, kind: str, part: Any) -> dict[str, Any]:
    arguments = arguments_of(part)
    settings = _part(key, kind, type(part), arguments)
    if UNRECORDED not in settings.values() and not is_rebuilt(part, arguments):
        settings[f"{key}.state"] = UNRECORDED
    return settings


def _factory(key: str, factory: Any) -> dict[str, Any]:
    """A class or a partial shows its arguments in its call. Any other callable hides them."""
    cls, keywords = (factory.func, factory.keywords) if isinstance(factory, partial) else (factory, {})
    if not inspect.isclass(cls) or (isinstance(factory, partial) and factory.args):
        return {key: UNRECORDED}
    defaults = {name: x.default for name, x in parameters(cls).items() if x.default is not x.empty}
    return _part(key, kind_of(key), cls, defaults | keywords)


def describe(simulation: Simulation, data: AgentData) -> dict[str, Any]:
    recipe, optimizer = simulation.recipe, simulation.rule.example
    is_module = isinstance(recipe.model, torch.nn.Module)
    settings = _instance("model", "model", recipe.model) if is_module else _factory("model", recipe.model)
    settings |= _instance("data", "data", data) | _instance("sampler", "sampler", recipe.sampler)
    if isinstance(recipe.optimizer, partial | type):
        settings |= _factory("optimizer", recipe.optimizer)
    else:
        # Only the stock optimizers are known to keep their arguments, unchanged, in their one group.
        group, *others = optimizer.param_groups
        is_plain = "." not in _class_name("optimizer", type(optimizer)) and not others
        is_whole = len(group["params"]) == len(simulation.problem.model.shapes)
        arguments = {name: group[name] for name in parameters(type(optimizer)) if name in group}
        described = _part("optimizer", "optimizer", type(optimizer), arguments)
        settings |= described if is_plain and is_whole and not optimizer.state else {"optimizer": UNRECORDED}
    settings |= _factory("scheduler", recipe.scheduler) if recipe.scheduler else {}
    for kind in ("cooperation", *LINKS):
        settings |= _instance(kind, kind, part) if (part := getattr(recipe, kind)) else {}
    settings |= {"loss": UNRECORDED} if recipe.loss else {}
    return settings | {entry.name: plain(getattr(recipe, entry.name)) for entry in fields(RunSettings)}
