"""The network methods in one linear form: s ← A·s − lr·B·ĝ(Q·s), with a row of s for each agent.

The first K rows of s are the models. Any others are corrections, which start at zero.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

Method = Literal["dgd", "cta", "atc", "multitask", "extra", "exact_diffusion", "diging", "next", "aug_dgm"]


class Form(NamedTuple):
    """A, B and Q."""

    carried: np.ndarray
    pushed: np.ndarray
    queried: np.ndarray


@dataclass(frozen=True, eq=False)
class Recursion:
    """A method with its combination `matrix`, whose Perron vector is `law`. It scales ĝ_k by `scales[k]`.

    For multitask diffusion, η·L is `strength`·(I − W).
    """

    method: Method
    matrix: sparse.csr_array
    law: np.ndarray
    scales: np.ndarray
    strength: float = 0.0

    @property
    def rows(self) -> int:
        """Of s."""
        return len(self.law) * (1 if self.method in ("dgd", "cta", "atc", "multitask") else 2)

    def form(self, lr: float, is_first: bool = False) -> Form:
        """Of any step, or of the first. Tracking's correction is lr·(∇ − z), as it is before z's mixing."""
        w, one = self.matrix.toarray(), np.eye(len(self.law))
        if self.rows == len(w):
            w = one - lr * self.strength * (one - w) if self.method == "multitask" else w
            return Form(w, one if self.method in ("dgd", "cta") else w, w if self.method == "cta" else one)
        half, zero = (w - one) / 2, 0 * one
        # The models from themselves, the correction and the gradient, and then the correction from the same.
        blocks = {
            "extra": [[w, one, one], [half, one, zero]],
            "exact_diffusion": [[one + half] * 3, [half, one + half, half]],
            "diging": [[w, one, one], [zero, w, w - one]],
            "next": [[w, w, w], [zero, w, w - one]],
            "aug_dgm": [[w, w, w], [zero] * 3] if is_first else [[w, w @ w, w @ w], [zero, w, w - one]],
        }[self.method]
        # The corrections sum to zero. Saying so removes a mode that is never excited, and never decays.
        both = np.block([blocks[0], [block - block.mean(0) for block in blocks[1]]])
        return Form(both[:, : self.rows], both[:, self.rows :], np.hstack([one, zero]))
