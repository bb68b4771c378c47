"""What a sampler owes, and how any sampler serves a DataLoader."""

import copy
import math
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.chains import Mixing
from fedsgd.engines import Draw, draw
from fedsgd.engines.primitives import Machine, Memory, running_on
from fedsgd.engines.watch import Watch
from fedsgd.errors import SettingError
from fedsgd.parts import as_call, called_with


class Gradient(NamedTuple):
    """An estimate of an agent's gradient. It is zero if no sample arrived."""

    value: Tensor
    arrived: bool | Tensor = True


@dataclass(frozen=True)
class Feed:
    """One agent's data at the present weights.

    `gradient(indices, draw)` is the mean gradient over those of its `rows`, or over all for None.
    Where the data is a process, `skip(indices)` lets that many of its samples go by unused.
    `penalty` is the part of each gradient that does not depend on the rows.
    """

    rows: Tensor
    gradient: Callable[[Tensor | None, Draw], Tensor]
    zero: Tensor
    skip: Callable[[Tensor], None] | None = None
    penalty: Tensor | float = 0.0


class Sampler(torch.utils.data.Sampler[list[int]]):
    """A stream of row numbers. A subclass writes `advance`, and `start` if it has a state.

    Each agent of each run has its own state: tensors, nested in tuples or dicts, whose shapes stay
    the same. `rows` is the agent's number of rows, as a tensor. All randomness comes from `draw`.
    `start` may also take `agent`.
    """

    #: Whether it can serve endless data, where row numbers mean nothing.
    suits_endless = False
    #: The variance of its gradient, as a multiple of one random row's. It guides the default step size.
    variance = 1.0
    #: By how much a single update may be scaled up. It guides the default step size.
    amplification = 1.0

    _position: _Position | None = None

    __repr__ = as_call

    def prepare(self, sizes: Tensor | None) -> None:
        """Refuse data that does not fit. `sizes` holds each agent's rows, and is None for endless data."""
        if sizes is None and not self.suits_endless:
            raise SettingError(
                f"{type(self).__name__} needs a finite set of rows, but the data is endless. "
                "Synthetic data takes data.rows."
            )

    def start(self, rows: Tensor, draw: Draw) -> Any:
        return None

    def advance(self, state: Any, rows: Tensor, draw: Draw) -> tuple[Any, Tensor | None]:
        """The next state, and a vector of row numbers from 0 to rows − 1. None stands for all rows."""
        raise NotImplementedError(f"{type(self).__name__} must define advance(state, rows, draw)")

    def estimate(self, state: Any, feed: Feed, draw: Draw) -> tuple[Any, Gradient]:
        """The next state and a gradient. Override this to drop or to weigh batches."""
        state, indices = self.advance(state, feed.rows, draw)
        return state, Gradient(feed.gradient(indices, draw))

    def row_law(self) -> Tensor | None:
        """How often each of an agent's rows is drawn in the long run, or None if equally often.

        Where agents differ, it holds each one's law in turn.
        """
        return None

    def mixing(self) -> Mixing | None:
        """How soon a batch is nearly independent of the earlier ones, if that is known."""
        return None

    def nominal_batch_size(self, default: int) -> int:
        return getattr(self, "batch_size", default)

    def samples_per_update(self, rows: int) -> float:
        """How many samples one update uses on average, for an agent with this many rows. NaN if unknown."""
        if type(self).estimate is not Sampler.estimate:
            return math.nan
        # Its batches are nearly always of one size, and then a few tell. They must leave no mark on it.
        position, trial = _Position(rows, 1, Machine(Memory(1))), copy.copy(self)
        watch = Watch({"sampler": trial}, strict=False)
        try:
            with torch.random.fork_rng(devices=[]):
                sizes = {len(position.next_batch(trial)) for _ in range(8)}
        finally:
            watch.restore()
        return sizes.pop() if len(sizes) == 1 else math.nan

    def over(self, dataset: Sized | int, batches: int | None = None, seed: int = 0) -> Self:
        """A copy to give a DataLoader as its `batch_sampler`. It draws as agent 0 of run 0 would.

        One pass yields `batches` batches, by default about one dataset's worth, and the next pass
        carries on from there. Missing batches are passed over.
        """
        rows = checks.count("the dataset's length", dataset if isinstance(dataset, int) else len(dataset))
        self.prepare(torch.tensor([rows]))
        if batches is None:
            batches = max(1, rows // self.nominal_batch_size(rows))
        bound = copy.copy(self)
        bound._position = _Position(rows, checks.count("batches", batches), Machine(Memory(1), seed))
        return bound

    def _bound(self) -> _Position:
        if self._position is None:
            raise TypeError(f"To use it in a DataLoader, call {type(self).__name__}(...).over(dataset)")
        return self._position

    def __len__(self) -> int:
        return self._bound().batches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[list[int]]:
        position = self._bound()
        return (position.next_batch(self) for _ in range(position.batches))


@dataclass
class _Position:
    """How far a sampler has got in serving a DataLoader."""

    rows: int
    batches: int
    machine: Machine
    counter: int = 0
    state: Any = None

    def next_batch(self, sampler: Sampler) -> list[int]:
        asked: list[int] = []

        def note(indices: Tensor | None, _: Draw) -> Tensor:
            asked.extend(range(self.rows) if indices is None else indices.tolist())
            return feed.zero

        feed = Feed(torch.tensor(self.rows), note, torch.zeros(()))
        with running_on(self.machine):
            if self.counter == 0:
                self.state = called_with(sampler.start, feed.rows, first_draw(0), agent=torch.tensor(0))
            while not asked:
                self.state, _ = sampler.estimate(self.state, feed, later_draw(0, self.counter))
                self.counter += 1
        return asked


def first_draw(agent: Tensor | int) -> Draw:
    return draw("sampler start", agent, 0)


def later_draw(agent: Tensor | int, counter: Tensor | int) -> Draw:
    """Counted by the agent's own updates, so that all cooperations show it the same samples."""
    return draw("sampler", agent, counter)
