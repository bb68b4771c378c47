"""A loop whose turn is compiled once and then replayed, on tensors that stay where they are."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fedsgd.engines.batched.lanes import Lanes
from fedsgd.engines.batched.masked import NO_FAILURE, Masked, MaskedLanes
from fedsgd.engines.batched.pieces import Pieces
from fedsgd.engines.gpu.capture import captured
from fedsgd.engines.ir import Node, Region
from fedsgd.engines.primitives import Column, required

# Recording takes time and memory for each launch. A longer turn calls its compiled pieces one by one.
_MOST_RECORDED_CALLS = 10_000


class Replay:
    """One turn of `region` in `count` runs. Setting it up spoils the tables in `rows`.

    Of the `borrowed` nodes, the `fixed` ones are read where they lie. The others but views are copied in.
    """

    def __init__(
        self,
        region: Region,
        count: int,
        borrowed: list[Node],
        fixed: Mapping[Node, Tensor],
        varying: set[Node],
        rows: dict[Column, Tensor],
        masked: Callable[[dict[Column, Tensor], list[str]], Masked],
        device: torch.device,
    ) -> None:
        def room(node: Node) -> Tensor:
            return torch.zeros(count if node in varying else 1, *node.shape, dtype=node.dtype, device=device)

        self._copied = {
            x: room(x) for x in borrowed if x not in fixed and x.op not in ("view", "iota", "undefined")
        }
        self._carries = [room(carry) for carry in region.carries]
        self._runs, self._index = (
            torch.arange(count, device=device),
            torch.zeros(1, dtype=torch.int64, device=device),
        )
        self._failure = torch.full_like(self._runs, NO_FAILURE)
        self._messages: list[str] = []
        given: dict[Any, Tensor] = {
            **fixed,
            **self._copied,
            **dict(zip(region.carries, self._carries, strict=True)),
            **rows,
        }

        def turn(runs: Tensor, index: Tensor, failure: Tensor, *tensors: Tensor) -> None:
            traced, lanes = dict(zip(given, tensors, strict=True)), MaskedLanes(runs)
            form = masked({column: traced.pop(column) for column in rows}, self._messages)
            lanes.update(traced)
            lanes.failure = failure
            for node in borrowed:
                if node not in lanes:
                    form.evaluate(node, lanes)
            carries = [traced[carry] for carry in region.carries]
            ends = [*form.turn(region, lanes, index, carries), lanes.failure]
            # One carry's new value may be another's old one.
            for old, new in zip([*carries, failure], [end.clone() for end in ends], strict=True):
                old.copy_(new)

        self._pieces = Pieces(turn, [self._runs, self._index, self._failure, *given.values()])
        self._pieces()  # This compiles them.
        is_recorded = device.type == "cuda" and self._pieces.calls <= _MOST_RECORDED_CALLS
        self._turn = captured(self._pieces) if is_recorded else self._pieces

    def __call__(self, lanes: Lanes, turns: range, carries: list[Tensor]) -> list[Tensor]:
        """The carries after these turns."""
        self._runs.copy_(lanes.runs)
        self._failure.fill_(NO_FAILURE)
        for node, room in self._copied.items():
            room.copy_(lanes[node])
        for room, carry in zip(self._carries, carries, strict=True):
            room.copy_(carry)
        for turn in turns:
            self._index.fill_(turn)
            self._turn()
        first = self._failure.min()
        if (number := int(first)) != NO_FAILURE:
            required(first, first == NO_FAILURE, self._messages[number])
        return [carry.clone() for carry in self._carries]
