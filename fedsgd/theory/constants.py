"""The constants of a linear model's risk on given rows, valid at every w."""

import math

import torch
from torch import Tensor

from fedsgd.objective import Risk
from fedsgd.parts import is_current
from fedsgd.theory.bounds import Constants, GradientNoise
from fedsgd.theory.forms import LinearForm, sampled_bends
from fedsgd.theory.newton import Curvature
from fedsgd.theory.scheme import NoTheory


def least_squares_noise(growth: float, slope: float, at_optimum: float) -> GradientNoise:
    """Constants for a variance of at most growth·‖e‖² + 2·slope·‖e‖ + at_optimum.

    The middle term vanishes where the residuals are independent of the features. Otherwise it is
    shared between the other two, which then grow by the same factor, of at most 2.
    """
    growth, at_optimum = max(0.0, float(growth)), max(0.0, float(at_optimum))
    factor = 1 + min(1.0, slope / math.sqrt(growth * at_optimum)) if growth * at_optimum else 1.0
    return GradientNoise(beta2=factor * growth, sigma2=factor * at_optimum)


def bend_range(risk: Risk) -> tuple[float, float]:
    """The least and the greatest curvature of a row's loss in the model's outputs."""
    # Far out, where a loss is straight, autograd may give ∞/∞ for its curvature.
    seen = torch.linalg.eigvalsh(sampled_bends(risk).nan_to_num(nan=0.0))
    least, greatest = seen.min().item(), seen.max().item()
    if least >= greatest * (1 - 1e-12) > 0:
        return greatest, greatest
    limit = stated(risk, "max_curvature")
    if limit is None:
        raise NoTheory(f"{type(risk.model.module).__name__} states no max_curvature of its loss")
    if least < -1e-12 or greatest > limit * (1 + 1e-12):
        raise NoTheory(f"the loss's curvature is not between 0 and its stated max_curvature, {limit:g}")
    return 0.0, limit


def stated(risk: Risk, name: str) -> float | None:
    """A limit that the model states. One that it inherits from above a newer loss does not count."""
    model = risk.model
    holds = model.has_own_loss and is_current(model.module, name, after=("loss",))
    return getattr(model.module, name) if holds else None


def row_constants(risk: Risk, form: LinearForm, optimum: Tensor, *, rows_are_all: bool) -> Constants:
    """ν, δ and the noise of one row's gradient. `rows_are_all` is false for a sample of endless data."""
    (least, greatest), design, l2 = bend_range(risk), form.design, risk.model.l2
    shares = risk.row_shares()
    moment, lengths = design.T * shares @ design, design.square().sum(1)
    variances = torch.linalg.eigvalsh(moment)
    # Less the rounding of the eigenvalues, so that ν is never too large.
    nu = l2 + least * max(0.0, (variances[0] - 1e-15 * len(moment) * variances[-1]).item())
    if not nu:
        raise NoTheory("the risk is not strongly convex everywhere; a positive model.l2 makes it so")
    delta = l2 + greatest * variances[-1].item()
    if least < greatest and (steepest := stated(risk, "max_slope")) is not None:
        return Constants(nu, delta, GradientNoise(sigma2=steepest**2 * moment.trace().item()))

    unweighted = Risk(risk.model, risk.features, risk.targets)
    slopes = Curvature(lambda output: unweighted.loss_of(optimum, output), risk.output(optimum)).gradient
    slopes = risk.rows * slopes.reshape(risk.rows, -1)
    mean = slopes.T * shares @ design
    at_optimum = (shares @ (slopes.square().sum(1) * lengths) - mean.square().sum()).item()
    if least == greatest:
        growth = torch.linalg.eigvalsh(design.T * (shares * lengths) @ design - moment @ moment)[-1].item()
        slope = (slopes.T * (shares * lengths) @ design - mean @ moment).norm().item()
        return Constants(nu, delta, least_squares_noise(least**2 * growth, least * slope, at_optimum))
    if not rows_are_all:
        raise NoTheory(
            f"the features are unbounded, and {type(risk.model.module).__name__} states no max_slope"
        )
    # A convex loss with an L-Lipschitz gradient has E‖∇Q(w) − ∇Q(w°)‖² ≤ 2L·(J − J°).
    noise = GradientNoise(gamma2=4 * greatest * lengths.max().item(), sigma2=2 * max(0.0, at_optimum))
    return Constants(nu, delta, noise)
