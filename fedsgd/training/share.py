"""Which runs of a training this process takes."""

from typing import Any

import torch
from torch import Tensor

from fedsgd.ranks import Ranks


class Share:
    """Each process takes a stretch of the runs. With `whole`, each holds all runs, and they share the steps.

    A process for which no run is left repeats the last one, and its results are left out.
    """

    def __init__(self, ranks: Ranks, runs: int, *, whole: bool = False) -> None:
        self.ranks, self.holders = ranks, 1 if whole else min(ranks.size, runs)
        place = min(ranks.rank, self.holders - 1)
        self.first, end = (-(-runs * edge // self.holders) for edge in (place, place + 1))
        self.runs = end - self.first

    def gather[T](self, value: T) -> list[T]:
        """The value of each stretch of runs."""
        return self.ranks.gather(value)[: self.holders] if self.holders > 1 else [value]

    def to_first[T](self, value: T) -> list[T]:
        """The same in the first process. The others get only their own."""
        return self.ranks.to_first(value)[: self.holders] if self.holders > 1 else [value]

    def of_first[T](self, value: T) -> T:
        return self.ranks.of_first(value) if self.holders > 1 else value

    def of_all_runs(self, values: Tensor) -> Tensor:
        """From a tensor with a row for each of this process's runs."""
        # A view would be sent with all that it looks into.
        return torch.cat(self.gather(values.clone())) if self.holders > 1 else values

    def own(self, values: Any) -> Any:
        """This process's rows, of one for each run."""
        return values[self.first : self.first + self.runs]
