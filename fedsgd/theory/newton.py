"""Newton's method for a smooth convex function written in PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsgd.objective import over_rows

Function = Callable[[Tensor], Tensor]

_MAX_STEPS = 100


class OutOfBudget(Exception):
    """The solver has used up the Hessian-vector products that it was allowed."""


class Curvature:
    """A function's value, gradient and Hessian at one point."""

    def __init__(self, function: Function, w: Tensor) -> None:
        self.w = w.detach().requires_grad_()
        with torch.enable_grad():
            value = function(self.w)
            (self._gradient,) = torch.autograd.grad(value, self.w, create_graph=True)
        self.value, self.gradient = value.item(), self._gradient.detach()

    def times(self, vector: Tensor) -> Tensor:
        """The Hessian times a vector."""
        if not self._gradient.requires_grad:
            return torch.zeros_like(vector)
        (product,) = torch.autograd.grad(self._gradient, self.w, vector, retain_graph=True, allow_unused=True)
        return torch.zeros_like(vector) if product is None else product

    def matrix(self, at_once: int) -> Tensor:
        return torch.cat(
            [over_rows(self.times, rows) for rows in torch.eye(len(self.w)).to(self.w).split(at_once)]
        )

    def seen_by_gradient(self, gradient: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """The Hessian's eigenvalues and axes within the span of g, Hg, H²g, …, by Lanczos's method."""
        basis, products, following = gradient.new_empty(0, len(gradient)), [], gradient
        for _ in range(depth):
            length = following.norm()
            for _ in range(2):  # Once is not enough in floating point.
                following = following - basis @ following @ basis
            if not following.norm() > 1e-10 * length:
                break
            basis = torch.cat([basis, following[None] / following.norm()])
            products.append(following := self.times(basis[-1]))
        values, vectors = torch.linalg.eigh(basis @ torch.stack(products).T)
        return values, basis.T @ vectors

    def largest_eigenvalue(self) -> float:
        vector = torch.randn(self.w.shape, dtype=self.w.dtype, generator=torch.Generator().manual_seed(0))
        for _ in range(12):
            vector = self.times(vector / vector.norm().clamp(min=1e-30))
        return vector.norm().item()


def solve_semidefinite(matrix: Tensor, right: Tensor, *, definite: bool) -> Tensor:
    """An x with matrix·x = right, leaving out directions in which the matrix vanishes."""
    # Scaled to a unit diagonal, so that features in very different units do not look singular.
    scale = torch.where(matrix.diagonal() > 0, matrix.diagonal().rsqrt(), 0)
    matrix, right = scale[:, None] * matrix * scale, scale * right
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if definite and not failed:
        return scale * torch.cholesky_solve(right[:, None], factor)[:, 0]
    return scale * (torch.linalg.pinv(matrix, rtol=1e-14 * len(right) ** 0.5, hermitian=True) @ right)


@dataclass
class Newton:
    """Minimises `function`, with the matrix that `hessian` gives or else by conjugate gradients.

    Those make at most `budget` Hessian-vector products. `definite` promises a regular Hessian.
    """

    function: Function
    hessian: Callable[[Curvature], Tensor] | None
    definite: bool
    budget: int
    #: Whether steps must leave the sum of the weights as it is.
    keeps_sum: bool = False
    in_ball: bool = False

    def solve(self, point: Curvature, right: Tensor, tolerance: float) -> Tensor:
        """An x with Hx = right. Directions in which H vanishes are left out."""
        if self.hessian is None:
            return self._conjugate_gradients(point, right, tolerance)
        return solve_semidefinite(self.hessian(point), right, definite=self.definite)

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

    def _trials(self, w: Tensor, step: Tensor) -> Iterator[tuple[float, Tensor]]:
        for length in (0.5**halvings for halvings in range(60)):
            yield length, (moved := w + length * step)
            if self.in_ball and (square := w @ w + 2 * length * w @ step) > 0:
                # A straight step along the ball's edge leaves it at once, so bend it to follow the edge.
                yield length, moved * (square / (moved @ moved)).sqrt()

    def minimise(self, w: Tensor, accuracy: float) -> tuple[Tensor, Tensor]:
        """A point whose value is within about `accuracy` of the least, and the last step taken."""
        for _ in range(_MAX_STEPS):
            point = Curvature(self.function, w)
            # Along a fixed sum, a common part of the gradient is idle, and would only cost precision.
            gradient = point.gradient - (w @ point.gradient / w.sum() if self.keeps_sum else 0)
            step = -self.solve(point, gradient, 1e-8 if self.keeps_sum else 1e-4)
            if self.keeps_sum:
                lift = self.solve(point, torch.ones_like(w), 1e-8)
                step = step - lift * step.sum() / lift.sum()
            gain = -(gradient @ step).item()
            # So small a gain is lost in the rounding of the value, so trust the quadratic model.
            slack = 1e-14 * abs(point.value)
            for length, moved in self._trials(w, step):
                if self.function(moved).item() <= point.value - 0.1 * length * gain + slack:
                    break
            else:
                return w, torch.zeros_like(w)
            w = moved
            if gain <= accuracy:
                return w, step
        raise OutOfBudget
