"""Walks and combination rules on a graph. Rows sum to 1, and n_k counts agent k's neighbours."""

import numpy as np
from scipy import sparse

from fedsgd import checks
from fedsgd.chains.spectrum import DENSE_UP_TO
from fedsgd.graphs.topology import Graph, Topology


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


def metropolis_hastings(links: sparse.csr_array, law: np.ndarray) -> sparse.csr_array:
    """P_kl = min(1/n_k, π_l/(π_k·n_l)), whose stationary law is π."""
    own, other = _degrees(links)
    ratios = law[links.indices] / np.repeat(law, np.diff(links.indptr))
    return _with_remainder(links, np.minimum(1 / own, ratios / other))


def walk_and_law(links: sparse.csr_array, walk: str, aim: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """A lazy, metropolis or plain walk, and its stationary law. The first two follow `aim`."""
    if checks.choice("walk", walk, ("lazy", "metropolis", "plain")) == "plain" and links.nnz:
        return plain_walk(links), np.diff(links.indptr) / links.nnz
    matrix = metropolis_hastings(links, aim)
    if walk == "lazy":
        matrix = sparse.csr_array(sparse.eye_array(len(aim)) + matrix) / 2
    return matrix, aim / aim.sum()


def walk_matrix(graph: Graph, agents: int | None = None, walk: str = "lazy") -> sparse.csr_array:
    """The matrix of `TokenWalk(graph, walk)`. A graph's name needs the number of agents."""
    topology = Topology(graph)
    count = checks.count("agents", agents or topology.agents)  # type: ignore[arg-type]
    return walk_and_law(topology.undirected(count), walk, np.ones(count))[0]


def metropolis_weights(links: sparse.csr_array) -> sparse.csr_array:
    """W_kl = 1/(1 + max(n_k, n_l)): symmetric, and never periodic."""
    return _with_remainder(links, 1 / (1 + np.maximum(*_degrees(links))))


def uniform_weights(links: sparse.csr_array) -> sparse.csr_array:
    """W_kl = 1/(n_k + 1): the plain mean of an agent and those that it hears."""
    return _with_remainder(links, 1 / (1 + _degrees(links)[0]))


def laplacian_weights(links: sparse.csr_array) -> sparse.csr_array:
    """W = I − L/(n_max + 1), with L the Laplacian: the same weight on every link."""
    return _with_remainder(links, links.data / (1 + np.diff(links.indptr).max()))


def symmetric_part(matrix: sparse.csr_array) -> sparse.csr_array:
    """(W + Wᵀ)/2 off the diagonal, with rows that sum to 1."""
    mean = sparse.csr_array((matrix + matrix.T) / 2 - sparse.diags_array(matrix.diagonal()))
    return _with_remainder(mean, mean.data)


def least_eigenvalue_bound(matrix: sparse.csr_array) -> float:
    """For a symmetric matrix: its least eigenvalue if it is small, and else Gershgorin's bound below it."""
    if matrix.shape[0] <= DENSE_UP_TO:
        return float(np.linalg.eigvalsh(matrix.toarray())[0])
    return float(2 * matrix.diagonal().min() - 1)
