"""What TensorBoard is told, beside the scalars themselves."""

from collections.abc import Collection
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard import FileWriter
from torch.utils.tensorboard.summary import hparams

from fedsgd.training.forecast import PREDICTED, lines_of


def lay_out(logger: object, lines: Collection[str]) -> None:
    """One chart in the Custom Scalars tab for each metric that has lines from the theory."""
    # The same pattern in every run, so that TensorBoard merges their charts.
    charts = {
        name: ["Multiline", [f"^{name}$", f"^theory/{name}_.*"]]
        for name in PREDICTED
        if lines_of(name, lines)
    }
    if charts and isinstance(logger, TensorBoardLogger):
        logger.experiment.add_custom_scalars({"measured and theory": charts})


def log_hparams(logger: TensorBoardLogger, settings: dict[str, Any]) -> None:
    """A row for the HParams tab."""
    # TensorBoard would take its columns from one run's description. With none, it gathers all runs' own.
    _, *session = hparams(settings, {})
    writer = FileWriter(logger.log_dir)
    for summary in session:
        writer.add_summary(summary)
    writer.close()
