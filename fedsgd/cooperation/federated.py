"""Agents that take local steps, and a server that fuses their changes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.cooperation import cohorts
from fedsgd.cooperation.base import Cooperation, Usage
from fedsgd.engines import Table, draw, each, loop, when
from fedsgd.errors import SettingError
from fedsgd.links import EFFECTS, Cohort, Link
from fedsgd.links.fusion import require_blind_to_gaps
from fedsgd.parts import is_current
from fedsgd.samplers import Gradient
from fedsgd.theory.problem import Problem

_SELECTIONS = {
    "uniform": cohorts.Uniform,
    "weighted": cohorts.Weighted,
    "bernoulli": cohorts.Independent,
    "cyclic": cohorts.Cyclic,
    "markov": cohorts.Spells,
}
_PERSISTENCE = 0.9


class Federated(Cooperation):
    """FedAvg: a cohort takes local steps from the server's w, and the server adds their changes to it.

        x ← x − lr·ĝ_k(x), E_k times from x = w, and Δ_k = x − w
        w ← w + server_lr·Δ, with Δ = Σ a_k·Δ_k

    A step is one round. The weights a_k make Δ unbiased for Σ p_k·Δ_k over all agents. A subclass may replace
    `direction`, `work` or `fuse`.

    Assumes: agents that are alike. Otherwise its limit is off by O(lr·(E − 1)).
    Source: McMahan et al. (2017), "Communication-efficient learning of deep networks from decentralized
        data".

    Args:
        local_steps: Updates by each agent in a round, or a list with one number for each agent.
        participation: The share of agents in a round. For bernoulli and markov, also a list of each one's.
        server_lr: Multiplies the fused change.
        keep_state: Whether each agent keeps its optimizer's state between rounds, or starts afresh.
        local_epochs: In place of local_steps, enough updates to read the agent's rows this many times.
        selection: m = max(1, round(participation·K)) agents that are `uniform` without replacement,
            `weighted` by p_k with replacement, or `cyclic`. Or each agent on its own, afresh in each
            round (`bernoulli`) or in spells (`markov`).
        persistence: For markov, the correlation of an agent's presence from one round to the next.
        staleness: Each agent starts from the server's model of 0 to this many rounds ago, at random.
        staleness_discount: A change that is d rounds late is multiplied by (1 + d) to minus this power.
        server_optimizer: An optimizer that takes the server's step, with −Σ a_k·Δ_k as its gradient.
    """

    link_effects = EFFECTS
    #: Whether its aim stays the same when agents take unlike numbers of local steps.
    suits_unequal_work = False
    #: Whether the `pool` of a cohort is the sum of those of its parts, if `fuse` is the weighted sum.
    pool_is_additive = True

    def __init__(
        self,
        local_steps: int | Sequence[int] = 1,
        participation: float | Sequence[float] = 1.0,
        server_lr: float = 1.0,
        keep_state: bool = False,
        local_epochs: float | None = None,
        selection: Literal["uniform", "weighted", "bernoulli", "cyclic", "markov"] = "uniform",
        persistence: float = _PERSISTENCE,
        staleness: int = 0,
        staleness_discount: float = 0.0,
        server_optimizer: Any = None,
    ) -> None:
        self.local_steps = checks.one_or_each(checks.count, "cooperation.local_steps", local_steps)
        self.participation = checks.one_or_each(checks.fraction, "cooperation.participation", participation)
        self.server_lr = checks.positive("cooperation.server_lr", server_lr)
        self.keep_state = checks.switch("cooperation.keep_state", keep_state)
        self.local_epochs = (
            None if local_epochs is None else checks.positive("cooperation.local_epochs", local_epochs)
        )
        self.selection = checks.choice("cooperation.selection", selection, _SELECTIONS)
        self.persistence = checks.below_one("cooperation.persistence", persistence)
        self.staleness = checks.count("cooperation.staleness", staleness, least=0)
        self.staleness_discount = checks.non_negative("cooperation.staleness_discount", staleness_discount)
        self.server_optimizer = server_optimizer
        conflicts = {
            "local_epochs takes the place of local_steps": local_epochs and self.local_steps != 1,
            "persistence is only for selection markov": persistence != _PERSISTENCE and selection != "markov",
            "staleness_discount needs a staleness": staleness_discount and not staleness,
            "server_lr is the server_optimizer's own lr, so set that": server_optimizer and server_lr != 1,
            "participation can be a list only for selection bernoulli or markov": (
                isinstance(self.participation, list) and selection not in ("bernoulli", "markov")
            ),
        }
        if reasons := [reason for reason, holds in conflicts.items() if holds]:
            raise SettingError(f"cooperation.{reasons[0]}")

    def _for_each_agent(self, name: str) -> Tensor:
        values = torch.tensor(getattr(self, name), dtype=torch.float64)
        if values.dim() and len(values) != self.agents:
            raise SettingError(f"cooperation.{name} lists {len(values)} numbers, for {self.agents} agents")
        return values

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        options = {"persistence": self.persistence} if self.selection == "markov" else {}
        self.cohorts = _SELECTIONS[self.selection](weights, self._for_each_agent("participation"), **options)
        self.cohort_size = self.cohorts.places
        self.slots = self.agents if self.keep_state else self.cohort_size
        self.amplification = max(1.0, self.server_gain() * self.cohorts.heaviest_cohort())
        self.amplification *= 1 + self.staleness
        self._history = Table("earlier models", self.staleness + 1)
        self._missed = Table("missed batches", self.slots)

    def plan_work(self, usage: Callable[[], Usage]) -> None:
        steps = self._for_each_agent("local_steps").expand(self.agents)
        if self.local_epochs:
            steps = torch.from_numpy(usage().updates_in(self.local_epochs))
        #: Each agent's updates in a round.
        self.efforts = steps.long().contiguous()
        self.common_effort = int(steps[0]) if steps.min() == steps.max() else None
        self.updates = (self.cohorts.chances @ steps).item()

    def examine(self, problem: Problem) -> None:
        if self.common_effort is None and not self.suits_unequal_work:
            problem.notes.append(
                "Agents with more local steps pull the model their way; FedNova corrects that."
            )

    def attach(self, link: Link) -> None:
        super().attach(link)
        if type(self).fuse is not Federated.fuse and (clash := link.effects & {"fusion", "privacy"}):
            raise SettingError(f"{type(self).__name__} has a fuse of its own, so it takes no {min(clash)}")
        is_hidden = self.selection == "bernoulli"
        link.serve(
            self.cohorts.weights, self.cohorts.chances, is_full=self.cohorts.is_full, is_poisson=is_hidden
        )
        if type(self).fuse is not Federated.fuse and not self.is_full:
            require_blind_to_gaps(self, link.size, 5)
        self.updates *= link.delivery

    @property
    def is_plain(self) -> bool:
        """Whether a uniform cohort starts from the latest model, and the server just adds its change."""
        return self.selection == "uniform" and not self.staleness and self.server_rule() is None

    def server_rule(self) -> Any:
        return self.server_optimizer

    def server_gain(self) -> float:
        """By how much the server's step can exceed the fused change."""
        return self.server_lr

    def effort(self, agent: Tensor) -> Tensor | int:
        return self.common_effort or self.efforts[agent]

    def start(self, w: Tensor) -> Any:
        self.cohorts.start()
        if self.link.fusion:
            self._missed.write(0, 0)

    def direction(self, x: Tensor, w: Tensor, agent: Tensor) -> Gradient:
        """What the agent hands its optimizer at x, in a round that it began at w."""
        return self.learner.gradient(x, agent)

    def work(self, w: Tensor, state: Any, agent: Tensor, slot: Tensor) -> Any:
        """One agent's round. It gives the change Δ_k."""

        def update(_: Tensor, x: Tensor) -> Tensor:
            gradient = self.direction(x, w, agent)
            if self.link.fusion:
                self._missed.write(slot, self._missed.read(slot) + ~torch.as_tensor(gradient.arrived))
            return self.learner.apply(x, gradient, slot)

        return loop(self.effort(agent), update, w) - w

    def idle(self, w: Tensor) -> Any:
        """What stands for `work` in an empty place of the cohort."""
        return torch.zeros_like(w)

    def fuse(self, changes: Tensor, weights: Tensor) -> Tensor:
        """The server's change, from the cohort's changes in rows and their weights a_k.

        An empty place has the weight 0.
        """
        return weights @ changes

    def _delay(self, agent: Tensor) -> Tensor:
        step = self.learner.step
        return torch.minimum(draw("staleness", agent, step).integers(self.staleness + 1), step - 1)

    @property
    def is_full(self) -> bool:
        """Whether an agent is heard from each place of each cohort."""
        return self.cohorts.is_full and self.link.delivery == 1

    def convene(self, w: Tensor) -> Cohort:
        cohort = self.link.delivered(self.cohorts.cohort(self.learner.step))
        if self.staleness:
            self._history.write(self.learner.step % (self.staleness + 1), w)
        return cohort

    def slot(self, agent: Tensor, place: Tensor) -> Tensor:
        """The optimizer of the agent in this place of the cohort."""
        return agent if self.keep_state else place

    def attend(self, w: Tensor, state: Any, agent: Tensor, slot: Tensor, is_present: bool | Tensor) -> Any:
        """The result of one place of the cohort."""

        def member(_: Any = None) -> Any:
            if not self.keep_state:
                self.learner.reset(slot)
            if self.link.fusion:
                self._missed.write(slot, 0)
            start = w
            if self.staleness:
                start = self._history.read((self.learner.step - self._delay(agent)) % (self.staleness + 1))
            return self.work(start, state, agent, slot)

        return member() if is_present is True else when(is_present, member, self.idle(w))

    def pool(self, cohort: Cohort, results: Any) -> Any:
        """What the server keeps of the stacked results of `work`: the fused change."""
        if self.link.fusion:  # To such a rule, an agent without any sample would be a vote for no change.
            slots = self.slot(cohort.agents, torch.arange(self.cohort_size))
            has_learned = each(slots, self._missed.read) < self.efforts[cohort.agents]
            cohort = cohort._replace(weights=cohort.weights * has_learned)
        self.learner.inspect(results, cohort.agents)
        discounts = None
        if self.staleness_discount:
            discounts = (1 + each(cohort.agents, self._delay).to(results.dtype)) ** -self.staleness_discount
        return self.link.collect(results, cohort, self.fuse, discounts)

    @property
    def pools_by_sum(self) -> bool:
        is_plain = type(self).fuse is Federated.fuse and self.link.effects <= {
            "channel.drop",
            "channel.noise",
        }
        return is_plain and is_current(self, "pool_is_additive", after=("pool",)) and self.pool_is_additive

    def serve(self, w: Tensor, state: Any, pooled: Any) -> tuple[Tensor, Any]:
        """The server's step."""

        def advance(w: Tensor) -> Tensor:
            if self.server_rule() is None:
                w = w + self.server_lr * pooled.value
            else:
                w = self.learner.server_step(w, -pooled.value)
            # The a_k of one cohort may sum to more than 1, and so lead out of a convex set.
            return self.learner.project(w)

        return when((self.is_full and not self.link.fusion) or pooled.arrived, advance, w), state

    def step(self, w: Tensor, state: Any) -> tuple[Tensor, Any]:
        cohort = self.convene(w)

        def member(place: Tensor) -> Any:
            agent, is_present = cohort.agents[place], self.is_full or cohort.weights[place] > 0
            return self.attend(w, state, agent, self.slot(agent, place), is_present)

        return self.serve(w, state, self.pool(cohort, each(self.cohort_size, member)))

    def samples_used(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return steps * self.link.delivery * ((self.cohorts.chances * self.efforts).numpy() @ usage.batches)

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return steps * self.cohorts.chances.sum().item() * usage.weights


FedAvg = Federated
