"""What follows from the fundamental matrix Z = (I − P + 1Πᵀ)⁻¹: sums over the future, and hitting times."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from fedsgd import checks
from fedsgd.chains.finite import Chain, as_chain
from fedsgd.errors import SettingError

_MOST_STATES = 30_000  # For all pairs of states.


def _until(chain: Chain, state: int) -> Callable[[np.ndarray], np.ndarray]:
    """Maps f, in rows, to the mean sum of f from each start until the chain first is in `state`."""
    others = np.delete(np.arange(chain.states), state)
    if not len(others):
        return np.zeros_like
    balance = sparse.csc_array(sparse.eye_array(len(others)) - chain.matrix[others][:, others])
    factor = splu(balance, permc_spec="MMD_AT_PLUS_A")
    # On a well-connected graph the factors fill in, and dense ones then solve many times faster.
    dense = cache(lambda: linalg.lu_factor(balance.toarray()))

    def solve(values: np.ndarray) -> np.ndarray:
        sums, is_dense = np.zeros_like(values), factor.nnz > len(others) ** 2 / 30 and values[0].size > 200
        sums[others] = linalg.lu_solve(dense(), values[others]) if is_dense else factor.solve(values[others])
        return sums

    return solve


def future_sums(chain: Chain, centred: np.ndarray) -> np.ndarray:
    """Z·f, whose row j is Σ_{n≥0} E[f(ξ_n) | ξ_0 = j], for a function f of the state with mean 0."""
    sums = _until(chain, int(chain.stationary.argmax()))(centred)
    return sums - chain.stationary @ sums


def _to_each(chain: Chain, solve: Callable[[np.ndarray], np.ndarray], targets: np.ndarray) -> np.ndarray:
    """(Z_jj − Z_ij)/Π_j. Solving for the time to a rare target directly would be far worse conditioned."""
    columns, shares = np.arange(len(targets)), chain.stationary[targets]
    indicators = np.tile(-shares, (chain.states, 1))
    indicators[targets, columns] += 1
    sums = solve(indicators)
    return (sums[targets, columns] - sums) / shares


def hitting_times(transition: Any, target: int) -> np.ndarray:
    """The mean number of steps from each state to `target`."""
    chain = as_chain(transition)
    if checks.count("target", target, least=0) >= chain.states:
        raise SettingError(f"target is {target}, but the states are 0 to {chain.states - 1}")
    if not chain.stationary[target]:
        raise SettingError(f"State {target} is transient or too rare, so the chain may never reach it")
    return _to_each(chain, _until(chain, int(chain.stationary.argmax())), np.array([target]))[:, 0]


def longest_hitting_time(transition: Any) -> float:
    """The largest of `hitting_times` over all targets. Infinite if a state is transient."""
    chain = as_chain(transition)
    if chain.states > _MOST_STATES:
        raise SettingError(f"Hitting times between all pairs are limited to {_MOST_STATES:,} states")
    if not chain.structure.is_irreducible or not chain.stationary.min() > 0:
        return math.inf
    solve = _until(chain, int(chain.stationary.argmax()))
    blocks = np.array_split(np.arange(chain.states), math.ceil(chain.states / 512))
    return float(max(_to_each(chain, solve, targets).max() for targets in blocks))
