"""State that follows the code through the primitives, without being among their arguments.

It passes from each turn of a `loop` to the next. All turns of an `each` start from the same state.
Afterwards its real tensors are the weighted mean over the turns that set it, and the others their maximum.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _State(NamedTuple):
    values: list[Tensor]
    #: That of the latest `set`. It is 0 in a turn of an `each` that has set nothing.
    weight: Tensor


def _anchor(start: Tensor) -> Tensor:
    """A mean is taken of the distances from this, so that what never changes stays exactly the same."""
    return start.nan_to_num(0, 0, 0)


def _share(value: Tensor, start: Tensor, weight: Tensor) -> Tensor:
    if value.is_floating_point():
        return torch.where(weight > 0, weight.to(value.dtype) * (value - _anchor(start)), 0)
    return torch.where(weight > 0, value.long(), torch.iinfo(torch.int64).min)


def _merged(shares: Tensor, start: Tensor, weight: Tensor) -> Tensor:
    """From the sum of real shares, or the stack of the others."""
    is_real = start.is_floating_point()
    merged = _anchor(start) + shares / weight.to(start.dtype) if is_real else shares.amax(0).to(start.dtype)
    return torch.where(weight > 0, merged, start)


class Ambient:
    def __init__(self, values: list[Tensor]) -> None:
        self._state, self._changes = _State(values, torch.zeros((), dtype=torch.float64)), 0

    @property
    def values(self) -> list[Tensor]:
        return self._state.values

    @property
    def weight(self) -> Tensor:
        return self._state.weight

    def set(self, values: list[Tensor], weight: Tensor) -> None:
        self._state, self._changes = _State(values, weight.double()), self._changes + 1

    def through(self, primitive: Callable[..., Any], body: Callable[..., Any], carry: Any) -> Any:
        """`primitive(body, carry)`, with the state beside the carry, which is the body's last argument."""
        before, changes = self._state, self._changes

        def threaded(*arguments: Any) -> Any:
            own, self._state = arguments[-1]
            return body(*arguments[:-1], own), self._state

        carry, after = primitive(threaded, (carry, before))
        # Where the body leaves it alone, a trace can then drop it from the loop.
        self._state = before if self._changes == changes else after
        return carry

    def across(
        self, each: Callable[..., Any], body: Callable[[Tensor], Any], is_summed: Callable[[str], bool]
    ) -> Any:
        """`each(body, is_summed)`, after which the turns' states are merged."""
        before, changes = self._state, self._changes
        summed = {f"/1/{place}" for place, x in enumerate(before.values) if x.is_floating_point()} | {"/2"}

        def turn(one: Tensor) -> Any:
            self._state = before._replace(weight=torch.zeros_like(before.weight))
            result = body(one)
            values, weight = self._state
            return result, [_share(*pair, weight) for pair in zip(values, before.values, strict=True)], weight

        result, shares, total = each(
            turn, lambda path: is_summed(path[2:]) if path.startswith("/0") else path in summed
        )
        self._state = before
        if self._changes != changes:
            values = [_merged(*pair, total) for pair in zip(shares, before.values, strict=True)]
            self._state = _State(values, torch.where(total > 0, total, before.weight))
        return result
