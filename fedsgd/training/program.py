"""The program that an engine runs: a block of steps, with a snapshot at each logged point."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsgd.cooperation import Cooperation
from fedsgd.engines import Table, loop, when
from fedsgd.engines.base import Engine
from fedsgd.engines.primitives import Memory, SharedTable, machine
from fedsgd.errors import SettingError
from fedsgd.optim.projected import running_mean
from fedsgd.training.learner import Fault, StreamLearner
from fedsgd.training.schedule import Schedule

#: Starts the names of tables whose contents do not outlast a step.
PASSING = "passing "


class Run(NamedTuple):
    w: Tensor
    cooperation: Any
    # In float32, a step's share of it would soon be lost to rounding.
    average: Tensor | None
    regret: Tensor | None
    # The first step after which the weights were out of bounds, or 0.
    diverged_at: Tensor

    def output(self) -> Tensor:
        return self.w if self.average is None else self.average.to(self.w.dtype)

    def averaged(self, step: Tensor) -> Tensor | None:
        """The average with the weights from which this step starts."""
        return None if self.average is None else running_mean(self.average, self.w.double(), step.item())


class Program:
    """`run` the next block on an engine that was made for this, and then read `snapshots` and `divergence`.

    The engine's runs draw as those from `first_run` on.
    """

    def __init__(
        self,
        learner: StreamLearner,
        cooperation: Cooperation,
        schedule: Schedule | None,
        *,
        averaged: bool,
        excess: Callable[[Tensor, Tensor], Tensor] | None,
        norm_limit: float,
        most_stops: int,
        first_run: int | None = None,
    ) -> None:
        self.learner, self.cooperation, self.schedule = learner, cooperation, schedule
        self.averaged, self.most_stops, self._excess = averaged, most_stops, excess
        start = learner.model.weights()
        self._start = start.repeat(cooperation.agents, 1) if cooperation.stacked else start
        self._limit = min(norm_limit**2, torch.finfo(start.dtype).max)
        self._state, self._snapshots = Table("run", 1), Table("snapshots", most_stops)
        self._regrets = Table("regret snapshots", most_stops)
        self._buffers = Table("buffer snapshots", most_stops)
        self._first_run = None if first_run is None else SharedTable(torch.tensor([first_run]))
        self._orders = SharedTable(torch.zeros(2, dtype=torch.int64))
        self._stretches = SharedTable(torch.zeros(most_stops, 2, dtype=torch.int64))
        self._has_begun = False

    def run(self, engine: Engine, done: int, stops: list[int]) -> None:
        """Go on from step `done`, and take a snapshot at each of `stops`."""
        self.plan(done, stops)
        engine()

    def plan(self, done: int, stops: list[int]) -> None:
        self._announce(len(stops))
        self._stretches.values[: len(stops)] = torch.tensor([(a, b - a) for a, b in pairwise([done, *stops])])
        self._plan_settings(done, stops[-1])

    def _announce(self, count: int) -> None:
        self._orders.values[:] = torch.tensor([not self._has_begun, count])
        self._has_begun = True

    def _plan_settings(self, done: int, end: int) -> None:
        if self.schedule and not self.schedule.compiled and end > done:
            self.schedule.fill(done, end - done)

    def snapshots(self, memory: Memory, count: int) -> Tensor:
        """The outputs at the first `count` stops, as (runs, stops, models, weights)."""
        outputs = self._snapshots.contents(memory)[:, :count]
        return outputs if self.cooperation.stacked else outputs.unsqueeze(2)

    def buffers(self, memory: Memory, count: int) -> list[Tensor]:
        """Beside `snapshots`, each buffer that the model changes, as (runs, stops, models, …)."""
        return [values[:, :count] for values in self._buffers.contents(memory)]

    def regrets(self, memory: Memory, count: int) -> Tensor | None:
        """The sums of `excess` over all steps up to the first `count` stops, as (runs, stops)."""
        return self._regrets.contents(memory)[:, :count] if self._excess else None

    def divergence(self, memory: Memory) -> tuple[int, int] | None:
        """The earliest step at which a run diverged, and that run."""
        steps = self._state.contents(memory).diverged_at[:, 0]
        faults = [(fault.step, run) for run, fault in self.learner.faults(memory).items()]
        return min([*faults, *((int(steps[run]), int(run)) for run in steps.nonzero())], default=None)

    def fault(self, memory: Memory, step: int, run: int) -> Fault | None:
        """The agents that failed in this step of this run, if that is how it diverged."""
        fault = self.learner.faults(memory).get(run)
        return fault if fault and fault.step == step else None

    def __call__(self) -> None:
        if self._first_run:
            machine().first_run = self._first_run.read(0)
        when(self._orders.read(0).bool(), self._begin, None)
        self._block(self._orders.read(1))

    def _block(self, count: Tensor) -> None:
        with self.learner.buffers.in_use():
            self._state.write(0, loop(count, self._stretch, self._state.read(0)))

    def _begin(self, _: None) -> None:
        self._enter(torch.tensor(0))
        self.learner.start()
        w = self._start.clone()
        average, regret = (
            w.double() if self.averaged else None,
            torch.zeros((), dtype=torch.float64) if self._excess else None,
        )
        with self.learner.buffers.in_use():
            self._state.write(0, Run(w, self.cooperation.start(w), average, regret, torch.tensor(0)))

    def _stretch(self, stop: Tensor, run: Run) -> Run:
        done, length = self._stretches.read(stop)
        run = loop(length, lambda index, run: self._step(done + index + 1, run), run)
        self._keep_snapshot(stop, run)
        return run

    def _keep_snapshot(self, stop: Tensor, run: Run) -> None:
        self._snapshots.write(stop, run.output())
        self._buffers.write(stop, self.learner.buffers.stacked())
        if self._excess:
            self._regrets.write(stop, run.regret)

    def _enter(self, step: Tensor, scheduled: Tensor | None = None) -> None:
        self.learner.step = step
        self.learner.settings = (
            self.schedule.settings(scheduled) if self.schedule and scheduled is not None else ()
        )
        self.cooperation.link.begin(step)

    def _step(self, step: Tensor, run: Run) -> Run:
        self._enter(step, self.schedule.row(step) if self.schedule else None)
        average = run.averaged(step)
        if not isinstance(after := self.cooperation.step(run.w, run.cooperation), tuple | list):
            raise SettingError(f"{type(self.cooperation).__name__}.step must return both w and the state")
        self.cooperation.link.end(self.cooperation)
        return self._moved(step, run._replace(average=average), *after)

    def _moved(self, step: Tensor, run: Run, w: Tensor, state: Any) -> Run:
        is_fine = (w.square().sum() < self._limit) | (run.diverged_at > 0)
        run = Run(w, state, run.average, run.regret, torch.where(is_fine, run.diverged_at, step))
        if self._excess is None or run.regret is None:
            return run
        return run._replace(regret=run.regret + self._excess(run.output(), step))
