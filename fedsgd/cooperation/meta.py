"""Meta-learning: a start from which one gradient step suits each agent."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.cooperation.base import Cooperation, Usage
from fedsgd.cooperation.federated import Federated
from fedsgd.cooperation.penalty import Diffusion
from fedsgd.errors import SettingError
from fedsgd.samplers import Gradient
from fedsgd.theory.problem import Problem


class MetaLearning(Cooperation):
    """Aims at Σ p_k·F_k, where F_k(w) = J_k(w − inner_lr·∇J_k(w)). It goes before another cooperation.

    Args:
        inner_lr: The step by which an agent adapts the model to its own data. By default a safe one.
        first_order: Leave out the Hessian, which saves a third of the batches but has another limit.
    """

    is_personal = True
    #: `inner_lr`, or the default that training has chosen.
    inner_step: float

    def __init__(self, inner_lr: float | None = None, first_order: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.inner_lr = None if inner_lr is None else checks.non_negative("cooperation.inner_lr", inner_lr)
        self.first_order = checks.switch("cooperation.first_order", first_order)

    def examine(self, problem: Problem) -> None:
        super().examine(problem)
        if problem.habits.changes_buffers:
            raise SettingError(
                f"{type(self).__name__} cannot adapt buffers, such as BatchNorm's statistics, to each "
                "agent. Use LayerNorm or GroupNorm."
            )
        problem.notes.append(
            f"{type(self).__name__} aims at the local_risk, that of each agent after its own step. "
            "The risk and the msd are those of the model before it, and need not reach their least."
        )

    def meta_gradient(self, w: Tensor, agent: Tensor) -> Gradient:
        """(I − inner_lr·∇²J_k(w))·∇J_k(w − inner_lr·∇J_k(w)), with each factor on a batch of its own."""
        learner = self.learner
        outer = learner.gradient(w - self.inner_step * learner.gradient(w, agent).value, agent)
        if self.first_order:
            return outer
        return outer._replace(
            value=outer.value - self.inner_step * learner.curvature(w, agent, outer.value).value
        )

    def adapted(self, w: Tensor, risk: Callable[[Tensor], Tensor]) -> Tensor:
        return w - self.inner_step * torch.func.grad(risk)(w)

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"inner_lr": self.inner_step}

    def samples_used(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return (2 if self.first_order else 3) * super().samples_used(steps, usage)


class PerFedAvg(MetaLearning, Federated):
    """FedAvg on each agent's risk after one step of its own, Σ p_k·J_k(w − a·∇J_k(w)) with a = inner_lr.

        x ← x − lr·(I − a·∇²J_k(x))·∇J_k(x − a·∇J_k(x))

    Each of the three factors is taken on a batch of its own.

    Assumes: a model whose buffers do not change, as BatchNorm's do.
    Source: Fallah, Mokhtari and Ozdaglar (2020), "Personalized federated learning with theoretical
        guarantees: A model-agnostic meta-learning approach".
    """

    def direction(self, x: Tensor, w: Tensor, agent: Tensor) -> Gradient:
        return self.meta_gradient(x, agent)


class DiffusionMAML(MetaLearning, Diffusion):
    """`Diffusion` with the aim and the gradients of `PerFedAvg`.

        w ← W(w − lr·∇F(w)), with F_k(w) = J_k(w − inner_lr·∇J_k(w))

    Assumes: what those two do.
    Source: Kayaalp, Vlaski and Sayed (2022), "Dif-MAML: Decentralized multi-agent meta-learning".
    """

    def local_gradient(self, w: Tensor, agent: Tensor) -> Gradient:
        gradient = self.meta_gradient(w, agent)
        return gradient._replace(value=self.scales[agent] * gradient.value)
