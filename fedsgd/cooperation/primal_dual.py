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
    """EXTRA (Shi, Ling, Wu and Yin, 2015): w ← Ww − lr·∇(w) + c and c ← c + (Ww − w)/2, from c = 0.

    This is the paper's w_next = (I + W)w − ½(I + W)w_old − lr·(∇ − ∇_old), summed over the steps.
    """

    vectors_sent = 1

    def step(self, w: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        mixed = self.mix(w)
        return self.adapt(mixed + state, at=w), state + (mixed - w) / 2

    def stability_limit(self) -> float:
        return (5 + 3 * self.combination.least_eigenvalue) / 4


class ExactDiffusion(_Corrected):
    """Exact diffusion (Yuan, Ying, Zhao and Sayed, 2019): φ = w − lr·∇(w) + c and w ← ½(I + W)φ.

    The correction c ← c + ½(W − I)φ starts at 0. It is the paper's w − ψ, with ψ the adapted weights.
    """

    vectors_sent = 1

    def step(self, w: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        corrected = self.adapt(w) + state
        pull = (self.mix(corrected) - corrected) / 2
        return corrected + pull, state + pull
