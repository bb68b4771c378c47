"""What `fedsgd train` and `fedsgd analyze` do with their settings."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsgd.cli.build import build, find_class, plot_arguments
from fedsgd.cli.settings import Settings
from fedsgd.errors import FedSGDError, SettingError
from fedsgd.parts import HOMES

if TYPE_CHECKING:
    from fedsgd.training.study import Cell, Study


def _unused_folder() -> Path:
    stem = time.strftime("%Y-%m-%d_%H-%M-%S")
    path = Path("runs") / stem
    return path.with_name(f"{stem}_{os.getpid()}") if path.exists() else path


def _heading(config: Settings) -> str:
    return " · ".join(config[kind] for kind in HOMES if kind in config)


def _cells(shared: Settings, sweep: Settings) -> "list[Cell]":
    from fedsgd.training.grid import expand
    from fedsgd.training.study import Cell

    def class_of(kind: str, name: Any) -> type | None:
        return None if name in (None, "null") else find_class(kind, name)

    cells, built = [], {}  # type: ignore[var-annotated]
    for labels, settings in expand(shared, sweep, str, class_of):
        arguments, config = build(settings, built)
        # As parsed, so that a number is one in the tables.
        numbers = {
            key: value
            for key in labels
            if not isinstance(sweep[key], dict) and isinstance(value := config.get(key), int | float)
        }
        cells.append(Cell(labels | numbers, arguments, config))
    if len({cell.name for cell in cells}) < len(cells):
        raise SettingError("--sweep lists one number twice, written in two ways")
    return cells


def study(given: Settings, out: str | Path, *, verbose: bool = True) -> "Study":
    """Run the sweep that the settings hold."""
    from fedsgd.training.study import run_study

    shared = {key: value for key, value in given.items() if key not in ("sweep", "out")}
    plot = plot_arguments(shared)
    config = {key: value for key, value in given.items() if key != "out"}
    return run_study(_cells(shared, given["sweep"]), out=out, verbose=verbose, plot=plot, config=config)


def train(given: Settings) -> None:
    out, refused = str(given.pop("out", None) or _unused_folder()), []
    if given["sweep"]:
        refused = [cell.name for cell in study(given, out).cells if cell.status == "refused"]
    else:
        del given["sweep"]
        plot = plot_arguments(given)
        settings, config = build(given)
        from fedsgd.training.run import train

        print(_heading(config), flush=True)
        train(**settings, out=out, plot=plot, config=config)
    print(f"Wrote {out}. To see the curves: tensorboard --logdir {out}")
    if refused:
        raise FedSGDError(f"These cells were refused, for the reasons above: {'; '.join(refused)}")


def analyze(given: Settings) -> None:
    goal: dict[str, Any] = {key: given.pop(key) for key in ("target", "target_metric") if key in given}
    try:
        goal |= {"target": float(goal["target"])} if "target" in goal else {}
    except (ValueError, TypeError):
        raise SettingError(f"--target must be a number, got {goal['target']!r}") from None
    given.pop("out", None)
    plot_arguments(given)
    if sweep := given.pop("sweep"):
        jobs = [(cell.name, cell.arguments) for cell in _cells(given, sweep)]
    else:
        settings, config = build(given)
        jobs = [(_heading(config), settings)]
    from fedsgd.training.analysis import analyze

    for place, (heading, settings) in enumerate(jobs):
        print("\n" * bool(place) + heading, flush=True)
        print(analyze(**settings, **goal))
