"""What `fedsgd train` and `fedsgd analyze` do with their settings."""

import os
import pickle
import sys
import time
from pathlib import Path
from typing import Any

from fedsgd.checks import choice
from fedsgd.cli.build import NOTHING, build, find_class, plot_arguments
from fedsgd.cli.libraries import import_libraries
from fedsgd.cli.settings import Settings
from fedsgd.errors import FedSGDError, SettingError
from fedsgd.parts import HOMES
lazy from fedsgd.ranks import is_follower, launched
lazy from fedsgd.training import analysis, run
lazy from fedsgd.training.grid import expand
lazy from fedsgd.training.study import Cell, Study
lazy from fedsgd.training.study_run import run_study


def _unused_folder() -> Path:
    stem = time.strftime("%Y-%m-%d_%H-%M-%S")
    path = Path("runs") / stem
    return path.with_name(f"{stem}_{os.getpid()}") if path.exists() else path


def _heading(config: Settings) -> str:
    return " · ".join(config[kind] for kind in HOMES if kind in config)


def _cells(shared: Settings, sweep: Settings) -> tuple[list[Cell], Settings]:
    """The cells, and the study's own config.yaml."""

    def class_of(kind: str, name: Any) -> type | None:
        return None if name in NOTHING else find_class(kind, name)

    def as_parsed(key: str, value: Any) -> Any:
        """With numbers as numbers and paths made absolute, so that the config works from any folder."""
        if isinstance(value, dict):
            return {name: as_parsed(name, entry) for name, entry in value.items()}
        return parsed.get((key, repr(value)), value)

    cells: list[Cell] = []
    built: dict[str, Any] = {}
    parsed: dict[tuple[str, str], Any] = {}
    for labels, settings in expand(shared, sweep, str, class_of):
        arguments, config = build(settings, built)
        parsed |= {(key, repr(value)): config[key] for key, value in settings.items() if key in config}
        # As parsed, so that a number is one in the tables.
        numbers = {
            key: str(value) if isinstance(value, list) else value
            for key in labels
            if not isinstance(sweep[key], dict) and isinstance(value := config.get(key), int | float | list)
        }
        cells.append(Cell(labels | numbers, arguments, config))
    if len({cell.name for cell in cells}) < len(cells):
        raise SettingError("--sweep lists one number twice, written in two ways")
    swept = {
        key: as_parsed(key, values)
        if isinstance(values, dict)
        else [as_parsed(key, value) for value in values]
        for key, values in sweep.items()
    }
    return cells, as_parsed("", shared) | {"sweep": swept}


def study(given: Settings, out: str | Path, **keeping: Any) -> Study:
    """Run the sweep that the settings hold."""
    shared = {key: value for key, value in given.items() if key not in ("sweep", "out")}
    plot = plot_arguments(shared)
    cells, config = _cells(shared, given["sweep"])
    config |= {f"plot.{name}": value for name, value in plot.items()}
    return run_study(cells, out=out, verbose=True, plot=plot, config=config, **keeping)


def _keeping(given: Settings) -> Settings:
    """Takes out the settings that say how a run is kept, and that have no bearing on its result."""
    keeping: Settings = {
        "resume": choice("resume", str(given.pop("resume", False)).lower(), ("true", "false")) == "true"
    }
    numbers = (key for key in ("checkpoint_seconds", "devices", "num_nodes") if key in given)
    return keeping | {key: _number(key, given.pop(key)) for key in numbers}


def _number(key: str, value: Any) -> float:
    try:
        return float(value)
    except ValueError, TypeError:
        raise SettingError(f"--{key} must be a number, got {value!r}") from None


def _train(given: Settings, keeping: Settings, is_first: bool) -> None:
    out, refused = str(given.pop("out", None) or _unused_folder()), []
    if given["sweep"]:
        refused = [cell.name for cell in study(given, out, **keeping).cells if cell.status == "refused"]
    else:
        del given["sweep"]
        plot = plot_arguments(given)
        settings, config = build(given)
        if is_first:
            print(_heading(config), flush=True)
        run.train(**settings, out=out, plot=plot, config=config, **keeping)
    if is_first:
        print(f"Wrote {out}. To see the curves: tensorboard --logdir {out}")
    if refused and is_first:
        raise FedSGDError(f"These cells were refused, for the reasons above: {'; '.join(refused)}")


def train(given: Settings) -> None:
    whole, keeping = pickle.dumps(given), _keeping(given)
    if keeping["resume"] and not given.get("out"):
        raise SettingError("--resume needs the run's folder: --resume FOLDER, or --out FOLDER --resume")
    command = [sys.executable, "-P", "-c", f"from {__name__} import follow; follow()"]
    with (
        launched(keeping.get("devices"), keeping.get("num_nodes"), command, whole) as ranks,
        ranks.together(),
    ):
        _train(given, keeping, ranks.is_first)


def follow() -> None:
    """A process that `train` has started. Its settings come from that one, which also reports all errors."""
    import_libraries()
    try:
        train(pickle.load(sys.stdin.buffer))
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("FEDSGD_TRACEBACK"):
            raise
        sys.exit(1 if is_follower() else f"error: {error}")  # An orphan has to speak for itself.


def analyze(given: Settings) -> None:
    goal: dict[str, Any] = {key: given.pop(key) for key in ("target", "target_metric") if key in given}
    goal |= {"target": _number("target", goal["target"])} if "target" in goal else {}
    given.pop("out", None)
    _keeping(given)
    plot_arguments(given)
    if sweep := given.pop("sweep"):
        jobs = [(cell.name, cell.arguments) for cell in _cells(given, sweep)[0]]
    else:
        settings, config = build(given)
        jobs = [(_heading(config), settings)]
    for place, (heading, settings) in enumerate(jobs):
        print("\n" * bool(place) + heading, flush=True)
        print(analysis.analyze(**settings, **goal))
