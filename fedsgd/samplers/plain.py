"""Independent rows, all rows, and rows in order or shuffled."""

from typing import Any

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.engines import Draw, when
from fedsgd.engines.randomness import splitmix
from fedsgd.samplers.base import Sampler
from fedsgd.samplers.subsets import shuffled

_ROWS_AHEAD = 32


class MiniBatch(Sampler):
    """Rows drawn uniformly and independently, with replacement. The gradient is their mean.

    Args:
        batch_size: Rows in each batch.
    """

    suits_endless = True

    def __init__(self, batch_size: int = 1) -> None:
        self.batch_size = checks.count("sampler.batch_size", batch_size)
        self.variance = 1 / self.batch_size

    def advance(self, state: None, rows: Tensor, draw: Draw) -> tuple[None, Tensor]:
        return state, draw.integers(rows, self.batch_size)


class FullBatch(Sampler):
    """All of the agent's rows at every update, which gives its exact gradient."""

    variance = 0.0

    def advance(self, state: None, rows: Tensor, draw: Draw) -> tuple[None, None]:
        return state, None

    def samples_per_update(self, rows: int) -> float:
        return rows if type(self) is FullBatch else super().samples_per_update(rows)


class Sequential(Sampler):
    """The agent's rows in their stored order, starting again after the last.

    Args:
        batch_size: Consecutive rows in each batch. A batch may wrap around the end.
    """

    suits_endless = True

    def __init__(self, batch_size: int = 1) -> None:
        self.batch_size = checks.count("sampler.batch_size", batch_size)

    def start(self, rows: Tensor, draw: Draw) -> Tensor:
        return torch.tensor(0)

    def advance(self, state: Tensor, rows: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
        return (state + self.batch_size) % rows, (state + torch.arange(self.batch_size)) % rows


class Shuffled(Sampler):
    """Epochs: each of the agent's rows once in a random order, and then in a new one.

    Args:
        batch_size: Rows in each batch. A batch may reach into the next epoch.
    """

    _looks_ahead = False

    def __init__(self, batch_size: int = 1) -> None:
        self.batch_size = checks.count("sampler.batch_size", batch_size)
        self.variance = 1 / self.batch_size

    def prepare(self, sizes: Tensor | None) -> None:
        super().prepare(sizes)
        # Shuffling costs little more for a vector of places than for one. Many agents fill vectors anyway.
        self._looks_ahead = sizes is not None and len(sizes) == 1 and 2 * self.batch_size <= _ROWS_AHEAD

    def start(self, rows: Tensor, draw: Draw) -> tuple[Tensor, Tensor, Any]:
        # The rows from some place on. They do not depend on the batch size, which a callback may change.
        ahead = torch.tensor(-_ROWS_AHEAD), torch.zeros(_ROWS_AHEAD, dtype=torch.int64)
        return draw.words(), torch.tensor(0), ahead if self._looks_ahead else None

    def advance(self, state: Any, rows: Tensor, draw: Draw) -> tuple[Any, Tensor]:
        key, used, ahead = state

        def following(count: int) -> Tensor:
            places = used + torch.arange(count)
            return shuffled(places % rows, rows, splitmix(key, places // rows))

        end = used + self.batch_size
        if ahead is None or self.batch_size > _ROWS_AHEAD:
            return (key, end, ahead), following(self.batch_size)
        first, known = when(end > ahead[0] + _ROWS_AHEAD, lambda _: (used, following(_ROWS_AHEAD)), ahead)
        return (key, end, (first, known)), known[used - first + torch.arange(self.batch_size)]
