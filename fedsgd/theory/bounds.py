"""What is guaranteed for w ← w − lr·ĝ on a strongly convex, smooth risk J, with an unbiased ĝ.

Below, e = w − w°. The MSD is E‖e‖², and `initial_msd` is its value at the start.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedsgd import checks
from fedsgd.errors import SettingError


class Plan(NamedTuple):
    """A step size, and the number of steps that it needs."""

    lr: float
    steps: int


@dataclass(frozen=True)
class GradientNoise:
    """E‖ĝ − ∇J‖² ≤ alpha2·‖∇J‖² + beta2·‖e‖² + gamma2·(J − J°) + sigma2, at every w."""

    alpha2: float = 0.0
    beta2: float = 0.0
    gamma2: float = 0.0
    sigma2: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checks.non_negative(name, value)

    def scaled(self, factor: float) -> GradientNoise:
        return GradientNoise(*(factor * value for value in vars(self).values()))

    def batched(self, batch_size: int, out_of: int | None = None) -> GradientNoise:
        """Of the mean of independent copies, or of rows drawn without replacement `out_of` this many."""
        size = checks.count("batch_size", batch_size)
        if out_of is None:
            return self.scaled(1 / size)
        rows = checks.count("out_of", out_of, least=size)
        return self.scaled((rows - size) / (size * max(1, rows - 1)))

    def missing(self, p: float) -> GradientNoise:
        """Of ĝ/p with probability p, and otherwise 0."""
        p = checks.fraction("p", p)
        return GradientNoise(self.alpha2 + 1 - p, self.beta2, self.gamma2, self.sigma2).scaled(1 / p)


@dataclass(frozen=True)
class Constants:
    """J is `nu`-strongly convex, and its gradient is `delta`-Lipschitz. With no `noise`, ĝ = ∇J."""

    nu: float
    delta: float
    noise: GradientNoise = GradientNoise()

    def __post_init__(self) -> None:
        if checks.positive("nu", self.nu) > checks.positive("delta", self.delta):
            raise SettingError(f"nu must be at most delta, but they are {self.nu:g} and {self.delta:g}")

    @property
    def _growth(self) -> float:
        """The noise is at most this times ‖e‖², plus sigma2."""
        noise = self.noise
        return noise.alpha2 * self.delta**2 + noise.beta2 + noise.gamma2 * self.delta / 2

    @property
    def c(self) -> float:
        """C = (1 + α²)δ² + β² + γ²δ/2."""
        return self.delta**2 + self._growth

    @property
    def step_limit(self) -> float:
        """2ν/C, below which `contraction` is less than 1."""
        return 2 * self.nu / self.c

    def contraction(self, lr: float) -> float:
        """The classical λ = 1 − 2·lr·ν + lr²·C, with which MSD ← λ·MSD + lr²·σ² bounds a step."""
        return 1 - 2 * checks.positive("lr", lr) * self.nu + lr**2 * self.c

    def floor(self, lr: float) -> float:
        """The classical bound lr·σ²/ν on the steady MSD, which needs lr ≤ ν/C."""
        if checks.positive("lr", lr) > self.step_limit / 2:
            raise SettingError(f"This bound needs lr ≤ ν/C = {self.step_limit / 2:.6g}, got {lr:g}")
        return lr * self.noise.sigma2 / self.nu

    def descent_rate(self, lr: float) -> float:
        """The factor by which a step along the exact gradient shrinks ‖e‖, at worst."""
        return max(abs(1 - checks.positive("lr", lr) * self.nu), abs(1 - lr * self.delta))

    @property
    def safe_step_limit(self) -> float:
        """The bounds below hold for every smaller lr. It is at least `step_limit`, and 2/δ without noise."""
        return min(2 * curvature / (curvature**2 + self._growth) for curvature in (self.nu, self.delta))

    def _gain(self, lr: float) -> float:
        """1 − λ for λ = descent_rate² + lr²·(C − δ²), which is never above the classical λ."""
        if checks.positive("lr", lr) >= self.safe_step_limit:
            raise SettingError(f"The bounds need an lr below {self.safe_step_limit:.6g}, got {lr:g}")
        gains = (lr * curvature * (2 - lr * curvature) for curvature in (self.nu, self.delta))
        return min(min(gains) - lr**2 * self._growth, 1 - 2**-53)

    def steady_msd_bound(self, lr: float) -> float:
        return lr**2 * self.noise.sigma2 / self._gain(lr)

    def steady_excess_risk_bound(self, lr: float) -> float:
        return self.delta / 2 * self.steady_msd_bound(lr)

    def msd_bound(self, lr: float, initial_msd: float, steps: ArrayLike) -> np.ndarray:
        """After each of these numbers of steps."""
        logarithm = checks.steps("steps", steps) * math.log1p(-self._gain(lr))
        left = checks.non_negative("initial_msd", initial_msd) * np.exp(logarithm)
        return left - self.steady_msd_bound(lr) * np.expm1(logarithm)

    def excess_risk_bound(self, lr: float, initial_msd: float, steps: ArrayLike) -> np.ndarray:
        return self.delta / 2 * self.msd_bound(lr, initial_msd, steps)

    def regret_bound(self, lr: float, initial_msd: float, steps: ArrayLike) -> np.ndarray:
        """On the sum of the excess risks after steps 1 to T, for each T in `steps`."""
        gain, counts = self._gain(lr), checks.steps("steps", steps)
        powers = -np.expm1(counts * math.log1p(-gain)) * (1 - gain) / gain
        left = checks.non_negative("initial_msd", initial_msd) * powers
        return self.delta / 2 * (left + self.steady_msd_bound(lr) * (counts - powers))

    def regret_step(self, initial_msd: float, steps: int) -> float:
        """‖e‖/(σ√T), or ν/C if that is less. The first keeps the regret within δσ‖e‖√T/ν."""
        noise = self.noise.sigma2 * checks.count("steps", steps)
        balanced = math.sqrt(checks.positive("initial_msd", initial_msd) / noise) if noise else math.inf
        return min(balanced, self.step_limit / 2)

    def plan(self, initial_msd: float, target: float, metric: str = "msd") -> Plan:
        """The iteration complexity: what is sure to bring `metric`, msd or excess_risk, down to `target`."""
        goal = checks.positive("target", target)
        if checks.choice("metric", metric, ("msd", "excess_risk")) == "excess_risk":
            goal *= 2 / self.delta
        fall = math.log(max(1, checks.non_negative("initial_msd", initial_msd) / goal))
        if self.noise == GradientNoise():
            lr = 2 / (self.nu + self.delta)
            return Plan(lr, math.ceil(fall / -math.log1p(-self._gain(lr))))
        lr = 1 / max(self.c / self.nu, 2 * self.noise.sigma2 / (self.nu * goal))
        return Plan(lr, math.ceil((fall + math.log(2)) / (lr * self.nu)) if fall else 0)
