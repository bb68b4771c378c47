"""The reference optimum that excess risk and MSD are measured against.

It works from the model's own PyTorch code, so a user's convex model gets one too. Smooth risks
are solved by Newton's method. Kinks and constraints get logarithmic barriers, which are then
sharpened until they no longer matter. Whatever cannot be verified is reported as unknown.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedsgd.objective import Risk
from fedsgd.optim import Ball, Constraint, Simplex
from fedsgd.theory.forms import linear_form, probes
from fedsgd.theory.newton import Curvature, Newton, OutOfBudget

MATRIX_UP_TO = 1000  # Weights. Past this the Hessian is never formed, which a loss with kinks needs.
_PROBED_WEIGHTS = 2**23  # In all the points at which convexity is tested.
_MATRIX_WORK = 2e10  # Rows × weights², for a Hessian from a design matrix.
_AUTOGRAD_PENALTY = 100  # How much dearer one from autograd is.
_PRODUCT_WORK = 2e10  # Rows × weights × Hessian-vector products, in one solve.
_FEWEST_PRODUCTS = 10  # With fewer, it is not worth a start.


@dataclass(frozen=True)
class Optimum:
    """The least risk and its minimiser. Where either is None, `reason` says why.

    `point` has the least risk, to the solver's accuracy, even where it is not the only such point.
    """

    risk: float | None = None
    weights: Tensor | None = None
    reason: str = ""
    point: Tensor | None = None


@torch.no_grad()
def looks_convex(risk: Risk) -> bool:
    """Whether single rows' losses lie below their chords. Any neural network fails this at once."""
    points, rows = probes(risk, min(48, max(12, _PROBED_WEIGHTS // risk.model.size))), risk.spread_rows(8)
    halfway = (points[1:] + points[:-1]).div_(2)
    for row in rows:
        single = risk.on_rows(row[None])
        ends = single.for_each(single.mean_loss, points)
        middles = single.for_each(single.mean_loss, halfway)
        chords = (ends[1:] + ends[:-1]) / 2
        if not (middles <= chords + 100 * torch.finfo(ends.dtype).eps * (1 + chords.abs())).all():
            return False
    return True


@torch.no_grad()
def has_pieces(risk: Risk) -> bool:
    """Whether the model's `pieces` describe the loss in use, which a subclass may have replaced."""
    pieces = getattr(risk.model.module, "pieces", None)

    def agrees(w: Tensor) -> bool:
        from_pieces = torch.maximum(*pieces(risk.output(w), risk.targets))  # type: ignore[misc]
        return bool(torch.isclose(risk.mean(from_pieces), risk.mean_loss(w), rtol=1e-10))

    return pieces is not None and all(map(agrees, probes(risk, 4)))


def _soft_maximum(first: Tensor, second: Tensor, width: float) -> Tensor:
    """min over t of t − width·ln((t − first)(t − second)), up to a constant."""
    height = width + (width**2 + (first - second).square() / 4).sqrt()
    return (first + second) / 2 + height - width * (height / width).log()


class _Solver:
    def __init__(self, risk: Risk) -> None:
        self.risk, self.size = risk, risk.model.size
        self.kinked = has_pieces(risk)
        # A small Newton step shows that the least is near only if it gains less than one barrier's share.
        self._barriers = max(100, risk.rows if self.kinked else 0)
        self.start = torch.zeros(self.size, dtype=torch.float64)
        self.scale = max(abs(risk(self.start).item()), 1e-300)
        work = risk.rows * self.size**2 if self.size <= MATRIX_UP_TO else math.inf
        # A dense product for one model waits on memory, so sparse work counts for less beside it. Without
        # a penalty, wide data seldom has a minimum, and the larger budget would be spent in vain.
        row_work = risk.row_work(self.size)
        self._row_work = row_work / 3 if row_work < self.size and risk.model.l2 else row_work
        self.form = linear_form(risk) if work <= _MATRIX_WORK else None
        self.forms_matrix = self.form is not None or work * _AUTOGRAD_PENALTY <= _MATRIX_WORK

    def _newton(
        self, constraint: Constraint | None = None, width: float = 0.0, edge_width: float = 0.0
    ) -> Newton:
        """For the risk with barriers of these widths on its kinks and on the constraint."""
        risk = self.risk

        def of_output(w: Tensor, output: Tensor) -> Tensor:
            if not self.kinked:
                return risk.loss_of(w, output)
            first, second = risk.model.module.pieces(output, risk.targets)  # type: ignore[operator]
            return risk.mean(_soft_maximum(first, second, width))

        def of_weights(w: Tensor) -> Tensor:
            return risk.penalty(w) + (edge_width * constraint.barrier(w) if constraint else 0)

        def hessian(point: Curvature) -> Tensor:
            if self.form is None:
                return point.matrix(at_once=max(1, 2**20 // risk.rows))
            w = point.w.detach()
            of_rows = self.form.hessian(partial(of_output, w), risk.output(w))
            return of_rows + Curvature(of_weights, w).matrix(self.size)

        return Newton(
            lambda w: (of_output(w, risk.output(w)) if self.kinked else risk.mean_loss(w)) + of_weights(w),
            hessian if self.forms_matrix else None,
            in_ball=isinstance(constraint, Ball),
            keeps_sum=isinstance(constraint, Simplex),
            definite=bool(risk.model.l2 or constraint),
            budget=min(20_000, int(_PRODUCT_WORK / (risk.rows * self._row_work * (10 if width else 1)))),
        )

    def _widths(self, constraint: Constraint | None) -> list[tuple[float, float]]:
        """Those of the kinks' barriers and of the constraint's, in the order in which they are sharpened.

        A kink's barrier has only its row's weight, so the constraint's first comes down to that. A far
        stronger one would keep dragging w across kinks that are already sharp.
        """
        lead = round(math.log10(self._barriers / 10)) if constraint and self.kinked else 0
        exponents = [(max(1, turn - lead), min(12, turn)) for turn in range(1, 13 + lead)]
        return [(self.scale * 10.0**-kinks, self.scale * 10.0**-edge) for kinks, edge in exponents]

    def _with_barriers(self, constraint: Constraint | None) -> tuple[Tensor, str]:
        if self.kinked and not self.forms_matrix:
            raise OutOfBudget
        w = previous = self.start + (constraint.centre(self.size) if constraint else 0)
        for width, edge_width in self._widths(constraint):
            newton = self._newton(constraint, width, edge_width)
            accuracy = max(min(width / self._barriers, edge_width / 100), 1e-14 * self.scale)
            # The minimiser moves about in proportion to the width, which predicts the next one.
            guess = w + (w - previous) / 10
            previous, (w, _) = (
                w,
                newton.minimise(guess if newton.function(guess) < newton.function(w) else w, accuracy),
            )
        # A ball is strictly convex, so where the risk presses against it there is one minimiser.
        presses = isinstance(constraint, Ball) and width / constraint.slack(w).item() > 1e-7 * self.scale
        return w, "" if self.risk.model.l2 or presses else "the least risk may be reached by many weights"

    def _smooth(self) -> tuple[Tensor, str]:
        if (newton := self._newton()).budget < _FEWEST_PRODUCTS and not self.forms_matrix:
            raise OutOfBudget
        initial = Curvature(self.risk, self.start).gradient.norm()
        w, last_step = newton.minimise(self.start, accuracy=1e-16 * self.scale)
        point = Curvature(self.risk, w)
        if point.gradient.norm() > 1e-7 * initial + 1e-13 * self.scale:
            raise OutOfBudget
        if self.risk.model.l2:
            return w, ""
        if last_step.norm() > 1e-3 * w.norm() + 1e-9:
            return w, "the risk falls for ever as the weights grow, as it does when classes can be separated"
        direction = probes(self.risk, 1)[0]
        is_flat = (
            newton.solve(point, point.times(direction), 1e-11) - direction
        ).norm() > 1e-4 * direction.norm()
        return w, "many weights give the same least risk" if is_flat else ""

    def solve(self, constraint: Constraint | None) -> Optimum:
        w, reason = self._with_barriers(constraint) if self.kinked else self._smooth()
        is_outside = constraint and (isinstance(constraint, Simplex) or not (constraint.slack(w) > 0).all())
        if is_outside and not self.kinked:
            w, doubt = self._with_barriers(constraint)
            reason = reason and doubt
        hint = "; a positive model.l2 gives one minimiser" if reason else ""
        return Optimum(self.risk(w).item(), None if reason else w, reason + hint, w)


def solve(risk: Risk, constraint: Constraint | None = None, is_convex: bool | None = None) -> Optimum:
    """Minimise the risk, within the constraint if there is one, in float64. `is_convex` saves a test."""
    if not (looks_convex(risk) if is_convex is None else is_convex):
        return Optimum(reason="the model's loss is not convex in its weights")
    try:
        return _Solver(risk.in_float64()).solve(constraint)
    except OutOfBudget:
        return Optimum(
            reason="the solver could not confirm a minimum: the problem is too large, or its loss has kinks"
        )
    except RuntimeError as error:
        return Optimum(reason=f"the model cannot be differentiated twice in float64 ({error!s:.100})")
