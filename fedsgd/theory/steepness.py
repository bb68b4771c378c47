"""G: how large a sample's gradient can be on a domain."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedsgd.data import Rows
from fedsgd.objective import Risk
from fedsgd.optim.mirrors import Mirror
from fedsgd.parts import is_current
from fedsgd.sparse import row_by_row
from fedsgd.theory.constants import stated
from fedsgd.theory.forms import linear_form
from fedsgd.theory.newton import Curvature
from fedsgd.theory.problem import Problem


class Steepness(NamedTuple):
    """A bound in the mirror's dual norm. Where there is none, `doubt` says why, and this is typical."""

    value: float
    doubt: str = ""


def _slopes(risk: Risk, w: Tensor, outputs: Tensor) -> Tensor:
    unweighted = Risk(risk.model, risk.features, risk.targets)
    return (
        risk.rows * Curvature(lambda output: unweighted.loss_of(w, output), outputs).gradient.flatten().abs()
    )


@torch.no_grad()
def _row_limits(risk: Risk, mirror: Mirror) -> Tensor | None:
    module, domain, zero = risk.model.module, mirror.domain, torch.zeros(risk.model.size, dtype=torch.float64)
    if risk.model.has_own_loss and is_current(module, "gradient_limits", after=("loss", "forward")):
        return mirror.dual_norm(module.gradient_limits(risk.features, risk.targets))  # type: ignore[operator]
    if domain is None or (form := linear_form(risk)) is None:
        return None
    if len(form.places) > 1:
        slope = stated(risk, "max_slope")
        # No dual norm in use exceeds the Euclidean one, but for the mirror's own scale.
        return (
            None
            if slope is None
            else slope * form.design.norm(dim=1) * mirror.dual_norm(torch.eye(1).double())
        )
    # A convex loss is steepest at one end of the range that the row's output has on the domain.
    origin = risk.output(zero)
    above = row_by_row(domain.highest, form.design).view(origin.shape)
    below = row_by_row(lambda rows: domain.highest(-1 * rows), form.design).view(origin.shape)
    ends = origin + above, origin - below
    return torch.maximum(*(_slopes(risk, zero, end) for end in ends)) * row_by_row(
        mirror.dual_norm, form.design
    )


def steepness(problem: Problem, mirror: Mirror) -> Steepness:
    """For a convex loss, on the mirror's bounded domain."""
    risk, size = problem.risk_on(problem.rows).in_float64(), problem.model.size
    if (limits := _row_limits(risk, mirror)) is None:
        start = problem.start.double()
        rows = (Curvature(risk.on_rows(row[None]), start).gradient for row in risk.spread_rows(48))
        typical = torch.cat([mirror.dual_norm(row[None]) for row in rows]).square().mean().sqrt().item()
        return Steepness(typical, "no limit on this model's gradients is known")
    assert mirror.domain
    farthest = mirror.domain.reach(size) + abs(mirror.domain.centre(size)) * size**0.5
    penalty = risk.model.l2 * farthest * mirror.dual_norm(torch.eye(1).double()).item()
    if isinstance(problem.source, Rows) or (problem.process and problem.process.is_bounded):
        return Steepness(limits.max().item() + penalty)
    return Steepness(risk.mean(limits.square()).sqrt().item() + penalty, "the samples have no largest size")
