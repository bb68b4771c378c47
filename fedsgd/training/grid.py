"""Expands a sweep into the settings of each of its cells."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any, NamedTuple

from fedsgd.errors import SettingError
from fedsgd.parts import HOMES, NESTED, parameters
from fedsgd.training.costs import COSTS

Settings = dict[str, Any]

MAX_CELLS = 1000
# Columns of a study's tables.
_TAKEN = ("cell", "status", "step", *COSTS, "lr", "spectral_gap", "epsilon")


class Point(NamedTuple):
    """One cell: a label for each swept key that bears on it, and all of its flat settings."""

    labels: Settings
    settings: Settings


def _choices(key: str, values: Any, label_of: Callable[[Any], Any]) -> list[tuple[Any, Settings]]:
    """Each value's label, and the settings that it changes."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise SettingError(f"sweep: {key} needs a list of values, got {values!r}")
    if isinstance(values, Mapping):
        choices = [
            (str(label), dict(value) if isinstance(value, Mapping) else {key: value})
            for label, value in values.items()
        ]
    else:
        listed = values.tolist() if hasattr(values, "tolist") else values
        choices = [(label_of(value), {key: value}) for value in listed]
    labels = [label for label, _ in choices]
    if not labels:
        raise SettingError(f"sweep: {key} has no values")
    if len(set(labels)) < len(labels):
        repeated = next(label for label in labels if labels.count(label) > 1)
        raise SettingError(
            f"sweep: {key} has {repeated} twice. If these differ, name them: {{'first': …, 'second': …}}"
        )
    if key in _TAKEN:
        hint = "; the step size is optimizer.lr" * (key == "lr")
        raise SettingError(f"sweep: {key} is no setting, and is taken as the name of a column{hint}")
    return choices


def expand(
    base: Settings,
    sweep: Mapping[str, Any],
    label_of: Callable[[Any], Any],
    class_of: Callable[[str, Any], type | None],
) -> list[Point]:
    """Every combination, with the last key changing fastest.

    Where the sweep changes a part, a shared argument goes only to the classes that take it.
    """
    if not isinstance(sweep, Mapping) or not sweep:
        raise SettingError(
            f"sweep must map settings to lists, as {{'optimizer.lr': [0.1, 0.01]}}; got {sweep!r}"
        )
    axes = {key: _choices(key, values, label_of) for key, values in sweep.items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise SettingError(f"The sweep has {count:,} cells, and the limit is {MAX_CELLS:,}")
    changed = [{name for _, changes in choices for name in changes} for choices in axes.values()]
    if twice := [
        name for place, names in enumerate(changed) for other in changed[:place] for name in names & other
    ]:
        raise SettingError(f"sweep: {twice[0]} is set by two of its keys")
    points = [
        Point(
            {key: label for key, (label, _) in zip(axes, cell, strict=True)},
            base | {name: value for _, changes in cell for name, value in changes.items()},
        )
        for cell in product(*axes.values())
    ]

    def takes(settings: Settings, owner: str, key: str) -> bool:
        cls = class_of(owner, settings.get(owner))
        return cls is not None and key.removeprefix(f"{owner}.").partition(".")[0] in parameters(cls)

    swept_parts = [key for key in set().union(*changed) if key in HOMES or key.rpartition(".")[2] in NESTED]
    for owner, key in [(x, key) for x in swept_parts for key in {*base, *axes} if key.startswith(f"{x}.")]:
        takers = [takes(point.settings, owner, key) for point in points]
        # One that no class takes stays, so that it is reported as a mistake.
        if any(takers) or (key not in axes and takes(base, owner, key)):
            for point in (point for point, is_taken in zip(points, takers, strict=True) if not is_taken):
                point.settings.pop(key, None)
                point.labels.pop(key, None)
    return list({tuple(point.labels.items()): point for point in points}.values())
