"""The eigenvalues that decide how fast a chain forgets its start."""

from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import ArpackNoConvergence, eigs, eigsh, splu

from fedsgd.chains.finite import Chain, as_chain
from fedsgd.errors import SettingError

DENSE_UP_TO = 500
DENSE_LIMIT = 2000  # For a chain that is not reversible, where sparse methods are unreliable.


def _start(size: int, columns: int | None = None) -> np.ndarray:
    return np.random.default_rng(0).normal(size=size if columns is None else (size, columns))


def second_singular_value(matrix: sparse.csr_array, largest: float | None = None) -> float:
    """Of a matrix whose rows sum to 1, or of one whose `largest` singular value is known."""
    size = matrix.shape[0]
    if size <= DENSE_UP_TO:
        return float(np.linalg.svd(matrix.toarray(), compute_uv=False)[1]) if size > 1 else 0.0
    # The matrix [[0, P], [Pᵀ, 0]] has the singular values as eigenvalues, and stays as sparse as P.
    doubled = sparse.block_array([[None, matrix], [matrix.T, None]], format="csc")
    options = {"k": 2, "v0": _start(2 * size), "return_eigenvectors": False}
    # A periodic chain has the value 1 twice, which only the inversion below is sure to see.
    with suppress(ArpackNoConvergence):
        if matrix.diagonal().any():
            return float(eigsh(doubled, which="LA", ncv=40, maxiter=15, tol=1e-11, **options).min())
    # On a slow chain they crowd together near the top, so invert just above it.
    above = (largest or np.sqrt(matrix.sum(axis=0).max())) + 1e-9
    return float(eigsh(doubled, sigma=above, **options).min())


def symmetrised(chain: Chain) -> sparse.csr_array:
    """Π^½·P·Π^−½ of a reversible chain."""
    return sparse.csr_array(chain.matrix.multiply(chain.matrix.T).sqrt())


def spectral_gap(transition: Any) -> float:
    """1 − λ*, where λ* is the second largest modulus of an eigenvalue. Negative ones count."""
    chain = as_chain(transition)
    if not chain.structure.mixes:
        return 0.0
    if chain.structure.is_reversible:
        return 1 - second_singular_value(symmetrised(chain), largest=1.0)
    if chain.states <= DENSE_LIMIT:
        return float(1 - np.sort(abs(np.linalg.eigvals(chain.matrix.toarray())))[-2])
    try:
        values = eigs(
            chain.matrix, k=6, ncv=60, maxiter=200, v0=_start(chain.states), return_eigenvectors=False
        )
    except ArpackNoConvergence as error:
        raise SettingError(
            f"The gap of a slow chain that is not reversible can be found only up to {DENSE_LIMIT:,} states"
        ) from error
    return float(1 - np.sort(abs(values))[-2])


def slow_modes(chain: Chain, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The eigenpairs of `symmetrised` with the largest moduli below 1. The slower, the more accurate.

    A whole block is iterated, because methods with one vector can miss a repeated eigenvalue.
    """
    matrix, top = symmetrised(chain), np.sqrt(chain.stationary)
    shift = (1 + 1e-10) * sparse.eye_array(chain.states)
    factors = [splu(sparse.csc_array(shift + sign * matrix), permc_spec="MMD_AT_PLUS_A") for sign in (1, -1)]
    block = _start(chain.states, count)
    for _ in range(12):
        for factor in factors:
            block = factor.solve(block - np.outer(top, top @ block))
        block = np.linalg.qr(block - np.outer(top, top @ block))[0]
    values, vectors = np.linalg.eigh(block.T @ (matrix @ block))
    return values, block @ vectors
