"""Agents that take local steps, and a server that fuses their changes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.cooperation.base import Cooperation, Usage
from fedsgd.engines import Table, draw, each, loop
from fedsgd.samplers import Gradient


class Federated(Cooperation):
    """FedAvg. In each round, m agents start from the server's w, and it adds Σ a_k·Δ_k to w.

    Δ_k is agent k's change, and a_k = p_k·K/m, which makes the sum unbiased for Σ p_k·Δ_k over
    all agents. A subclass may replace `fuse` or `work`.

    Args:
        local_steps: Updates by each agent in a round.
        participation: m is max(1, round(participation·K)), drawn uniformly without replacement.
        server_lr: Multiplies the fused change.
        keep_state: Whether each agent keeps its optimizer's state between rounds, or starts afresh.
    """

    def __init__(
        self,
        local_steps: int = 1,
        participation: float = 1.0,
        server_lr: float = 1.0,
        keep_state: bool = False,
    ) -> None:
        self.local_steps = checks.count("cooperation.local_steps", local_steps)
        self.participation = checks.fraction("cooperation.participation", participation)
        self.server_lr = checks.positive("cooperation.server_lr", server_lr)
        self.keep_state = checks.switch("cooperation.keep_state", keep_state)

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        self.cohort_size = max(1, round(self.participation * self.agents))
        self.slots = self.agents if self.keep_state else self.cohort_size
        self.updates = self.cohort_size * self.local_steps
        self.fusion_weights = weights * (self.agents / self.cohort_size)
        self.amplification = max(
            1.0, self.server_lr * float(self.fusion_weights.topk(self.cohort_size).values.sum())
        )
        self._order = Table("cohort order", self.agents)

    def start(self, w: Tensor) -> Any:
        if self.cohort_size < self.agents:
            each(self.agents, lambda k: self._order.write(k, k))

    def cohort(self) -> Tensor:
        """This round's agents: the head of a lasting list, shuffled only as far as is needed."""
        if self.cohort_size == self.agents:
            return torch.arange(self.agents)

        def swap(place: Tensor, _: None) -> None:
            other = place + draw("cohort", 0, self.learner.step).at(place).integers(self.agents - place)
            chosen, displaced = self._order.read(other), self._order.read(place)
            self._order.write(other, displaced)
            self._order.write(place, chosen)

        loop(self.cohort_size, swap, None)
        return each(self.cohort_size, self._order.read)

    def work(self, w: Tensor, state: Any, agent: Tensor, slot: Tensor) -> Any:
        """One agent's round. It gives the change Δ_k."""
        learner = self.learner
        return loop(self.local_steps, lambda _, x: learner.apply(x, learner.gradient(x, agent), slot), w) - w

    def fuse(self, changes: Tensor, weights: Tensor) -> Tensor:
        """The server's change, from the cohort's changes in rows and their unbiased weights a_k."""
        return weights @ changes

    def gather(self, w: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The round's cohort, and the results of its `work`, stacked."""
        cohort = self.cohort()

        def member(place: Tensor) -> Any:
            if not self.keep_state:
                self.learner.reset(place)
            return self.work(w, state, cohort[place], cohort[place] if self.keep_state else place)

        return cohort, each(self.cohort_size, member)

    def move(self, w: Tensor, cohort: Tensor, changes: Tensor) -> Tensor:
        # The a_k of one cohort may sum to more than 1, and so lead out of a convex set.
        return self.learner.project(w + self.server_lr * self.fuse(changes, self.fusion_weights[cohort]))

    def step(self, w: Tensor, state: Any) -> tuple[Tensor, Any]:
        return self.move(w, *self.gather(w, state)), state

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return steps * self.cohort_size * usage.weights


class SCAFFOLD(Federated):
    """FedAvg without the drift of local steps (Karimireddy et al., 2020), for twice the traffic.

    Agent k steps along ĝ_k − v_k + v. Then v_k becomes the mean of its ĝ_k over the round, which
    for plain gradient steps equals v_k − v − Δ_k/(lr·local_steps). The server keeps v = Σ p_k·v_k.
    A missing sample counts as a zero gradient.
    """

    suits_constraints = False

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        self._controls = Table("control variates", self.agents)

    def start(self, w: Tensor) -> Tensor:
        super().start(w)
        each(self.agents, lambda k: self._controls.write(k, torch.zeros_like(w)))
        return torch.zeros_like(w)

    def work(self, w: Tensor, state: Tensor, agent: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
        control = self._controls.read(agent)
        correction = state - control

        def local_step(_: Tensor, carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            x, total = carry
            gradient = self.learner.gradient(x, agent).value
            return self.learner.apply(x, Gradient(gradient + correction), slot), total + gradient

        x, total = loop(self.local_steps, local_step, (w, torch.zeros_like(w)))
        renewed = total * (1 / self.local_steps)
        self._controls.write(agent, renewed)
        return x - w, renewed - control

    def step(self, w: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        cohort, (changes, control_changes) = self.gather(w, state)
        return self.move(w, cohort, changes), state + self.weights[cohort] @ control_changes

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return 2 * super().scalars_sent(steps, usage)
