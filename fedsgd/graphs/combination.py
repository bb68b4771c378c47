"""Combination matrices: W_kl is the weight that agent k gives to agent l."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from fedsgd import checks
from fedsgd.chains import Chain, second_singular_value
from fedsgd.chains.finite import square_matrix
from fedsgd.chains.spectrum import DENSE_UP_TO
from fedsgd.engines.watch import Unwatched
from fedsgd.errors import SettingError
from fedsgd.graphs.families import Phases
from fedsgd.graphs.matrices import (
    laplacian_weights,
    least_eigenvalue_bound,
    metropolis_weights,
    symmetric_part,
    uniform_weights,
)
from fedsgd.graphs.topology import Graphs, Topology, is_directed, links_of, union_of

RULES = {"metropolis": metropolis_weights, "uniform": uniform_weights, "laplacian": laplacian_weights}

_ROUNDING, _TYPED = 1e-12, 2e-5  # How far a computed and a typed matrix may be from symmetric.
_POWER_STEPS = 1000


def _perron(matrix: sparse.csr_array) -> np.ndarray:
    # Iterating suits the graphs that mix fast, whose matrices fill up when they are factored.
    law, transposed = np.full(matrix.shape[0], 1 / matrix.shape[0]), sparse.csr_array(matrix.T)
    for _ in range(_POWER_STEPS):
        if (abs((moved := transposed @ law) - law) <= 1e-14 * law).all():
            return law
        law = moved / moved.sum()
    return Chain(matrix).stationary


class Combination(Unwatched):
    """The `matrices` that the steps take in turn. Their rows sum to 1 or, `by_columns`, their columns."""

    def __init__(self, matrices: list[sparse.csr_array], by_columns: bool = False) -> None:
        self.matrices, self.by_columns = matrices, by_columns
        self.agents, self.period = matrices[0].shape[0], len(matrices)
        self.is_symmetric = all(abs(one - one.T).max() <= _ROUNDING for one in matrices)
        self.is_doubly_stochastic = self.is_symmetric or all(
            abs(one.sum(axis=int(by_columns)) - 1).max() <= _ROUNDING for one in matrices
        )

    @classmethod
    def by_rule(cls, phases: Phases, rule: str | None = None, by_columns: bool = False) -> Self:
        """The default is Metropolis, or uniform where links go one way or agents split what they send."""
        is_one_way = any(map(is_directed, phases))
        rule = rule or ("uniform" if is_one_way or by_columns else "metropolis")
        weigh = RULES[checks.choice("cooperation.rule", rule, RULES)]
        if rule == "metropolis" and is_one_way:
            raise SettingError("The metropolis rule needs an undirected graph; use cooperation.rule uniform")
        if by_columns:
            return cls([sparse.csr_array(weigh(links_of(links.T)).T) for links in phases], by_columns)
        return cls([weigh(links) for links in phases])

    @classmethod
    def given(cls, name: str, matrix: Any, by_columns: bool = False) -> Self:
        """From a user's array, sparse matrix or file, which must lead the agents to agree."""
        matrix = square_matrix(name, matrix)
        matrix, needed, other = (matrix.T, "columns", "rows") if by_columns else (matrix, "rows", "columns")
        by_needed, by_other = (abs(matrix.sum(axis=axis) - 1).max() <= _TYPED for axis in (1, 0))
        if by_other and not by_needed:
            raise SettingError(f"{name} is transposed: its {other} sum to 1, but here its {needed} must")
        chain = Chain(matrix, name=f"The transpose of {name}" if by_columns else name)
        if not chain.structure.is_irreducible:
            raise SettingError(f"{name} is disconnected: what some agents know never reaches others")
        if not chain.structure.mixes:
            raise SettingError(f"{name} is periodic, so the agents would never agree. Use (I + W)/2.")
        matrix = chain.matrix
        if abs(matrix - matrix.T).max() <= _TYPED and not is_directed(links_of(matrix)):
            matrix = symmetric_part(matrix)
        return cls([sparse.csr_array(matrix.T) if by_columns else matrix], by_columns)

    @cached_property
    def links(self) -> sparse.csr_array:
        """Ones where agent k hears agent l at some step."""
        return union_of(self.matrices)

    @cached_property
    def law(self) -> np.ndarray:
        """π, with πᵀW = πᵀ at every step: how much each agent counts in what the network agrees on."""
        if self.is_doubly_stochastic or self.by_columns:
            return np.full(self.agents, 1 / self.agents)
        if self.period > 1:
            raise SettingError(
                "On a graph that varies in time, the columns of each matrix must sum to 1 too, or the "
                "agents' weights would vary. Use the metropolis rule on undirected graphs, or PushSum on any."
            )
        return _perron(self.matrices[0])

    @cached_property
    def least_eigenvalue(self) -> float:
        """Of the matrices if they are symmetric, and else the left end of their Gershgorin discs."""
        if self.is_symmetric:
            return min(map(least_eigenvalue_bound, self.matrices))
        return float(2 * min(one.diagonal().min() for one in self.matrices) - 1)

    def _second_of_period(self) -> float:
        """σ₂ of a period's product. For a large network it is an estimate, whose cost is bounded."""

        def there_and_back(rows: np.ndarray) -> np.ndarray:
            for matrix in (*self.matrices, *(one.T for one in reversed(self.matrices))):
                rows = matrix @ rows
            return rows

        if self.agents <= DENSE_UP_TO:
            squares = np.linalg.eigvalsh(there_and_back(np.eye(self.agents)))[-2:]
        else:
            operator = LinearOperator(self.matrices[0].shape, there_and_back, dtype=np.float64)
            start = np.random.default_rng(0).normal(size=self.agents)
            squares = eigsh(operator, 2, v0=start, ncv=40, tol=1e-4, return_eigenvectors=False)
        return float(np.sqrt(squares.min())) if self.agents > 1 and squares.min() > _ROUNDING else 0.0

    @cached_property
    def second_singular_value(self) -> float:
        """Of W. With several, it is that of their product, as a factor for each step."""
        if self.period > 1:
            return self._second_of_period() ** (1 / self.period)
        matrix = self.matrices[0]
        return second_singular_value(sparse.csr_array(matrix.T) if self.by_columns else matrix)

    @cached_property
    def gap(self) -> float:
        """About the share of the agents' disagreement that a step is sure to remove."""
        # A matrix that is not symmetric can leave some vector as long as it was, and mix all the same.
        return max((1 - self._second_of_period()) / self.period, 1 / self.agents**2 / self.period)


def combination_matrix(
    graph: Graphs, agents: int | None = None, rule: str | None = None, seed: int = 0, **parameters: Any
) -> sparse.csr_array:
    """The W of a network method on a fixed graph. A graph's name needs the number of agents.

    `parameters` are those of the graph: `probability`, `radius`, `degree` and `directed`.
    """
    topology = Topology(graph, **parameters)
    phases = topology.phases(checks.count("agents", agents or topology.agents), seed)  # type: ignore[arg-type]
    if len(phases) > 1:
        raise SettingError("The graph varies in time, so it has no single matrix")
    return Combination.by_rule(phases, rule).matrices[0]


def perron_vector(matrix: Any) -> np.ndarray:
    """The π with πᵀW = πᵀ and sum 1, for a combination matrix W."""
    return Combination.given("matrix", matrix).law


def spectrum(matrix: Any) -> np.ndarray:
    """All eigenvalues, by falling real part. They are real if the matrix is symmetric."""
    matrix = square_matrix("matrix", matrix)
    advice = "fedsgd.chains.second_singular_value needs only the edges."
    checks.fits_in_memory(f"The spectrum of {matrix.shape[0]:,} agents", 32 * matrix.shape[0] ** 2, advice)
    dense = matrix.toarray() if sparse.issparse(matrix) else matrix
    is_symmetric = abs(dense - dense.T).max() <= _ROUNDING
    return np.sort(np.linalg.eigvalsh(dense) if is_symmetric else np.linalg.eigvals(dense))[::-1]
