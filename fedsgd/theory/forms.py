"""Finds out, from a model's behaviour alone, whether it is linear and whether its loss is a square."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy import sparse
from torch import Tensor

from fedsgd.objective import Risk, over_rows
from fedsgd.sparse import SparseRows
from fedsgd.theory.newton import Curvature

_BEND_PROBES = 300_000
_MAPPING_WORK = 2e10  # Rows × weights², to find the design matrix of a model that maps its features.


def probes(risk: Risk, count: int) -> Tensor:
    """Fixed random weights at several scales, at which the risk's form can be tested."""
    noise = torch.randn(
        count, risk.model.size, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    typical = risk.features[risk.spread_rows(64)].double().square().mean().sqrt().clamp(min=1e-30)
    noise.mul_(torch.logspace(-1, 2, count)[:, None]).div_(typical * risk.model.size**0.5)
    return noise.to(risk.model.dtype)


def with_ones(features: Tensor, bias: bool) -> Tensor:
    if bias and isinstance(features, SparseRows):
        ones = sparse.csr_array(torch.ones(len(features), 1, dtype=torch.float64).numpy())
        return SparseRows(sparse.hstack([features.matrix, ones], format="csr"), features.dtype)
    return torch.cat([features, torch.ones_like(features[:, :1])], dim=1) if bias else features


def _moment(design: Tensor, weights: Tensor) -> Tensor:
    """Σ weight·hhᵀ over the rows h."""
    if isinstance(design, SparseRows):
        weighted = sparse.diags_array(weights.numpy()) @ design.matrix
        return torch.from_numpy((design.matrix.T @ weighted).toarray())
    return design.T * weights @ design


@dataclass
class LinearForm:
    """A model whose outputs are design·Wᵀ plus a constant, and whose loss sees w only through those.

    W has a row for each output, and is `w[places]`. If it `is_plain`, the constant is 0 and the design
    is the features, with a column of ones if there is a bias.
    """

    design: Tensor
    places: Tensor
    is_plain: bool

    def hessian(self, loss: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
        """The Hessian in w of `loss(output)`, which must be a sum over the rows."""
        bends = output_bends(loss, output)
        matrix = self.design.new_zeros(self.places.numel(), self.places.numel())
        for first, rows in enumerate(self.places):
            for second, columns in enumerate(self.places[: first + 1]):
                block = _moment(self.design, bends[:, first, second])
                matrix[rows[:, None], columns] = matrix[columns[:, None], rows] = block
        return matrix


def output_bends(loss: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
    """Each row's Hessian of a sum over rows, in that row's own outputs, as (rows, outputs, outputs)."""
    point, rows = Curvature(loss, output), len(output)
    units = torch.eye(output[0].numel(), dtype=output.dtype)
    products = [point.times(unit.expand(rows, -1).reshape(output.shape)).reshape(rows, -1) for unit in units]
    return torch.stack(products, dim=1)


def _plain_form(risk: Risk, outputs: int) -> LinearForm | None:
    """The layout of nn.Linear: all weights, and then any biases."""
    width = risk.features[0].numel()
    if risk.model.size not in (outputs * width, outputs * (width + 1)):
        return None
    slopes, biases = torch.arange(risk.model.size).tensor_split([outputs * width])
    places = torch.cat([slopes.view(outputs, width), biases.view(outputs, len(biases) // outputs)], dim=1)
    return LinearForm(with_ones(risk.features.reshape(risk.rows, -1), bool(len(biases))), places, True)


@torch.no_grad()
def linear_form(risk: Risk) -> LinearForm | None:
    """For a risk in float64."""
    size, points = risk.model.size, probes(risk, 3)
    origin = risk.output(torch.zeros(size, dtype=torch.float64))
    if not isinstance(origin, Tensor) or origin.shape[:1] != (risk.rows,):
        return None
    with torch.enable_grad():
        if risk.loss_of(points[0].clone().requires_grad_(), origin).requires_grad:
            return None

    def fits(form: LinearForm) -> bool:
        changes = ((risk.output(w) - origin).reshape(risk.rows, -1) for w in points)
        expected = (form.design @ w[form.places].T for w in points)
        return all(torch.allclose(a, b, rtol=1e-9, atol=1e-9) for a, b in zip(changes, expected, strict=True))

    if (form := _plain_form(risk, origin[0].numel())) and fits(form):
        form.is_plain = not origin.any()
        return form
    if origin[0].numel() > 1 or risk.rows * size**2 > _MAPPING_WORK or size**2 > _MAPPING_WORK / 1e3:
        return None
    design = (over_rows(risk.output, torch.eye(size, dtype=torch.float64)) - origin).reshape(size, -1).T
    form = LinearForm(design, torch.arange(size)[None], False)
    return form if fits(form) else None


@torch.no_grad()
def sampled_bends(risk: Risk) -> Tensor:
    """`output_bends` for every distinct target, at an output of 0 and at others of any size up to 10¹².

    They are NaN if the loss refuses such outputs.
    """
    w = torch.zeros(risk.model.size, dtype=torch.float64)
    shape = risk.model.output(w, risk.features[:1]).shape[1:]
    distinct = risk.targets.unique() if risk.targets.dim() == 1 else risk.targets
    repeats = min(
        max(2, _BEND_PROBES // (len(distinct) * shape.numel() ** 2)), max(30, 1000 // len(distinct))
    )
    targets = distinct.repeat(repeats, *[1] * (distinct.dim() - 1))
    random = torch.Generator().manual_seed(0)
    scales = 10 ** (
        14 * torch.rand(len(targets), *[1] * len(shape), dtype=torch.float64, generator=random) ** 2 - 2
    )
    outputs = scales * torch.randn(len(targets), *shape, dtype=torch.float64, generator=random)
    outputs[: len(distinct)] = 0
    try:
        return len(targets) * output_bends(
            lambda output: risk.model.at(w, lambda: risk.model.loss(output, targets)), outputs
        )
    except ValueError:
        return torch.full((1, 1, 1), torch.nan, dtype=torch.float64)


class Squares(NamedTuple):
    """A row's loss is `scale`·½(y − hᵀw)², where h ends in a 1 if there is a `bias`."""

    scale: float
    bias: bool


def squares(risk: Risk, form: LinearForm | None) -> Squares | None:
    """Whether a float64 risk, with its `linear_form`, is that of least squares."""
    if form is None or not form.is_plain or len(form.places) > 1 or risk.targets.numel() != risk.rows:
        return None
    bends = sampled_bends(risk)
    scale = bends.max().item()
    if not scale > 0 or not bends.min() >= scale * (1 - 1e-12):
        return None
    for w in probes(risk, 2):
        expected = risk.mean(scale / 2 * (form.design @ w - risk.targets.flatten()).square())
        if not torch.isclose(risk.mean_loss(w), expected, rtol=1e-10, atol=0):
            return None
    return Squares(scale, risk.model.size > risk.features[0].numel())
