"""How fast the age chain mixes. From age j it goes on with probability ((j + 1)/(j + 2))^s, else to 0."""

from functools import cache

import numpy as np
from scipy.signal import fftconvolve, lfilter
from scipy.special import zeta

from fedsgd.chains.mixing import Mixing

_HORIZON = 2**13


def distances_from_zero(exponent: float, steps: int) -> np.ndarray:
    """The total variation from stationarity after 0 … steps − 1 steps from age 0."""
    survival, mass = np.arange(1.0, steps + 1) ** -exponent, zeta(exponent)
    # The chances u of being at 0 solve u * survival = 1, because the age is something at every step.
    at_zero = lfilter([1], survival, np.ones(steps))
    reached = fftconvolve(survival, abs(at_zero - 1 / mass))[:steps]
    return (reached + zeta(exponent, np.arange(2, steps + 2)) / mass) / 2


@cache
def age_mixing(exponent: float) -> Mixing:
    """On average over the paths from age 0, at any step of which age j has a chance of at most (j + 1)^−s.

    So has a first return to 0 just j + 1 steps later. Until then the chain may be anywhere, and from then
    on it is as if it had started at 0.
    """
    returns = np.arange(1.0, _HORIZON + 1) ** -exponent
    after = fftconvolve(returns, distances_from_zero(exponent, _HORIZON))[:_HORIZON]
    distances = after + zeta(exponent, np.arange(2, _HORIZON + 2)) + 1e-14
    times = np.unique(np.geomspace(1, _HORIZON, 60).astype(int))
    return Mixing(times.astype(float), distances[times - 1], is_uniform=False)
