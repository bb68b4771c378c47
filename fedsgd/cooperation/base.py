"""What a cooperation owes, and the two baselines: no exchange at all, and full exchange."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from fedsgd.engines import each
from fedsgd.samplers import Gradient
from fedsgd.theory.problem import Problem


@dataclass(frozen=True)
class Usage:
    """The sizes from which a cooperation counts its costs."""

    #: Of the model.
    weights: int
    #: A sample's features and targets.
    sample_scalars: int
    #: The mean samples in one update of each agent.
    batches: np.ndarray
    #: Each agent's rows, or None for endless data.
    rows: np.ndarray | None


class Learner(Protocol):
    """All that a cooperation sees of the model, the data, the sampler and the optimizer."""

    #: The number of the step under way, from 1.
    step: Tensor

    def gradient(self, w: Tensor, agent: Tensor | int) -> Gradient:
        """The agent's gradient at w, on its next batch."""

    def apply(self, w: Tensor, gradient: Gradient, slot: Tensor | int = 0) -> Tensor:
        """The weights after one call of optimizer number `slot`, or w if no sample arrived."""

    def reset(self, slot: Tensor | int) -> None:
        """Give this optimizer a fresh state."""

    def project(self, w: Tensor) -> Tensor:
        """The nearest point that the optimizer's constraint allows."""


class Cooperation:
    """One step of one run. A subclass writes `step`, and `start` if it has a state.

    `w` is all of a model's weights as one vector or, if `stacked`, one such row for each agent.
    The state is tensors, nested in tuples or dicts, whose shapes stay the same.
    """

    stacked = False
    #: Whether it still finds the optimum when the optimizer projects on a set.
    suits_constraints = True
    #: Whether its recursion holds only for the optimizer w ← w − lr·g.
    needs_plain_steps = False
    #: The training's seed, set before `prepare`. It fixes what all runs share, such as a random graph.
    seed = 0

    learner: Learner

    def named_agents(self) -> int | None:
        """The number of agents, if the cooperation's own settings fix it."""
        return None

    def prepare(self, weights: Tensor) -> None:
        """Set up, in ordinary Python, for agents with these weights p_k in the risk."""
        self.weights, self.agents = weights, len(weights)
        #: How many optimizers it uses, and how many updates a step makes.
        self.slots, self.updates = self.agents if self.stacked else 1, self.agents
        #: By how much a step can exceed one of plain gradient descent. It guides the default step size.
        self.amplification = 1.0
        #: A cap on the default step size that does not depend on the problem.
        self.largest_lr = math.inf

    def examine(self, problem: Problem) -> None:
        """Called after `prepare`, for a cooperation that needs more of the data than its gradients."""

    def safe_lr(self, problem: Problem) -> float | None:
        """The default step size, for a cooperation that has its own."""
        return None

    def start(self, w: Tensor) -> Any:
        return None

    def step(self, w: Tensor, state: Any) -> tuple[Tensor, Any]:
        raise NotImplementedError(f"{type(self).__name__} must define step(w, state)")

    def samples_used(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        """How many samples one run has used after each of `steps`, on average."""
        return steps * self.updates * usage.batches.mean()

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        """How many numbers its agents have sent by then, or NaN. What a server sends does not count."""
        return steps * np.nan

    def summary(self) -> dict[str, Any]:
        """Entries for summary.json."""
        return {}


class Alone(Cooperation):
    """Each agent learns from its own data, and tells nobody."""

    stacked = True

    def step(self, w: Tensor, state: None) -> tuple[Tensor, None]:
        return each(self.agents, lambda k: self.learner.apply(w[k], self.learner.gradient(w[k], k), k)), state

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return steps * 0


class Centralized(Cooperation):
    """One learner takes a batch from every agent and steps along Σ p_k·ĝ_k."""

    def step(self, w: Tensor, state: None) -> tuple[Tensor, None]:
        def share(agent: Tensor) -> Gradient:
            gradient = self.learner.gradient(w, agent)
            return Gradient(self.weights[agent] * gradient.value, gradient.arrived)

        # The sum of the booleans says whether any batch arrived.
        return self.learner.apply(w, each(self.agents, share, summed=True)), state

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        """The raw data: all rows once, or each sample of an endless stream. A lone agent is the learner."""
        samples = self.samples_used(steps, usage) if usage.rows is None else (steps > 0) * usage.rows.sum()
        return samples * float(usage.sample_scalars * (self.agents > 1))
