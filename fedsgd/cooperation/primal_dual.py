"""Network methods that cancel the bias with a correction, and still send one vector a step.

The corrections sum to zero over the agents for any doubly stochastic W and any lr, so the agents' mean
always takes a plain gradient step. After a change of lr they settle anew, at the same optimum.
"""

import torch
from torch import Tensor

from fedsgd.cooperation.network import NetworkMethod


class _Corrected(NetworkMethod):
    needs = "symmetric"
    needs_plain_steps = True
    suits_constraints = False

    def start(self, w: Tensor) -> Tensor:
        return torch.zeros_like(w)


class EXTRA(_Corrected):
    """`DGD` with a correction that cancels its bias.

        w ← Ww − lr·∇(w) + c
        c ← c + ½(W − I)w, with the old w, from c = 0

    This is the paper's w_next = (I + W)w − ½(I + W)w_old − lr·(∇ − ∇_old), summed over the steps.

    Assumes: a fixed symmetric W, and plain gradient steps. It is stable for lr·δ < (5 + 3λ)/4.
    Source: Shi, Ling, Wu and Yin (2015), "EXTRA: An exact first-order algorithm for decentralized consensus
        optimization".
    """

    vectors_sent = 1

    def step(self, w: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        mixed = self.mix(w)
        return self.adapt(mixed + state, at=w), state + (mixed - w) / 2

    def stability_limit(self) -> float:
        return (5 + 3 * self.combination.least_eigenvalue) / 4


class ExactDiffusion(_Corrected):
    """`Diffusion` with a correction that cancels its bias.

        φ = w − lr·∇(w) + c
        w ← ½(I + W)φ
        c ← c + ½(W − I)φ, from c = 0

    c is the paper's w − ψ, with ψ the adapted weights.

    Assumes: a fixed symmetric W, and plain gradient steps. It is stable for lr·δ < 2.
    Source: Yuan, Ying, Zhao and Sayed (2019), "Exact diffusion for distributed optimization and learning".
    """

    vectors_sent = 1

    def step(self, w: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        corrected = self.adapt(w) + state
        pull = (self.mix(corrected) - corrected) / 2
        return corrected + pull, state + pull
