"""Counter-based random numbers: every value is a function of (seed, purpose, run, agent, counter).

The generator is SplitMix64 (Steele, Lea and Flood, 2014), whose n-th output is a hash of
seed + n·γ. Each coordinate in turn picks one output, which seeds the generator of the next.
It is written once, in operators that Python integers, int64 tensors and the nodes of a trace share.
"""

import hashlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd.engines.primitives import Index, machine
from fedsgd.errors import SettingError

Shape = int | tuple[int, ...]


def _wrap(value: Any) -> Any:
    """Overflow as int64 tensors do."""
    return (value + 2**63) % 2**64 - 2**63 if isinstance(value, int) else value


def _top_bits(word: Any, bits: int) -> Any:
    return (word >> (64 - bits)) & (2**bits - 1)


def _mixed(word: Any) -> Any:
    word = _wrap((word ^ _top_bits(word, 34)) * _wrap(0xBF58476D1CE4E5B9))
    word = _wrap((word ^ _top_bits(word, 37)) * _wrap(0x94D049BB133111EB))
    return word ^ _top_bits(word, 33)


def splitmix(seed: Any, position: Any) -> Any:
    """Output number `position`, from 0, of SplitMix64, as a signed 64-bit integer."""
    word = _wrap(seed + _wrap((position + 1) * _wrap(0x9E3779B97F4A7C15)))
    return machine().by_operators(_mixed, word) if isinstance(word, Tensor) else _mixed(word)


def _number(label: str) -> int:
    return int.from_bytes(hashlib.sha256(label.encode()).digest()[:7], "little")


class Draw:
    """A source of independent random values. Each call of a method gives new ones."""

    def __init__(self, key: Index) -> None:
        self._key = key
        self._calls = 0
        self._depth = machine().depth

    def at(self, *labels: str | Index) -> Draw:
        """An independent source for each sequence of labels, and the same one for the same labels."""
        key = self._key
        for label in labels:
            if isinstance(label, str):
                label = _number(label)
            key = splitmix(key, label if machine().tracing else int(label))
        return Draw(key)

    def words(self, shape: Shape = ()) -> Tensor:
        """Uniform int64 values."""
        if machine().depth != self._depth:
            # A trace sees a loop's body once, so counting calls would give every turn the same values.
            raise SettingError("Inside a loop, draw from draw.at(index), not from the outer draw")
        sizes = (shape,) if isinstance(shape, int) else tuple(shape)
        self._calls += 1
        first = -self._calls << 40  # Negative, so that no word is also the key of a numbered label.
        if not sizes:
            return torch.as_tensor(splitmix(self._key, first))
        return splitmix(self._key, torch.arange(first, first + math.prod(sizes))).view(sizes)

    def uniform(self, shape: Shape = ()) -> Tensor:
        """float64 values in [0, 1)."""
        return _top_bits(self.words(shape), 53).double() * 2.0**-53

    def integers(self, high: Index, shape: Shape = ()) -> Tensor:
        """Whole numbers from 0 to high − 1, for high up to 2³¹. Each is uniform to within 2⁻⁶⁴."""
        word = self.words(shape)
        return (_top_bits(word, 32) * high + (((word & 0xFFFFFFFF) * high) >> 32)) >> 32

    def bernoulli(self, p: float | Tensor, shape: Shape = ()) -> Tensor:
        """Booleans that are true with probability p."""
        return self.uniform(shape) < p

    def normal(self, shape: Shape = ()) -> Tensor:
        """Standard normal float64 values, by the Box-Muller transform."""
        radius = (-2 * (1 - self.uniform(shape)).log()).sqrt()
        return radius * (math.pi * self.uniform(shape)).cos()


def draw(purpose: str, agent: Index, counter: Index) -> Draw:
    """The random values of the current run for this purpose, agent and counter."""
    active = machine()
    run = active.run if active.first_run is None else active.run + active.first_run
    return Draw(active.seed).at(purpose, run, agent, counter)


def setup_generator(seed: int, purpose: str) -> np.random.Generator:
    """Randomness for what all runs share, such as the data, its partition and the graph."""
    return np.random.default_rng([seed, _number(purpose)])
