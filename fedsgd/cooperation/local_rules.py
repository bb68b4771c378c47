"""Federated methods that change what an agent does in its round."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.cooperation.base import Usage
from fedsgd.cooperation.federated import Federated
from fedsgd.engines import Table, each, loop
from fedsgd.errors import SettingError
from fedsgd.links import Cohort
from fedsgd.samplers import Gradient
from fedsgd.theory.problem import Problem


class FedSGD(Federated):
    """FedAvg with one local step a round. With all agents and the same lr, it is `Centralized`.

        w ← w − server_lr·lr·Σ a_k·ĝ_k(w)

    Source: McMahan et al. (2017), "Communication-efficient learning of deep networks from decentralized
        data".
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.local_steps != 1 or self.local_epochs:
            raise SettingError("FedSGD takes one local step a round; FedAvg takes more")


class FedProx(Federated):
    """FedAvg whose local steps are held near the server's w.

        x ← x − lr·(ĝ_k(x) + proximal·(x − w))

    Assumes: several local steps, or it is `FedSGD`. Where agents differ, it keeps a bias.
    Source: Li et al. (2020), "Federated optimization in heterogeneous networks".

    Args:
        proximal: The pull's strength. At 0 the method is FedAvg.
    """

    def __init__(self, proximal: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.proximal = checks.non_negative("cooperation.proximal", proximal)

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        if self.proximal:
            self.largest_lr = 1 / (2 * self.proximal)

    def examine(self, problem: Problem) -> None:
        super().examine(problem)
        problem.notes += ["With one local step FedProx is FedSGD; raise local_steps."] * (
            self.common_effort == 1
        )

    def direction(self, x: Tensor, w: Tensor, agent: Tensor) -> Gradient:
        return self.learner.gradient(x, agent, penalty=self.proximal * (x - w))


class FedNova(Federated):
    """FedAvg in which agents that take more local steps have no more say.

        Δ = Σ a_k·Δ_k·(Σ p_l·E_l)/E_k

    So the limit tends to the optimum as lr falls, whatever each agent's number E_k of local steps.

    Assumes: plain gradient steps.
    Source: Wang et al. (2020), "Tackling the objective inconsistency problem in heterogeneous federated
        optimization".
    """

    suits_unequal_work = True
    needs_plain_steps = True

    def plan_work(self, usage: Callable[[], Usage]) -> None:
        super().plan_work(usage)
        efforts = self.efforts.to(self.weights)
        self.factors = self.weights @ efforts / efforts
        self.amplification *= (self.weights @ self.factors).item()

    def work(self, w: Tensor, state: Any, agent: Tensor, slot: Tensor) -> Tensor:
        return self.factors[agent] * super().work(w, state, agent, slot)


class SCAFFOLD(Federated):
    """FedAvg without the drift of local steps. With exact gradients it reaches the optimum.

        x ← x − lr·(ĝ_k(x) − v_k + v), with v = Σ p_k·v_k
        v_k ← the mean of the round's ĝ_k

    For plain gradient steps, the new v_k equals v_k − v − Δ_k/(lr·E_k). It costs twice the traffic, and a
    vector kept by each agent. A missing sample counts as a zero gradient.

    Assumes: no constraint, and links that do no more than lose messages.
    Source: Karimireddy et al. (2020), "SCAFFOLD: Stochastic controlled averaging for federated learning".
    """

    suits_constraints = False
    pool_is_additive = True
    suits_unequal_work = True
    # The server's v must stay the exact sum of the agents' v_k.
    link_effects = frozenset({"channel.drop"})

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
            gradient = self.direction(x, w, agent).value
            return self.learner.apply(x, Gradient(gradient + correction), slot), total + gradient

        x, total = loop(self.effort(agent), local_step, (w, torch.zeros_like(w)))
        renewed = total / self.effort(agent)
        self._controls.write(agent, renewed)
        return x - w, renewed - control

    def idle(self, w: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(w), torch.zeros_like(w)

    def pool(self, cohort: Cohort, results: tuple[Tensor, Tensor]) -> tuple[Gradient, Tensor]:
        changes, control_changes = results
        return super().pool(cohort, changes), self.weights[cohort.agents] @ control_changes

    def serve(self, w: Tensor, state: Tensor, pooled: tuple[Gradient, Tensor]) -> tuple[Tensor, Tensor]:
        change, control_change = pooled
        return super().serve(w, state + control_change, change)

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return 2 * super().scalars_sent(steps, usage)
