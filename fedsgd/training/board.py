"""The layout of TensorBoard's charts."""

import re
from collections.abc import Collection
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger

from fedsgd.training.forecast import lines_of


def lay_out(logger: object, metrics: Collection[str], lines: Collection[str]) -> None:
    """One chart in the Custom Scalars tab for each metric, with the theory's lines."""
    charts: dict[str, Any] = {}
    for metric in metrics:
        if tags := [f"theory/{column}" for column in lines_of(metric, lines).values()]:
            charts[metric] = ["Multiline", [f"^{re.escape(tag)}$" for tag in (metric, *tags)]]
    if charts and isinstance(logger, TensorBoardLogger):
        logger.experiment.add_custom_scalars({"measured and theory": charts})
