"""Many trainings that differ in a few settings, run and reported together."""

import math
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from fedsgd import checks
from fedsgd.errors import DivergenceError, SettingError
from fedsgd.parts import UNRECORDED
from fedsgd.plot_settings import PlotSettings
from fedsgd.training.costs import COSTS
from fedsgd.training.experiment import Experiment
from fedsgd.training.folder import RunFolder
from fedsgd.training.forecast import PREDICTED, lines_of
from fedsgd.training.result import FORMAT, Result
from fedsgd.training.run import Training
from fedsgd.training.setup import Problems

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class Cell:
    """One training of a study. A diverged one has the curves up to then, and a refused one no result."""

    labels: dict[str, Any]
    arguments: dict[str, Any]
    config: dict[str, Any] | None = None
    status: Literal["pending", "finished", "diverged", "refused"] = "pending"
    result: Result | None = None
    error: str = ""
    folder: str | None = None

    def described(self, keys: Iterable[str], *, brief: bool = False) -> str:
        """A part's or a group's name speaks for itself. Other values need their key, or its last word."""
        words = []
        for key in (key for key in keys if key in self.labels):
            label, shown = self.labels[key], key.rpartition(".")[2] if brief else key
            words.append(label if isinstance(label, str) and "." not in key else f"{shown}={label}")
        return ", ".join(words)

    @property
    def name(self) -> str:
        return self.described(self.labels)


@dataclass(repr=False)
class Study:
    """What a sweep gives back. `cells` has each one's labels, status, error and result."""

    cells: list[Cell]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for cell in self.cells for key in cell.labels))

    @property
    def numeric_keys(self) -> list[str]:
        return [
            key for key in self.keys if all(isinstance(cell.labels.get(key, 0), Real) for cell in self.cells)
        ]

    @property
    def results(self) -> dict[str, Result]:
        """By the name of the cell."""
        return {cell.name: cell.result for cell in self.cells if cell.result}

    def _headed(self, cell: Cell, table: pd.DataFrame) -> pd.DataFrame:
        heading = {
            "cell": cell.name,
            **{key: cell.labels.get(key) for key in self.keys},
            "status": cell.status,
        }
        return pd.DataFrame(heading, index=range(max(1, len(table)))).join(table.reset_index(drop=True))

    @cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each cell and logged step: the swept keys, `status`, costs, metrics and theory."""
        tables = [
            self._headed(cell, cell.result.table() if cell.result else pd.DataFrame()) for cell in self.cells
        ]
        return _stacked(tables)

    @cached_property
    def final(self) -> pd.DataFrame:
        """The last row of each cell, and the `lr` that it used. A cell that did not finish has no values."""
        rows = []
        for cell in self.cells:
            last = (
                cell.result.table().tail(1) if cell.result and cell.status == "finished" else pd.DataFrame()
            )
            rows.append(self._headed(cell, last).assign(lr=cell.result and cell.result.lr))
        return _stacked(rows)

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of the study's summary.json."""
        cells = [
            {"name": cell.name, "labels": cell.labels, "status": cell.status, "folder": cell.folder}
            | ({"error": cell.error} if cell.error else {})
            | ({"summary": cell.result.summary} if cell.result and cell.status == "finished" else {})
            for cell in self.cells
        ]
        return {"format": FORMAT, "sweep": self.keys, "cells": cells}

    def plot(self, path: str | Path | None = None, **settings: Any) -> "Figure":
        """All cells in one figure, with the theory's lines. It takes the arguments of `PlotSettings`."""
        from fedsgd.training import plot  # Matplotlib is slow to import.

        return plot.saved(plot.of_study(self, checks.filled(PlotSettings, settings, "plot.")), path)

    def __repr__(self) -> str:
        final = self.final.dropna(axis="columns", how="all")
        metrics = list(dict.fromkeys(name for result in self.results.values() for name in result.metrics))
        shown = [name for name in metrics if name in PREDICTED or name.startswith("test_")] or metrics
        predictions = [column for kind, column in lines_of("msd", final.columns).items() if kind != "bound"]
        rates = ["lr"] * ("optimizer.lr" not in self.keys)
        columns = [*self.keys, "status", *rates, *shown, "msd_stderr", *predictions]
        table = final[[column for column in columns if column in final]]
        return table.fillna(float("nan")).to_string(index=False, na_rep="", float_format="{:.4g}".format)


def _stacked(tables: list[pd.DataFrame]) -> pd.DataFrame:
    columns = list(
        dict.fromkeys(column for table in sorted(tables, key=lambda t: -t.shape[1]) for column in table)
    )
    filled = [table.dropna(axis="columns", how="all") for table in tables]
    stacked = pd.concat(filled, ignore_index=True).reindex(columns=columns)
    return stacked.astype({"step": "Int64"}) if "step" in stacked else stacked


def _run_cell(
    cell: Cell, experiment: Experiment, out: Path | None, problems: Problems, keys: list[str], **options: Any
) -> None:
    try:
        training = Training(
            experiment, cell.arguments["data"], out=out, config=cell.config, problems=problems, **options
        )
    except SettingError as error:
        cell.status, cell.error = "refused", str(error)
        return
    cell.folder = out.name if out else None
    try:
        cell.status, cell.result = "finished", training.run()
    except DivergenceError as error:
        cell.status, cell.error, cell.result = "diverged", str(error), experiment.result()
    # TensorBoard takes its columns from one run, so each run names them all.
    final = (
        cell.result.summary["final"]
        if cell.status == "finished"
        else dict.fromkeys(cell.result.metrics, math.nan)
    )
    training.log_hparams(
        {key: cell.labels.get(key, math.nan) for key in keys} | {"status": cell.status}, final
    )


def run_study(
    cells: list[Cell],
    *,
    out: str | Path | None,
    verbose: bool,
    plot: Mapping[str, Any] | None,
    config: dict[str, Any] | None = None,
) -> Study:
    """Train the cells in turn. One that diverges or is refused is reported, and the others go on."""
    study, problems = Study(cells), Problems()
    figure = checks.filled(PlotSettings, dict(plot or {}), "plot.")
    checks.choice("plot.x", figure.x, ("step", *COSTS, *study.numeric_keys))
    # A cell's own figure has no other cells to put on the axis.
    own_figure = {**(plot or {}), "format": "png", "title": None} | (
        {"x": "step"} if figure.x in study.keys else {}
    )
    pending = [
        Experiment(**{key: value for key, value in cell.arguments.items() if key != "data"}) for cell in cells
    ]
    folder = None if out is None else RunFolder(out)
    if folder:
        folder.claim(config or {"sweep": UNRECORDED})
    try:
        for number, cell in enumerate(cells, start=1):
            if verbose:
                print(f"[{number}/{len(cells)}] {cell.name}", flush=True)
            name = f"{number:0{len(str(len(cells)))}}_" + re.sub(r"[^\w.=+-]+", "_", cell.name)[:50]
            prefix = "  " if verbose else f"{cell.name}: "
            options = {"plot": own_figure, "progress": verbose, "note_prefix": prefix}
            _run_cell(
                cell, pending.pop(0), folder.path / name if folder else None, problems, study.keys, **options
            )
            if cell.error:
                print(f"{prefix}{'Refused: ' * (cell.status == 'refused')}{cell.error}", file=sys.stderr)
    finally:
        if folder and study.results:
            folder.write_study(study.curves, study.summary)
            folder.write_figure(lambda path: study.plot(path, **(plot or {})), figure.format)
        elif folder:
            folder.release()
    if not study.results:
        raise SettingError(f"No cell of the sweep could be trained. {cells[0].error}")
    if verbose:
        summaries = [result.summary for result in study.results.values()]
        updates, seconds = sum(s["updates"] for s in summaries), sum(s["seconds"]["train"] for s in summaries)
        engines = " and the ".join(sorted({summary["engine"] for summary in summaries}))
        print(f"{updates:,} updates in {seconds:.2f} s on the {engines} engine\n{study}")
    return study
