"""The exact learning curve of least mean squares on Gaussian features.

Along the axes of the features' covariance, each coordinate's mean square error depends on the
others only through one weighted sum. So the recursion has one state for each distinct variance.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from fedsgd import checks
from fedsgd.data.gaussian import Colouring
from fedsgd.errors import SettingError
from fedsgd.theory.bounds import Constants
from fedsgd.theory.constants import least_squares_noise
from fedsgd.theory.scheme import NoTheory, Sampling, step_constants
from fedsgd.theory.small_step import SteadyState

_POWERS_UP_TO = 300  # Distinct variances. With more, going step by step is cheaper than matrix powers.
_STEPWISE_WORK = 2e8  # Steps × (distinct variances + the overhead of a step).


class LMS:
    """SGD on ½(y − hᵀw)² + (l2/2)‖w‖², for fresh samples y = hᵀ·truth + v with h ~ N(0, covariance).

    Args:
        covariance: A number, the diagonal, or a full matrix.
        truth: The true weights, or one row of them for each agent.
        noise_variance: The variance of v.
        batch_size: Samples in each agent's batch.
        p: The probability that a batch arrives. Its gradient is then divided by p.
        l2: The penalty.
        bias: Whether w has one more weight, for a constant feature of 1.
        agent_weights: The agents' weights p_k, by default equal. A step follows Σ p_k·ĝ_k.
        alone: Whether each agent steps on its own instead. Errors are then means over the agents.
        scale: Multiplies the squared error's term, so that 2 stands for (y − hᵀw)².
    """

    kind = "exact"

    def __init__(
        self,
        covariance: ArrayLike | Colouring,
        truth: ArrayLike,
        noise_variance: float,
        batch_size: int = 1,
        p: float = 1.0,
        *,
        l2: float = 0.0,
        bias: bool = False,
        agent_weights: ArrayLike | None = None,
        alone: bool = False,
        scale: float = 1.0,
    ) -> None:
        self._colour = (
            covariance if isinstance(covariance, Colouring) else Colouring("covariance", covariance)
        )
        truths = np.atleast_2d(checks.numbers("truth", truth))
        self._features, self._alone = truths.shape[-1], alone
        if truths.ndim > 2 or self._colour.variances.shape not in ((), (self._features,)):
            raise SettingError(f"truth has the shape {truths.shape}, which does not fit the covariance")
        shares = (
            np.ones(len(truths)) if agent_weights is None else checks.vector("agent_weights", agent_weights)
        )
        if shares.min() <= 0 or len(truths) not in (1, len(shares)):
            raise SettingError("agent_weights must be positive, with one for each row of truth")
        self._shares = shares / shares.sum()
        self._sampling = Sampling(checks.count("batch_size", batch_size), checks.fraction("p", p))
        scale, l2 = checks.positive("scale", scale), checks.non_negative("l2", l2)
        self._noise_variance = scale * checks.non_negative("noise_variance", noise_variance)

        variances = np.broadcast_to(self._colour.variances, self._features)
        self._variances = scale * np.append(variances, [1.0] * bias)
        self.curvatures = self._variances + l2
        if self.curvatures.min() <= 0:
            raise SettingError("A feature has no variance, so there is no single optimum; give a positive l2")
        # Var(h_m²), which a constant feature lacks, less what the sum over all coordinates holds of it.
        self._own_noise = self._variances**2 * np.append(np.ones(self._features), [-1.0] * bias)
        self._truths = self.turned(np.pad(truths, ((0, 0), (0, int(bias)))))
        self._are_alike = bool((truths == truths[0]).all())
        # Alike agents need one row between them, so that their number costs nothing.
        self._truths = self._truths[:1] if self._are_alike else self._truths
        self._shrink = self._variances / self.curvatures
        self.turned_optimum = self._shrink * self._over_agents(self._truths, self._shares)
        self._noise_shares = np.full(len(shares), 1 / len(shares)) if alone else self._shares**2

    def turned(self, w: np.ndarray) -> np.ndarray:
        """Weights in the coordinates of the covariance's axes."""
        axes, width = self._colour.axes, self._features
        return w if axes is None else np.concatenate([w[..., :width] @ axes, w[..., width:]], axis=-1)

    def _over_agents(self, rows: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return shares.sum() * rows[0] if len(rows) == 1 else shares @ rows

    def _row_noise(self, squares: np.ndarray) -> np.ndarray:
        """The variance of one sample's gradient along each axis, from those squares of truth − w."""
        return self._variances * (squares @ self._variances)[..., None] + self._own_noise * squares

    def gradient_moments(self, means: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each agent's mean gradient and its noise's variances, for turned weights with these moments."""
        gradients = self.curvatures * means - self._variances * self._truths
        of_row = (
            self._row_noise((self._truths - means) ** 2 + variances) + self._noise_variance * self._variances
        )
        of_arrival = gradients**2 + self.curvatures**2 * variances
        return gradients, self._sampling.row_factor * of_row + self._sampling.arrival_factor * of_arrival

    @cached_property
    def row_constants(self) -> Constants:
        """ν, δ, and the noise of a single sample from any agent, in closed form."""
        misses, shares = self._truths - self.turned_optimum, self._shares
        growth = self._row_noise(np.ones_like(self._variances))
        between = (self._variances * (misses - self._over_agents(misses, shares))) ** 2
        at_optimum = self._over_agents(growth * misses**2 + between, shares).sum()
        row = least_squares_noise(
            growth.max(),
            float(np.linalg.norm(growth * self._over_agents(misses, shares))),
            at_optimum + self._noise_variance * self._variances.sum(),
        )
        return Constants(float(self.curvatures.min()), float(self.curvatures.max()), row)

    @cached_property
    def constants(self) -> Constants:
        """The same, with the noise of a whole step."""
        return step_constants(self.row_constants, self._sampling, self._shares, self._are_alike, self._alone)

    def _losses(self, lr: float) -> np.ndarray:
        """The share of its own mean square that each coordinate loses in a step."""
        return 2 * lr * self.curvatures - lr**2 * self._second_order

    @cached_property
    def _second_order(self) -> np.ndarray:
        sampling, squares = self._sampling, self.curvatures**2
        noise = sampling.row_factor * self._own_noise + sampling.arrival_factor * squares
        return squares + self._noise_shares.sum() * noise

    def _feedback(self, lr: float) -> float:
        """φ: how much of the excess error comes back through the gradient's noise."""
        coupling = self._noise_shares.sum() * self._sampling.row_factor
        return coupling * lr**2 * (self._variances**2 / self._losses(lr)).sum()

    @cached_property
    def stability_limit(self) -> float:
        """The mean square error stays bounded exactly for the step sizes below this."""
        pole = 2 / (self._second_order / self.curvatures).max() * (1 - 1e-14)
        if self._feedback(pole) < 1:
            return float(pole)
        return brentq(lambda lr: self._feedback(lr) - 1, pole * 1e-30, pole, xtol=1e-300, rtol=1e-14)

    def _forcing(self, lr: float, start: np.ndarray) -> tuple[np.ndarray, ...]:
        """Noise that a step adds at the learners' own optima, and what the mean error adds to that.

        Also the learners' starting errors, and the distances of their optima from the common one.
        """
        if checks.positive("lr", lr) >= self.stability_limit:
            raise NoTheory(
                f"lr is {lr:g}, and the mean square is stable only below {self.stability_limit:.6g}"
            )
        aims = self._shrink * self._truths if self._alone else self.turned_optimum[None]
        errors, misses = aims - start, self._truths - aims
        pulls = self.curvatures * aims - self._variances * self._truths
        mean = partial(self._over_agents, shares=self._noise_shares)
        rows, arrivals = lr**2 * self._sampling.row_factor, lr**2 * self._sampling.arrival_factor
        sensed = self._noise_shares.sum() * self._noise_variance * self._variances
        steady = rows * (self._row_noise(mean(misses**2)) + sensed) + arrivals * mean(pulls**2)
        crossed = 2 * rows * mean(misses * errors), -2 * arrivals * self.curvatures * mean(pulls * errors)
        return steady, *crossed, errors, self.turned_optimum - aims

    def steady_state(self, lr: float) -> SteadyState:
        forcing, *_, offsets = self._forcing(lr, self.turned_optimum)
        losses, variances = self._losses(lr), self._variances
        coupling = lr**2 * self._noise_shares.sum() * self._sampling.row_factor
        total = variances @ (forcing / losses) / (1 - self._feedback(lr))
        squares = (forcing + coupling * variances * total) / losses + (offsets**2).mean(0)
        return SteadyState(float(squares.sum()), float(self.curvatures @ squares / 2))

    def _recursion(self, lr: float, start: np.ndarray) -> tuple[np.ndarray, Callable, Callable]:
        """A state, the linear map that advances it by a step, and one that reads its MSD and excess risk.

        For each group of like coordinates, it holds the summed mean squares, and the factor by which
        the mean error has shrunk. The last two entries are the number 1 and the regret.
        """
        steady, crossed, pulled, errors, offsets = self._forcing(lr, start)
        kinds = np.stack([self._variances, self._own_noise])
        _, first, group = np.unique(kinds, axis=1, return_index=True, return_inverse=True)

        def summed(values: np.ndarray) -> np.ndarray:
            return np.bincount(group.ravel(), values)[:, None]

        variances, curvatures = self._variances[first, None], self.curvatures[first, None]
        kept, spread = 1 - self._losses(lr)[first, None], summed(self._variances)
        coupled = lr**2 * self._noise_shares.sum() * self._sampling.row_factor * variances
        shared, own = summed(self._variances * crossed), summed(self._own_noise * crossed + pulled)
        steady, mixed, apart = map(summed, (steady, 2 * (errors * offsets).mean(0), (offsets**2).mean(0)))
        shrinking, groups = 1 - lr * curvatures, len(first)

        def read(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            squares = state[:groups] + mixed * state[groups:-2] + apart * state[-2]
            return squares.sum(0), (curvatures.T @ squares)[0] / 2

        def advance(state: np.ndarray) -> np.ndarray:
            squares, means = state[:groups], state[groups:-2]
            noise = spread * (coupled.T @ squares + shared.T @ means) + own * means + steady * state[-2]
            following = np.concatenate([kept * squares + noise, shrinking * means, state[-2:]])
            following[-1] += read(following)[1]
            return following

        return np.concatenate([summed((errors**2).mean(0)), np.ones((groups + 1, 1)), [[0]]]), advance, read

    def curve(self, lr: float, steps: ArrayLike, start: ArrayLike | None = None) -> pd.DataFrame:
        """`step`, `msd`, `excess_risk` and `regret` after each of `steps`, from `start` or from zero."""
        counts = np.atleast_1d(checks.steps("steps", steps))
        w = np.zeros_like(self.turned_optimum) if start is None else checks.vector("start", start)
        if w.shape != self.turned_optimum.shape:
            raise SettingError(f"start must hold {len(self.turned_optimum)} weights, not {len(w)}")
        state, advance, read = self._recursion(lr, self.turned(w))
        groups = len(state) // 2 - 1
        if groups > _POWERS_UP_TO and counts.max() * (groups + 2000) > _STEPWISE_WORK:
            raise NoTheory(
                f"the exact curve is too costly for {groups:,} distinct variances and so many steps"
            )
        power = cache(lambda gap: np.linalg.matrix_power(advance(np.eye(len(state))), gap))
        reached, rows = 0, {}
        for count in np.unique(counts).tolist():
            if groups <= _POWERS_UP_TO:
                state = power(count - reached) @ state
            else:
                for _ in range(count - reached):
                    state = advance(state)
            reached, rows[count] = count, (count, *(value.item() for value in (*read(state), state[-1])))
        return pd.DataFrame(
            [rows[count] for count in counts], columns=["step", "msd", "excess_risk", "regret"]
        )
