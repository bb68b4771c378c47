"""The path of exact gradient descent, found without taking every step."""

import math

import torch
from torch import Tensor

from fedsgd.objective import Risk
from fedsgd.theory.forms import linear_form
from fedsgd.theory.landscape import Landscape, hessian_at, thinned
from fedsgd.theory.newton import Curvature
from fedsgd.theory.scheme import NoTheory

_GROWTH = 0.4  # Each piece of the path is this much of all the earlier ones.
_MOST_PIECES = 60
_MATRIX_UP_TO = 200  # Weights. With more, a few Hessian-vector products stand in for the Hessian.
_DEPTH = 10
_SHARE = 1 / 16  # Of the budget for one Hessian, which each piece may spend.
_ROW_COST = 20_000


def _covered(rates: Tensor, counts: Tensor) -> Tensor:
    """1 − (1 − rate)^count, accurate for tiny rates too."""
    return torch.where(rates < 0.5, -torch.expm1(counts * torch.log1p(-rates)), 1 - (1 - rates) ** counts)


def _fewer_rows(landscape: Landscape, rows: int, error: Tensor) -> Risk:
    """A sample can miss a rare feature, and then the error along it would never fall."""
    *_, risk = thinned(landscape.risk, landscape.risk.row_shares(), rows)
    pull = Curvature(risk, landscape.optimum).times(error) @ landscape.axes / landscape.curvatures
    if (pull - error @ landscape.axes).norm() > 0.3 * error.norm():
        raise NoTheory("following it would take all rows, and too long")
    return risk


def descend(landscape: Landscape, start: Tensor, lr: float, steps: Tensor, work: float) -> Tensor:
    """Where gradient descent is after each of the increasing `steps`, in rows.

    Over pieces of growing length, it follows the local quadratic model in closed form.
    """
    optimum, size = landscape.optimum, len(start)
    points, w, done = start.new_empty(len(steps), size), start, 0
    if not landscape.is_quadratic:
        rows = int(_SHARE * work / (_ROW_COST + size * min(size, _MATRIX_UP_TO)))
        risk = _fewer_rows(landscape, max(rows, 10 * size), start - optimum)
        tilt, form = Curvature(risk, optimum).gradient, linear_form(risk) if size <= _MATRIX_UP_TO else None
        steepest = lr * landscape.curvatures[-1].item()
        for piece in range(_MOST_PIECES + 1):
            if done > steps[-1] or (w - optimum).norm() <= 1e-3 * (start - optimum).norm():
                break
            point = Curvature(risk, w)
            gradient = point.gradient - tilt
            curvatures, axes = (
                torch.linalg.eigh(hessian_at(risk, form, w))
                if form
                else point.seen_by_gradient(gradient, _DEPTH)
            )
            rates = (lr * curvatures).clamp(min=1e-100)
            if rates[-1] >= 2:
                raise NoTheory("the first steps are too large to follow")
            if piece == _MOST_PIECES:
                raise NoTheory("the way to the optimum is too long to follow")
            fastest = max(rates[-1].item(), steepest)
            length = max(1, math.ceil(_GROWTH * done), int(0.25 / fastest))
            # A polynomial of degree d can stand in for about d² steps at the stability limit.
            length = length if form else min(length, int(_DEPTH**2 / 2 / fastest))
            due = (steps >= done) & (steps < done + length)
            counts = torch.cat([steps[due] - done, torch.tensor([length])])[:, None]
            moved = w - lr * (_covered(rates, counts) / rates * (gradient @ axes)) @ axes.T
            points[due], w, done = moved[:-1], moved[-1], done + length
    due = steps >= done
    left = (1 - lr * landscape.curvatures) ** (steps[due, None] - done)
    points[due] = optimum + (left * ((w - optimum) @ landscape.axes)) @ landscape.axes.T
    return points
