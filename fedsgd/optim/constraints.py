"""Convex sets that weights can be kept in. Each acts on all weights at once, as one vector."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.errors import SettingError


@dataclass(frozen=True)
class Ball:
    """‖w‖ ≤ radius."""

    radius: float

    def __post_init__(self) -> None:
        checks.positive("optimizer.radius", self.radius)

    def project_(self, pieces: list[Tensor]) -> None:
        """Move the vector made of these pieces to the nearest point of the set, in place."""
        squares = [piece.square().sum() for piece in pieces]
        shrink = (self.radius / sum(squares[1:], squares[0]).sqrt()).clamp(max=1)
        for piece in pieces:
            piece.mul_(shrink)

    def slack(self, w: Tensor) -> Tensor:
        """Concave functions that are all positive exactly inside the set."""
        return (1 - w.square().sum() / self.radius**2).view(1)

    def centre(self) -> float:
        return 0.0

    def reach(self, size: int) -> float:
        """The largest distance from the centre, among vectors of this size."""
        return self.radius


@dataclass(frozen=True)
class Box:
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

    def centre(self) -> float:
        middle = (self.low + self.high) / 2
        return middle if math.isfinite(middle) else min(max(0.0, self.low + 1), self.high - 1)

    def reach(self, size: int) -> float:
        return math.sqrt(size) * (self.high - self.low) / 2


Constraint = Ball | Box
