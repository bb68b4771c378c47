"""The reference optimum that excess risk and MSD are measured against.

It works from the model's own PyTorch code, so a user's convex model gets one too. Smooth risks
are solved by Newton's method. Kinks and constraints get logarithmic barriers, which are then
sharpened until they no longer matter. Whatever cannot be verified is reported as unknown.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedsgd.objective import Risk
from fedsgd.optim import Constraint
from fedsgd.theory.newton import Curvature, Function, Newton, OutOfBudget

MATRIX_UP_TO = 1000  # Weights, for problems with kinks or active constraints.
_SMOOTH_MATRIX_WORK = 1e9  # Rows × weights², up to which a Hessian beats conjugate gradients.
_BARRIER_MATRIX_WORK = 2e10
_PRODUCT_WORK = 2e10  # Rows × weights × Hessian-vector products, in one solve.


@dataclass(frozen=True)
class Optimum:
    """The least risk and its minimiser. Where either is None, `reason` says why."""

    risk: float | None = None
    weights: Tensor | None = None
    reason: str = ""


def probes(risk: Risk, count: int) -> Tensor:
    """Fixed random weights at several scales, at which the risk's form can be tested."""
    noise = torch.randn(
        count, risk.model.size, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    typical = risk.features[risk.spread_rows(64)].double().square().mean().sqrt().clamp(min=1e-30)
    return (noise * torch.logspace(-1, 2, count)[:, None] / (typical * risk.model.size**0.5)).to(
        risk.model.dtype
    )


@torch.no_grad()
def looks_convex(risk: Risk) -> bool:
    """Whether single rows' losses lie below their chords. Any neural network fails this at once."""
    points, rows = probes(risk, 48), risk.spread_rows(8)
    for row in rows:
        single = risk.on_rows(row[None])
        ends = single.for_each(single.mean_loss, points)
        middles = single.for_each(single.mean_loss, (points[1:] + points[:-1]) / 2)
        chords = (ends[1:] + ends[:-1]) / 2
        if not (middles <= chords + 100 * torch.finfo(ends.dtype).eps * (1 + chords.abs())).all():
            return False
    return True


@torch.no_grad()
def _has_pieces(risk: Risk) -> bool:
    """Whether the model's `pieces` describe the loss in use, which a subclass may have replaced."""
    pieces, sample = getattr(risk.model.module, "pieces", None), risk.on_rows(risk.spread_rows(64))
    return pieces is not None and all(
        torch.isclose(
            sample.mean(w, lambda *batch: torch.maximum(*pieces(*batch))), sample.mean_loss(w), rtol=1e-10
        )
        for w in probes(risk, 4)
    )


def _soft_maximum(first: Tensor, second: Tensor, width: float) -> Tensor:
    """min over t of t − width·ln((t − first)(t − second)), up to a constant."""
    height = width + (width**2 + (first - second).square() / 4).sqrt()
    return (first + second) / 2 + height - width * (height / width).log()


class _Solver:
    def __init__(self, risk: Risk) -> None:
        self.risk, self.size = risk, risk.model.size
        self.kinked = _has_pieces(risk)
        self.start = torch.zeros(self.size, dtype=torch.float64)
        self.scale = max(abs(risk(self.start).item()), 1e-300)

    def _hessian(self, point: Curvature, w: Tensor) -> Tensor:
        rows = torch.eye(self.size, dtype=w.dtype).split(max(1, 2**20 // self.risk.rows))
        return torch.cat([point.times(chunk) for chunk in rows])

    def _newton(self, matrix_work: float) -> Newton:
        work = self.risk.rows * self.size
        as_matrix = work * self.size <= matrix_work and self.size <= MATRIX_UP_TO
        return Newton(self._hessian if as_matrix else None, budget=min(20_000, int(_PRODUCT_WORK / work)))

    def _with_barriers(self, constraint: Constraint | None, width: float, w: Tensor) -> Tensor:
        risk = self.risk
        if self.kinked:
            pieces = risk.model.module.pieces
            value = risk.mean(w, lambda *batch: _soft_maximum(*pieces(*batch), width)) + risk.penalty(w)  # type: ignore[operator, call-arg]
        else:
            value = risk(w)
        return value - width * constraint.slack(w).log().mean() if constraint else value

    def _follow_barriers(self, constraint: Constraint | None) -> tuple[Tensor, Function]:
        newton = self._newton(_BARRIER_MATRIX_WORK)
        if newton.hessian is None:
            raise OutOfBudget
        w = self.start + (constraint.centre() if constraint else 0)
        for exponent in range(1, 13):
            width = self.scale * 10.0**-exponent
            function = partial(self._with_barriers, constraint, width)
            w, _ = newton.minimise(function, w, accuracy=width / 100)
        return w, function

    def _is_flat_somewhere(self, newton: Newton, w: Tensor) -> bool:
        point, direction = Curvature(self.risk, w), probes(self.risk, 1)[0]
        recovered = newton.solve(point, w, point.times(direction), 1e-11)
        return bool((recovered - direction).norm() > 1e-4 * direction.norm())

    def unconstrained(self) -> tuple[Tensor, str]:
        """A minimiser, and the reason if it is not the only one."""
        if self.kinked:
            reason = "" if self.risk.model.l2 else "a loss with kinks and no penalty may have many minimisers"
            return self._follow_barriers(None)[0], reason
        newton = self._newton(_SMOOTH_MATRIX_WORK)
        initial = Curvature(self.risk, self.start).gradient.norm()
        w, last_step = newton.minimise(self.risk, self.start, accuracy=1e-16 * self.scale)
        if Curvature(self.risk, w).gradient.norm() > 1e-7 * initial + 1e-13 * self.scale:
            raise OutOfBudget
        if self.risk.model.l2:
            return w, ""
        if last_step.norm() > 1e-3 * w.norm() + 1e-9:
            return w, "the risk falls for ever as the weights grow, as it does when classes can be separated"
        return w, "many weights give the same least risk" if self._is_flat_somewhere(newton, w) else ""

    def solve(self, constraint: Constraint | None) -> Optimum:
        w, reason = self.unconstrained()
        if constraint and not (constraint.slack(w) > 0).all():
            free_risk = self.risk(w).item()
            w, _ = self._follow_barriers(constraint)
            # A ball is strictly convex, so where it raises the least risk it leaves one minimiser.
            if len(constraint.slack(w)) == 1 and self.risk(w).item() > free_risk + 1e-9 * self.scale:
                reason = ""
            elif reason:
                reason = "the minimiser within the constraint may not be unique"
        hint = "; a positive model.l2 gives one minimiser" if reason else ""
        return Optimum(self.risk(w).item(), None if reason else w, reason + hint)


def solve(risk: Risk, constraint: Constraint | None = None) -> Optimum:
    """Minimise the risk, within the constraint if there is one, in float64."""
    if not looks_convex(risk):
        return Optimum(reason="the model's loss is not convex in its weights")
    try:
        exact = Risk(risk.model.for_evaluation(torch.float64), risk.features, risk.targets, risk.weights)
        return _Solver(exact).solve(constraint)
    except OutOfBudget:
        return Optimum(
            reason="the solver could not confirm a minimum: the problem is too large, or its loss has kinks"
        )
    except RuntimeError as error:
        return Optimum(reason=f"the model cannot be differentiated twice in float64 ({str(error):.100})")
