"""Convex sets that weights can be kept in. Each acts on all weights at once, as one vector."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.engines import loop, when
from fedsgd.errors import SettingError
from fedsgd.objective import join, split


class Constraint:
    def nearest(self, w: Tensor) -> Tensor:
        raise NotImplementedError

    def project_(self, pieces: list[Tensor]) -> None:
        """Move the vector made of these pieces to the nearest point of the set, in place."""
        moved = split(self.nearest(join(pieces)), [piece.shape for piece in pieces])
        for piece, value in zip(pieces, moved, strict=True):
            piece.copy_(value)

    def slack(self, w: Tensor) -> Tensor:
        """Concave functions that are all positive exactly inside the set."""
        raise NotImplementedError

    def barrier(self, w: Tensor) -> Tensor:
        """Smooth and convex inside the set, infinite at its edge, and NaN outside."""
        return -self.slack(w).log().mean()

    def centre(self, size: int) -> float:
        """Every coordinate of a point well inside."""
        return 0.0

    def reach(self, size: int) -> float:
        """The largest distance from the centre, among vectors of this size, or a bound on it."""
        raise NotImplementedError

    def highest(self, rows: Tensor) -> Tensor:
        """The largest hᵀw over the set, for each row h."""
        raise NotImplementedError


@dataclass(frozen=True)
class _OfRadius(Constraint):
    radius: float

    def __post_init__(self) -> None:
        checks.positive("optimizer.radius", self.radius)

    def reach(self, size: int) -> float:
        return self.radius


class Ball(_OfRadius):
    """‖w‖ ≤ radius."""

    def project_(self, pieces: list[Tensor]) -> None:
        squares = [piece.square().sum() for piece in pieces]
        shrink = (self.radius / sum(squares[1:], squares[0]).sqrt()).clamp(max=1)
        for piece in pieces:
            piece.mul_(shrink)

    def slack(self, w: Tensor) -> Tensor:
        return (1 - w.square().sum() / self.radius**2).view(1)

    def highest(self, rows: Tensor) -> Tensor:
        return self.radius * rows.norm(dim=1)


def _threshold(values: Tensor, total: float) -> Tensor:
    """The θ with Σ max(values − θ, 0) = total, by Michelot's method, which needs no sorting."""

    def refine(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        is_above = values > carry[0]
        level = (torch.where(is_above, values, 0).sum() - total) / is_above.sum().clamp(min=1)
        return torch.maximum(level, carry[0]), level > carry[0]

    def rounds(_: Tensor, carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return loop(8 * carry[1], lambda _, inner: when(inner[1], refine, inner), carry)

    # Each turn halves the count above θ or their excess, so these turns exhaust float64.
    return loop(10, rounds, (values.max() - total, torch.tensor(True)))[0]


class Simplex(_OfRadius):
    """w ≥ 0, with the sum `radius`."""

    def nearest(self, w: Tensor) -> Tensor:
        w = w - w.max()  # So that large values do not swallow the total.
        return (w - _threshold(w, self.radius)).clamp(min=0)

    def slack(self, w: Tensor) -> Tensor:
        """Within the plane of that sum."""
        return w

    def centre(self, size: int) -> float:
        return self.radius / size

    def highest(self, rows: Tensor) -> Tensor:
        return self.radius * rows.amax(1)


class L1Ball(_OfRadius):
    """Σ|w_j| ≤ radius."""

    def nearest(self, w: Tensor) -> Tensor:
        is_outside = w.abs().sum() > self.radius
        return when(is_outside, lambda w: w.sign() * Simplex(self.radius).nearest(w.abs()), w)

    def slack(self, w: Tensor) -> Tensor:
        return (self.radius - w.abs().sum()).view(1)

    def barrier(self, w: Tensor) -> Tensor:
        """The least over t of −Σ ln(t_j² − w_j²) − ln(radius − Σt), in terms of λ = 1/(radius − Σt)."""
        # Either sign at 0 gives the same smooth function, where abs would give a wrong curvature.
        sizes = w * torch.where(w >= 0, 1, -1)
        room, count = self.radius - sizes.sum(), 2 * len(w) + 1

        def improved(multiplier: Tensor, sizes: Tensor, room: Tensor) -> Tensor:
            """A Newton step on λ·room = 1 + Σ(1 + √(1 + λ²w²) − λ|w|)."""
            roots = (1 + (multiplier * sizes).square()).sqrt()
            rest = 1 / (roots + multiplier * sizes)
            return multiplier - (multiplier * room - 1 - (1 + rest).sum()) / (
                room + (sizes * rest / roots).sum()
            )

        multiplier = count / room.detach()
        for _ in range(8):
            multiplier = improved(multiplier, sizes.detach(), room.detach())
        for _ in range(2):  # From the root, two steps carry its first and second derivatives.
            multiplier = improved(multiplier, sizes, room)
        value = multiplier.log() - (1 + (1 + (multiplier * sizes).square()).sqrt()).log().sum() / count
        return value + 0 * room.log()

    def highest(self, rows: Tensor) -> Tensor:
        return self.radius * rows.abs().amax(1)


@dataclass(frozen=True)
class Box(Constraint):
    """low ≤ w_j ≤ high for every j. One bound may be infinite."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not self.low < self.high or (math.isinf(self.low) and math.isinf(self.high)):
            raise SettingError(
                f"optimizer.box needs low < high, one of them finite; got [{self.low}, {self.high}]"
            )

    def project_(self, pieces: list[Tensor]) -> None:
        for piece in pieces:
            piece.clamp_(self.low, self.high)

    def slack(self, w: Tensor) -> Tensor:
        sides = ((self.low, 1), (self.high, -1))
        return torch.cat([sign * (w - bound) for bound, sign in sides if math.isfinite(bound)])

    def centre(self, size: int) -> float:
        middle = (self.low + self.high) / 2
        return middle if math.isfinite(middle) else min(max(0.0, self.low + 1), self.high - 1)

    def reach(self, size: int) -> float:
        return math.sqrt(size) * (self.high - self.low) / 2

    def highest(self, rows: Tensor) -> Tensor:
        return torch.maximum(rows * self.low, rows * self.high).sum(1)


def domain_of(domain: str | None, radius: float | None, box: tuple[float, float] | None) -> Constraint | None:
    """The set that an optimizer's settings name."""
    if box is not None:
        if radius is not None or domain is not None:
            raise SettingError("Give optimizer.radius or optimizer.box, not both")
        return Box(*box)
    if domain is None:
        return None if radius is None else Ball(radius)
    kinds = {"ball": Ball, "l1_ball": L1Ball, "simplex": Simplex}
    return kinds[checks.choice("optimizer.domain", domain, kinds)](1.0 if radius is None else radius)
