"""Checkpoints by the clock, and a clean stop on Ctrl-C or SIGTERM."""

import io
import pickle
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from fedsgd.ranks import Ranks
from fedsgd.training.folder import RunFolder


class SafeWrites(TorchCheckpointIO):
    """Lightning's own go through a temporary folder, which is atomic only on the same file system."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder = folder

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if Path(path) == self._folder.latest:
            self._folder.write_checkpoint(checkpoint)
        else:
            super().save_checkpoint(checkpoint, path, storage_options)


class Safeguard(Callback):
    """`stopped_by` is the number of the signal that has asked the training to stop, if any.

    It goes last among the callbacks. All processes stop, and save, when one of them would.
    """

    def __init__(self, path: Path | None, seconds: float, ranks: Ranks) -> None:
        self._path, self._seconds, self._ranks, self._saved_at = path, seconds, ranks, time.monotonic()
        self.stopped_by: int | None = None

    def save(self, trainer: Trainer) -> None:
        if self._path:
            for logger in trainer.loggers:  # The checkpoint notes how long their files are.
                logger.experiment.flush()  # type: ignore[attr-defined]
            trainer.save_checkpoint(self._path, weights_only=False)
        self._saved_at = time.monotonic()

    def agree_on_signal(self) -> None:
        self.stopped_by = next(filter(None, self._ranks.gather(self.stopped_by)), None)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        should_stop = trainer.should_stop or self.stopped_by is not None or self._ranks.is_halted
        is_due = time.monotonic() - self._saved_at >= self._seconds
        trainer.should_stop, is_due = map(any, zip(*self._ranks.gather((should_stop, is_due)), strict=True))
        if is_due and not trainer.should_stop:
            self.save(trainer)

    def on_save_checkpoint(self, trainer: Trainer, experiment: Any, checkpoint: dict[str, Any]) -> None:
        """One value that only unpickling can load would make all of the checkpoint unreadable."""
        for name, state in list(checkpoint.get("callbacks", {}).items()):
            torch.save(state, trial := io.BytesIO())
            try:
                torch.load(io.BytesIO(trial.getvalue()), weights_only=True)
            except pickle.UnpicklingError:
                del checkpoint["callbacks"][name]
                note = f"The state of {name} is not saved, since it holds more than tensors and plain values."
                experiment.simulation.notes += [note] * (note not in experiment.simulation.notes)

    def _note(self, number: int, frame: Any) -> None:
        if self.stopped_by and number == signal.SIGINT:  # Whoever asks twice does not want to wait.
            raise KeyboardInterrupt
        self.stopped_by = number

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Signals wait for the end of the block, since the state in the middle of one is of no use."""
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            for number, handler in handlers.items():
                if handler is not signal.SIG_IGN:
                    signal.signal(number, self._note)
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
