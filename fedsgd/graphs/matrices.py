"""Walks and combination rules on a graph. Rows sum to 1, and n_k counts agent k's neighbours."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import eigsh

_DENSE_UP_TO = 500
SPECTRUM_UP_TO = 20_000


def _with_remainder(links: sparse.csr_array, weights: np.ndarray) -> sparse.csr_array:
    matrix = sparse.csr_array((weights, links.indices, links.indptr), links.shape)
    remainder = 1 - matrix.sum(axis=1)
    return sparse.csr_array(matrix + sparse.diags_array(np.where(remainder > 1e-12, remainder, 0)))


def _degrees(links: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """n_k and n_l for each stored link from k to l."""
    degrees = np.diff(links.indptr)
    return np.repeat(degrees, degrees), degrees[links.indices]


def plain_walk(links: sparse.csr_array) -> sparse.csr_array:
    """P_kl = 1/n_k. It visits agents in proportion to their degrees."""
    return _with_remainder(links, 1 / _degrees(links)[0])


def metropolis_hastings(links: sparse.csr_array) -> sparse.csr_array:
    """P_kl = 1/max(n_k, n_l). It visits all agents equally often."""
    return _with_remainder(links, 1 / np.maximum(*_degrees(links)))


def metropolis_weights(links: sparse.csr_array) -> sparse.csr_array:
    """W_kl = 1/(1 + max(n_k, n_l)): symmetric, and never periodic."""
    return _with_remainder(links, 1 / (1 + np.maximum(*_degrees(links))))


def least_eigenvalue_bound(matrix: sparse.csr_array) -> float:
    """For a symmetric matrix: its least eigenvalue if it is small, and else Gershgorin's bound below it."""
    if matrix.shape[0] <= _DENSE_UP_TO:
        return float(np.linalg.eigvalsh(matrix.toarray())[0])
    return float(2 * matrix.diagonal().min() - 1)


def second_singular_value(matrix: sparse.csr_array) -> float | None:
    """None above `SPECTRUM_UP_TO` rows, where it could take longer than the training."""
    size = matrix.shape[0]
    if size <= _DENSE_UP_TO:
        return float(np.linalg.svd(matrix.toarray(), compute_uv=False)[1]) if size > 1 else 0.0
    if size > SPECTRUM_UP_TO:
        return None
    # The singular values crowd together near the top, so invert just above it.
    # The matrix [[0, P], [Pᵀ, 0]] has them as eigenvalues, and stays as sparse as P.
    doubled = sparse.block_array([[None, matrix], [matrix.T, None]], format="csc")
    above = np.sqrt(matrix.sum(axis=0).max()) + 1e-9
    start = np.random.default_rng(0).normal(size=2 * size)
    return float(eigsh(doubled, k=2, sigma=above, v0=start, return_eigenvectors=False).min())
