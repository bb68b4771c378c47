"""Draws learning curves."""

import io
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from fedsgd.training.forecast import KINDS, lines_of
from fedsgd.training.scales import band_of, is_error
lazy from fedsgd.training.result import Result

# A metric on held-out rows shares the panel of its twin on the training rows.
_PANEL_OF = {"test_accuracy": "accuracy", "test_loss": "risk"}
_PANEL_OF |= {"local_test_accuracy": "accuracy", "worst_test_accuracy": "accuracy", "local_risk": "risk"}
LABEL_WIDTH = 44
_TICKED_DECADES = 3  # Over more, minor ticks run together, and are a quarter of the time to draw.
_DASHES = {
    "exact": (0, (4, 2)),
    "approximate": (0, (5, 1.5, 1, 1.5)),
    "bound": (0, (1, 1.5)),
    "bound_95": (0, (1, 4)),
    "bound_spectral": (0, (1, 1, 1, 4)),
}


class NotebookFigure(Figure):
    """Shows itself in a notebook, which a figure made without pyplot would not."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


@dataclass
class Panel:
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

    def measured(self, table: pd.DataFrame, name: str, colour: Any, *, with_band: bool = True) -> None:
        if name not in table or table[name].isna().all():
            return
        rows = self._rows(table, name)
        x, mean = rows[self.settings.x], rows[name]
        if not (x > 0).any():  # It has no place along this axis, and serves as a baseline.
            self.level(table[name].dropna().iloc[-1], colour)
            return
        marker = "o" if x.nunique() < 20 else None
        self.axes.plot(x, self._shown(mean), color=colour, marker=marker, markersize=3.5)
        if with_band:
            low, high = band_of(mean, rows[f"{name}_stderr"], is_logarithmic=self.scale != "linear")
            self.axes.fill_between(
                x, self._shown(low), self._shown(high), color=colour, alpha=0.25, linewidth=0
            )

    def theory(self, table: pd.DataFrame, name: str, colour: Any) -> dict[str, Line2D]:
        """Draws the lines, and gives a legend's entries. Bounds lie far off, so they take `colour`."""
        entries = {}
        for kind, column in lines_of(name, table.columns).items():
            wanted = self.settings.theory in ("all", "bounds" if kind.startswith("bound") else "predictions")
            if wanted and ((rows := self._rows(table, column))[self.settings.x] > 0).any():
                style: dict[str, Any] = {"linestyle": _DASHES[kind.removeprefix("steady_")], "linewidth": 1.1}
                shade = colour if kind.startswith("bound") else "black"
                self.axes.plot(
                    rows[self.settings.x], self._shown(rows[column]), color=shade, zorder=3, **style
                )
                entries[KINDS[kind]] = Line2D([], [], color="black", **style)
        return entries

    def level(self, value: float, colour: Any) -> Line2D:
        return self.axes.axhline(self._shown(pd.Series([value])).item(), color=colour, linewidth=1)

    def guide(self) -> dict[str, Line2D]:
        """A line of the predicted slope, through the end of the first curve."""
        points = [xy for xy in (np.asarray(line.get_xydata()) for line in self.axes.lines) if len(xy) > 2]
        if self.settings.slope is None or not points:
            return {}
        (x, y), ends = points[0][-1], points[0][[0, -1], 0]
        (line,) = self.axes.plot(
            ends, 2 * y * (ends / x) ** self.settings.slope, color="grey", linewidth=2.5, alpha=0.5
        )
        return {f"predicted slope {self.settings.slope:.2f}": line}

    def finish(self, name: str) -> None:
        axes, x = self.axes, self.settings.x
        if self.scale == "log" and any(
            np.isfinite(np.asarray(line.get_ydata())).any() for line in axes.lines
        ):
            axes.set_yscale("log")
        if self.settings.log_x and 0 < axes.dataLim.minposx < np.inf:
            axes.set_xscale("log")
        elif x in ("step", "steps", *COSTS):
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log" and np.ptp(np.log10(axis.get_view_interval())) > _TICKED_DECADES:
                axis.minorticks_off()
        axes.set_xlabel(COSTS.get(x, x), parse_math=False)
        axes.set_ylabel(name + " (dB)" * (self.scale == "db"), parse_math=False)
        axes.grid(alpha=0.3)


def lay_out(
    names: list[str], settings: PlotSettings, heading: str, margin: float = 0, columns: int | None = None
) -> tuple[Figure, list[Panel]]:
    columns = columns or (max(1, len(names)) if len(names) < 4 else 2 if len(names) == 4 else 3)
    rows = max(1, -(-len(names) // columns))
    heading = heading if settings.title is None else settings.title
    size = max(5.6, 4.6 * columns) + margin, 3.2 * rows + 0.5 * bool(heading)
    width, height = settings.size or size
    figure = NotebookFigure(figsize=(width, height), layout="constrained")
    if heading:
        wrapped = "\n".join(textwrap.fill(line, int(11.5 * width)) for line in heading.split("\n"))
        figure.suptitle(wrapped, fontsize=11, parse_math=False)
    scales = [settings.y if settings.y != "auto" else "log" if is_error(name) else "linear" for name in names]
    return figure, [
        Panel(figure.add_subplot(rows, columns, place), settings, scale)
        for place, scale in enumerate(scales, 1)
    ]


def legend(owner: Axes | Figure, entries: list[tuple[str, Line2D]], **placement: Any) -> None:
    # Matplotlib would read $…$ in a user's label as a formula, and drop one that starts with _.
    drawn = owner.legend(
        [line for _, line in entries], ["x"] * len(entries), frameon=False, fontsize=9, **placement
    )
    for text, (label, _) in zip(drawn.get_texts(), entries, strict=True):
        text.set(text=textwrap.fill(label, LABEL_WIDTH), parse_math=False)


def fitted_slope(table: pd.DataFrame, x: str, name: str) -> str:
    """On log-log axes, by least squares."""
    rows = table[(table[x] > 0) & (table[name] > 0)] if name in table else table[:0]
    if rows[x].nunique() < 2:
        return ""
    return f"slope {np.polyfit(np.log(rows[x].astype(float)), np.log(rows[name]), 1)[0]:.2f}"


def spread(runs: set[int]) -> str:
    count = f"{min(runs):,} runs" if len(runs) == 1 else "runs"
    return "one run" if runs == {1} else f"mean of {count} ± 2 standard errors"


def of_run(result: Result, settings: PlotSettings) -> Figure:
    table, summary = result.table(), result.summary
    require_counted(checks.choice("plot.x", settings.x, ("step", *COSTS)), table)
    groups: dict[str, list[str]] = {}
    for name in settings.chosen(result.metrics):
        groups.setdefault(_PANEL_OF.get(name, name), []).append(name)
    figure, panels = lay_out(list(groups), settings, f"{result.title}\n{spread({summary['runs']})}")
    for panel, (title, names) in zip(panels, groups.items(), strict=True):
        entries: dict[str, Line2D] = {}
        for place, name in enumerate(names):
            panel.measured(table, name, f"C{place}")
            fitted = "" if settings.slope is None else fitted_slope(table, settings.x, name)
            entries |= {
                name + f" ({fitted})" * bool(fitted): Line2D([], [], color=f"C{place}")
            } | panel.theory(table, name, "black")
        if "risk" in names and "optimum" in summary:
            entries["least risk"] = panel.level(summary["optimum"]["risk"], "grey")
        entries |= panel.guide()
        panel.finish(title if len(names) > 1 else names[0])
        if len(entries) > 1:
            legend(panel.axes, list(entries.items()))
    return figure


def saved(figure: Figure, path: str | Path | None) -> Figure:
    if path is not None:
        try:
            with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
                figure.savefig(Path(path).expanduser(), dpi=150)
        except (OSError, ValueError) as error:
            raise SettingError(f"Cannot save the figure as {path}: {error}") from error
    return figure
