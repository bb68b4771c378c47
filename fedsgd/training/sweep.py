"""`fedsgd.sweep`: a study from Python objects."""

import inspect
from collections.abc import Mapping
from dataclasses import MISSING, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsgd import links, samplers
from fedsgd.data import AgentData
from fedsgd.errors import SettingError
from fedsgd.parts import FACTORIES, HOMES, UNRECORDED, kind_of, parameters
from fedsgd.theory.problem import Model
from fedsgd.training.describe import arguments_of, is_rebuilt, plain
from fedsgd.training.grid import Settings, expand
from fedsgd.training.recipe import Recipe
from fedsgd.training.run import CHECKPOINT_SECONDS
from fedsgd.training.study import Cell, Study
from fedsgd.training.study_run import run_study


def _class_of(kind: str, part: Any) -> type | None:
    made = part.func if isinstance(part, partial) else part
    return made if inspect.isclass(made) else None if made is None or inspect.isroutine(made) else type(made)


def _label(value: Any) -> Any:
    """A number or a word as it is. A part as its class, with the arguments that are not the defaults."""
    if isinstance(value, list | tuple | np.ndarray | torch.dtype):
        return str(value)
    if value is None or plain(value) != UNRECORDED:
        return "None" if value is None else plain(value)
    if (cls := _class_of("", value)) is None:
        return value.__name__
    given = value.keywords if isinstance(value, partial) else {} if value is cls else arguments_of(value)
    known = parameters(cls)
    shown = [
        f"{name}={text}"
        for name, argument in given.items()
        if isinstance(text := plain(argument), int | float | str) and text != UNRECORDED
        if name not in known or text != known[name].default
    ]
    return cls.__name__ + f"({', '.join(shown)})" * bool(shown)


def _changed(key: str, part: Any, changes: Settings) -> Any:
    """The part with other arguments. A name with a dot reaches into a part's own part."""
    cls, is_factory = _class_of(key, part), isinstance(part, partial | type)
    if not changes and not (is_factory and kind_of(key) not in FACTORIES):
        return part
    arguments = dict(getattr(part, "keywords", {})) if is_factory or cls is None else arguments_of(part)
    if cls is None or not (is_factory or is_rebuilt(part, arguments)):
        raise SettingError(
            f"sweep: the {key} cannot be made again with another {next(iter(changes))}. "
            f"Give it as a class or a partial, or sweep over {key} itself."
        )
    for name in dict.fromkeys(name.partition(".")[0] for name in changes):
        if name not in parameters(cls):
            raise SettingError(
                f"sweep: {cls.__name__} has no argument {name}; it has {', '.join(parameters(cls))}"
            )
        arguments[name] = changes.get(name, arguments.get(name))
        if inner := _below(name, changes):
            arguments[name] = _changed(f"{key}.{name}", arguments[name], inner)
    made = partial(cls, *getattr(part, "args", ()), **arguments)
    return made if is_factory and kind_of(key) in FACTORIES else made()


def _below(key: str, settings: Settings) -> Settings:
    return {
        name.removeprefix(f"{key}."): value for name, value in settings.items() if name.startswith(f"{key}.")
    }


def sweep(
    model: Model | None = None,
    data: AgentData | None = None,
    *,
    sweep: Mapping[str, Any],
    out: str | Path | None = None,
    resume: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    devices: int | None = None,
    num_nodes: int | None = None,
    verbose: bool = True,
    plot: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Study:
    """Train once for each combination of the swept values. All cells see the same draws.

    Args:
        model: As for `train`, unless the sweep gives it.
        data: Likewise.
        sweep: Lists of values by setting, as {"optimizer.lr": [0.1, 0.01], "cooperation": [Alone(),
            Federated()]}. In place of a list, a dict names each value. If its values are dicts of
            settings, these change together, and the key is only a heading.
        out: A folder for the study's files, with a run folder for each cell.
        resume: Whether to go on with the study in `out`, if there is one.
        checkpoint_seconds: As for `train`.
        devices: As for `train`.
        num_nodes: As for `train`.
        verbose: Whether to show progress and the final table. Notes are shown either way.
        plot: Arguments of `PlotSettings`, for the figure in `out`.
        settings: What the cells share, as for `train`.
    """
    if dotted := [name for name in settings if "." in name]:
        raise SettingError(
            f"There is no setting {dotted[0]!r}; give it to the part itself, or put it in the sweep"
        )
    defaults = {
        entry.name: entry.default if entry.default_factory is MISSING else entry.default_factory()
        for entry in fields(Recipe)
        if entry.name in HOMES
    }
    base = defaults | {"model": model, "data": data} | settings
    made: dict[tuple[Any, ...], Any] = {}
    cells = []
    for point in expand(base, sweep, _label, _class_of):
        arguments = {
            name: value for name, value in point.settings.items() if name.partition(".")[0] not in HOMES
        }
        for kind in HOMES:
            part, changes = point.settings[kind], _below(kind, point.settings)
            if kind == "sampler" and part is None and changes:
                part = getattr(samplers, arguments["data"].default_sampler)
            if kind == "channel" and part is None and changes:
                part = links.Channel
            # Cells with the same model and data must share the objects, to share the work on them.
            key = kind, id(part), *((name, id(value)) for name, value in changes.items())
            if key not in made:
                made[key] = _changed(kind, part, changes), changes
            arguments[kind] = made[key][0]
        cells.append(Cell(point.labels, arguments))
    return run_study(
        cells,
        out=out,
        verbose=verbose,
        plot=plot,
        resume=resume,
        checkpoint_seconds=checkpoint_seconds,
        devices=devices,
        num_nodes=num_nodes,
    )
