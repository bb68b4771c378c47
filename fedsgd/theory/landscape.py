"""A smooth risk around its minimiser, and the path that small steps take towards it."""

import math
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.func import grad, vmap

from fedsgd.objective import Risk
from fedsgd.theory.forms import linear_form, sampled_bends
from fedsgd.theory.newton import Curvature
from fedsgd.theory.scheme import NoTheory

_ROW_OVERHEAD = 600  # What else is done with a row costs as much as this many more weights would.
_EIGEN_COST = 10  # Of an eigendecomposition, in units of weights³.
_AUTOGRAD_COST = 20  # Of a Hessian from autograd, against one from a design matrix.
_CHUNK = 2**20  # Rows × weights whose gradients are held at once.
_GROWTH = 0.4  # Each piece of the path is this much of all the earlier ones.


class Landscape:
    """`risk` near `optimum`, in float64. It spends about `work` multiplications on each matrix.

    Where all rows would cost more, it keeps a fixed random sample of them, which `kept` lists.
    """

    def __init__(self, risk: Risk, optimum: Tensor, work: float) -> None:
        self.whole, self.optimum, size = risk, optimum, len(optimum)
        too_large = NoTheory(f"a Hessian of {size:,} weights on {risk.rows:,} rows would take too long")
        if _EIGEN_COST * size**3 > work:
            raise too_large
        is_linear = linear_form(risk.on_rows(risk.spread_rows(8))) is not None
        affordable = int(work / (size * (size + _ROW_OVERHEAD) * (1 if is_linear else _AUTOGRAD_COST)))
        if affordable < min(risk.rows, 10 * size):
            raise too_large
        self.kept, self.risk = torch.arange(risk.rows), risk
        if affordable < risk.rows:
            self.kept = torch.randperm(risk.rows, generator=torch.Generator().manual_seed(0))[:affordable]
            self.risk = risk.within(self.kept)
        self.form = linear_form(self.risk)
        # A sample has a minimiser of its own. Tilting it by this moves that onto the true one.
        self._tilt = Curvature(self.risk, optimum).gradient
        self.hessian = self._hessian_at(optimum)
        self.curvatures, self.axes = torch.linalg.eigh(self.hessian)
        if not self.curvatures[0] > 1e-14 * self.curvatures[-1]:
            raise NoTheory("the risk is all but flat in some direction at its optimum")

    @cached_property
    def is_quadratic(self) -> bool:
        if self.form is None:
            return False
        bends = sampled_bends(self.risk)
        return torch.allclose(bends, bends[0], rtol=1e-12, atol=0)

    def _hessian_at(self, w: Tensor) -> Tensor:
        risk = self.risk
        if self.form is None:
            return Curvature(risk, w).matrix(at_once=max(1, _CHUNK // risk.rows))
        return self.form.hessian(partial(risk.loss_of, w), risk.output(w)) + risk.model.l2 * torch.eye(
            len(w)
        ).to(w)

    def excess(self, points: Tensor) -> Tensor:
        """J − J° at each row of `points`."""
        errors = points - self.optimum
        values = (errors @ self.hessian * errors).sum(1) / 2
        if not self.is_quadratic:
            least = self.risk(self.optimum).detach()
            far = values > 1e-9 * least.abs()  # Nearer, the difference of two risks is mostly rounding.
            if far.any():
                values[far] = self.risk.for_each(self.risk, points[far]) - least - errors[far] @ self._tilt
        return values

    def gradients(self, points: Tensor) -> Tensor:
        return torch.stack([Curvature(self.risk, w).gradient for w in points]) - self._tilt

    def row_gradients(self, w: Tensor, rows: Tensor) -> Tensor:
        """The gradient of each of these rows of the whole risk, at w or at its own row of w."""
        risk, model = self.whole, self.whole.model

        def loss(w: Tensor, features: Tensor, target: Tensor) -> Tensor:
            return model.at(w, lambda: model.loss(model.module(features[None]), target[None]))

        each = vmap(grad(loss), (0 if w.dim() > 1 else None, 0, 0), chunk_size=max(1, _CHUNK // w.shape[-1]))
        return each(w, risk.features[rows], risk.targets[rows]).detach().add_(w, alpha=model.l2)

    def agent_gradients(self, w: Tensor, owners: Tensor) -> Tensor:
        """Each agent's exact gradient, given the agent of every row."""
        shares, agents = self.whole.row_shares(), int(owners[-1]) + 1
        sums = w.new_zeros(agents, len(w))
        for rows in torch.arange(self.whole.rows).split(max(1, _CHUNK // len(w))):
            sums.index_add_(0, owners[rows], shares[rows, None] * self.row_gradients(w, rows))
        return sums / torch.bincount(owners, shares)[:, None]

    def descend(self, start: Tensor, lr: float, steps: Tensor) -> Tensor:
        """Where exact gradient descent is after each of the increasing `steps`, in rows.

        It follows the local quadratic model in closed form, over pieces of growing length.
        """
        points, w, done = start.new_empty(len(steps), len(start)), start, 0
        near = 0 if self.is_quadratic else 1e-3 * (start - self.optimum).norm()
        while not self.is_quadratic and (w - self.optimum).norm() > near:
            curvatures, axes = torch.linalg.eigh(self._hessian_at(w))
            rates = (lr * curvatures).clamp(min=1e-100)
            if rates[-1] >= 2:
                raise NoTheory("the first steps are too large to follow")
            length = max(1, math.ceil(_GROWTH * done), int(0.25 / max(rates[-1], lr * self.curvatures[-1])))
            due = (steps >= done) & (steps < done + length)
            counts = torch.cat([steps[due] - done, torch.tensor([length])])[:, None]
            covered = torch.where(
                rates < 0.5, -torch.expm1(counts * torch.log1p(-rates)), 1 - (1 - rates) ** counts
            )
            sums = covered / rates
            moved = w - lr * (sums * (self.gradients(w[None]) @ axes)) @ axes.T
            points[due], w, done = moved[:-1], moved[-1], done + length
            if done > steps[-1]:
                return points
        due = steps >= done
        left = (1 - lr * self.curvatures) ** (steps[due, None] - done)
        points[due] = self.optimum + (left * ((w - self.optimum) @ self.axes)) @ self.axes.T
        return points
