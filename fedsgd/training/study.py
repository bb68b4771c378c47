"""Many trainings that differ in a few settings, reported together."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import pandas as pd
lazy from matplotlib.figure import Figure

from fedsgd import checks
from fedsgd.cooperation.on_graph import OnGraph
from fedsgd.plot_settings import PlotSettings
from fedsgd.training.costs import COSTS
from fedsgd.training.forecast import PREDICTED, lines_of
from fedsgd.training.progress import Announced
from fedsgd.training.result import Result
from fedsgd.training.storage import FORMAT
lazy from fedsgd.training import comparison, plot  # Matplotlib is slow to import.


@dataclass
class Cell:
    """One training of a study. A diverged one has the curves up to then, and a refused one no result."""

    labels: dict[str, Any]
    arguments: dict[str, Any]
    config: dict[str, Any] | None = None
    status: Literal["pending", "finished", "diverged", "refused", "interrupted"] = "pending"
    result: Result | None = None
    error: str = ""
    folder: str | None = None
    #: How many it is to take.
    steps: int | None = None
    default_lr: float | None = None

    @property
    def name(self) -> str:
        return _joined(self.labels)


def _joined(labels: dict[str, Any]) -> str:
    """A part's or a group's name speaks for itself, and other values need their key."""
    return ", ".join(
        label if isinstance(label, str) and "." not in key and label != "null" else f"{key}={label}"
        for key, label in labels.items()
    )


@dataclass(repr=False)
class Study(Announced):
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
    def abscissas(self) -> list[str]:
        """What its figure can be drawn against."""
        known = {name for cell in self.cells for name in _derived(cell)}
        on_graphs = "spectral_gap" in known or any(
            isinstance(x.arguments.get("cooperation"), OnGraph) for x in self.cells
        )
        is_private = "epsilon" in known or any(cell.arguments.get("privacy") for cell in self.cells)
        return ["step", *COSTS, *self.numeric_keys, *["spectral_gap"] * on_graphs, *["epsilon"] * is_private]

    @property
    def results(self) -> dict[str, Result]:
        """By the name of the cell."""
        return {cell.name: cell.result for cell in self.cells if cell.result}

    def label(self, cell: Cell, keys: Iterable[str]) -> str:
        """The cell's values of these keys, as briefly as still tells them apart."""
        endings, words = [key.rpartition(".")[2] for key in self.keys], []
        for key in (key for key in keys if key in cell.labels):
            values = {other.labels[key] for other in self.cells if key in other.labels}
            briefs = {
                x: f"{x:.4g}" if isinstance(x, float) else Path(x).name if key.endswith("path") else x
                for x in values
            }
            value = briefs[cell.labels[key]] if len(set(briefs.values())) == len(values) else cell.labels[key]
            text = _joined({key: cell.labels[key]}).removesuffix(str(cell.labels[key])) + str(value)
            ending = key.rpartition(".")[2]
            words.append(text.removeprefix(key.removesuffix(ending)) if endings.count(ending) == 1 else text)
        return ", ".join(words)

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
            rows.append(self._headed(cell, last).assign(lr=cell.result and cell.result.lr, **_derived(cell)))
        return _stacked(rows)

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of the study's summary.json."""
        cells = [
            {"name": cell.name, "labels": cell.labels, "status": cell.status, "folder": cell.folder}
            | {"steps": cell.steps}
            | ({"error": cell.error} if cell.error else {})
            | ({"summary": cell.result.summary} if cell.result and cell.status == "finished" else {})
            for cell in self.cells
        ]
        return {"format": FORMAT, "sweep": self.keys, "cells": cells}

    def plot(self, path: str | Path | None = None, **settings: Any) -> Figure:
        """All cells in one figure, with the theory's lines. It takes the arguments of `PlotSettings`."""
        return plot.saved(comparison.of_study(self, checks.filled(PlotSettings, settings, "plot.")), path)

    def __repr__(self) -> str:
        final = self.final.dropna(axis="columns", how="all")
        metrics = list(dict.fromkeys(name for result in self.results.values() for name in result.metrics))
        shown = [
            name for name in metrics if name in PREDICTED or "test_" in name or name == "local_risk"
        ] or metrics
        predictions = [
            column for kind, column in lines_of("msd", final.columns).items() if "bound" not in kind
        ]
        rates = ["lr"] * ("optimizer.lr" not in self.keys)
        columns = [*self.keys, "status", *rates, "epsilon", *shown, "msd_stderr", *predictions]
        table = final[[column for column in columns if column in final]]
        return table.fillna(float("nan")).to_string(index=False, na_rep="", float_format="{:.4g}".format)


def _derived(cell: Cell) -> dict[str, float]:
    """Numbers that follow from the settings, and that final values can be drawn against."""
    summary = cell.result.summary if cell.result else {}
    second = summary.get("graph", {}).get("second_singular_value")
    gap = {} if second is None else {"spectral_gap": 1 - second}
    return gap | ({"epsilon": summary["privacy"]["epsilon"]} if "privacy" in summary else {})


def _stacked(tables: list[pd.DataFrame]) -> pd.DataFrame:
    columns = list(
        dict.fromkeys(column for table in sorted(tables, key=lambda t: -t.shape[1]) for column in table)
    )
    filled = [table.dropna(axis="columns", how="all") for table in tables]
    stacked = pd.concat(filled, ignore_index=True).reindex(columns=columns)
    return stacked.astype({"step": "Int64"}) if "step" in stacked else stacked
