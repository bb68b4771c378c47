"""What is predicted of a network method, at any step size."""

from functools import lru_cache

import numpy as np
import pandas as pd
from torch import Tensor

from fedsgd.theory.network.agent_risks import AgentRisks
from fedsgd.theory.network.limit import HUM, Limit, settle
from fedsgd.theory.network.path import can_step, piecewise, stepwise
from fedsgd.theory.network.powers import Budget
from fedsgd.theory.network.recursions import Recursion
from fedsgd.theory.network.system import System
from fedsgd.theory.scheme import NoTheory
from fedsgd.theory.small_step import SteadyState

_ALLOWANCE = 4  # Times the work for one matrix. The steady state and the way there each have this much.
_PRODUCTS = 100  # About the fewest of two matrices that a steady state needs.


def require_small(recursion: Recursion, groups: int, size: int, work: float) -> None:
    if _PRODUCTS * groups * (recursion.rows * size) ** 3 > _ALLOWANCE * work:
        raise NoTheory(
            f"following {len(recursion.law):,} agents with {groups * size:,} weights each would take too long"
        )


def _kind(is_exact: bool) -> str:
    return "exact" if is_exact else "approximate"


class NetworkPrediction:
    """Predicts the errors against the common optimum, as means over the agents.

    `is_whole` says that the `risks` are the true ones, and not those of a sample.
    """

    def __init__(self, risks: AgentRisks, recursion: Recursion, is_whole: bool, work: float) -> None:
        self._risks, self._recursion, self._work = risks, recursion, _ALLOWANCE * work
        self._can_be_exact = is_whole and risks.is_quadratic
        self.curvatures = np.linalg.eigvalsh(risks.hessian)
        self._limit = lru_cache(4)(self._settle)

    def _system(self, lr: float, task: str = "following the network") -> System:
        return System(self._risks, self._recursion, lr, Budget(self._work, task))

    def _settle(self, lr: float) -> Limit:
        return settle(self._system(lr, "finding where the network settles"), self._can_be_exact)

    def kind_at(self, lr: float) -> str:
        """Of the steady state."""
        return _kind(self._limit(lr).is_exact)

    def steady_state(self, lr: float) -> SteadyState:
        return SteadyState(*(error * (error > HUM**0.5) for error in self._limit(lr).errors.tolist()))

    def parts(self, lr: float) -> dict[str, float]:
        """The squared bias within the steady MSD, and the classical ½·Tr[(Σ q_k·H_k)⁻¹·Σ q_k²·R_k]."""
        limit, system, law = self._limit(lr), self._system(lr), self._recursion.law
        parts = {"steady_squared_bias": float(limit.bias[0])}
        if self._recursion.method == "multitask":
            return parts
        centre = system.agreeing(law @ system.means(limit.state, system.models))
        _, hessians, noise = system.moments(centre, system.no_scatter)
        rates = lr * law * self._recursion.scales
        ratio = np.linalg.solve(np.tensordot(rates, hessians, (0, 1)), np.tensordot(rates**2, noise, (0, 1)))
        return parts | {"small_step_msd": float(np.einsum("gii->", ratio) / 2)}

    def curve(self, lr: float, steps: np.ndarray, start: Tensor) -> pd.DataFrame:
        """For increasing `steps`. Its `attrs` say of which `kind` it is."""
        limit, system, is_noisy = self._limit(lr), self._system(lr), self._risks.is_noisy
        is_stepped = limit.is_exact and is_noisy and can_step(system, limit, steps)
        follow = stepwise if is_stepped else piecewise
        msd, excess = follow(system, limit, system.agreeing(self._risks.grouped(start)), steps).T
        curve = pd.DataFrame({"step": steps, "msd": msd, "excess_risk": excess})
        curve.attrs["kind"] = _kind(is_stepped or (limit.is_exact and not is_noisy))
        return curve
