"""Least squares over several agents, solved exactly from one message by each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from fedsgd import checks
from fedsgd.errors import SettingError
from fedsgd.theory.newton import solve_semidefinite


@dataclass(frozen=True)
class LocalFit:
    """An agent's message: H_k, the mean of hhᵀ over its rows; its own estimate w_k; its row count; and κ."""

    covariance: np.ndarray
    weights: np.ndarray
    rows: int
    kappa: float


class Traffic(NamedTuple):
    """Scalars that all agents send: as raw rows, as pairs (H_k, w_k), and with only a triangle of H_k."""

    raw: int
    pairs: int
    triangles: int


def _ridge(covariance: np.ndarray, correlation: np.ndarray, l2: float) -> np.ndarray:
    matrix = torch.from_numpy(covariance + l2 * np.eye(len(covariance)))
    return solve_semidefinite(matrix, torch.from_numpy(correlation), definite=l2 > 0).numpy()


def local_fit(features: ArrayLike, targets: ArrayLike, kappa: float = 0.0) -> LocalFit:
    """One agent's MAP estimate. `kappa` is the noise's variance over the prior's, or l2 × all rows."""
    rows, values = checks.numbers("features", features), checks.vector("targets", targets)
    if rows.ndim != 2 or len(rows) != len(values):
        raise SettingError(f"features must have one row for each of {len(values)} targets, not {rows.shape}")
    count = len(rows)
    covariance, l2 = rows.T @ rows / count, checks.non_negative("kappa", kappa) / count
    return LocalFit(covariance, _ridge(covariance, values @ rows / count, l2), count, kappa)


def fuse(fits: Iterable[LocalFit], agent_weights: Sequence[float] | None = None) -> np.ndarray:
    """The MAP estimate from all agents' rows, given their fits.

    The prior counts once. `agent_weights` replaces the agents' shares of the rows in the risk.
    """
    weighted = (
        ((fit, fit.rows) for fit in fits) if agent_weights is None else zip(fits, agent_weights, strict=True)
    )
    covariance, correlation, total, rows = np.zeros(()), np.zeros(()), 0.0, 0
    kappa = None
    for fit, weight in weighted:
        if kappa not in (None, kappa := fit.kappa):
            raise SettingError("The fits were made with different values of kappa, but there is one prior")
        if rows and fit.weights.shape != correlation.shape:
            raise SettingError(f"One fit has {len(correlation)} weights, and another {len(fit.weights)}")
        covariance = covariance + checks.positive("agent_weights", weight) * fit.covariance
        correlation = correlation + weight * (fit.covariance @ fit.weights + kappa / fit.rows * fit.weights)
        total, rows = total + weight, rows + fit.rows
    if kappa is None:
        raise SettingError("There are no fits to fuse")
    return _ridge(covariance / total, correlation / total, kappa / rows)


def fusion_traffic(size: int, rows: Sequence[int], features: int | None = None) -> Traffic:
    """For a model of `size` weights, and of as many `features` unless a bias makes them differ.

    `rows` holds each agent's count. Where these differ, each agent sends its count as well.
    """
    size, counts = checks.count("size", size), [checks.count("rows", count) for count in rows]
    agents, extra = len(counts), len(set(counts)) > 1
    return Traffic(
        raw=((size if features is None else checks.count("features", features)) + 1) * sum(counts),
        pairs=agents * (size * (size + 1) + extra),
        triangles=agents * (size * (size + 3) // 2 + extra),
    )
