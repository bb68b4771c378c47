"""What a transition matrix's pattern says: its classes, its period, and whether it is reversible."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components, shortest_path


@dataclass(frozen=True)
class Structure:
    """`closed` lists the sets of states that are never left, and `periods` each one's period."""

    closed: list[np.ndarray]
    transient: np.ndarray
    periods: list[int]
    is_reversible: bool

    @property
    def is_irreducible(self) -> bool:
        return len(self.closed) == 1 and not len(self.transient)

    @property
    def mixes(self) -> bool:
        """Whether the law of the state tends to one limit, from every start."""
        return self.periods == [1]

    def __str__(self) -> str:
        if len(self.closed) > 1:
            first, second = (states[0] for states in self.closed[:2])
            return (
                f"The chain is reducible, with {len(self.closed)} closed classes: states {first} and "
                f"{second} can never reach each other. So it has no single stationary law."
            )
        text = "The chain is irreducible" + " and reversible" * self.is_reversible + "."
        if len(self.transient):
            text = (
                f"The chain is reducible: it leaves {len(self.transient)} transient states for good, such as "
                f"{self.transient[0]}, and the stationary law gives them no weight."
            )
        if self.mixes:
            return f"{text} It is aperiodic, so it mixes."
        return (
            f"{text} It has period {self.periods[0]}, so its averages over time converge but it never mixes. "
            "The lazy chain (I + P)/2 does, to the same law."
        )


def closed_classes(matrix: sparse.csr_array) -> list[np.ndarray]:
    count, classes = connected_components(matrix, connection="strong")
    sources, targets = matrix.nonzero()
    closed = np.setdiff1d(np.arange(count), classes[sources[classes[sources] != classes[targets]]])
    members = np.split(np.argsort(classes, kind="stable"), np.bincount(classes).cumsum())
    return sorted((members[one] for one in closed), key=lambda states: states[0])


def _period(matrix: sparse.csr_array) -> int:
    depths = shortest_path(matrix, indices=0, unweighted=True).astype(int)
    sources, targets = matrix.nonzero()
    return int(np.gcd.reduce(depths[sources] + 1 - depths[targets]))


def balanced_law(matrix: sparse.csr_array) -> np.ndarray | None:
    """The π with π_j·P_jl = π_l·P_lj, if the chain is irreducible and there is one.

    Ratios along a spanning tree give it, in logarithms, so that very rare states are right too.
    """
    forward, backward = matrix.sorted_indices(), sparse.csr_array(matrix.T).sorted_indices()
    order, parents = breadth_first_order(matrix, 0)
    is_two_way = all(np.array_equal(getattr(forward, a), getattr(backward, a)) for a in ("indptr", "indices"))
    if not is_two_way or len(order) < matrix.shape[0]:
        return None
    ratios = sparse.csr_array((np.log(forward.data / backward.data), forward.indices, forward.indptr))
    logarithms = np.zeros(len(order))
    if len(order) > 1:
        for state, ratio in zip(order[1:], ratios[parents[order[1:]], order[1:]], strict=True):
            logarithms[state] = logarithms[parents[state]] + ratio
    sources = np.repeat(np.arange(len(order)), np.diff(forward.indptr))
    if not np.allclose(logarithms[forward.indices] - logarithms[sources], ratios.data, rtol=0, atol=1e-10):
        return None
    law = np.exp(logarithms - logarithms.max())
    return law / law.sum()


def structure_of(matrix: sparse.csr_array) -> Structure:
    closed = closed_classes(matrix)
    return Structure(
        closed,
        transient=np.setdiff1d(np.arange(matrix.shape[0]), np.concatenate(closed)),
        periods=[1 if len(states) == 1 else _period(matrix[states][:, states]) for states in closed],
        is_reversible=balanced_law(matrix) is not None,
    )
