"""The (ε, δ) of repeated Gaussian releases, for adding or removing one contributor."""

import math
import warnings
from collections.abc import Iterable

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr
lazy from opacus.accountants import PRVAccountant, RDPAccountant  # Slow to import.

from fedsgd import checks

# The numerical accountant's grid grows with √releases, and its sums overflow at a large ε.
_NUMERICAL_RELEASES, _NUMERICAL_EPSILON = 10**7, 100


def _without_sampling(noise: float, releases: int, delta: float) -> float:
    """Exact: the releases amount to one, whose two means lie m deviations apart (Dong et al., 2022)."""
    m = math.sqrt(releases) / noise

    def excess(epsilon: float) -> float:
        return ndtr(m / 2 - epsilon / m) - math.exp(epsilon + log_ndtr(-m / 2 - epsilon / m)) - delta

    return brentq(excess, 0, m * (m / 2 + 40), xtol=1e-14) if excess(0) > 0 else 0.0


def _with_sampling(noise: float, releases: int, delta: float, rate: float) -> float:
    renyi, numerical = RDPAccountant(), PRVAccountant()
    renyi.history = numerical.history = [(noise, rate, releases)]
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # That other orders might give a lower bound.
        bound = renyi.get_epsilon(delta)
        if releases <= _NUMERICAL_RELEASES and bound <= _NUMERICAL_EPSILON and delta >= 1e-10:
            bound = min(bound, numerical.get_epsilon(delta, eps_error=max(bound / 200, 1e-3)))
    return max(0.0, float(bound))


def epsilon_spent(noise: float, releases: int, delta: float = 1e-5, rate: float = 1.0) -> float:
    """The ε of sums of clipped contributions, each sum with Gaussian noise of `noise` times the clip.

    Each contributor is in each release with the chance `rate`, independently and in secret. At a
    rate of 1 the value is exact. Below it, it is an upper bound from the accountants of Opacus.
    """
    releases, rate = checks.count("releases", releases, least=0), checks.fraction("rate", rate)
    checks.below_one("delta", checks.positive("delta", delta))
    if not releases or not checks.non_negative("noise", noise):
        return math.inf if releases else 0.0
    exact = _without_sampling(noise, releases, delta)
    return exact if rate == 1 else min(exact, _with_sampling(noise, releases, delta, rate))


def noise_for(epsilon: float, releases: int, delta: float = 1e-5, rate: float = 1.0) -> float:
    """The least noise, to within 1%, for which `epsilon_spent` is at most `epsilon`."""
    checks.positive("epsilon", epsilon)
    low, high = 1e-2, 1e3 * math.sqrt(checks.count("releases", releases)) / min(1, epsilon)
    while high > 1.01 * low:
        middle = math.sqrt(low * high)
        low, high = (
            (middle, high) if epsilon_spent(middle, releases, delta, rate) > epsilon else (low, middle)
        )
    return high


def worst_epsilon(
    noise: float, delta: float, exposures: Iterable[tuple[float, int]]
) -> tuple[float, float, int]:
    """The largest ε among pairs of a rate and a number of releases, and that pair."""
    worst, most = (0.0, 1.0, 0), 0
    for rate, releases in sorted(exposures, reverse=True):
        # ε grows with both, so a lower rate matters only with more releases.
        if releases > most:
            worst, most = max(worst, (epsilon_spent(noise, releases, delta, rate), rate, releases)), releases
    return worst
