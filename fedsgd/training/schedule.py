"""torch's LR schedulers, stepped once after each step of the run, for all learners together."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fedsgd.engines import trees
from fedsgd.engines.primitives import SharedTable
from fedsgd.engines.replicas import Replicas
from fedsgd.errors import FedSGDError, SettingError
from fedsgd.training.optimizers import Settings

SchedulerFactory = Callable[[torch.optim.Optimizer], LRScheduler]

TABLE_STEPS = 2**15


def _settings_of(optimizer: torch.optim.Optimizer) -> Settings:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


class _Settings(torch.optim.Optimizer):
    """Holds the real optimizer's settings for a scheduler to change, and trains nothing."""

    def step(self, closure: Any = None) -> Any:
        return None


class _Scheduled:
    """A scheduler at work. Each call gives one step's settings."""

    def __init__(
        self, factory: SchedulerFactory, defaults: dict[str, Any], groups: Settings, _: Any = None
    ) -> None:
        self.holder = _Settings([{**copy.deepcopy(group), "params": []} for group in groups], dict(defaults))
        self.scheduler = factory(self.holder)
        self.holder.step()  # Schedulers warn unless the optimizer has stepped first.
        self.first = _settings_of(self.holder)
        self.has_begun = False

    def __call__(self) -> Settings:
        if self.has_begun:
            self.scheduler.step()
        self.has_begun = True
        return self.holder.param_groups


class Schedule:
    """The scheduled settings of each step.

    The real scheduler fills a table ahead of each block, which is right for any scheduler but costs
    microseconds a step. With `compiled`, it is traced into the kernel instead.
    """

    def __init__(self, factory: SchedulerFactory, optimizer: torch.optim.Optimizer) -> None:
        if not callable(factory):
            raise SettingError(
                "scheduler must make a scheduler from an optimizer, as partial(StepLR, step_size=100) does"
            )
        groups = _settings_of(optimizer)
        self._build = partial(_Scheduled, factory, optimizer.defaults, groups)
        trial = self._guarded(self._build)
        if isinstance(trial.scheduler, ReduceLROnPlateau):
            raise SettingError(
                "ReduceLROnPlateau follows a metric, but a schedule must follow the step count"
            )
        # Cyclic schedulers set the momentum too, and they do so from the start.
        self._keys = [
            [
                key
                for key in given
                if key == "lr"
                or given[key] != first[key]
                or (key in ("momentum", "betas") and "max_momentum" in group)
            ]
            for given, first, group in zip(groups, trial.first, trial.holder.param_groups, strict=True)
        ]
        # Such as initial_lr, which an optimizer may read.
        self._added = [
            {k: v for k, v in first.items() if k not in given}
            for given, first in zip(groups, trial.first, strict=True)
        ]
        self._live = trial
        self._form = [
            {key: first[key] for key in keys} for first, keys in zip(trial.first, self._keys, strict=True)
        ]
        self._table = SharedTable(
            torch.zeros(TABLE_STEPS, len(trees.flatten(self._form)), dtype=torch.float64)
        )
        self._replicas: Replicas[_Scheduled] = Replicas("scheduler", 1, self._build)
        self.compiled = False

    @staticmethod
    def _guarded(call: Callable[[], Any]) -> Any:
        try:
            return call()
        except FedSGDError:
            raise
        except (ValueError, TypeError, KeyError, ZeroDivisionError) as error:
            raise SettingError(f"scheduler: {error}") from error

    def _next_values(self, scheduled: _Scheduled) -> list[Any]:
        values: list[Any] = []
        for group, first, keys in zip(scheduled(), scheduled.first, self._keys, strict=True):
            for key, value in group.items():
                if key not in (*keys, "params") and value is not first.get(key) and value != first.get(key):
                    raise SettingError(
                        f"The scheduler changes '{key}' in mid-run, but only lr and momentum may change"
                    )
            for key in sorted(keys):
                values += group[key] if isinstance(group[key], tuple | list) else [group[key]]
        return values

    def fill(self, done: int, count: int) -> None:
        """Tabulate the `count` steps that follow the first `done`."""
        values = self._guarded(lambda: [self._next_values(self._live) for _ in range(count)])
        self._table.values[torch.arange(done + 1, done + count + 1) % TABLE_STEPS] = torch.tensor(
            values, dtype=torch.float64
        )

    def row(self, step: Tensor) -> Tensor:
        """Inside the program, once in each step: its scheduled values."""
        if self.compiled:

            def advance(scheduled: _Scheduled, _: Tensor) -> Tensor:
                return torch.stack(
                    [trees.as_tensor(value).double() for value in self._next_values(scheduled)]
                )

            return self._replicas.use(0, advance, torch.zeros_like(self._table.values[0]))
        return self._table.read(step % TABLE_STEPS)

    def settings(self, row: Tensor) -> Settings:
        scheduled = trees.rebuild(self._form, (value.item() for value in row))
        return [added | values for added, values in zip(self._added, scheduled, strict=True)]
