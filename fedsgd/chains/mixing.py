"""Mixing times: how long until the law of the state is within ε of stationary, in total variation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsgd import checks
from fedsgd.chains.finite import Chain, as_chain
from fedsgd.chains.spectrum import DENSE_LIMIT, second_singular_value, slow_modes, spectral_gap
from fedsgd.errors import SettingError

_POWERS_UP_TO = 500  # States.
_FAST = 150  # Steps. A chain that mixes so soon is simply followed from every start.
_STEPWISE_WORK = 2e11  # Steps × entries × states.
_BLOCK = 128
_SUSPECTS = 16
_DISTANCES = np.r_[0.25, np.logspace(-0.75, -10, 38)]


@dataclass(frozen=True)
class Mixing:
    """After `times[i]` steps, a stream is within `distances[i]` of stationary.

    If `is_uniform`, that holds after any history, and otherwise on average over histories.
    """

    times: np.ndarray
    distances: np.ndarray
    is_uniform: bool = True

    @classmethod
    def of(cls, time_at: Callable[[float], float]) -> Mixing:
        """From any upper bound on τ(ε)."""
        return cls(np.maximum(1, np.ceil([time_at(float(distance)) for distance in _DISTANCES])), _DISTANCES)

    @classmethod
    def exactly_after(cls, steps: int) -> Mixing:
        """Independent samples have 1."""
        return cls(np.array([checks.count("steps", steps)]), np.zeros(1))

    @classmethod
    def geometric(cls, scale: float) -> Mixing:
        """τ(ε) ≤ scale·ln(1/ε)."""
        return cls.of(lambda distance: checks.positive("scale", scale) * -math.log(distance))

    @classmethod
    def algebraic(cls, scale: float, power: float) -> Mixing:
        """τ(ε) ≤ scale·ε^(−power)."""
        return cls.of(
            lambda distance: checks.positive("scale", scale) * distance ** -checks.positive("power", power)
        )

    @classmethod
    def slowest(cls, streams: list[Mixing]) -> Mixing:
        """What holds for each of these."""
        if len(streams) == 1:
            return streams[0]
        distances = np.unique(np.concatenate([_DISTANCES[:1], *(one.distances for one in streams[:8])]))
        times = np.max([[one.time(distance) for distance in distances] for one in streams], axis=0)
        return cls(times, distances, all(one.is_uniform for one in streams))

    def time(self, distance: float = 0.25) -> float:
        return float(min(self.times[self.distances <= distance], default=math.inf))

    def in_batches(self, size: int) -> Mixing:
        """Counted in batches of consecutive samples."""
        return Mixing(np.ceil((self.times - 1) / size) + 1, self.distances, self.is_uniform)


def _distance(laws: np.ndarray, chain: Chain) -> np.ndarray:
    return abs(laws - chain.stationary).sum(-1) / 2


def _stochastic_square(power: np.ndarray) -> np.ndarray:
    square = power @ power
    return square / square.sum(1, keepdims=True)  # Rounding in the sums would double with each squaring.


def _by_powers(chain: Chain, epsilon: float) -> int:
    powers = [chain.matrix.toarray()]
    while _distance(powers[-1], chain).max() > epsilon:
        if len(powers) > 60:
            raise SettingError(f"The chain does not come within {epsilon:g} of stationary in 2⁶⁰ steps")
        powers.append(_stochastic_square(powers[-1]))
    steps, laws = 0, np.eye(chain.states)
    for exponent in reversed(range(len(powers) - 1)):
        later = laws @ powers[exponent]
        if (still := _distance(later, chain) > epsilon).any():  # A start that has mixed stays mixed.
            steps, laws = steps + 2**exponent, later[still]
    return steps + 1


def _stepwise(chain: Chain, epsilon: float, starts: np.ndarray, most: float) -> float:
    """Infinite if it is over `most`."""
    backward, longest = chain.matrix.T.tocsr(), 1
    for block in np.array_split(starts, math.ceil(len(starts) / 32)):
        laws = np.zeros((chain.states, len(block)))
        laws[block, np.arange(len(block))] = 1
        for _ in range(longest):
            laws = backward @ laws
        while (still := _distance(laws.T, chain) > epsilon).any():
            laws, longest = backward @ laws[:, still], longest + 1
            if longest > most:
                return math.inf
    return longest


def _by_modes(chain: Chain, epsilon: float, count: int) -> int | None:
    """None if the faster modes, which are left out, would still matter."""
    (values, vectors), root = slow_modes(chain, count), np.sqrt(chain.stationary)
    slowest = abs(values).max()

    def unmixed(starts: np.ndarray, steps: int) -> np.ndarray:
        """The farthest first."""
        alive = abs(values) ** steps > 1e-14 * epsilon * root.min()
        right = (vectors[:, alive] * values[alive] ** steps).T * root
        blocks = np.array_split(starts, math.ceil(len(starts) / _BLOCK))
        gaps = np.concatenate([abs(vectors[block][:, alive] @ right).sum(1) for block in blocks])
        distances = gaps / (2 * root[starts])
        return starts[np.argsort(-distances)[: np.count_nonzero(distances > epsilon)]]

    lower, upper = _reversible_bounds(1 - slowest, chain.stationary.min(), epsilon)
    low, starts = max(0, int(lower) - 1), np.arange(chain.states)
    while True:
        # A few suspects give a time, which one pass over all starts then confirms or refutes.
        suspects, high = starts[:_SUSPECTS], int(upper)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if len(unmixed(suspects, middle)) else (low, middle)
        if high == int(upper) or not len(starts := unmixed(starts, high)):
            break
        low = high
    return high if abs(values).min() ** low / root.min() < 1e-7 * epsilon else None


def _epsilon(value: float) -> float:
    if not 1e-12 <= checks.positive("epsilon", value) < 1:
        raise SettingError(f"epsilon must be from 1e-12 to below 1, got {value!r}")
    return value


def mixing_time(transition: Any, epsilon: float = 0.25) -> float:
    """The least number of steps that brings every start within `epsilon`. Infinite for a periodic chain."""
    chain, epsilon = as_chain(transition), _epsilon(epsilon)
    if not chain.structure.mixes:
        return math.inf
    if chain.states <= _POWERS_UP_TO:
        return _by_powers(chain, epsilon)
    most, everywhere = _STEPWISE_WORK / (chain.matrix.nnz * chain.states), np.arange(chain.states)
    if _stepwise(chain, epsilon, everywhere[:: chain.states // 4], _FAST) == math.inf:
        if chain.structure.is_reversible and chain.stationary.min() > 1e-12:
            for count in (64, 400):
                if found := _by_modes(chain, epsilon, count):
                    return found
        if chain.states <= DENSE_LIMIT:
            return _by_powers(chain, epsilon)
    if (steps := _stepwise(chain, epsilon, everywhere, most)) == math.inf:
        raise SettingError(
            f"The exact mixing time of these {chain.states:,} states is over {most:,.0f}, "
            "and would take too long. mixing_bounds may give a range."
        )
    return steps


def _reversible_bounds(gap: float, rarest: float, epsilon: float) -> tuple[float, float]:
    if gap <= 0 or rarest <= 0:
        return 1.0, math.inf
    lower = (1 - gap) * math.log(1 / (2 * epsilon)) / gap
    return max(1.0, lower), max(1, math.ceil(math.log(1 / (2 * epsilon * math.sqrt(rarest))) / gap))


def _spectral_bounds(chain: Chain) -> Callable[[float], tuple[float, float]]:
    if not chain.structure.mixes:
        return lambda _: (math.inf, math.inf)
    if chain.structure.is_reversible:
        gap = spectral_gap(chain)
        return lambda epsilon: _reversible_bounds(gap, chain.stationary.min(), epsilon)
    if not np.allclose(chain.matrix.sum(axis=0), 1, rtol=0, atol=1e-12):
        raise SettingError(
            "The spectral bounds need a chain that is reversible, or whose columns sum to 1 too"
        )
    gap = 1 - second_singular_value(chain.matrix)
    return lambda epsilon: (1.0, _reversible_bounds(gap - 1e-15, 1 / chain.states, epsilon)[1])


def mixing_bounds(transition: Any, epsilon: float = 0.25) -> tuple[float, float]:
    """A lower and an upper bound on `mixing_time`, from the spectrum."""
    return _spectral_bounds(as_chain(transition))(_epsilon(epsilon))


def spectral_mixing(chain: Chain) -> Mixing:
    bounds = _spectral_bounds(chain)
    return Mixing.of(lambda distance: bounds(distance)[1])


def mixing_of(transition: Any) -> Mixing:
    """Exact at many times for a chain of up to 500 states, and otherwise from the spectrum."""
    chain = as_chain(transition)
    if chain.states > _POWERS_UP_TO or not chain.structure.mixes:
        return spectral_mixing(chain)
    power, reached = chain.matrix.toarray(), {mixing_time(chain): 0.25}
    for exponent in range(60):
        square = _stochastic_square(power)
        for steps, laws in ((2**exponent, power), (3 * 2**exponent, square @ power)):
            reached[steps] = min(reached.get(steps, 1), _distance(laws, chain).max() + 1e-14)
        if reached[2**exponent] < 1e-11:
            break
        power = square
    return Mixing(np.array(list(reached), dtype=float), np.array(list(reached.values())))
