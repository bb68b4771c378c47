"""What a cooperation owes, and the two baselines: no exchange at all, and full exchange."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedsgd.engines import each, when
from fedsgd.errors import SettingError
from fedsgd.links import EFFECTS, Cohort, Link
from fedsgd.parts import as_call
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

    def updates_in(self, epochs: float) -> np.ndarray:
        """How many updates each agent needs to read its rows this many times."""
        if self.rows is None:
            raise SettingError("Endless data has no epochs; give cooperation.local_steps or data.rows")
        if np.isnan(self.batches).any():
            raise SettingError("Epochs need a sampler with a known samples_per_update; give local_steps")
        return np.ceil(epochs * self.rows / self.batches * (1 - 1e-12))


class Learner(Protocol):
    """All that a cooperation sees of the model, the data, the sampler and the optimizer."""

    #: The number of the step under way, from 1.
    step: Tensor

    def gradient(self, w: Tensor, agent: Tensor | int, penalty: Tensor | None = None) -> Gradient:
        """The agent's gradient at w, on its next batch. A `penalty` is added as that of the model's l2 is."""

    def curvature(self, w: Tensor, agent: Tensor | int, direction: Tensor) -> Gradient:
        """The agent's Hessian at w times `direction`, on its next batch."""

    def apply(self, w: Tensor, gradient: Gradient, slot: Tensor | int = 0) -> Tensor:
        """The weights after one call of optimizer number `slot`, or w if no sample arrived."""

    def server_step(self, w: Tensor, gradient: Tensor) -> Tensor:
        """The weights after one call of the cooperation's `server_rule`."""

    def inspect(self, rows: Tensor, agents: Tensor) -> None:
        """Have the run stop, and name the agent, if one of these agents' rows is NaN or infinite."""

    def blame(self, count: Tensor, agent: Tensor) -> None:
        """The same, where `count` agents have failed. If that is one, it is `agent`."""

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

    #: Those of `links.EFFECTS` that its step passes on to its `link`.
    link_effects: frozenset[str] = frozenset()
    #: Whether each agent is meant to end with a model of its own.
    is_personal = False

    learner: Learner
    link: Link

    __repr__ = as_call

    def named_agents(self) -> int | None:
        """The number of agents, if the cooperation's own settings fix it."""
        return None

    def prepare(self, weights: Tensor) -> None:
        """Set up, in ordinary Python, for agents with these weights p_k in the risk."""
        self.weights, self.agents = weights, len(weights)
        #: How many optimizers it uses, and how many updates a step makes.
        self.slots = self.agents if self.stacked else 1
        self.updates: float = self.agents
        #: By how much a step can exceed one of plain gradient descent. It guides the default step size.
        self.amplification = 1.0
        #: A cap on the default step size that does not depend on the problem.
        self.largest_lr = math.inf

    def plan_work(self, usage: Callable[[], Usage]) -> None:
        """Called after `prepare`, for a cooperation whose updates depend on the sizes of the batches."""

    def examine(self, problem: Problem) -> None:
        """Called next, for a cooperation that needs more of the data than its gradients."""

    def attach(self, link: Link) -> None:
        """Called after `examine`, with all that acts on its messages."""
        takes = (
            f"takes only {', '.join(sorted(self.link_effects))}" if self.link_effects else "takes no links"
        )
        link.refuse({*EFFECTS - self.link_effects}, f"with {type(self).__name__}, which {takes}")
        self.link = link
        self.amplification /= link.quality * link.delivery

    def server_rule(self) -> Any:
        """What makes the optimizer of `learner.server_step`, if it has one."""
        return None

    def adapted(self, w: Tensor, risk: Callable[[Tensor], Tensor]) -> Tensor:
        """The weights that an agent with this risk of its own would put to use."""
        return w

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
        """How many numbers its agents, but no server, have sent by then, before compression. Or NaN."""
        return steps * np.nan

    def messages_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        """In how many messages. By default each is a vector of the model's size."""
        return self.scalars_sent(steps, usage) / usage.weights

    def summary(self) -> dict[str, Any]:
        """Entries for summary.json."""
        return {}


class Alone(Cooperation):
    """Each agent learns from its own data, and tells nobody.

        w_k ← w_k − lr·ĝ_k(w_k)

    A step is K updates. Each agent has its own optimizer state, and tends to its own optimum.
    """

    stacked = True

    def step(self, w: Tensor, state: None) -> tuple[Tensor, None]:
        w = each(self.agents, lambda k: self.learner.apply(w[k], self.learner.gradient(w[k], k), k))
        self.learner.inspect(w, torch.arange(self.agents))
        return w, state

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return steps * 0


class Centralized(Cooperation):
    """One learner takes a batch from every agent.

        w ← w − lr·Σ p_k·ĝ_k(w)

    A step is K updates and one call of a single optimizer, which is skipped only if no agent's batch arrived.
    With links, the agents send it their ĝ_k. Otherwise they count as sending their data.
    """

    link_effects = EFFECTS

    def attach(self, link: Link) -> None:
        super().attach(link)
        link.serve(self.weights, torch.ones(self.agents))
        self.updates *= link.delivery

    def _summed(self, w: Tensor) -> Gradient:
        def share(agent: Tensor) -> tuple[Gradient, Tensor, Tensor]:
            gradient = self.learner.gradient(w, agent)
            has_failed = (~gradient.value.sum().isfinite()).long()
            return (
                Gradient(self.weights[agent] * gradient.value, gradient.arrived),
                has_failed,
                has_failed * agent,
            )

        # The sum of the booleans says whether any batch arrived.
        total, failures, culprit = each(self.agents, share, summed=True)
        if self.agents > 1:
            self.learner.blame(failures, culprit)
        return total

    def _sent(self, w: Tensor) -> Gradient:
        agents, weights = self.link.delivered(Cohort(torch.arange(self.agents), self.weights))
        nothing = Gradient(torch.zeros_like(w), False)
        values, arrived = each(
            agents, lambda k: when(weights[k] > 0, lambda _: self.learner.gradient(w, k), nothing)
        )
        self.learner.inspect(values, agents)
        return self.link.collect(
            values, Cohort(agents, weights * arrived), lambda rows, shares: shares @ rows
        )

    def step(self, w: Tensor, state: None) -> tuple[Tensor, None]:
        return self.learner.apply(w, self._sent(w) if self.link.effects else self._summed(w)), state

    def messages_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        """Gradients, or the raw data: all rows once, or each sample of an endless stream."""
        if self.link.is_given:
            return steps * self.agents
        samples = self.samples_used(steps, usage) if usage.rows is None else (steps > 0) * usage.rows.sum()
        return samples * float(self.agents > 1)  # A lone agent is the learner.

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return self.messages_sent(steps, usage) * (
            usage.weights if self.link.is_given else usage.sample_scalars
        )
