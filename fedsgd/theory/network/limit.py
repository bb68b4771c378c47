"""Where a network settles."""

import math
from dataclasses import dataclass

import numpy as np

from fedsgd.theory.network.agent_risks import Moments
from fedsgd.theory.network.powers import doublings
from fedsgd.theory.network.system import System
from fedsgd.theory.scheme import NoTheory

#: Relative errors at which the search may end, with an exact and with an approximate result.
EXACT, _CLOSE = 1e-7, 0.03
#: The most that the scatter may change the steady state of a loss that is not quadratic, as a share of it.
_TOLERANCE = 0.3
_MOST_ROUNDS, _PATIENCE = 300, 6
#: Added to the noise, so that an unstable mean square shows even where nothing excites it.
HUM = 1e-140


@dataclass(frozen=True)
class Limit:
    """The mean `state` and its errors `bias`, each agent's `covariances`, and its gradient's `moments`.

    `scatter` has the errors that the steady noise adds in 1, 2, 4, … steps.
    """

    state: np.ndarray
    bias: np.ndarray
    covariances: np.ndarray
    moments: Moments
    scatter: np.ndarray
    is_exact: bool

    @property
    def errors(self) -> np.ndarray:
        return self.bias + self.scatter[-1]


def _fixed_point(system: System, state: np.ndarray, covariances: np.ndarray) -> tuple[np.ndarray, Moments]:
    """The mean state that a step leaves as it is, by Newton's method."""
    identity, optimum, shortest = np.eye(state.shape[1]), system.agreeing(system.risks.optimum), math.inf
    for _ in range(_MOST_ROUNDS):
        moments = system.moments(state, covariances)
        system.budget.spend(state.size * state.shape[1] ** 2)
        moved = (system.stepped(state, moments) - state)[..., None]
        change = np.linalg.solve(identity - system.matrix(moments), moved)[..., 0]
        length = float(np.linalg.norm(change))
        is_rounding = shortest / 2 < length < 1e-7 * np.linalg.norm(state)
        if length <= 1e-9 * np.linalg.norm(state - optimum) or is_rounding:
            return state, moments
        state = state + change * (1 if length < shortest else shortest / length / 2)
        shortest = min(shortest, length)
    raise NoTheory("the point where the agents settle could not be found")


def _still_to_come(values: list[float]) -> float:
    """The share by which the last of these is short of their limit, if their changes fall geometrically."""
    if len(values) < 3:
        return math.inf
    earlier, latest = abs(np.diff(values[-3:]))
    if latest <= 1e-12 * values[-1]:
        return 0.0
    return latest / (1 - latest / earlier) / abs(values[-1]) if latest < earlier else math.inf


def settle(system: System, can_be_exact: bool) -> Limit:
    """The scatter changes the noise, and the noise the scatter. This goes round until they fit."""
    risks, budget = system.risks, system.budget
    state, covariances, scatters = system.agreeing(risks.optimum), system.no_scatter, [0.0]
    for turn in range(_MOST_ROUNDS):
        before = budget.left
        if turn and risks.is_quadratic:
            moments = system.moments(state, covariances)
        else:
            state, moments = _fixed_point(system, state, covariances)
            bias, powers = system.bias([state])[0], doublings(system.matrix(moments), budget)
        moments = moments._replace(noise=moments.noise + HUM * risks.is_noisy * np.eye(system.size))
        covariance, scatter = system.gathered(moments, powers)
        covariances, errors = system.covariances(covariance, system.queried), bias + scatter[-1]
        scatters.append(scatter[-1, 0])
        if not turn:
            first = errors
        if not risks.is_quadratic and (abs(errors - first) > _TOLERANCE * abs(errors)).any():
            raise NoTheory(f"lr is {system.lr:g}, at which the agents scatter too widely for this loss")
        missing = _still_to_come(scatters) if risks.is_noisy else 0
        has_time = budget.left > before - budget.left and turn < _MOST_ROUNDS - 1
        if missing < (EXACT if can_be_exact and has_time else _CLOSE):
            return Limit(state, bias, covariances, moments, scatter, can_be_exact and missing < EXACT)
        if math.isinf(missing) and turn > _PATIENCE:
            break
    if min(np.diff(scatters)) < 0 and abs(scatters[-1]) < 1e-24 * (risks.optimum**2).sum():
        raise NoTheory("the noise vanishes at the optimum, so that only rounding is left there")
    raise NoTheory(f"lr is {system.lr:g}, at which the noise makes the mean square unstable, or nearly so")
