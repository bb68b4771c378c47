"""A network's recursion as one linear system for each group of weights.

A state is (groups, rows of the recursion × size of a group), and a covariance has that side twice.
Errors are pairs of the MSD and the excess risk, as means over the agents.
"""

import numpy as np

from fedsgd.theory.network.agent_risks import AgentRisks, Moments
from fedsgd.theory.network.powers import Budget
from fedsgd.theory.network.recursions import Recursion


class System:
    """One step of a `recursion` on these `risks`. All that it works out is charged to the `budget`."""

    def __init__(
        self, risks: AgentRisks, recursion: Recursion, lr: float, budget: Budget, is_first: bool = False
    ) -> None:
        self.risks, self.recursion, self.lr, self.budget = risks, recursion, lr, budget
        self.agents, (groups, self.size) = len(recursion.law), risks.optimum.shape
        carried, pushed, self.queried = recursion.form(lr, is_first)
        self._carried, self._pushed = np.kron(carried, np.eye(self.size)), lr * pushed * recursion.scales
        self.models = np.eye(*self.queried.shape)
        self.no_scatter = np.zeros((groups, self.agents, self.size, self.size))

    def first_step(self) -> System:
        return System(self.risks, self.recursion, self.lr, self.budget, is_first=True)

    def agreeing(self, w: np.ndarray) -> np.ndarray:
        """The state in which all agents have these grouped weights, and no corrections."""
        return (self.models.sum(0)[:, None] * w[:, None]).reshape(len(w), -1)

    def means(self, state: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The agents' `models` or `queried` points."""
        return rows @ state.reshape(len(state), -1, self.size)

    def covariances(self, covariance: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Each agent's own, of the same."""
        half = rows @ covariance.reshape(len(covariance), rows.shape[1], -1)
        return np.einsum("gkibj,kb->gkij", half.reshape(*half.shape[:2], self.size, -1, self.size), rows)

    def _spread(self, blocks: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Σ_k pushed[:, k]·right[k] ⊗ blocks[k]."""
        left = self._pushed[:, None, None] * blocks.transpose(0, 2, 3, 1)[:, None]
        product = (left.reshape(-1, len(right)) @ right).reshape(*left.shape[:-1], -1)
        return product.swapaxes(-1, -2).reshape(len(blocks), *self._carried.shape)

    def matrix(self, moments: Moments) -> np.ndarray:
        """What a step does to a small change of the state."""
        return self._carried - self._spread(moments.hessians, self.queried)

    def noise(self, moments: Moments) -> np.ndarray:
        """The covariance that a step adds."""
        return self._spread(moments.noise, self._pushed.T)

    def stepped(self, state: np.ndarray, moments: Moments) -> np.ndarray:
        """The next mean state."""
        return state @ self._carried.T - (self._pushed @ moments.gradients).reshape(state.shape)

    def moments(self, state: np.ndarray, covariances: np.ndarray) -> Moments:
        """Of the gradients, from the mean state and the covariances of the queried points."""
        self.budget.spend(self.risks.cost)
        return self.risks.moments(self.means(state, self.queried), covariances)

    def bias(self, states: list[np.ndarray]) -> np.ndarray:
        """The errors of each mean state."""
        self.budget.spend(len(states) * self.agents * self.risks.excess_cost)
        misses = (
            np.stack([self.means(one, self.models).swapaxes(0, 1) for one in states]) - self.risks.optimum
        )
        excess = self.risks.excess(misses.reshape(-1, *misses.shape[2:])).reshape(len(states), -1)
        return np.column_stack([(misses**2).sum((2, 3)).mean(1), excess.mean(1)])

    def scatter(self, covariance: np.ndarray) -> np.ndarray:
        """What a covariance adds to them."""
        mean = self.covariances(covariance, self.models).mean(1)
        return np.array([np.einsum("gii->", mean), (mean * self.risks.hessian).sum() / 2])

    def carried(self, matrix: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """AΣAᵀ."""
        return self.budget.product(self.budget.product(matrix, covariance), matrix.swapaxes(1, 2))

    def gathered(self, moments: Moments, powers: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The Σ = AΣAᵀ + noise, from A's doublings, and the errors that it has added in 1, 2, 4, … steps."""
        covariance = self.noise(moments)
        scatter = [self.scatter(covariance)]
        for power in powers if self.risks.is_noisy else ():
            covariance = covariance + self.carried(power, covariance)
            scatter.append(self.scatter(covariance))
        return covariance, np.array(scatter)
