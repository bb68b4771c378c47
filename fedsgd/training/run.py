"""`fedsgd.train`: one call from parts to a result."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from fedsgd.data import AgentData
from fedsgd.training.describe import describe
from fedsgd.training.experiment import Experiment
from fedsgd.training.folder import RunFolder
from fedsgd.training.problem import Model
from fedsgd.training.progress import StepProgress, quiet_lightning
from fedsgd.training.result import Result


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


def train(
    model: Model,
    data: AgentData,
    *,
    out: str | Path | None = None,
    verbose: bool = True,
    callbacks: Sequence[Callback] = (),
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
        config: What to write to config.yaml, in place of the settings read off the parts.
        settings: sampler, optimizer, cooperation, scheduler, loss, steps, runs, seed, points,
            engine, dtype and metrics, as `fedsgd.training.recipe.Recipe` describes them.

    Raises:
        SettingError: A setting, a file or a combination of parts cannot be used.
        DivergenceError: The weights of a run became huge or NaN.
    """
    folder = None if out is None else RunFolder(out)
    experiment = Experiment(model, **settings)
    simulation = experiment.prepare(data)
    if folder:
        chosen = {} if simulation.rule.chosen_lr is None else {"optimizer.lr": simulation.rule.chosen_lr}
        folder.claim((describe(simulation, data) if config is None else config) | chosen)
    for note in simulation.notes:
        print(note, file=sys.stderr)
    with quiet_lightning():
        trainer = Trainer(
            accelerator="cpu",
            devices=1,
            plugins=[LightningEnvironment()],  # One process, also inside a SLURM or MPI job.
            max_epochs=1,
            logger=TensorBoardLogger(folder.path, name="", version="", default_hp_metric=False)
            if folder
            else False,
            callbacks=[*callbacks, *[StepProgress()] * verbose],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        try:
            _fit(trainer, experiment, data)
        finally:
            result = experiment.result()
            if folder:
                folder.write_curves(result)
        if folder:
            trainer.save_checkpoint(folder.checkpoint, weights_only=False)
            folder.write_outcome(result)
    for note in result.summary["notes"][len(simulation.notes) :]:
        print(note, file=sys.stderr)
    if verbose:
        print(result)
    return result
