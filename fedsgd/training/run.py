"""`fedsgd.train`: one call from parts to a result."""

import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException

from fedsgd import checks
from fedsgd.data import AgentData
from fedsgd.errors import RankError, ResumeError, StorageError
from fedsgd.plot_settings import PlotSettings
from fedsgd.ranks import Ranks, is_follower, join
from fedsgd.theory.problem import Model
from fedsgd.training import board
from fedsgd.training.costs import COSTS, costs, require_counted
from fedsgd.training.describe import describe, plain
from fedsgd.training.experiment import Experiment
from fedsgd.training.folder import RunFolder
from fedsgd.training.identity import require_same_config
from fedsgd.training.progress import StepProgress, quiet_lightning
from fedsgd.training.recipe import Recipe
from fedsgd.training.result import Result
from fedsgd.training.safeguard import Safeguard, SafeWrites
from fedsgd.training.setup import Problems

CHECKPOINT_SECONDS = 60.0


def _fit(trainer: Trainer, experiment: Experiment, data: AgentData) -> None:
    """Lightning turns SIGTERM, and an interrupt in the middle of a block, into exits of its own."""
    try:
        trainer.fit(experiment, datamodule=data)
    except SIGTERMException:
        pass
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        raise KeyboardInterrupt(f"Interrupted near step {experiment.step:,}.") from None


def _as_before(recipe: Recipe, state: dict[str, Any]) -> None:
    """Repeat the choices that the stored run made, wherever the settings leave them open."""
    lr = state["chosen_lr"] or state.get("identity", {}).get("optimizer.lr")
    recipe.earlier_lr = lr if isinstance(lr, float) else None
    if recipe.engine == "auto" and (state["engine"], recipe.device) != ("eager", "cuda"):
        recipe.engine = state["engine"]
    if recipe.device == "auto" and (state.get("device") != "cuda" or torch.cuda.is_available()):
        recipe.device = state.get("device", "cpu")


class _OneOfSeveral(SingleDeviceStrategy):
    """Each process has a Trainer to itself, since Lightning's own barriers would wait for one that failed."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.global_rank = ranks.rank

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0


@contextmanager
def _as_rank(rank: int) -> Iterator[None]:
    """Lightning's loggers write only in rank 0, which for a training on its own is any process."""
    lightning: Any = rank_zero_only
    before, lightning.rank = lightning.rank, rank
    try:
        yield
    finally:
        lightning.rank = before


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
        resume: bool = False,
        checkpoint_seconds: float = CHECKPOINT_SECONDS,
        problems: Problems | None = None,
        note_prefix: str = "",
        ranks: Ranks,
    ) -> None:
        self._ranks = ranks
        self._experiment, self._data, self._progress, self._prefix = experiment, data, progress, note_prefix
        self._plot = dict(plot or {})
        self._figure = checks.filled(PlotSettings, self._plot, "plot.")
        self._seconds = checks.non_negative("checkpoint_seconds", checkpoint_seconds)
        self._folder = folder = RunFolder.of(out, resume) if ranks.is_first else None
        self._checkpoint = ranks.of_first(folder.latest if folder else None)
        self._logger: TensorBoardLogger | None = None
        self._stored: dict[str, Any] = {}
        experiment.logs_settings = False  # `log_hparams` gives them, once a cell's status is known.
        try:
            if folder and folder.is_resumed:
                folder.lock()
                self._stored = folder.checkpoint() or {}
            self._stored = ranks.of_first(self._stored)
            if self._stored:
                _as_before(experiment.recipe, self._stored["fedsgd"])
            simulation = experiment.prepare(data, problems, ranks)
            self._figure.chosen(simulation.curves.metrics)
            if checks.choice("plot.x", self._figure.x, ("step", *COSTS)) in COSTS:
                require_counted(self._figure.x, costs(simulation.setup, [1]))
            self._move_in(describe(simulation, data) if config is None and folder else config or {})
        except BaseException:
            self._release()
            raise

    def _release(self) -> None:
        if self._folder:
            self._folder.unlock()
        self._experiment.release_parts()

    def _move_in(self, config: dict[str, Any]) -> None:
        """Nothing in the folder changes until the stored run is known to be this one."""
        simulation, checkpointer = self._experiment.simulation, self._experiment.checkpointer
        config = config | ({} if (lr := simulation.rule.chosen_lr) is None else {"optimizer.lr": lr})
        config |= {f"plot.{name}": plain(value) for name, value in self._plot.items()}
        folder, state = self._folder, self._stored.get("fedsgd", {})
        if folder and folder.is_resumed:
            if not state and folder.summary():
                raise ResumeError(f"{folder.path} has results, but no checkpoint to go on from.")
            require_same_config(folder.config(), config, checkpointer.identity, state.get("identity"))
        if state:
            checkpointer.restore(state)
            simulation.notes.append(f"The run was resumed at step {simulation.step:,}.")
        if folder is None:
            return
        folder.claim(config)
        self._config = config
        if folder.is_resumed and (not state or "events" in state):
            folder.rewind_events(state.get("events", {}))
        # A TensorBoard that is watching may already have read the events that were dropped.
        purged = simulation.step + bool(simulation.curves.rows)
        self._logger = TensorBoardLogger(
            folder.path, name="", version="", default_hp_metric=False, purge_step=purged
        )

    def _say(self, notes: list[str]) -> None:
        for note in notes if self._ranks.is_first else ():
            print(self._prefix + note, file=sys.stderr)

    def _trainer(self, callbacks: list[Callback]) -> Trainer:
        for callback in callbacks:
            if state := self._stored.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(state)
        self._stored = {}
        # One process, also inside a SLURM or MPI job.
        plugins: list[Any] = [LightningEnvironment(), *([SafeWrites(self._folder)] if self._folder else ())]
        return Trainer(
            accelerator="cpu",
            devices=1,
            strategy=_OneOfSeveral(self._ranks),
            plugins=plugins,
            max_epochs=1,
            logger=self._logger or False,
            callbacks=callbacks,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )

    def _train(self, trainer: Trainer, safeguard: Safeguard) -> Result:
        experiment, folder = self._experiment, self._folder
        try:
            with self._ranks.together():
                _fit(trainer, experiment, self._data)
        except BaseException:
            if self._checkpoint:
                with suppress(StorageError, RankError):  # The first error is the one to tell.
                    result = experiment.result()
                    if folder:
                        folder.write_curves(result)
            raise
        safeguard.save(trainer)
        result = experiment.result()
        if folder:
            folder.write_curves(result)
            folder.write_outcome(result)
            if result.visits is not None:
                result.plot_visits(folder.path / "visits.png")
            folder.write_figure(lambda path: result.plot(path, **self._plot), self._figure.format)
        safeguard.agree_on_signal()
        return result

    def run(self, callbacks: Sequence[Callback] = ()) -> Result:
        simulation, safeguard = (
            self._experiment.simulation,
            Safeguard(self._checkpoint, self._seconds, self._ranks),
        )
        said = len(simulation.notes)
        self._say(simulation.notes)
        try:
            with quiet_lightning(), safeguard.listening(), _as_rank(self._ranks.rank):
                trainer = self._trainer(
                    [*callbacks, *[StepProgress()] * (self._progress and self._ranks.is_first), safeguard]
                )
                result = self._train(trainer, safeguard)
        finally:
            self._release()
        if safeguard.stopped_by:
            saved = " It is saved, and --resume goes on from there." if self._checkpoint else ""
            message = f"at step {simulation.step:,}.{saved}"
            if safeguard.stopped_by == signal.SIGINT:
                raise KeyboardInterrupt(f"Interrupted {message}")
            self._say([f"Terminated {message}"])
            sys.exit(128 + safeguard.stopped_by)
        if self._ranks.is_halted and not simulation.is_done:
            raise RankError("Another process has stopped.")
        self._say(result.summary["notes"][said:])
        return result

    def log_hparams(self, settings: dict[str, Any] | None = None) -> None:
        """By default, all of the run's own."""
        if self._logger:
            with _as_rank(0):
                board.log_hparams(self._logger, settings or self._config)


def kept_in(out: str | Path | None, resume: bool) -> dict[str, Any]:
    """A process that repeats another one's script leaves the writing to that, also where it trains alone."""
    return {"out": None, "resume": False} if is_follower() else {"out": out, "resume": resume}


def train(
    model: Model,
    data: AgentData,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    devices: int | None = None,
    num_nodes: int | None = None,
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
        resume: Whether to go on with the run in `out`, if there is one. Only `steps` may have changed.
        checkpoint_seconds: The time between checkpoints.
        devices: How many processes share the work on each machine. Each runs the whole script.
        num_nodes: How many machines. Under torchrun, neither number is needed.
        verbose: Whether to show progress and a closing summary. Notes are shown either way.
        callbacks: Lightning callbacks, which see the `Experiment` after each block of steps.
        plot: Arguments of `PlotSettings`, for the figure in `out`.
        config: What to write to config.yaml, in place of the settings read off the parts.
        settings: The other parts, steps, runs, seed, points, engine, device, dtype and metrics, as
            `fedsgd.training.recipe.Recipe` describes them.

    Raises:
        SettingError: A setting, a file or a combination of parts cannot be used.
        StorageError: A file of the run cannot be written, or is damaged.
        DivergenceError: The weights of a run became huge or NaN.
        RankError: Another process of the job has failed.
    """
    experiment, ranks = Experiment(model, **settings), join(devices, num_nodes)
    with ranks.watched():
        training = Training(
            experiment,
            data,
            config=config,
            plot=plot,
            progress=verbose,
            checkpoint_seconds=checkpoint_seconds,
            ranks=ranks,
            **kept_in(out, resume),
        )
        result = training.run(callbacks)
        training.log_hparams()
    if verbose and ranks.is_first:
        result.announce()
    return result
