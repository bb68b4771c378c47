"""What `fedsgd predict` and `fedsgd plot` do with stored runs."""

import os
import sys
from itertools import takewhile
from pathlib import Path

import yaml

from fedsgd.cli.build import find_class, plot_arguments
from fedsgd.cli.libraries import import_libraries
from fedsgd.cli.settings import Settings, flags_of
from fedsgd.errors import SettingError
lazy from fedsgd.training.result import Result
lazy from fedsgd.training.storage import csv_text, write_table
lazy from fedsgd.training.stored import load
lazy from fedsgd.training.study import Cell, Study


def _parsed(arguments: list[str], known: tuple[str, ...]) -> tuple[list[str], Settings]:
    """The paths, and the flags after them."""
    paths = list(takewhile(lambda argument: not argument.startswith("--"), arguments))
    flags = dict(flags_of(arguments[len(paths) :]))
    if unknown := [key for key in flags if key.partition(".")[0] not in known]:
        raise SettingError(f"There is no flag --{unknown[0]} here. The flags are: --{', --'.join(known)}.")
    return paths, flags


def _new_file(name: str) -> Path:
    if (path := Path(name).expanduser()).exists():
        raise SettingError(f"--out: {path} exists. Choose another name, or remove it.")
    return path


def predict(arguments: list[str]) -> None:
    paths, flags = _parsed(arguments, ("out", "model", "header", "skip_lines", "decimal", "sheet"))
    if len(paths) != 2:
        raise SettingError("Give a run's folder and a file of new rows: fedsgd predict RUN FILE")
    out = _new_file(flags.pop("out")) if "out" in flags else None
    import_libraries()
    result = load(paths[0], find_class("model", flags.pop("model")) if "model" in flags else None)
    if not isinstance(result, Result):
        raise SettingError(f"{paths[0]} is a study; name the folder of one of its cells")
    layout = {key: yaml.safe_load(x) if key in ("header", "skip_lines") else x for key, x in flags.items()}
    table = result.predict(paths[1], **layout)
    if out:
        write_table(out, table)
        print(f"Wrote {len(table):,} predictions to {out}.")
    else:
        sys.stdout.write(csv_text(table))


def plot(arguments: list[str]) -> None:
    paths, flags = _parsed(arguments, ("out", "plot"))
    if not paths:
        raise SettingError("Give the folders of the runs: fedsgd plot RUN [RUN ...]")
    settings = plot_arguments(flags)
    name = flags.get("out", "comparison")
    out = _new_file(name if Path(name).suffix else f"{name.rstrip('.')}.{settings.get('format', 'png')}")
    import_libraries()
    whole = [Path(path).expanduser().resolve() for path in paths]
    common = Path(os.path.commonpath([path.parent for path in whole]))
    loaded = {str(path.relative_to(common)): load(path) for path in whole}
    cells = []
    for name, one in loaded.items():
        if isinstance(one, Study):
            cells += [
                Cell({"run": f"{name}: {x.name}"}, {}, status=x.status, result=x.result) for x in one.cells
            ]
        else:
            cells.append(
                Cell({"run": name}, {}, status="finished" if one.is_finished else "interrupted", result=one)
            )
    (Study(cells) if len(loaded) > 1 else one).plot(out, **settings)
    print(f"Wrote {out}.")
