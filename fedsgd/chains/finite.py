"""Markov chains on finitely many states."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from torch import Tensor

from fedsgd import checks, files
from fedsgd.chains.categorical import Categorical
from fedsgd.chains.classes import Structure, balanced_law, closed_classes, structure_of
from fedsgd.engines import Draw
from fedsgd.engines.watch import Unwatched
from fedsgd.errors import SettingError

_ROUNDING = 1e-5  # A row typed with six decimals still counts as summing to 1.


def read_transition(name: str, path: str | Path) -> np.ndarray:
    """A matrix from a .npy file, or from text with one row a line.

    Spaces, tabs, commas or semicolons part the numbers. Beside semicolons, a comma is the decimal mark.
    """
    file = files.existing(name, path)
    if file.suffix == ".npy":
        try:
            return np.load(file)
        except (ValueError, EOFError) as error:
            raise SettingError(f"{name}: {file} is not a NumPy array of numbers: {error}") from error
    lines = files.read_text(name, file).replace('"', "").splitlines()
    numbered = [(number, line) for number, line in enumerate(lines, start=1) if not line.startswith("# ")]
    comma = "." if any(";" in line for _, line in numbered) else " "
    rows: list[list[float]] = []
    for number, line in numbered:
        try:
            cells = [float(cell) for cell in line.replace(",", comma).replace(";", " ").split()]
        except ValueError as error:
            raise SettingError(f"{name}: line {number} of {file} must hold only numbers: {error}") from error
        if cells and rows and len(cells) != len(rows[0]):
            raise SettingError(
                f"{name}: line {number} of {file} has {len(cells)} numbers, not {len(rows[0])}"
            )
        rows += [cells] if cells else []
    return np.array(rows)


def square_matrix(name: str, matrix: Any) -> Any:
    """An array or a sparse matrix, from one of these or from a file."""
    matrix = read_transition(name, matrix) if isinstance(matrix, str | Path) else matrix
    matrix = matrix if sparse.issparse(matrix) else checks.numbers(name, matrix)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise SettingError(f"{name} must be a square matrix, but its shape is {matrix.shape}")
    return matrix


def _stochastic(name: str, transition: Any) -> sparse.csr_array:
    if hasattr(transition, "edges"):
        raise SettingError(f"{name} must be a matrix. For a walk on a graph, see fedsgd.graphs.walk_matrix")
    matrix = sparse.csr_array(square_matrix(name, transition), dtype=np.float64, copy=True)
    matrix.eliminate_zeros()
    if not (matrix.data > 0).all():
        raise SettingError(f"{name} is not stochastic: it holds the entry {matrix.data.min():g}")
    sums = matrix.sum(axis=1)
    if (misses := abs(sums - 1)).max() > _ROUNDING:
        hint = (
            ". Its columns sum to 1, so transpose it"
            if abs(matrix.sum(axis=0) - 1).max() <= _ROUNDING
            else ""
        )
        row = misses.argmax()
        raise SettingError(f"{name} is not stochastic: row {row} sums to {sums[row]:.7g}, not 1{hint}")
    return sparse.csr_array(sparse.diags_array(1 / sums) @ matrix).sorted_indices()


def _stationary_law(name: str, matrix: sparse.csr_array) -> np.ndarray:
    if (balanced := balanced_law(matrix)) is not None:
        return balanced
    closed = closed_classes(matrix)
    if len(closed) > 1:
        first, second = (states[0] for states in closed[:2])
        raise SettingError(
            f"{name} has no single stationary law, so no one risk to minimise: "
            f"states {first} and {second} can never reach each other"
        )

    def relative_to(anchor: int, damping: float = 0.0) -> np.ndarray:
        """With the mass 1 on one recurrent state, the balance equations of the others have one solution."""
        law, others = np.zeros(matrix.shape[0]), closed[0][closed[0] != anchor]
        law[anchor] = 1
        if len(others):
            balance = (1 + damping) * sparse.eye_array(len(others)) - matrix[others][:, others].T
            law[others] = spsolve(sparse.csc_array(balance), matrix[[anchor]][:, others].toarray().ravel())
        return law

    # They are well conditioned only around a common state, so a damped solution first finds one.
    law = relative_to(int(relative_to(closed[0][0], damping=1e-12).argmax())).clip(0)
    return law / law.sum()


class Chain(Unwatched):
    """Row j of `transition` is the law of the state that follows j. It may be sparse, or in a file.

    Periodic chains and transient states are allowed, so long as there is one stationary law.
    A caller that knows it may give it as `stationary`. `name` is for error messages.
    """

    def __init__(
        self, transition: Any, stationary: np.ndarray | None = None, name: str = "transition"
    ) -> None:
        self.matrix = _stochastic(name, transition)
        self.states = self.matrix.shape[0]
        self.stationary = _stationary_law(name, self.matrix) if stationary is None else stationary
        self._first = Categorical(sparse.csr_array(self.stationary[None]))
        self._next = Categorical(self.matrix)

    @cached_property
    def structure(self) -> Structure:
        return structure_of(self.matrix)

    def start(self, draw: Draw) -> Tensor:
        """A state drawn from the stationary law."""
        return self._first.sample(0, draw)

    def advance(self, state: Tensor, draw: Draw) -> Tensor:
        return self._next.sample(state, draw)


def as_chain(transition: Any) -> Chain:
    return transition if isinstance(transition, Chain) else Chain(transition)


def structure(transition: Any) -> Structure:
    """Of any stochastic matrix, also a reducible one. Print it for an explanation."""
    return (
        transition.structure
        if isinstance(transition, Chain)
        else structure_of(_stochastic("transition", transition))
    )
