"""Network methods whose agents track the mean gradient in z, and hand the optimizer that.

z starts as the gradient, and keeps Σz = Σ∇. With exact gradients they reach the optimum at a constant lr.
"""

import numpy as np
from torch import Tensor

from fedsgd.cooperation.base import Usage
from fedsgd.cooperation.network import NetworkMethod

#: z, and the gradient that was last added to it. Drawing that one afresh would make z drift.
Tracked = tuple[Tensor, Tensor]


class _Tracking(NetworkMethod):
    needs = "doubly stochastic"
    suits_constraints = False

    def start(self, w: Tensor) -> Tracked:
        gradient = self.gradient(w)
        return gradient, gradient

    def samples_used(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return super().samples_used(steps + (steps > 0), usage)  # z starts from a batch of its own.

    def symmetric_limit(self, least: float) -> float:
        """The stability limit for a fixed, symmetric W with this least eigenvalue."""
        raise NotImplementedError

    def stability_limit(self) -> float:
        combination = self.combination
        if combination.is_symmetric and combination.period == 1:
            return self.symmetric_limit(combination.least_eigenvalue)
        # Otherwise w and z can drive each other round, unless the step is of the order of the squared gap.
        return combination.gap**2 / 2


class DIGing(_Tracking):
    """Gradient tracking: z follows the agents' mean gradient, and the optimizer is handed z.

        w ← Ww − lr·z
        z ← Wz + ∇_new − ∇_old, from the first gradient

    Assumes: a W whose rows and columns sum to 1, and no constraint. It is stable for lr·δ < (1 + λ)²/2.
    Source: Nedić, Olshevsky and Shi (2017), "Achieving geometric convergence for distributed optimization
        over time-varying graphs".
    """

    vectors_sent = 2

    def step(self, w: Tensor, state: Tracked) -> tuple[Tensor, Tracked]:
        tracked, previous = state
        w = self.apply(self.mix(w), tracked)
        gradient = self.gradient(w)
        return w, (self.mix(tracked) + (gradient - previous), gradient)

    def symmetric_limit(self, least: float) -> float:
        return (1 + least) ** 2 / 2


class NEXT(_Tracking):
    """NEXT in its linearised form, which is `DIGing` with the step taken before the mix.

        w ← W(w − lr·z)
        z ← Wz + ∇_new − ∇_old

    Assumes: a W whose rows and columns sum to 1, and no constraint. It is stable for lr·δ < 2, or (1 −
        λ²)/|λ| if λ < 0 and that is less.
    Source: Di Lorenzo and Scutari (2016), "NEXT: In-network nonconvex optimization".
    """

    vectors_sent = 2

    def step(self, w: Tensor, state: Tracked) -> tuple[Tensor, Tracked]:
        tracked, previous = state
        w = self.mix(self.apply(w, tracked))
        gradient = self.gradient(w)
        return w, (self.mix(tracked) + (gradient - previous), gradient)

    def symmetric_limit(self, least: float) -> float:
        return 2.0 if least >= 0 else min(2.0, (1 - least**2) / -least)


class AugDGM(_Tracking):
    """`DIGing` with both w and z updated before they are mixed.

        w ← W(w − lr·z)
        z ← W(z + ∇_new − ∇_old)

    Assumes: a W whose rows and columns sum to 1, and no constraint. It is stable for lr·δ < 2, or (1 +
        1/λ)²/2 if λ < −⅓.
    Source: Xu, Zhu, Soh and Xie (2015), "Augmented distributed gradient methods for multi-agent optimization
        under uncoordinated constant stepsizes".
    """

    vectors_sent = 2

    def step(self, w: Tensor, state: Tracked) -> tuple[Tensor, Tracked]:
        tracked, previous = state
        w = self.mix(self.apply(w, tracked))
        gradient = self.gradient(w)
        return w, (self.mix(tracked + (gradient - previous)), gradient)

    def symmetric_limit(self, least: float) -> float:
        return 2.0 if least >= 0 else min(2.0, (1 + 1 / least) ** 2 / 2)
