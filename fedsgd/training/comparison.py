"""Draws the cells of a study together."""

from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedsgd import checks
from fedsgd.plot_settings import PlotSettings
from fedsgd.training.costs import COSTS
from fedsgd.training.forecast import PREDICTED
from fedsgd.training.plot import LABEL_WIDTH, Panel, fitted_slope, lay_out, legend, spread
lazy from fedsgd.training.study import Cell, Study

_MOST_IN_A_PANEL = 12


class _Series(NamedTuple):
    label: str
    table: pd.DataFrame
    #: What went wrong, for the legend.
    remark: str = ""
    #: Whether it leaves the range of the others at once, upwards or down to rounding.
    is_far: bool = False


def _curves(study: Study, cells: list[Cell], keys: list[str], x: str) -> list[_Series]:
    series = []
    for cell in cells:
        if cell.result:
            table, status = cell.result.table(), cell.status
            errors = table[[name for name in ("excess_risk", "msd") if name in table]]
            is_solved = (
                bool((errors.iloc[1:2] < 1e-12 * errors.iloc[:1].to_numpy()).any(axis=None))
                if len(table) > 1
                else False
            )
            remark = status if status != "finished" else "not counted" if table[x].isna().any() else ""
            counted = table.dropna(subset=x)
            series.append(
                _Series(study.label(cell, keys), counted, remark, status == "diverged" or is_solved)
            )
    return series


def _final_values(study: Study, cells: list[Cell], keys: list[str], x: str) -> list[_Series]:
    """One curve for each group of cells that differ only in x."""
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(study.label(cell, keys) or "measured", []).append(cell)
    series = []
    for label, members in groups.items():
        rows = study.final[study.final["cell"].isin([cell.name for cell in members])]
        failed = [cell.status for cell in members if cell.status != "finished"]
        remark = ", ".join(f"{failed.count(status)} {status}" for status in dict.fromkeys(failed))
        series.append(_Series(label, rows.assign(**{x: pd.to_numeric(rows[x])}).sort_values(x), remark))
    return series


def _facets(study: Study, x: str) -> tuple[dict[str, list[_Series]], list[str]]:
    """The series of each panel, by its heading, and the keys that tell series apart."""
    make = _curves if x in ("step", *COSTS) else _final_values
    keys = study.keys[:-1] if x in ("spectral_gap", "epsilon") else [key for key in study.keys if key != x]
    together = make(study, study.cells, keys, x)
    if len(together) <= _MOST_IN_A_PANEL or len(keys) < 2:
        return {"": together}, keys
    groups: dict[str, list[Cell]] = {}
    for cell in study.cells:
        groups.setdefault(study.label(cell, keys[-1:]), []).append(cell)
    return {heading: make(study, cells, keys[:-1], x) for heading, cells in groups.items()}, keys[:-1]


def _colours(count: int, *, ordered: bool) -> list[Any]:
    if (ordered and count > 4) or count > 20:
        return list(matplotlib.colormaps["turbo"](np.linspace(0.08, 0.92, count)))
    return list(matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2])[:count])


def _draw(panel: Panel, name: str, series: list[_Series], colours: dict[str, Any]) -> dict[str, Line2D]:
    lines: dict[str, Line2D] = {}
    near = [one for one in series if not one.is_far]
    for one in near:
        panel.measured(one.table, name, colours[one.label])
        lines |= panel.theory(one.table, name, colours[one.label])
    if (
        near
        and len(near) < len(series)
        and (name != "risk" or any(one.remark == "diverged" for one in series))
    ):
        panel.finish(name)
        panel.axes.set_ylim(panel.axes.get_ylim())
    for one in (one for one in series if one.is_far):
        panel.measured(one.table, name, colours[one.label], with_band=False)
    return lines


def of_study(study: Study, settings: PlotSettings) -> Figure:
    checks.choice("plot.x", settings.x, study.abscissas)
    (facets, keys), results = _facets(study, settings.x), list(study.results.values())
    known = list(dict.fromkeys(name for result in results for name in result.metrics))
    errors = [name for name in known if name in PREDICTED]
    names = settings.chosen(known) if settings.metrics or not errors else errors

    remarks: dict[str, dict[str, None]] = {}
    for one in (one for series in facets.values() for one in series):
        fitted = fitted_slope(one.table, settings.x, names[0]) if settings.slope is not None else ""
        remarks.setdefault(one.label, {}).update(dict.fromkeys(filter(None, (one.remark, fitted))))
    labels = {label: label + f" ({', '.join(words)})" * bool(words) for label, words in remarks.items()}
    is_ordered = len(keys) == 1 and keys[0] in study.numeric_keys
    colours = dict(zip(labels, _colours(len(labels), ordered=is_ordered), strict=True))
    parts = zip(*(result.title.split(" · ") for result in results), strict=True)
    common = " · ".join(titles[0] for titles in parts if len(set(titles)) == 1)
    columns = 1 + len(labels) // 15
    figure, panels = lay_out(
        names * len(facets),
        settings,
        f"{common}\n{spread({result.summary['runs'] for result in results})}",
        margin=columns * (0.6 + 0.065 * min(LABEL_WIDTH, max(map(len, labels.values()), default=0))),
        columns=len(names) if len(facets) > 1 and len(names) > 1 else None,
    )

    lines: dict[str, Line2D] = {}
    least = {result.summary.get("optimum", {}).get("risk") for result in results}
    for panel, (heading, name) in zip(
        panels, ((heading, name) for heading in facets for name in names), strict=True
    ):
        lines |= _draw(panel, name, facets[heading], colours)
        if name == "risk" and len(least) == 1 and None not in least:
            lines["least risk"] = panel.level(min(least), "grey")
        lines |= panel.guide()
        panel.finish(name)
        panel.axes.set_title(heading, fontsize=10, parse_math=False)
    entries = [(text, Line2D([], [], color=colours[label])) for label, text in labels.items()]
    legend(figure, entries + list(lines.items()), loc="outside right center", ncols=columns)
    return figure
