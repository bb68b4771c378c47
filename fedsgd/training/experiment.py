"""The LightningModule: one `training_step` advances all runs by a block of steps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import LearningRateMonitor

from fedsgd import checks
from fedsgd.data import AgentData
from fedsgd.errors import SettingError
from fedsgd.ranks import ALONE, Group, Ranks
from fedsgd.theory.problem import Model
from fedsgd.training import board
from fedsgd.training.carryover import Carryover, start_afresh
from fedsgd.training.checkpoint import Checkpointer
from fedsgd.training.describe import describe
from fedsgd.training.identity import require_same_everywhere
from fedsgd.training.recipe import Recipe
from fedsgd.training.result import Result
from fedsgd.training.setup import Problems
from fedsgd.training.simulation import Simulation


class _BlockCounter(torch.optim.Optimizer):
    """Lightning counts calls of an optimizer as its `global_step`. The real optimizers are in the step."""

    def step(self, closure: Any = None) -> Any:
        if "lr" in self.param_groups[0]:
            raise SettingError(
                "Setting lr on trainer.optimizers has no effect; give the Experiment a scheduler"
            )
        return closure() if closure else None


class Experiment(LightningModule):
    """A training for `Trainer.fit(experiment, datamodule)`. It takes the arguments of `Recipe`.

    It stops the Trainer itself once `steps` are done. In callbacks, `step` is the step reached and
    `model` holds the first run's output. Lightning's own `global_step` counts blocks.
    """

    #: Tells fedsgd's datamodules that their DataLoader is not needed.
    draws_own_samples = True
    #: Whether the Trainer's loggers are given the settings, as hyperparameters.
    logs_settings = True

    def __init__(self, model: Model, **settings: Any) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.recipe = checks.filled(Recipe, {"model": model, **settings})
        self._simulation: Simulation | None = None
        self._data: AgentData | None = None
        self._result: Result | None = None
        self._carryovers: list[Carryover] = []

    def prepare(self, data: AgentData, problems: Problems | None = None, ranks: Ranks = ALONE) -> Simulation:
        """Check all settings, solve for the optimum and compile. `fit` does this if need be."""
        if self._simulation is None:
            self._carryovers = start_afresh(self.recipe)
            with self._releasing_on_failure():
                self._simulation, self._data = Simulation(self.recipe, data, problems, ranks), data
            self.checkpointer = Checkpointer(self._simulation, data)
            require_same_everywhere(ranks, self.checkpointer.identity | {"steps": self.recipe.steps})
        elif data is not self._data:
            raise SettingError("This Experiment was set up on other data; make a new one")
        return self._simulation

    def release_parts(self) -> None:
        """Note what training has changed in the user's parts, so that the next one can undo it."""
        for carryover in self._carryovers:
            carryover.close()

    @contextmanager
    def _releasing_on_failure(self) -> Iterator[None]:
        """Lightning calls no `teardown` after an exception."""
        try:
            yield
        except BaseException:
            self.release_parts()
            raise

    @property
    def simulation(self) -> Simulation:
        if self._simulation is None:
            raise SettingError(
                "The Experiment has no data yet; call Trainer.fit(experiment, datamodule) first"
            )
        return self._simulation

    @property
    def model(self) -> torch.nn.Module:
        return self.simulation.problem.model.module

    @property
    def step(self) -> int:
        return self.simulation.step

    def result(self) -> Result:
        """With several processes, all must call it together, unless `fit` has ended."""
        return self._result or Result.of(self.simulation)

    def forward(self, features: torch.Tensor) -> Any:
        return self.model(features)

    def setup(self, stage: str) -> None:
        if any(isinstance(callback, LearningRateMonitor) for callback in self.trainer.callbacks):  # type: ignore[attr-defined]
            raise SettingError(
                "LearningRateMonitor cannot see an Experiment's optimizers, which are inside its step"
            )
        is_shared = self.trainer.world_size > 1
        if is_shared and self._simulation and self._simulation.share.ranks.size == 1:
            raise SettingError("This Experiment was set up for one process; leave that to Trainer.fit")
        if is_shared:  # Lightning's DDP wants a parameter. No gradient ever reaches it.
            self.placeholder, self.strict_loading = torch.nn.Parameter(torch.zeros(())), False
        ranks = Group() if is_shared and not self._simulation else ALONE
        simulation = self.prepare(data := self.trainer.datamodule, ranks=ranks)  # type: ignore[attr-defined]
        if self.logs_settings and self.loggers:
            settings = describe(simulation, data)
            for logger in self.loggers:
                logger.log_hyperparams(dict(settings))

    def teardown(self, stage: str) -> None:
        self.release_parts()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return _BlockCounter([torch.zeros(())], {})

    def on_train_end(self) -> None:
        if self.trainer.world_size > 1:  # Afterwards, a script often asks for it in one process only.
            self._result = self.result()

    def on_train_start(self) -> None:
        self._result = None
        self._started = time.perf_counter() - self.simulation.seconds["train"]
        curves, lines = self.simulation.curves, self.simulation.forecast.lines.columns
        for logger in () if curves.rows else self.loggers:
            board.lay_out(logger, lines, curves.metrics, self.recipe.runs)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        self.trainer.should_stop |= self.simulation.is_done
        return -1 if self.simulation.is_done else None

    def training_step(self, batch: Any, batch_idx: int) -> None:
        simulation = self.simulation
        logged = len(simulation.curves.rows)
        try:
            with self._releasing_on_failure():
                simulation.advance()
        finally:  # The points before a divergence are worth seeing too.
            for row in simulation.curves.rows[logged:]:
                self._log_point(row)
        simulation.show_output()
        simulation.seconds["train"] = time.perf_counter() - self._started
        self.optimizers().step()  # type: ignore[union-attr]
        self.trainer.should_stop |= simulation.is_done

    def _log_point(self, row: dict[str, float]) -> None:
        metrics = self.simulation.curves.metrics
        for logger in self.loggers:
            board.log_point(logger, row, metrics, self.simulation.forecast)
        self.trainer.callback_metrics.update(
            {name: torch.tensor(row[name], dtype=torch.float64) for name in metrics if name in row}
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        checkpoint["fedsgd"] = self.checkpointer.state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._simulation is None or "fedsgd" not in checkpoint:
            raise SettingError(
                "Give an Experiment's own checkpoint to Trainer.fit as ckpt_path, or use fedsgd.load"
            )
        self.checkpointer.restore(checkpoint["fedsgd"])
        # The Trainer's one epoch is not over, and the weights have come with the rest.
        checkpoint.update(epoch=0, loops=None, state_dict={})
