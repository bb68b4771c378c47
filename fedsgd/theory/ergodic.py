"""What is guaranteed for the average of mirror descent's iterates, on samples that mix."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import erfcx

from fedsgd import checks
from fedsgd.chains import Mixing
from fedsgd.errors import SettingError


@dataclass(frozen=True)
class ErgodicBound:
    """For subgradients of dual norm at most `steepness` G, on a domain where D(w°, w) ≤ `extent`²/2 = ϱ²/2.

    With `from_start`, that need hold only at the first iterate, and the step must be constant.
    """

    steepness: float
    extent: float
    mixing: Mixing
    from_start: bool = False

    def excess_risk(
        self, lr: float, steps: ArrayLike, decay: float = 0.5, confidence: float | None = None
    ) -> np.ndarray:
        """After each of `steps` at the step sizes lr/t^decay, or NaN before the stream has begun to mix.

        It bounds the mean, or with a `confidence` such as 0.95, the error of that share of the runs.
        """
        lr, counts = (
            checks.positive("lr", lr),
            np.atleast_1d(checks.steps("steps", steps)).astype(float)[:, None],
        )
        if not 0 <= decay <= (0 if self.from_start else 1):
            raise SettingError(f"decay must be from 0 to 1, and 0 for a bound from the start; got {decay!r}")
        if confidence is not None and not (0 < confidence < 1 and self.mixing.is_uniform):
            raise SettingError(
                "A confidence must be between 0 and 1, and needs a stream that mixes uniformly"
            )
        (times, distances), total = (self.mixing.times, self.mixing.distances), counts.clip(1)
        # Σ t^−decay is at most its first term plus the integral.
        lengths = lr * (1 + (np.log(total) if decay == 1 else (total ** (1 - decay) - 1) / (1 - decay)))
        spread = 2 * distances + (1 + self.from_start) * (times - 1) / total
        if confidence is not None:
            spread = spread + np.sqrt(-2 * math.log1p(-confidence) * times / total)
        bounds = (
            self.extent**2 / (2 * lr * total ** (1 - decay))
            + (times - 0.5) * self.steepness**2 * lengths / total
            + self.steepness * self.extent * spread
        )
        best = np.where(times <= counts, bounds, np.inf).min(axis=1)
        return np.where(np.isfinite(best), best, np.nan)


def absolute_error_risk(deviation: ArrayLike, noise_variance: float = 1.0) -> np.ndarray:
    """E|s·z + v| for standard normal z and Laplace v: the exact risk of system identification.

    There, the `deviation` s is that of hᵀ(w − w°).
    """
    s, scale = (
        checks.numbers("deviation", deviation),
        math.sqrt(checks.positive("noise_variance", noise_variance) / 2),
    )
    return abs(s) * math.sqrt(2 / math.pi) + scale * erfcx(abs(s) / (scale * math.sqrt(2)))
