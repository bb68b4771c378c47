"""Newton's method for a smooth convex function written in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]

_MAX_STEPS = 100


class OutOfBudget(Exception):
    """The solver has used up the Hessian-vector products that it was allowed."""


class Curvature:
    """A function's value, gradient and Hessian at one point."""

    def __init__(self, function: Function, w: Tensor) -> None:
        self._w = w.detach().requires_grad_()
        with torch.enable_grad():
            value = function(self._w)
            (self._gradient,) = torch.autograd.grad(value, self._w, create_graph=True)
        self.value, self.gradient = value.item(), self._gradient.detach()

    def times(self, vectors: Tensor) -> Tensor:
        """The Hessian times a vector, or times each row of a matrix."""
        if not self._gradient.requires_grad:
            return torch.zeros_like(vectors)
        (product,) = torch.autograd.grad(
            self._gradient,
            self._w,
            vectors,
            retain_graph=True,
            is_grads_batched=vectors.dim() > 1,
            allow_unused=True,
        )
        return torch.zeros_like(vectors) if product is None else product

    def largest_eigenvalue(self) -> float:
        vector = torch.randn(self._w.shape, dtype=self._w.dtype, generator=torch.Generator().manual_seed(0))
        for _ in range(12):
            vector = self.times(vector / vector.norm().clamp(min=1e-30))
        return vector.norm().item()


@dataclass
class Newton:
    """Solves with the Hessian either as a matrix, or by conjugate gradients.

    `hessian(function, w)` gives the matrix; without it, no more than `budget` products are made.
    """

    hessian: Callable[[Curvature, Tensor], Tensor] | None
    budget: int

    def solve(self, point: Curvature, w: Tensor, right: Tensor, tolerance: float) -> Tensor:
        """An x with Hx = right. Directions in which H vanishes are left out."""
        if self.hessian is None:
            return self._conjugate_gradients(point, right, tolerance)
        matrix = self.hessian(point, w)
        # Scaled to a unit diagonal, so that features in very different units do not look singular.
        scale = torch.where(matrix.diagonal() > 0, matrix.diagonal().rsqrt(), 0)
        inverse = torch.linalg.pinv(
            scale[:, None] * matrix * scale, rtol=1e-14 * len(w) ** 0.5, hermitian=True
        )
        return scale * (inverse @ (scale * right))

    def _conjugate_gradients(self, point: Curvature, right: Tensor, tolerance: float) -> Tensor:
        x, residual, direction = torch.zeros_like(right), right, right
        while residual.norm() > tolerance * right.norm():
            self.budget -= 1
            if self.budget < 0:
                raise OutOfBudget
            product = point.times(direction)
            if (bend := direction @ product) <= 0:
                break
            length = residual @ residual / bend
            x, following = x + length * direction, residual - length * product
            direction, residual = (
                following + following @ following / (residual @ residual) * direction,
                following,
            )
        return x

    def minimise(self, function: Function, w: Tensor, accuracy: float) -> tuple[Tensor, Tensor]:
        """A point whose value is within about `accuracy` of the least, and the last step taken."""
        for _ in range(_MAX_STEPS):
            point = Curvature(function, w)
            step = -self.solve(point, w, point.gradient, 1e-4)
            gain = -(point.gradient @ step).item()
            # So small a gain is lost in the rounding of the value, so trust the quadratic model.
            slack = 1e-14 * abs(point.value)
            length = 1.0
            while not function(w + length * step).item() <= point.value - 0.1 * length * gain + slack:
                length /= 2
                if length < 1e-18:
                    return w, torch.zeros_like(w)
            w = w + length * step
            if gain <= accuracy:
                return w, step
        raise OutOfBudget
