"""The steady state of w ← w − lr·ĝ on any smooth, strongly convex risk, to first order in lr."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedsgd import checks
from fedsgd.chains.finite import as_chain
from fedsgd.chains.hitting import future_sums
from fedsgd.errors import SettingError


class SteadyState(NamedTuple):
    """Where the mean over runs settles."""

    msd: float
    excess_risk: float


def small_step_steady_state(lr: float, hessian: ArrayLike, noise: ArrayLike) -> SteadyState:
    """MSD = (lr/2)·Tr(H⁻¹R) and excess risk = (lr/4)·Tr R, from H and the covariance R of ĝ at w°."""
    curvature, covariance = (
        np.atleast_2d(checks.numbers(name, value)) for name, value in (("hessian", hessian), ("noise", noise))
    )
    if curvature.shape != covariance.shape or curvature.shape != curvature.shape[:1] * 2:
        raise SettingError(
            f"hessian and noise must be square and of one size, not {curvature.shape} and {covariance.shape}"
        )
    if np.linalg.eigvalsh(curvature)[0] <= 0:
        raise SettingError("hessian must be positive definite")
    msd = checks.positive("lr", lr) / 2 * np.trace(np.linalg.solve(curvature, covariance))
    return SteadyState(float(msd), float(lr / 4 * np.trace(covariance)))


def long_run_covariance(transition: Any, values: ArrayLike) -> np.ndarray:
    """Σ Cov(f(ξ_0), f(ξ_n)) over all lags n, for the stationary chain ξ. Row j of `values` is f(j).

    With the gradients at w° as `values`, this is the `noise` of Markov data.
    """
    chain = as_chain(transition)
    rows = checks.numbers("values", values)
    if rows.shape[:1] != (chain.states,):
        raise SettingError(f"values must have a row for each of the {chain.states} states, not {rows.shape}")
    centred = rows.reshape(chain.states, -1) - chain.stationary @ rows.reshape(chain.states, -1)
    half = (centred.T * chain.stationary) @ (future_sums(chain, centred) - centred / 2)
    return half + half.T
