"""What a checkpoint records of its training, so that no other one can resume from it."""

import hashlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import torch
import yaml
from scipy import sparse
from torch import Tensor

from fedsgd.data import Rows
from fedsgd.engines import Draw
from fedsgd.errors import ResumeError, SettingError
from fedsgd.parts import HOMES, LINKS, UNRECORDED, parameters
from fedsgd.ranks import Ranks
from fedsgd.samplers import Sampler
from fedsgd.theory.problem import Problem
from fedsgd.training.describe import arguments_of, plain
from fedsgd.training.recipe import Recipe
from fedsgd.training.simulation import Simulation

Identity = dict[str, Any]

_DIGEST = "contents "
_AT_DEFAULT = "the default"


def _digest(*chunks: bytes) -> str:
    return _DIGEST + hashlib.sha256(b"".join(chunks)).hexdigest()[:16]


def _value(value: Any) -> Any:
    """A file counts by its contents, so that it may move."""
    if isinstance(value, Path) and value.is_file():
        with value.open("rb") as file:
            return _digest(hashlib.file_digest(file, "sha256").digest())
    if isinstance(value, nx.Graph) and len(value):
        value = nx.to_scipy_sparse_array(value, weight=None)
    if sparse.issparse(value):
        return _digest(*(part.astype(float).tobytes() for part in sparse.find(value)))
    if isinstance(value, Tensor):  # A sketch stands for the model's weights.
        is_fixed = value.layout == torch.strided and not value.requires_grad and not value.is_complex()
        return _value(value.cpu().double().numpy()) if is_fixed else UNRECORDED
    if isinstance(value, np.ndarray) and value.dtype != object and plain(value) == UNRECORDED:
        return _digest(value.tobytes())
    if isinstance(value, list | tuple):
        return [_value(entry) for entry in value]
    if isinstance(value, partial):
        return [_value(value.func), sorted([name, _value(x)] for name, x in value.keywords.items())]
    return value.__name__ if isinstance(value, type) else plain(value)


def _settings(key: str, part: Any, skipped: Iterable[str] = ()) -> Identity:
    """Only those that are not at their defaults, so that a later release may add more."""
    found, known = {key: type(part).__name__}, parameters(type(part))
    for name, given in arguments_of(part).items():
        if isinstance(given, Sampler):
            found |= _settings(f"{key}.{name}", given)
        elif name not in skipped and (value := _value(given)) not in (
            UNRECORDED,
            _value(known[name].default),
        ):
            found[f"{key}.{name}"] = value
    return found


def _callable(key: str, given: Any) -> Identity:
    """A module with its layers, or a function or a class with any arguments that it has been given."""
    if isinstance(given, torch.nn.Module):
        layers = (_settings(f"{key}.{name}".rstrip("."), layer) for name, layer in given.named_modules())
        return {name: value for settings in layers for name, value in settings.items()}
    called = getattr(given, "func", given)
    arguments = {f"{key}.{name}": _value(value) for name, value in getattr(given, "keywords", {}).items()}
    return {key: getattr(called, "__name__", type(called).__name__), **arguments}


def _sketch(tensors: Iterable[Tensor]) -> Tensor:
    """For each tensor a scale and a random sum, which unlike a hash bear another machine's rounding."""
    sketches = []
    for tensor in tensors:
        rows = torch.atleast_2d(tensor.detach()) if tensor.dim() < 2 else tensor.detach().flatten(1)
        rows = rows.double()
        left, right = (1 + Draw(side).uniform(size) for side, size in enumerate(rows.shape))
        sums = rows @ (right - 1.5)
        sketches.append([sums.norm().item(), (sums @ (left - 1.5)).item()])
    return torch.tensor(sketches, dtype=torch.float64)


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.numel() > 0


def _data_sketch(problem: Problem) -> Tensor:
    rows = problem.precise.examples()
    test = rows.test if isinstance(problem.precise, Rows) else None
    return _sketch([rows.features, rows.targets, rows.sizes, problem.weights, *(test or ())])


def identity_of_data(problem: Problem) -> Identity:
    return {"The data": problem.recall("sketch", lambda: _data_sketch(problem))}


def _of_parts(recipe: Recipe, data: Any, model: Any) -> Identity:
    """Of all but the optimizer."""
    # The sketch stands for what the data reads.
    sources = [
        name for name in parameters(type(data)) if name.endswith(("path", "features", "targets", "ids"))
    ]
    found = _settings("data", data, sources) | _callable("model", model)
    for kind in ("sampler", "cooperation", *LINKS):
        found |= _settings(kind, part) if (part := getattr(recipe, kind)) else {}
    for kind in ("scheduler", "loss"):
        found |= _callable(kind, given) if (given := getattr(recipe, kind)) else {}
    return found | {name: getattr(recipe, name) for name in ("runs", "seed", "points")}


def identity_of_recipe(recipe: Recipe, data: Any) -> Identity:
    """As much as is known of a training before it is set up."""
    found = _of_parts(recipe, data, recipe.model) | _callable("optimizer", recipe.optimizer)
    found |= {f"optimizer.{name}": _value(x) for name, x in getattr(recipe.optimizer, "defaults", {}).items()}
    return found | {"steps": recipe.steps, "dtype": recipe.dtype, "metrics": _value(recipe.metrics)}


def identity_of(simulation: Simulation, data: Any) -> Identity:
    """To be taken before the first step."""
    problem, optimizer = simulation.problem, simulation.rule.example
    found = _of_parts(simulation.recipe, data, problem.model.module)
    found["optimizer"], known = type(optimizer).__name__, parameters(type(optimizer))
    for name in known.keys() & optimizer.defaults.keys():
        values = [_value(group[name]) for group in optimizer.param_groups]
        if values != [_value(known[name].default)]:
            found[f"optimizer.{name}"] = values[0] if len(values) == 1 else values
    found |= {"dtype": str(problem.dtype), "metrics": list(simulation.curves.metrics)}
    return found | {
        **identity_of_data(problem),
        "The model's start": _sketch(filter(_is_plain, problem.model.module.state_dict().values())).float(),
    }


def _are_close(old: Tensor, new: Tensor) -> bool:
    tolerance = 1e-12 if old.dtype == torch.float64 else 1e-5
    return old.shape == new.shape and bool(((old - new).abs() <= tolerance * old[:, :1]).all())


def _differences(old: Identity, new: Identity) -> str:
    differences: list[str] = []
    for key in {**old, **new}:
        before, now = old.get(key, _AT_DEFAULT), new.get(key, _AT_DEFAULT)
        if isinstance(before, Tensor):
            differences += (
                []
                if differences or (isinstance(now, Tensor) and _are_close(before, now))
                else [f"{key} is not what it was"]
            )
        elif isinstance(now, Tensor) or (
            before != now and repr(before) != repr(now)
        ):  # NaN differs from itself.
            is_file = str(before).startswith(_DIGEST)
            differences.append(
                f"{key} has other contents"
                if is_file
                else f"{key} was {before!s:.60}, and is now {now!s:.60}"
            )
    return "; ".join(differences[:5])


def require_same(old: Identity, new: Identity) -> None:
    if differences := _differences(old, new):
        raise ResumeError(f"{differences}. Only steps may change.")


def require_same_everywhere(ranks: Ranks, own: Identity) -> None:
    first, *others = ranks.gather(own)
    for rank, other in enumerate(others, start=1):
        if differences := _differences(first, other):
            raise SettingError(
                f"All processes must be given the same training. From process 0 to {rank}: {differences}."
            )


def require_same_config(
    old: dict[str, Any], new: dict[str, Any], identity: Identity, stored: Identity | None
) -> None:
    """A config also has the arguments that a part does not keep under their own names."""
    new = yaml.safe_load(yaml.safe_dump(new))
    if stored:
        # The identities have the run's own settings, built-in classes under any name, and files' contents.
        keys = [key for key in new if key in old and ("." in key or (key in HOMES and "." in str(old[key])))]
        keys = [key for key in keys if not key.endswith("path") and _DIGEST not in str(stored.get(key))]
    else:  # A release that is newer than the folder has more settings, which matter only if they are used.
        keys = [key for key in {**old, **new} if key in old or key in identity]
    fixed = [key for key in keys if key not in ("steps", "engine", "device") and not key.startswith("plot.")]
    require_same(*({key: config[key] for key in fixed if key in config} for config in (old, new)))
