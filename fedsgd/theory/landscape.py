"""A smooth risk around its minimiser."""

from functools import cached_property, partial

import torch
from torch import Tensor
from torch.func import grad, vmap

from fedsgd.objective import Risk
from fedsgd.theory.forms import LinearForm, linear_form, sampled_bends
from fedsgd.theory.newton import Curvature
from fedsgd.theory.scheme import NoTheory

_ROW_COST, _ENTRY_COST = 10**5, 1000  # Of all else that is done with a row, and with each of its weights.
_EIGEN_COST = 10  # Of an eigendecomposition, in units of weights³.
_PASS_COST = 100  # Of one row's gradient, for each weight.
_AUTOGRAD_COST = 20  # Of a Hessian from autograd, against one from a design matrix.
_CHUNK = 2**20  # Rows × weights whose gradients are held at once.


def require_affordable(size: int, work: float) -> None:
    if _EIGEN_COST * size**3 > work:
        raise NoTheory(f"a Hessian of {size:,} weights would take too long")


def thinned(risk: Risk, importance: Tensor, rows: int) -> tuple[Tensor, Tensor, Risk]:
    """A fixed random choice of about this many rows, likelier to hold the important ones.

    It gives their numbers, the factors by which their weights make up for the others, and their risk.
    """
    if rows >= risk.rows:
        return torch.arange(risk.rows), torch.ones_like(importance), risk
    chances = (rows * importance / importance.sum()).clamp(max=1)
    draws = torch.rand(risk.rows, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    kept = (draws < chances).nonzero()[:, 0]
    shares = risk.row_shares()[kept] / chances[kept]
    return (
        kept,
        1 / chances[kept],
        Risk(risk.model, risk.features[kept], risk.targets[kept], shares / shares.sum()),
    )


def hessian_at(risk: Risk, form: LinearForm | None, w: Tensor) -> Tensor:
    if form is None:
        return Curvature(risk, w).matrix(at_once=max(1, _CHUNK // risk.rows))
    penalty = risk.model.l2 * torch.eye(len(w), dtype=w.dtype)
    return form.hessian(partial(risk.loss_of, w), risk.output(w)) + penalty


class Landscape:
    """`risk` near `optimum`, in float64. It spends about `work` multiplications on each matrix.

    Where all rows would cost more, it keeps a fixed random sample of them, which `kept` lists and
    whose weights grow by `boosts`.
    """

    def __init__(self, risk: Risk, optimum: Tensor, work: float) -> None:
        self.whole, self.optimum, size = risk, optimum, len(optimum)
        require_affordable(size, work)
        is_linear = linear_form(risk.on_rows(risk.spread_rows(8))) is not None
        affordable = int(
            work / (_ROW_COST + size * (size + _ENTRY_COST) * (1 if is_linear else _AUTOGRAD_COST))
        )
        if affordable < min(risk.rows, 10 * size) or risk.rows * size > work / _PASS_COST:
            raise NoTheory(f"a Hessian of {size:,} weights on {risk.rows:,} rows would take too long")
        importance = self._importance() if affordable < risk.rows else risk.row_shares()
        self.kept, self.boosts, self.risk = thinned(risk, importance, affordable)
        self.form = linear_form(self.risk)
        # A sample has a minimiser of its own. Tilting it by this moves that onto the true one.
        self.tilt = Curvature(self.risk, optimum).gradient
        self.hessian = hessian_at(self.risk, self.form, optimum)
        self.curvatures, self.axes = torch.linalg.eigh(self.hessian)
        if not self.curvatures[0] > 1e-14 * self.curvatures[-1]:
            raise NoTheory("the risk is all but flat in some direction at its optimum")

    def _importance(self) -> Tensor:
        """A few outliers can carry most of the noise or the curvature, and a sample must not miss them."""
        risk, shares = self.whole, self.whole.row_shares()
        chunks = torch.arange(risk.rows).split(max(1, _CHUNK // len(self.optimum)))
        slopes = torch.cat([self.row_gradients(self.optimum, rows).square().sum(1) for rows in chunks])
        lengths = risk.features.reshape(risk.rows, -1).norm(dim=1).square()
        return shares * sum(
            (x / (shares @ x).clamp(min=1e-300) for x in (slopes, lengths)), torch.ones_like(shares)
        )

    @cached_property
    def is_quadratic(self) -> bool:
        if self.form is None:
            return False
        bends = sampled_bends(self.whole)
        return torch.allclose(bends, bends[0], rtol=1e-12, atol=0)

    def excess(self, points: Tensor) -> Tensor:
        """J − J° at each row of `points`."""
        errors = points - self.optimum
        values = (errors @ self.hessian * errors).sum(1) / 2
        if not self.is_quadratic:
            least = self.risk(self.optimum).detach()
            far = values > 1e-9 * least.abs()  # Nearer, the difference of two risks is mostly rounding.
            if far.any():
                values[far] = self.risk.for_each(self.risk, points[far]) - least - errors[far] @ self.tilt
        return values

    def gradients(self, points: Tensor) -> Tensor:
        return torch.stack([Curvature(self.risk, w).gradient for w in points]) - self.tilt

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
