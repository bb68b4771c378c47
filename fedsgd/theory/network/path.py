"""The errors on the way from a start to the limit, after each of some increasing steps."""

import math

import numpy as np
from scipy.interpolate import PchipInterpolator

from fedsgd.theory.network.limit import EXACT, Limit
from fedsgd.theory.network.powers import advanced, doublings
from fedsgd.theory.network.system import System
from fedsgd.theory.scheme import NoTheory

_PATH_TOLERANCE = 0.4  # On the logarithm of the error, while it falls.
_GROWTH = 0.3  # Each piece of the path is this much of all the earlier ones.
_STEP_COST = 1e6  # The Python of one step, in multiplications' worth.


def can_step(system: System, limit: Limit, steps: np.ndarray) -> bool:
    """Whether the budget allows `stepwise`."""
    needed, (groups, side) = min(steps[-1], 2 ** (len(limit.scatter) + 1)), limit.state.shape
    return bool(needed * (system.risks.cost + 5 * groups * side**3 + _STEP_COST) < 0.9 * system.budget.left)


def stepwise(system: System, limit: Limit, state: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """By the exact recursion of the mean and the covariance on quadratic risks, until they have settled."""
    turns = [(one, one.matrix(limit.moments)) for one in (system.first_step(), system)]
    covariance, errors, done = 0 * turns[0][1], np.tile(limit.errors, (len(steps), 1)), 0

    def has_settled() -> bool:
        is_still = ((state - limit.state) ** 2).sum() < EXACT**2 * limit.errors[0]
        return is_still and abs(system.scatter(covariance)[0] / limit.scatter[-1, 0] - 1) < 10 * EXACT

    for place, count in enumerate(steps.tolist()):
        while done < count:
            step, matrix = turns[done > 0]
            moments = step.moments(state, step.covariances(covariance, step.queried))
            covariance = step.carried(matrix, covariance) + step.noise(moments)
            state, done = step.stepped(state, moments), done + 1
            if done % 32 == 0 and has_settled():
                return errors
        errors[place] = system.bias([state])[0] + system.scatter(covariance)
    return errors


def _mean_path(system: System, limit: Limit, state: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
    """Over pieces of growing length, it follows the recursion as it is linearised at their starts."""
    step, done, first = system.first_step(), 0, np.linalg.norm(state - limit.state)
    states: list[np.ndarray] = []
    while done <= steps[-1]:
        distance, length = np.linalg.norm(offset := state - limit.state), steps[-1] + 1 - done
        if not distance <= 100 * first + 1e-9 * np.linalg.norm(limit.state):
            raise NoTheory("the first steps are too large to follow")
        if done and (system.risks.is_quadratic or distance <= 1e-3 * first):
            matrix = step.matrix(limit.moments)
            moved = (matrix @ offset[..., None])[..., 0] - offset
        else:
            moments = step.moments(state, limit.covariances)
            matrix, moved = step.matrix(moments), step.stepped(state, moments) - state
            steepest = (system.recursion.scales * np.linalg.eigvalsh(moments.hessians)[..., -1]).max()
            safe = max(math.ceil(_GROWTH * done), int(0.25 / max(system.lr * steepest, 1e-12)))
            length = min(length, safe) if done else 1
        counts = np.append(steps[(steps >= done) & (steps < done + length)] - done, length)
        *due, last = advanced(matrix, moved, counts, system.budget)
        states += [state + change for change in due]
        state, step, done = state + last, system, done + length
    return states


def _steady_noise(system: System, limit: Limit, state: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """What the noise has added, if it is that of the steady state throughout."""
    powers = doublings(system.matrix(limit.moments), system.budget)
    _, loudest = system.gathered(system.moments(state, limit.covariances), powers)
    # Noise that grows with the error slows its fall, and the miss adds up along the way.
    initial = system.bias([state])[0] + limit.errors
    fall = np.log(initial / (abs(limit.errors) + 1e-30 * initial)).clip(1)
    if not (abs(loudest[-1] - limit.scatter[-1]) / initial * fall <= _PATH_TOLERANCE).all():
        raise NoTheory("the steps are too noisy on the way to follow")
    levels = np.log(np.vstack([limit.scatter, limit.scatter[-1]]).clip(1e-300))
    doubled = np.log2(steps.clip(1)).clip(max=len(levels) - 1)
    return np.exp(PchipInterpolator(np.arange(len(levels)), levels)(doubled)) * (steps > 0)[:, None]


def piecewise(system: System, limit: Limit, state: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """At a cost that hardly grows with the steps. It is exact only for quadratic risks without noise."""
    scatter = _steady_noise(system, limit, state, steps) if system.risks.is_noisy else 0
    return system.bias(_mean_path(system, limit, state, steps)) + scatter
