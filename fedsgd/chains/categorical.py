"""Drawing from a row of a sparse matrix of probabilities, in constant time."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedsgd.engines import Draw
from fedsgd.engines.watch import Unwatched


def _alias_table(probabilities: list[float]) -> tuple[list[float], list[int]]:
    """Walker's method: slot j keeps its own outcome with chance `keep[j]`, and else gives `alias[j]`."""
    keep = [len(probabilities) * p for p in probabilities]
    alias = list(range(len(keep)))
    short = [slot for slot in alias if keep[slot] < 1]
    long = [slot for slot in alias if keep[slot] >= 1]
    while short and long:
        slot, donor = short.pop(), long[-1]
        alias[slot] = donor
        keep[donor] -= 1 - keep[slot]
        if keep[donor] < 1:
            short.append(long.pop())
    return keep, alias


class Categorical(Unwatched):
    """One law for each row of the matrix, over its columns."""

    def __init__(self, laws: sparse.csr_array) -> None:
        keep, alias = np.empty(laws.nnz), np.empty(laws.nnz, dtype=np.int64)
        for start, end in zip(laws.indptr[:-1].tolist(), laws.indptr[1:].tolist(), strict=True):
            keep[start:end], slots = _alias_table(laws.data[start:end].tolist())
            alias[start:end] = laws.indices[start:end][slots]
        bounds = torch.tensor(laws.indptr, dtype=torch.int64)
        self._starts, self._lengths = bounds[:-1], bounds.diff()
        self._own, self._alias = torch.tensor(laws.indices, dtype=torch.int64), torch.from_numpy(alias)
        self._keep = torch.from_numpy(keep)

    def sample(self, row: Tensor | int, draw: Draw) -> Tensor:
        slot = self._starts[row] + draw.integers(self._lengths[row])
        return torch.where(draw.uniform() < self._keep[slot], self._own[slot], self._alias[slot])
