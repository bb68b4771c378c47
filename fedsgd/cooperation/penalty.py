"""Network methods that only descend and mix. Agents that differ end O(lr) from the optimum.

Row k of w is agent k's model, row k of ∇(w) its gradient there, and W the combination matrix.
"""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks, graphs
from fedsgd.cooperation.base import Usage
from fedsgd.cooperation.network import NetworkMethod

_SETTLING_STEPS = 500


class DGD(NetworkMethod):
    """Decentralised gradient descent, a penalty method.

        w ← Ww − lr·∇(w)

    Assumes: any W, whose columns must sum to 1 too if it varies in time. It is stable for lr·δ < 1 + λ.
    Source: Nedić and Ozdaglar (2009), "Distributed subgradient methods for multi-agent optimization".
    """

    vectors_sent = 1

    def step(self, w: Tensor, state: None) -> tuple[Tensor, None]:
        return self.adapt(self.mix(w), at=w), state

    def stability_limit(self) -> float:
        # The bound on the eigenvalues says nothing where an agent gives itself no weight.
        return 1 + self.combination.least_eigenvalue or self.combination.gap


class Diffusion(NetworkMethod):
    """A penalty method whose stable steps do not depend on the graph.

        atc:  w ← W(w − lr·∇(w))
        cta:  w ← Ww − lr·∇(Ww)

    Assumes: any W, whose columns must sum to 1 too if it varies in time. It is stable for lr·δ < 2.
    Source: Lopes and Sayed (2008), "Diffusion least-mean squares over adaptive networks"; Cattivelli and
        Sayed (2010), "Diffusion LMS strategies for distributed estimation".

    Args:
        order: `atc` adapts and then combines, and `cta` does the reverse.
    """

    vectors_sent = 1

    def __init__(
        self, graph: graphs.Graphs = "ring", *, order: Literal["atc", "cta"] = "atc", **kwargs: Any
    ) -> None:
        super().__init__(graph, **kwargs)
        self.order = checks.choice("cooperation.order", order, ("atc", "cta"))

    def step(self, w: Tensor, state: None) -> tuple[Tensor, None]:
        return self.mix(self.adapt(w)) if self.order == "atc" else self.adapt(self.mix(w)), state


class PushSum(NetworkMethod):
    """Gradient push, a penalty method for any directed or time-varying graph.

        x ← W(x − lr·∇(w))
        u ← Wu, from u = 1
        w = x/u

    Each agent splits x and u among itself and those it sends to. The optimizer acts on w, and its change is
    added to x.

    Assumes: a W whose columns sum to 1, and no constraint. It is stable for lr·δ below about 2·min u.
    Source: Nedić and Olshevsky (2015), "Distributed optimization over time-varying directed graphs".
    """

    needs = "column stochastic"
    suits_constraints = False

    def start(self, w: Tensor) -> Tensor:
        return w.new_ones(self.agents, 1)

    def step(self, w: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        x = state * w + (self.adapt(w) - w)
        x, u = self.mix(torch.cat([x, state], dim=1)).split([w.shape[1], 1], dim=1)
        return x / u, u

    def stability_limit(self) -> float:
        """An agent's step on w is lr/u, so the least u decides."""
        u, least, matrices = np.ones(self.agents), 1.0, self.combination.matrices
        for step in range(0 if self.combination.is_doubly_stochastic else _SETTLING_STEPS + len(matrices)):
            u = matrices[step % len(matrices)] @ u
            least = min(least, u.min())
        return 2 * least

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return super().scalars_sent(steps, replace(usage, weights=usage.weights + 1))

    def messages_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return self.messages(steps) * self.vectors_sent
