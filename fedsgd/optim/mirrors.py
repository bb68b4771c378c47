"""Mirror maps ψ. A step minimises μ·gᵀw + D(w, old) over the domain, with D the divergence of ψ."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedsgd.engines import loop, when
from fedsgd.errors import SettingError
from fedsgd.optim.constraints import Constraint, L1Ball, Simplex

_INSIDE = 1e-9  # A point on the edge is moved this far in, since no entropic step ever leaves the edge.


@dataclass
class Euclidean:
    """ψ = ½‖w‖², which gives the projected subgradient step."""

    domain: Constraint | None

    def move(self, w: Tensor, gradient: Tensor, step: Any, state: dict[str, Any]) -> Tensor:
        w = w - step * gradient
        if self.domain:
            self.domain.project_([w])
        return w

    def dual_norm(self, gradients: Tensor) -> Tensor:
        return gradients.square().sum(-1).sqrt()

    def extent(self, size: int) -> float:
        """A ϱ with D(w°, w) ≤ ϱ²/2 on the domain."""
        if isinstance(self.domain, Simplex):
            return math.sqrt(2) * self.domain.radius
        return 2 * self.domain.reach(size) if self.domain else math.inf


@dataclass
class Entropic:
    """ψ = Σ u·ln u. On the simplex w = radius·u, and on the ℓ₁ ball w = radius·(u⁺ − u⁻).

    The state keeps ln u, so that a weight too small for a float can still come back.
    """

    domain: Simplex | L1Ball

    def _logarithms(self, shares: Tensor) -> Tensor:
        if isinstance(self.domain, Simplex):
            return shares.clamp(min=_INSIDE / len(shares)).log()
        # Steps keep the product u⁺·u⁻ the same for all coordinates. Newton's method finds the one that fits.
        inside = max(_INSIDE, 10 * torch.finfo(shares.dtype).eps)
        shares = shares * ((1 - inside) / shares.abs().sum()).clamp(max=1)

        def improve(_: Tensor, level: Tensor) -> Tensor:
            sums = (shares.square() + level.square()).sqrt()
            return level - (sums.sum() - 1) / (level / sums).sum()

        return (shares / loop(30, improve, shares.new_full((), 1 / len(shares)))).asinh()

    def move(self, w: Tensor, gradient: Tensor, step: Any, state: dict[str, Any]) -> Tensor:
        radius = self.domain.radius
        if "logarithms" in state:  # A cooperation may have changed w since the last step.
            known = when((w != state["w"]).any(), lambda _: self._logarithms(w / radius), state["logarithms"])
        else:
            known = self._logarithms(w / radius)
        logarithms = known - step * radius * gradient
        if isinstance(self.domain, Simplex):
            logarithms = logarithms - logarithms.max()
            w = radius * logarithms.softmax(0)
        else:
            top = logarithms.abs().max()
            plus, minus = (logarithms - top).exp(), (-logarithms - top).exp()
            w = (plus - minus) * (radius / (plus + minus).sum())
        state["logarithms"], state["w"] = logarithms, w.clone()
        return w

    def dual_norm(self, gradients: Tensor) -> Tensor:
        return self.domain.radius * gradients.abs().amax(-1)

    def coordinates(self, size: int) -> int:
        return size if isinstance(self.domain, Simplex) else 2 * size

    def extent(self, size: int) -> float:
        """From the centre only."""
        return math.sqrt(2 * math.log(max(2, self.coordinates(size))))


def _half_square_gradient(w: Tensor, order: float) -> Tensor:
    """Of ½‖w‖² in the ℓ_order norm."""
    top = w.abs().max().clamp(min=torch.finfo(w.dtype).tiny)
    shares = w.abs() / top
    powers = shares ** (order - 1)
    return w.sign() * powers * top * (powers * shares).sum().clamp(min=1) ** (2 / order - 1)


@dataclass
class Lq:
    """ψ = ‖w‖²/(2(q − 1)) in the ℓ_q norm, 1 < q ≤ 2. With `q` None it is 1 + 1/ln(size), or 2."""

    domain: L1Ball | None
    q: float | None

    def _orders(self, size: int) -> tuple[float, float]:
        q = self.q or 1 + 1 / max(1.0, math.log(size))
        return q, q / (q - 1)

    def move(self, w: Tensor, gradient: Tensor, step: Any, state: dict[str, Any]) -> Tensor:
        q, p = self._orders(len(w))
        dual = _half_square_gradient(w, q) - (q - 1) * step * gradient

        def shrunk(level: Tensor) -> Tensor:
            return _half_square_gradient(dual.sign() * (dual.abs() - level).clamp(min=0), p)

        w = _half_square_gradient(dual, p)
        if self.domain is None:
            return w
        radius = self.domain.radius

        def halve(_: Tensor, ends: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            middle = (ends[0] + ends[1]) / 2
            is_outside = shrunk(middle).abs().sum() > radius
            return torch.where(is_outside, middle, ends[0]), torch.where(is_outside, ends[1], middle)

        # The projection for this divergence shrinks the dual point towards zero, just far enough.
        ends = dual.new_zeros(()), dual.abs().max()
        return when(w.abs().sum() > radius, lambda _: shrunk(loop(52, halve, ends)[1]), w)

    def dual_norm(self, gradients: Tensor) -> Tensor:
        top = gradients.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(gradients.dtype).tiny)
        return top[..., 0] * torch.linalg.vector_norm(
            gradients / top, self._orders(gradients.shape[-1])[1], dim=-1
        )

    def extent(self, size: int) -> float:
        return 2 * self.domain.radius / math.sqrt(self._orders(size)[0] - 1) if self.domain else math.inf


Mirror = Euclidean | Entropic | Lq


def mirror_of(name: str, domain: Constraint | None, q: float | None) -> Mirror:
    if q is not None and name != "lq":
        raise SettingError("optimizer.q needs optimizer.mirror lq")
    if q is not None and not 1 < q <= 2:
        raise SettingError(f"optimizer.q must be above 1 and at most 2, got {q!r}")
    if name == "euclidean":
        return Euclidean(domain)
    if name == "entropic" and isinstance(domain, Simplex | L1Ball):
        return Entropic(domain)
    if name == "lq" and isinstance(domain, L1Ball | None):
        return Lq(domain, q)
    raise SettingError(
        f"optimizer.mirror {name!r} needs another optimizer.domain. euclidean takes any, "
        "entropic takes simplex or l1_ball, and lq takes l1_ball or none."
    )
