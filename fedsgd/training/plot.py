"""Draws learning curves."""

import io
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

_LOGARITHMIC = ("excess_risk", "msd")
# A metric on held-out rows shares the panel of its twin on the training rows.
_PANEL_OF = {"test_accuracy": "accuracy", "test_loss": "risk"}


class _NotebookFigure(Figure):
    """Shows itself in a notebook, which a figure made without pyplot would not."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def plot_curves(curves: pd.DataFrame, title: str, summary: dict[str, Any]) -> Figure:
    panels: dict[str, list[str]] = {}
    for name in curves.columns[1::2]:
        panels.setdefault(_PANEL_OF.get(name, name), []).append(name)
    columns = min(2, len(panels)) if len(panels) != 3 else 3
    rows = -(-len(panels) // max(1, columns))
    figure = _NotebookFigure(figsize=(max(6.5, 4.6 * columns), 3.1 * rows + 0.5), layout="constrained")
    spread = f"mean of {summary['runs']:,} runs ± 2 standard errors" if summary["runs"] > 1 else "one run"
    figure.suptitle(f"{title}\n{spread}", fontsize=11, parse_math=False)
    for place, (panel, names) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        for name in names:
            measured = curves.dropna(subset=name)
            steps, mean, band = measured["step"], measured[name], 2 * measured[f"{name}_stderr"]
            axes.plot(steps, mean, label=name, marker="." if len(steps) < 20 else None)
            axes.fill_between(steps, mean - band, mean + band, alpha=0.25, linewidth=0)
        if panel == "risk" and "optimum" in summary:
            axes.axhline(
                summary["optimum"]["risk"], color="black", linestyle="--", linewidth=1, label="least risk"
            )
        if panel in _LOGARITHMIC and (curves[panel] > 0).any():
            axes.set_yscale("log")
        axes.set_xlabel("step")
        axes.set_ylabel(panel, parse_math=False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
    return figure
