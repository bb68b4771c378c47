"""Random subsets and orders, at a cost that grows with what is picked and not with what there is."""

import math

import numpy as np
import torch
from scipy.special import pdtrc
from torch import Tensor

from fedsgd.engines import Draw, loop
from fedsgd.engines.randomness import splitmix

_ROUNDS = 24
_NEVER = 1e-18


def shuffled(places: Tensor, size: Tensor | int, keys: Tensor) -> Tensor:
    """Where a random permutation of 0 … size − 1 sends these places. Each key stands for one permutation.

    It is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012): each round pairs the places at
    random, and tosses one coin for each pair.
    """

    def swap(turn: Tensor, places: Tensor) -> Tensor:
        word = splitmix(keys, turn)
        partners = (((word >> 32) & 0xFFFFFFFF) * size >> 32) - places
        partners = torch.where(partners < 0, partners + size, partners)
        return torch.where(splitmix(word, torch.maximum(places, partners)) < 0, partners, places)

    return loop(_ROUNDS, swap, places)


def room_for(mean: float, size: int) -> int:
    """A count that independent picks among `size` items exceed less than once in 10¹⁸ draws."""
    counts = np.arange(math.ceil(mean), math.ceil(mean + 10 * math.sqrt(mean) + 30))
    return min(size, int(counts[np.argmax(pdtrc(counts, mean) < _NEVER)]))


def independent_picks(chance: Tensor, room: int, draw: Draw) -> Tensor:
    """The first picks among 0, 1, 2, …, each of which is picked with this chance."""
    # The gaps between picks are geometric.
    gaps = (1 - draw.uniform(room)).log() / (-chance).log1p()
    return (gaps.clamp(max=2.0**32).long() + 1).cumsum(0) - 1
