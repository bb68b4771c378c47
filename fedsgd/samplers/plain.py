"""Independent rows, all rows, and rows in order or shuffled."""

from typing import Any

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.engines import Draw
from fedsgd.engines.randomness import splitmix
from fedsgd.samplers.base import Sampler
from fedsgd.samplers.subsets import shuffled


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

    def __init__(self, batch_size: int = 1) -> None:
        self.batch_size = checks.count("sampler.batch_size", batch_size)
        self.variance = 1 / self.batch_size

    def start(self, rows: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
        return draw.words(), torch.tensor(0)

    def advance(self, state: tuple[Tensor, Tensor], rows: Tensor, draw: Draw) -> tuple[Any, Tensor]:
        key, used = state
        places = used + torch.arange(self.batch_size)
        return (key, used + self.batch_size), shuffled(places % rows, rows, splitmix(key, places // rows))
