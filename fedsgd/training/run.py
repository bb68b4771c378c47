"""`fedsgd.train`: one call from parts to a result."""

import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from fedsgd import checks
from fedsgd.data import AgentData
from fedsgd.plot_settings import PlotSettings
from fedsgd.theory.problem import Model
from fedsgd.training import board
from fedsgd.training.costs import COSTS, costs, require_counted
from fedsgd.training.describe import describe, plain
from fedsgd.training.experiment import Experiment
from fedsgd.training.folder import RunFolder
from fedsgd.training.progress import StepProgress, quiet_lightning
from fedsgd.training.result import Result
from fedsgd.training.setup import Problems


def _fit(trainer: Trainer, experiment: Experiment, data: AgentData) -> None:
    """Lightning exits with 0 on SIGTERM. On Ctrl-C it exits too, and leaves later ones ignored."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit(experiment, datamodule=data)
    except SIGTERMException:
        sys.exit(f"Terminated near step {experiment.step:,}.")
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt(f"Interrupted near step {experiment.step:,}.") from None


class Training:
    """An experiment that is checked, compiled and given its folder, so that only `run` is left."""

    def __init__(
        self,
        experiment: Experiment,
        data: AgentData,
        *,
        out: str | Path | None,
        config: dict[str, Any] | None,
        plot: Mapping[str, Any] | None,
        progress: bool,
        problems: Problems | None = None,
        note_prefix: str = "",
    ) -> None:
        self._experiment, self._data, self._progress, self._prefix = experiment, data, progress, note_prefix
        self._plot = dict(plot or {})
        self._figure = checks.filled(PlotSettings, self._plot, "plot.")
        self._folder = None if out is None else RunFolder(out)
        simulation = experiment.prepare(data, problems)
        self._figure.chosen(simulation.curves.metrics)
        if checks.choice("plot.x", self._figure.x, ("step", *COSTS)) in COSTS:
            require_counted(self._figure.x, costs(simulation.setup, [1]))
        self._logger = None
        if self._folder:
            chosen = {} if simulation.rule.chosen_lr is None else {"optimizer.lr": simulation.rule.chosen_lr}
            drawn = {f"plot.{name}": plain(value) for name, value in self._plot.items()}
            self._folder.claim((describe(simulation, data) if config is None else config) | chosen | drawn)
            self._logger = TensorBoardLogger(self._folder.path, name="", version="", default_hp_metric=False)

    def _say(self, notes: list[str]) -> None:
        for note in notes:
            print(self._prefix + note, file=sys.stderr)

    def run(self, callbacks: Sequence[Callback] = ()) -> Result:
        experiment, folder, notes = self._experiment, self._folder, self._experiment.simulation.notes
        self._say(notes)
        with quiet_lightning():
            trainer = Trainer(
                accelerator="cpu",
                devices=1,
                plugins=[LightningEnvironment()],  # One process, also inside a SLURM or MPI job.
                max_epochs=1,
                logger=self._logger or False,
                callbacks=[*callbacks, *[StepProgress()] * self._progress],
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            )
            try:
                _fit(trainer, experiment, self._data)
            finally:
                result = experiment.result()
                if folder:
                    folder.write_curves(result)
            if folder:
                trainer.save_checkpoint(folder.checkpoint, weights_only=False)
                folder.write_outcome(result)
                if result.visits is not None:
                    result.plot_visits(folder.path / "visits.png")
                folder.write_figure(lambda path: result.plot(path, **self._plot), self._figure.format)
        self._say(result.summary["notes"][len(notes) :])
        return result

    def log_hparams(self, settings: dict[str, Any]) -> None:
        if self._logger:
            board.log_hparams(self._logger, settings)


def train(
    model: Model,
    data: AgentData,
    *,
    out: str | Path | None = None,
    verbose: bool = True,
    callbacks: Sequence[Callback] = (),
    plot: Mapping[str, Any] | None = None,
    config: dict[str, Any] | None = None,
    **settings: Any,
) -> Result:
    """Train `model` on `data`.

    Args:
        model: An nn.Module, which is copied and left as it is.
        data: A datamodule of `fedsgd.datamodules`.
        out: A folder for the run's files and TensorBoard events. Without it, nothing is written.
        verbose: Whether to show progress and a closing summary. Notes are shown either way.
        callbacks: Lightning callbacks, which see the `Experiment` after each block of steps.
        plot: Arguments of `PlotSettings`, for the figure in `out`.
        config: What to write to config.yaml, in place of the settings read off the parts.
        settings: sampler, optimizer, cooperation, scheduler, loss, steps, runs, seed, points,
            engine, dtype and metrics, as `fedsgd.training.recipe.Recipe` describes them.

    Raises:
        SettingError: A setting, a file or a combination of parts cannot be used.
        DivergenceError: The weights of a run became huge or NaN.
    """
    training = Training(
        Experiment(model, **settings), data, out=out, config=config, plot=plot, progress=verbose
    )
    result = training.run(callbacks)
    if verbose:
        print(result)
    return result
