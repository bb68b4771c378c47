"""Draws learning curves, for one training or for the cells of a study."""

import io
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from fedsgd import checks
from fedsgd.errors import SettingError
from fedsgd.plot_settings import PlotSettings
from fedsgd.training.costs import COSTS, require_counted
from fedsgd.training.forecast import KINDS, PREDICTED, lines_of

if TYPE_CHECKING:
    from fedsgd.training.result import Result
    from fedsgd.training.study import Cell, Study

_LOGARITHMIC = ("excess_risk", "msd")
# A metric on held-out rows shares the panel of its twin on the training rows.
_PANEL_OF = {"test_accuracy": "accuracy", "test_loss": "risk"}
_DASHES = {"exact": (0, (4, 2)), "approximate": (0, (5, 1.5, 1, 1.5)), "bound": (0, (1, 1.5))}


class _NotebookFigure(Figure):
    """Shows itself in a notebook, which a figure made without pyplot would not."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


@dataclass
class _Panel:
    axes: Axes
    settings: PlotSettings
    scale: str

    def _shown(self, values: pd.Series) -> pd.Series:
        if self.scale == "linear":
            return values
        positive = values.where(values > 0)
        return 10 * np.log10(positive) if self.scale == "db" else positive

    def _rows(self, table: pd.DataFrame, column: str) -> pd.DataFrame:
        rows = table.dropna(subset=column)
        return rows[rows[self.settings.x] > 0] if self.settings.log_x else rows

    def measured(self, table: pd.DataFrame, name: str, colour: Any) -> None:
        if name in table:
            rows = self._rows(table, name)
            x, mean, band = rows[self.settings.x], rows[name], 2 * rows[f"{name}_stderr"]
            self.axes.plot(
                x, self._shown(mean), color=colour, marker="o" if len(x) < 20 else None, markersize=3.5
            )
            # A logarithmic axis has no place for a band that reaches zero.
            low = mean - band if self.scale == "linear" else np.maximum(mean - band, mean / 10)
            self.axes.fill_between(
                x, self._shown(low), self._shown(mean + band), color=colour, alpha=0.25, linewidth=0
            )

    def theory(self, table: pd.DataFrame, name: str, colour: Any) -> dict[str, Line2D]:
        """Draws the lines, and gives a legend's entries. Bounds lie far off, so they take `colour`."""
        entries = {}
        for kind, column in lines_of(name, table.columns).items():
            wanted = self.settings.theory in ("all", "bounds" if kind == "bound" else "predictions")
            if wanted and len(rows := self._rows(table, column)):
                style: dict[str, Any] = {"linestyle": _DASHES[kind.removeprefix("steady_")], "linewidth": 1.1}
                shade = colour if kind == "bound" else "black"
                self.axes.plot(
                    rows[self.settings.x], self._shown(rows[column]), color=shade, zorder=3, **style
                )
                entries[KINDS[kind]] = Line2D([], [], color="black", **style)
        return entries

    def least_risk(self, value: float) -> dict[str, Line2D]:
        level = self._shown(pd.Series([value])).item()
        return {"least risk": self.axes.axhline(level, color="grey", linewidth=1)} if level == level else {}

    def finish(self, name: str) -> None:
        axes, x = self.axes, self.settings.x
        is_drawn = any(np.isfinite(line.get_ydata()).any() for line in axes.lines)
        if self.scale == "log" and is_drawn:
            axes.set_yscale("log")
        if self.settings.log_x and is_drawn:
            axes.set_xscale("log")
        elif x in ("step", "steps", *COSTS):
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlabel(COSTS.get(x, x), parse_math=False)
        axes.set_ylabel(name + " (dB)" * (self.scale == "db"), parse_math=False)
        axes.grid(alpha=0.3)


def _panels(
    names: list[str], settings: PlotSettings, heading: str, margin: float = 0
) -> tuple[Figure, list[_Panel]]:
    columns = max(1, min(2, len(names))) if len(names) % 3 else 3
    rows = max(1, -(-len(names) // columns))
    heading = heading if settings.title is None else settings.title
    size = max(5.6, 4.6 * columns) + margin, 3.2 * rows + 0.5 * bool(heading)
    figure = _NotebookFigure(figsize=size, layout="constrained")
    if heading:
        figure.suptitle(heading, fontsize=11, parse_math=False)
    scales = [
        settings.y if settings.y != "auto" else "log" if name in _LOGARITHMIC else "linear" for name in names
    ]
    return figure, [
        _Panel(figure.add_subplot(rows, columns, place), settings, scale)
        for place, scale in enumerate(scales, 1)
    ]


def _legend(owner: Axes | Figure, entries: list[tuple[str, Line2D]], **placement: Any) -> None:
    # Matplotlib would read $…$ in a user's label as a formula, and drop one that starts with _.
    legend = owner.legend(
        [line for _, line in entries], ["x"] * len(entries), frameon=False, fontsize=9, **placement
    )
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False)


def _spread(runs: set[int]) -> str:
    count = f"{min(runs):,} runs" if len(runs) == 1 else "runs"
    return "one run" if runs == {1} else f"mean of {count} ± 2 standard errors"


def of_run(result: "Result", settings: PlotSettings) -> Figure:
    table, summary = result.table(), result.summary
    require_counted(checks.choice("plot.x", settings.x, ("step", *COSTS)), table)
    groups: dict[str, list[str]] = {}
    for name in settings.chosen(result.metrics):
        groups.setdefault(_PANEL_OF.get(name, name), []).append(name)
    figure, panels = _panels(list(groups), settings, f"{result.title}\n{_spread({summary['runs']})}")
    for panel, (title, names) in zip(panels, groups.items(), strict=True):
        entries: dict[str, Line2D] = {}
        for place, name in enumerate(names):
            panel.measured(table, name, f"C{place}")
            entries |= {name: Line2D([], [], color=f"C{place}")} | panel.theory(table, name, "black")
        if "risk" in names and "optimum" in summary:
            entries |= panel.least_risk(summary["optimum"]["risk"])
        panel.finish(title if len(names) > 1 else names[0])
        if len(entries) > 1:
            _legend(panel.axes, list(entries.items()))
    return figure


def _series(study: "Study", x: str) -> dict[str, pd.DataFrame]:
    """One curve for each cell, or for each group of cells that differ only in the swept number x."""
    endings = [key.rpartition(".")[2] for key in study.keys]

    def label(cell: "Cell", keys: list[str]) -> str:
        return cell.described(keys, brief=len(set(endings)) == len(endings))

    if x not in study.keys:
        series = {}
        for cell in study.cells:
            if cell.result:
                require_counted(x, table := cell.result.table())
                series[label(cell, study.keys) + " (diverged)" * (cell.status == "diverged")] = table
        return series
    final, others = study.final.dropna(subset=x), [key for key in study.keys if key != x]
    final = final.assign(**{x: pd.to_numeric(final[x])}).sort_values(x)
    labels = {cell.name: label(cell, others) or "measured" for cell in study.cells}
    return {str(name): rows for name, rows in final.groupby(final["cell"].map(labels), sort=False)}


def _has_blown_up(table: pd.DataFrame) -> bool:
    errors = table[[name for name in ("risk", "excess_risk", "msd") if name in table]]
    return bool((errors.max() > 100 * errors.iloc[0].where(lambda first: first > 0)).any())


def _colours(count: int, *, ordered: bool) -> list[Any]:
    if (ordered and count > 4) or count > 20:
        return list(matplotlib.colormaps["turbo"](np.linspace(0.08, 0.92, count)))
    paired = matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2])
    return list(paired[:count])


def of_study(study: "Study", settings: PlotSettings) -> Figure:
    checks.choice("plot.x", settings.x, ("step", *COSTS, *study.numeric_keys))
    series, results = _series(study, settings.x), list(study.results.values())
    known = list(dict.fromkeys(name for result in results for name in result.metrics))
    errors = [name for name in known if name in PREDICTED]
    names = settings.chosen(known) if settings.metrics or not errors else errors
    parts = zip(*(result.title.split(" · ") for result in results), strict=True)
    common = " · ".join(titles[0] for titles in parts if len(set(titles)) == 1)
    columns = 1 + len(series) // 15
    figure, panels = _panels(
        names,
        settings,
        f"{common}\n{_spread({result.summary['runs'] for result in results})}",
        margin=columns * (0.6 + 0.065 * max(map(len, series), default=0)),
    )
    colours = _colours(len(series), ordered=study.keys == study.numeric_keys[:1])
    lines: dict[str, Line2D] = {}
    least = {result.summary.get("optimum", {}).get("risk") for result in results}
    for panel, name in zip(panels, names, strict=True):
        drawn = list(zip(series.values(), colours, strict=True))
        wild = [settings.x not in study.keys and _has_blown_up(table) for table in series.values()]
        for table, colour in compress(drawn, np.logical_not(wild)):
            panel.measured(table, name, colour)
            lines |= panel.theory(table, name, colour)
        if name == "risk" and len(least) == 1 and None not in least:
            lines |= panel.least_risk(min(least))
        if not all(wild):  # The others set the range, and these run out of it.
            panel.finish(name)
            panel.axes.set_ylim(panel.axes.get_ylim())
        for table, colour in compress(drawn, wild):
            panel.measured(table, name, colour)
        panel.finish(name)
    cells = [(label, Line2D([], [], color=colour)) for label, colour in zip(series, colours, strict=True)]
    _legend(figure, cells + list(lines.items()), loc="outside right center", ncols=columns)
    return figure


def saved(figure: Figure, path: str | Path | None) -> Figure:
    if path is not None:
        try:
            with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
                figure.savefig(Path(path).expanduser(), dpi=150)
        except (OSError, ValueError) as error:
            raise SettingError(f"Cannot save the figure as {path}: {error}") from error
    return figure
