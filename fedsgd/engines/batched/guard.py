"""Trusts a replayed loop only once its first turns have matched those of the plain one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedsgd.engines.batched.kernel import Loop, Step
from fedsgd.engines.batched.lanes import Lanes
from fedsgd.engines.batched.replay import Replay
from fedsgd.engines.ir import Node
from fedsgd.errors import FedSGDError

_CHECKED_TURNS = 3


def saved(tensors: Sequence[Tensor]) -> list[Tensor]:
    """On the CPU, since the GPU may have no room for a second copy."""
    return [tensor.to("cpu", copy=True) for tensor in tensors]


def restore(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)


def _length(values: Tensor) -> float:
    return torch.linalg.vector_norm(values.nan_to_num(0, 0, 0), dtype=torch.float64).item()


def agree(before: Sequence[Tensor], expected: Sequence[Tensor], actual: Sequence[Tensor]) -> bool:
    """Whole numbers must be equal. Real ones may differ by a small share of what the turn changed.

    The share is generous in float32, because a rule such as Adam's makes full steps out of rounding errors.
    """
    real = [
        (new, _length(new - old))
        for old, new in zip(before, expected, strict=True)
        if new.is_floating_point()
    ]

    def is_close(old: Tensor, wanted: Tensor, found: Tensor) -> bool:
        wanted = wanted.expand_as(found)
        if not found.is_floating_point():
            return found.equal(wanted)
        share, eps = 1e-6 if found.dtype == torch.float64 else 0.1, torch.finfo(found.dtype).eps
        # A tensor may hold nothing but rounding errors, such as the gradient of a bias before BatchNorm.
        largest = max(change for new, change in real if new.dtype == found.dtype)
        allowed = share * (_length(wanted - old) + 1e-3 * largest) + 16 * eps * _length(wanted)
        return found.isfinite().equal(wanted.isfinite()) and _length(found - wanted) <= allowed

    return all(map(is_close, before, expected, actual, strict=True))


class GuardedLoop(Loop):
    """`replays` has one for each number of runs that go together. `tables` are those that a turn writes."""

    def __init__(
        self,
        node: Node,
        body: Step,
        device: torch.device,
        replays: dict[int, Replay],
        tables: list[Tensor],
        give_up: Callable[[str], None],
    ) -> None:
        super().__init__(node, body, device)
        self._replays, self._tables, self._give_up = replays, tables, give_up
        self._unchecked = dict.fromkeys(replays, _CHECKED_TURNS)

    def _turns(self, lanes: Lanes, turns: range, carries: list[Tensor]) -> list[Tensor]:
        while turns and self._replays and self._unchecked[lanes.count]:
            carries, turns = self._checked(lanes, turns[:1], carries), turns[1:]
            self._unchecked[lanes.count] -= 1
        if turns and self._replays:
            return self._replays[lanes.count](lanes, turns, carries)
        return super()._turns(lanes, turns, carries)

    def _checked(self, lanes: Lanes, turn: range, carries: list[Tensor]) -> list[Tensor]:
        """If the two agree it keeps the replayed result, so that resuming does not change the rounding."""
        before = saved([*self._tables, *carries])
        plain = super()._turns(lanes, turn, carries)
        expected, count = saved([*self._tables, *plain]), len(self._tables)
        restore(self._tables, before[:count])
        try:
            replayed = self._replays[lanes.count](lanes, turn, carries)
            if agree(before, expected, saved([*self._tables, *replayed])):
                return replayed
        except FedSGDError:  # A check failed that the plain turn had passed.
            pass
        restore(self._tables, expected[:count])
        self._replays = {}
        self._give_up("the compiled step did not match the uncompiled one")
        return plain
