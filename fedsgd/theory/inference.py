"""Maximum a posteriori (MAP) rules, and the penalties that a Gaussian prior implies."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit, ndtr

from fedsgd import checks
from fedsgd.errors import SettingError


def linear_prediction(weights: ArrayLike, features: ArrayLike) -> np.ndarray:
    """The MAP estimate hᵀw of y = hᵀw + v, for Gaussian v and each row h of `features`."""
    w, rows = checks.vector("weights", weights), checks.numbers("features", features)
    if rows.shape[-1:] != w.shape:
        raise SettingError(
            f"features must have {len(w)} columns, as the weights do; its shape is {rows.shape}"
        )
    return rows @ w


def ridge_penalty(noise_variance: float, prior_variance: float, rows: int) -> float:
    """The `l2` that makes `LinearRegression` MAP under the prior w ~ N(0, prior_variance·I)."""
    return checks.non_negative("noise_variance", noise_variance) * logistic_penalty(prior_variance, rows)


def logistic_penalty(prior_variance: float, rows: int) -> float:
    """The `l2` that makes `LogisticRegression` MAP under the prior w ~ N(0, prior_variance·I)."""
    return 1 / (checks.count("rows", rows) * checks.positive("prior_variance", prior_variance))


class TwoGaussians:
    """Tells y = ±1 from N independent observations h = y·mean + v, with v ~ N(0, noise_variance·I).

    `prior` is the probability of +1. Observations have the shape (N, features), or (cases, N, features).
    """

    def __init__(self, mean: ArrayLike, noise_variance: float = 1.0, prior: float = 0.5) -> None:
        self.mean = checks.vector("mean", mean)
        self.noise_variance = checks.positive("noise_variance", noise_variance)
        self.prior = checks.non_negative("prior", prior)
        if self.prior > 1:
            raise SettingError(f"prior is a probability, so it must be at most 1; got {prior!r}")

    def log_odds(self, observations: ArrayLike) -> np.ndarray:
        rows = checks.numbers("observations", observations)
        if rows.ndim < 2 or rows.shape[-1] != len(self.mean):
            raise SettingError(
                f"observations must have the shape (N, {len(self.mean)}) or (cases, N, {len(self.mean)}), "
                f"but it is {rows.shape}"
            )
        return 2 / self.noise_variance * rows.sum(-2) @ self.mean + logit(self.prior)

    def posterior(self, observations: ArrayLike) -> np.ndarray:
        """The probability of +1."""
        return expit(self.log_odds(observations))

    def decide(self, observations: ArrayLike) -> np.ndarray:
        """The likelier class. A tie goes to +1."""
        return np.where(self.log_odds(observations) >= 0, 1, -1)

    def error(self, observations: int = 1) -> float:
        """The exact probability that `decide` is wrong, given this many observations."""
        count = checks.count("observations", observations, least=0)
        distance = math.sqrt(count * (self.mean @ self.mean) / self.noise_variance)
        if not distance:
            return min(self.prior, 1 - self.prior)
        shift = logit(self.prior) / (2 * distance)
        return float(self.prior * ndtr(-distance - shift) + (1 - self.prior) * ndtr(-distance + shift))
