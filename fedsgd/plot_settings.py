"""How curves are drawn."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from fedsgd import checks
from fedsgd.errors import SettingError


@dataclass(kw_only=True)
class PlotSettings:
    """
    Args:
        x: step, samples (used), or scalars, messages or bits (sent). In a study, a swept number,
            spectral_gap or epsilon plots the final values.
        y: auto takes log for msd and excess_risk, and linear for the rest. db is 10·log₁₀.
        log_x: Whether the horizontal axis is logarithmic.
        metrics: Those to draw. By default all for a run, and the errors for a study.
        theory: Which of its lines to draw.
        format: The folder gets the figure in this form, as well as curves.png.
        slope: Draws a guide of this slope on log-log axes, and gives each curve's fitted one in the legend.
        size: The width and the height, in inches.
        title: In place of the parts' names. An empty one leaves the heading out, as for a paper.
    """

    x: str = "step"
    y: Literal["auto", "linear", "log", "db"] = "auto"
    log_x: bool = False
    metrics: Any = None
    theory: Literal["all", "predictions", "bounds", "none"] = "all"
    format: Literal["png", "pdf", "svg"] = "png"
    slope: float | None = None
    size: list[float] | None = None
    title: str | None = None

    def __post_init__(self) -> None:
        checks.choice("plot.y", self.y, ("auto", "linear", "log", "db"))
        checks.choice("plot.theory", self.theory, ("all", "predictions", "bounds", "none"))
        checks.choice("plot.format", self.format, ("png", "pdf", "svg"))
        if self.slope is not None:
            self.log_x, self.y = True, "log"
        if self.size is not None and len([checks.positive("plot.size", side) for side in self.size]) != 2:
            raise SettingError(f"plot.size must be [width, height], got {self.size!r}")
        if isinstance(self.metrics, str):
            self.metrics = self.metrics.split(",")

    def chosen(self, metrics: Collection[str]) -> list[str]:
        """Which of the measured metrics to draw."""
        if missing := [name for name in self.metrics or () if name not in metrics]:
            raise SettingError(
                f"plot.metrics has {missing[0]}, which is not among the metrics that are measured"
            )
        return list(self.metrics or metrics)
