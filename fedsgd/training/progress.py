"""What a training shows in the terminal while it runs."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Callback, Trainer
from tqdm.auto import tqdm


class StepProgress(Callback):
    """A bar over the run's steps, with the time left and the latest risk."""

    def on_train_start(self, trainer: Trainer, experiment: Any) -> None:
        layout = "{percentage:3.0f}% {bar} step {n:,}/{total:,} [{elapsed}, {remaining} left{postfix}]"
        self._bar = tqdm(
            total=experiment.recipe.steps,
            initial=experiment.step,
            bar_format=layout,
            leave=False,
            dynamic_ncols=True,
        )

    def on_train_batch_end(self, trainer: Trainer, experiment: Any, *args: Any) -> None:
        if "risk" in trainer.callback_metrics:
            self._bar.set_postfix_str(f"risk {trainer.callback_metrics['risk']:.5g}", refresh=False)
        self._bar.update(experiment.step - self._bar.n)

    def on_train_end(self, *args: Any) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()

    def on_exception(self, *args: Any) -> None:
        self.on_train_end()


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Without Lightning's device banners, adverts and advice, none of which bears on an Experiment."""
    loggers = [logging.getLogger(f"lightning.{part}.utilities.rank_zero") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(LeafSpec|available but not used).*")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
