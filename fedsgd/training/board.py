"""What loggers are told, and the charts that TensorBoard makes of it."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from lightning.fabric.loggers import Logger
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import FileWriter
from torch.utils.tensorboard.summary import hparams

from fedsgd.training.forecast import Forecast, lines_of
from fedsgd.training.scales import band_of, is_error


def _decibels(value: float) -> float:
    return 10 * math.log10(value) if value > 0 else math.nan


def _view_of(metric: str) -> str:
    """TensorBoard opens every chart on a linear axis, where an error soon lies flat on zero."""
    return f"view/{metric}" + "_db" * is_error(metric)


def _views(
    row: Mapping[str, float], metrics: Collection[str], lines: Mapping[str, float]
) -> dict[str, float]:
    """The series of the Custom Scalars tab: each mean, the edges of its band, and the theory's lines."""
    views: dict[str, float] = {}
    for name in metrics:
        low, high = band_of(row[name], row[f"{name}_stderr"], is_logarithmic=is_error(name))
        values = {"": row[name], "/low": low, "/high": high}
        values |= {f"/theory_{kind}": lines[tag] for kind, tag in lines_of(f"theory/{name}", lines).items()}
        shown = {ending: _decibels(x) if is_error(name) else x for ending, x in values.items()}
        views |= {_view_of(name) + ending: x for ending, x in shown.items() if math.isfinite(x)}
    return views


@rank_zero_only
def log_point(logger: Logger, row: Mapping[str, float], metrics: Collection[str], forecast: Forecast) -> None:
    """Against the run's step. Lightning's own `log` would plot against the count of blocks."""
    step, measured = int(row["step"]), {name: row[name] for name in metrics if name in row}
    errors = {f"stderr/{name}": error for name in measured if not math.isnan(error := row[f"{name}_stderr"])}
    lines = forecast.at(step)
    logger.log_metrics(measured | errors | lines, step=step)
    # The forecast's steps are about as many as a chart keeps. One event costs far less than one a value.
    if isinstance(logger, TensorBoardLogger) and step in forecast.lines.index:
        values = [Summary.Value(tag=tag, simple_value=x) for tag, x in _views(row, measured, lines).items()]
        logger.experiment._get_file_writer().add_summary(Summary(value=values), step)


@rank_zero_only
def lay_out(logger: Logger, lines: Collection[str], metrics: Collection[str] = (), runs: int = 1) -> None:
    """The Custom Scalars tab. Titles and patterns are the same in every run, so that their charts merge."""
    beside_theory, bands = {}, {}
    for name in metrics:
        view, title = _view_of(name), name + " (dB)" * is_error(name)
        if lines_of(name, lines):
            beside_theory[title] = ["Multiline", [f"^{view}$", f"^{view}/theory_.*"]]
        if runs > 1:
            bands[title] = ["Margin", [view, f"{view}/low", f"{view}/high"]]
    groups = {"measured and theory": beside_theory, "mean ± 2 standard errors": bands}
    if (beside_theory or bands) and isinstance(logger, TensorBoardLogger):
        logger.experiment.add_custom_scalars({title: charts for title, charts in groups.items() if charts})


@rank_zero_only
def log_hparams(logger: TensorBoardLogger, settings: Mapping[str, Any]) -> None:
    """A row for the HParams tab."""
    shown = {
        name: value if isinstance(value, int | float) and not isinstance(value, bool) else str(value)
        for name, value in settings.items()
        if value is not None and not name.startswith("plot.")
    }
    # TensorBoard would take its columns from one run's description. With none, it gathers all runs' own.
    _, *session = hparams(shown, {})
    writer = FileWriter(logger.log_dir)
    for summary in session:
        writer.add_summary(summary)
    writer.close()
