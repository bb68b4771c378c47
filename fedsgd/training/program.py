"""The program that an engine runs: a block of steps, with a snapshot at each logged point."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsgd.cooperation import Cooperation
from fedsgd.engines import Table, loop, when
from fedsgd.engines.primitives import Memory, SharedTable
from fedsgd.errors import SettingError
from fedsgd.optim.projected import running_mean
from fedsgd.training.learner import StreamLearner
from fedsgd.training.schedule import Schedule


class _Run(NamedTuple):
    w: Tensor
    cooperation: Any
    # In float32, a step's share of it would soon be lost to rounding.
    average: Tensor | None
    regret: Tensor | None
    # The first step after which the weights were out of bounds, or 0.
    diverged_at: Tensor

    def output(self) -> Tensor:
        return self.w if self.average is None else self.average.to(self.w.dtype)


class Program:
    """`plan` the next block, let an engine call this, and then read `snapshots` and `divergence`."""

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
    ) -> None:
        self.learner, self.cooperation, self.schedule = learner, cooperation, schedule
        self.averaged, self.most_stops, self._excess = averaged, most_stops, excess
        start = learner.model.weights()
        self._start = start.repeat(cooperation.agents, 1) if cooperation.stacked else start
        self._limit = min(norm_limit**2, torch.finfo(start.dtype).max)
        self._state, self._snapshots = Table("run", 1), Table("snapshots", most_stops)
        self._regrets = Table("regret snapshots", most_stops)
        self._buffers = Table("buffer snapshots", most_stops)
        self._block = SharedTable(torch.zeros(2, dtype=torch.int64))
        self._stretches = SharedTable(torch.zeros(most_stops, 2, dtype=torch.int64))
        self._has_begun = False

    def plan(self, done: int, stops: list[int]) -> None:
        """The next call goes on from step `done`, and takes a snapshot at each of `stops`."""
        self._block.values[:] = torch.tensor([not self._has_begun, len(stops)])
        self._stretches.values[: len(stops)] = torch.tensor([(a, b - a) for a, b in pairwise([done, *stops])])
        self._has_begun = True
        if self.schedule and not self.schedule.compiled and stops[-1] > done:
            self.schedule.fill(done, stops[-1] - done)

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

    def __call__(self) -> None:
        when(self._block.read(0).bool(), self._begin, None)
        with self.learner.buffers.in_use():
            self._state.write(0, loop(self._block.read(1), self._stretch, self._state.read(0)))

    def _begin(self, _: None) -> None:
        self.learner.step, self.learner.settings = torch.tensor(0), ()
        self.learner.start()
        self.cooperation.link.begin(self.learner.step)
        w = self._start.clone()
        average, regret = (
            w.double() if self.averaged else None,
            torch.zeros((), dtype=torch.float64) if self._excess else None,
        )
        with self.learner.buffers.in_use():
            self._state.write(0, _Run(w, self.cooperation.start(w), average, regret, torch.tensor(0)))

    def _stretch(self, stop: Tensor, run: _Run) -> _Run:
        done, length = self._stretches.read(stop)
        run = loop(length, lambda index, run: self._step(done + index + 1, run), run)
        self._snapshots.write(stop, run.output())
        self._buffers.write(stop, self.learner.buffers.stacked())
        if self._excess:
            self._regrets.write(stop, run.regret)
        return run

    def _step(self, step: Tensor, run: _Run) -> _Run:
        self.learner.step = step
        self.learner.settings = self.schedule.settings(step) if self.schedule else ()
        average = None if run.average is None else running_mean(run.average, run.w.double(), step.item())
        self.cooperation.link.begin(step)
        if not isinstance(after := self.cooperation.step(run.w, run.cooperation), tuple | list):
            raise SettingError(f"{type(self.cooperation).__name__}.step must return both w and the state")
        w, state = after
        self.cooperation.link.end(self.cooperation)
        is_fine = (w.square().sum() < self._limit) | (run.diverged_at > 0)
        run = _Run(w, state, average, run.regret, torch.where(is_fine, run.diverged_at, step))
        if self._excess is None or run.regret is None:
            return run
        return run._replace(regret=run.regret + self._excess(run.output(), step))
