"""Many steps of a linear recursion at once, within a budget. Matrices are stacked, one for each group."""

import numpy as np

from fedsgd.theory.scheme import NoTheory

_CALL_COST = 1e5  # The Python of one product, in multiplications' worth.
_VECTOR_COST = 8  # How much slower a multiplication is where a matrix meets only a vector.
_FORGOTTEN, _EXPLODED = 1e-5, 1e8
_MOST_DOUBLINGS = 36  # Rounding doubles with each, and beyond this it would show.


class Budget:
    """Counts multiplications, so that what is drawn does not depend on the clock."""

    def __init__(self, work: float, task: str) -> None:
        self.left, self._task = work, task

    def spend(self, work: float) -> None:
        self.left -= work
        if self.left < 0:
            raise NoTheory(f"{self._task} would take too long")

    def product(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        self.spend(_CALL_COST + left.size * max(right.shape[-1], _VECTOR_COST))
        return left @ right


def doublings(matrix: np.ndarray, budget: Budget) -> list[np.ndarray]:
    """A, A², A⁴, … until the next would have forgotten all."""
    powers = [matrix]
    while (norm := np.linalg.norm(powers[-1], axis=(1, 2)).max()) ** 2 > _FORGOTTEN:
        if not norm < _EXPLODED:
            raise NoTheory("the network is unstable at this lr")
        if len(powers) > _MOST_DOUBLINGS:
            raise NoTheory("the network settles too slowly to tell where")
        powers.append(budget.product(powers[-1], powers[-1]))
    return powers


def advanced(matrix: np.ndarray, moved: np.ndarray, counts: np.ndarray, budget: Budget) -> list[np.ndarray]:
    """x after each of the increasing `counts` of steps x ← matrix·x + moved, from x = 0."""
    groups, size = moved.shape
    powers = [np.zeros((groups, size + 1, size + 1))]
    powers[0][:, :size, :size], powers[0][:, :size, size], powers[0][:, size, size] = matrix, moved, 1
    # Squaring pays while it spares enough products with a vector.
    while counts[-1] >> len(powers) > size / _VECTOR_COST:
        powers.append(budget.product(powers[-1], powers[-1]))
    x, top, points = np.zeros((groups, size + 1, 1)), len(powers) - 1, []
    x[:, size] = 1
    for gap in np.diff(counts, prepend=0).tolist():
        for level in [top] * (gap >> top) + [level for level in range(top) if gap >> level & 1]:
            x = budget.product(powers[level], x)
        points.append(x[:, :size, 0])
    return points
