"""Turns the objects of a training back into the flat settings of config.yaml."""

import inspect
from dataclasses import fields
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsgd.data import AgentData
from fedsgd.parts import HOMES, SUPPLIED, UNRECORDED, parameters
from fedsgd.samplers import Sampler
from fedsgd.settings import RunSettings
from fedsgd.training.simulation import Simulation

_LARGEST_ARRAY = 10_000


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, np.ndarray | np.generic | torch.Tensor) and np.prod(value.shape) <= _LARGEST_ARRAY:
        return _plain(value.tolist())
    if isinstance(value, list | tuple) and UNRECORDED not in (entries := [_plain(entry) for entry in value]):
        return entries
    return UNRECORDED


def _class_name(kind: str, cls: Any) -> str:
    if not inspect.isclass(cls) or "<" in cls.__qualname__:
        return UNRECORDED
    is_built_in = any(getattr(import_module(home), cls.__name__, None) is cls for home in HOMES[kind])
    return cls.__name__ if is_built_in else f"{cls.__module__}.{cls.__qualname__}"


def _part(key: str, kind: str, cls: Any, values: dict[str, Any]) -> dict[str, Any]:
    """A part's class and its arguments. One that `values` lacks cannot be recorded."""
    settings = {key: _class_name(kind, cls)}
    for name in parameters(cls) if inspect.isclass(cls) else ():
        value = values.get(name, UNRECORDED)
        if isinstance(value, Sampler):
            settings |= _part(f"{key}.{name}", kind, type(value), vars(value))
        elif name not in SUPPLIED.get(kind, ()):
            # Data stays out of the folder, however small.
            is_data = (
                kind == "data" and name.endswith(("features", "targets", "agent_ids")) and np.ndim(value) > 0
            )
            settings[f"{key}.{name}"] = UNRECORDED if is_data else _plain(value)
    return settings


def _given(key: str, part: Any, known: dict[str, Any] | None = None) -> dict[str, Any]:
    """An instance keeps its arguments as attributes; a class or a partial shows them in its call."""
    cls, keywords = (part.func, part.keywords) if isinstance(part, partial) else (part, {})
    if inspect.isclass(cls) and not getattr(part, "args", ()):
        defaults = {
            name: entry.default for name, entry in parameters(cls).items() if entry.default is not entry.empty
        }
        return _part(key, key, cls, defaults | keywords | (known or {}))
    return (
        _part(key, key, type(part), getattr(part, "__dict__", {}))
        if not inspect.isfunction(part)
        else {key: UNRECORDED}
    )


def describe(simulation: Simulation, data: AgentData) -> dict[str, Any]:
    recipe, optimizer = simulation.recipe, simulation.rule.example
    settings = _given("model", recipe.model) | _given("data", data) | _given("sampler", recipe.sampler)
    if isinstance(recipe.model, torch.nn.Module) and any(p.any() for p in recipe.model.parameters()):
        settings["model.weights"] = UNRECORDED
    chosen = {} if simulation.rule.chosen_lr is None else {"lr": simulation.rule.chosen_lr}
    if len(optimizer.param_groups) > 1:
        settings["optimizer"] = UNRECORDED
    elif isinstance(recipe.optimizer, partial | type):
        settings |= _given("optimizer", recipe.optimizer, chosen)
    else:
        settings |= _part(
            "optimizer", "optimizer", type(optimizer), vars(optimizer) | optimizer.param_groups[0]
        )
    settings |= _given("scheduler", recipe.scheduler) if recipe.scheduler else {}
    settings |= _given("cooperation", recipe.cooperation)
    settings |= {"loss": UNRECORDED} if recipe.loss else {}
    return settings | {entry.name: _plain(getattr(recipe, entry.name)) for entry in fields(RunSettings)}
