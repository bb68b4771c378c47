"""What a training shows while it runs."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from lightning import Callback, Trainer
from tqdm import tqdm
from tqdm.std import TqdmDefaultWriteLock
lazy from tqdm import auto

_LAYOUT = "step {n:,}/{total:,} [{elapsed}, {remaining} left{postfix}]"
_SECONDS_BEFORE_BAR, _SECONDS_BETWEEN_LINES = 0.3, 10.0


def _notebook_cell() -> int | None:
    """The number of the cell that IPython is running, if any."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell.execution_count if shell else None


class Announced:
    """Has a summary as its repr, which a notebook does not repeat below the cell that has printed it."""

    _announced_in: int | None = None

    def announce(self) -> None:
        print(self)
        self._announced_in = _notebook_cell()

    def _ipython_display_(self) -> None:
        if self._announced_in is None or self._announced_in != _notebook_cell():
            print(self)


def _bar_class() -> type[tqdm]:
    # In a notebook without ipywidgets, importing tqdm.auto warns.
    kind: Any = type("Bar", (auto.tqdm if find_spec("ipywidgets") else tqdm,), {})
    # The default lock starts a process to watch it, which complains if ours is killed.
    kind.set_lock(TqdmDefaultWriteLock.th_lock)
    return kind


class StepProgress(Callback):
    """The run's steps, the time left and the latest risk: a bar on a screen, and plain lines in a log."""

    def on_train_start(self, trainer: Trainer, experiment: Any) -> None:
        self._first_step, self._started = experiment.step, time.monotonic()
        self._last_line = self._started
        is_on_screen = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = _bar_class()(
            total=experiment.recipe.steps,
            initial=experiment.step,
            bar_format="{percentage:3.0f}% {bar} " + _LAYOUT,
            leave=False,
            dynamic_ncols=True,
            delay=_SECONDS_BEFORE_BAR,
            disable=not is_on_screen,
        )

    def on_train_batch_end(self, trainer: Trainer, experiment: Any, *args: Any) -> None:
        risk = f"risk {trainer.callback_metrics['risk']:.5g}" if "risk" in trainer.callback_metrics else ""
        if not self._bar.disable:
            self._bar.set_postfix_str(risk, refresh=False)
            self._bar.update(experiment.step - self._bar.n)
        elif (now := time.monotonic()) - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line, elapsed = now, now - self._started
            shown = {"bar_format": _LAYOUT, "postfix": risk, "initial": self._first_step}
            print(tqdm.format_meter(experiment.step, self._bar.total, elapsed, **shown), file=sys.stderr)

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
