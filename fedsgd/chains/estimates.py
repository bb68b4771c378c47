"""Guesses at the mixing time, from one observed path."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fedsgd import checks
from fedsgd.chains.mixing import mixing_bounds
from fedsgd.errors import SettingError


def estimate_mixing_time(states: ArrayLike, epsilon: float = 0.25) -> float:
    """The spectral upper bound of the reversible chain that the path's transitions suggest.

    It needs on the order of 1/(gap × the rarest state's probability) steps, and knows nothing of
    states that the path has not visited.
    """
    names, path = np.unique(np.asarray(states), return_inverse=True)
    if path.ndim != 1 or len(path) < 2:
        raise SettingError("states must be a sequence of at least two states")
    counts = sparse.csr_array((np.ones(len(path) - 1), (path[:-1], path[1:])), (len(names), len(names)))
    counts = counts + counts.T
    return mixing_bounds(sparse.diags_array(1 / counts.sum(axis=1)) @ counts, epsilon)[1]


def autocorrelation_time(values: ArrayLike, block: int | None = None) -> float:
    """block·Var(means of blocks)/Var(single values): how many dependent values are worth one independent.

    Blocks must be far longer than the answer. By default they are the square root of the length.
    """
    series = checks.vector("values", values)
    length = math.isqrt(len(series)) if block is None else checks.count("block", block)
    if len(series) < 2 * length or not series.var():
        raise SettingError("values must vary, and fill at least two blocks")
    means = series[: len(series) // length * length].reshape(-1, length).mean(1)
    return float(length * means.var(ddof=1) / series.var(ddof=1))
