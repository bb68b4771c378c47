"""One turn of a loop as a fixed sequence of operations, none of which waits for a value.

Every lane goes through every `when`, and a mask says where that counts. A check that fails is noted, and
gives a harmless value. This code only ever runs while `pieces` traces it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedsgd.engines.batched import indexing, values
from fedsgd.engines.batched.indexing import per_lane
from fedsgd.engines.batched.lanes import Lanes, taken
from fedsgd.engines.batched.pieces import repeated
from fedsgd.engines.batched.schedule import Schedule, emits_of, nodes_in, results_of
from fedsgd.engines.batched.static import is_conditional
from fedsgd.engines.ir import Node, Region
from fedsgd.engines.primitives import Column

#: In place of the number of a failed check.
NO_FAILURE = 2**31 - 1
# Lanes that take turns at an operation each add it to what is compiled.
_MOST_LANES_IN_TURN = 16


class MaskedLanes(Lanes):
    def __init__(self, origins: Tensor, outer: MaskedLanes | None = None) -> None:
        super().__init__(origins, outer)
        #: Which lanes take part, unless all do.
        self.active: Tensor | None = None
        if outer is not None and outer.active is not None:
            self.active = taken(outer.active, origins)
        #: The number of each lane's first failed check.
        self.failure = torch.full_like(origins, NO_FAILURE)

    def narrow(self, condition: Tensor) -> None:
        self.active = condition if self.active is None else self.active & condition

    def note(self, failure: Tensor) -> None:
        self.failure = torch.where(self.failure == NO_FAILURE, failure, self.failure)


class Masked:
    """`rows` holds the tables as `MirroredMemory.rows` does. `messages` gains one for each check."""

    def __init__(
        self,
        schedule: Schedule,
        rows: dict[Column, Tensor],
        messages: list[str],
        lanes_at_once: Callable[[Region], int],
        device: torch.device,
    ) -> None:
        self._schedule, self._rows, self._messages = schedule, rows, messages
        self._lanes_at_once, self._device = lanes_at_once, device

    def turn(
        self, region: Region, lanes: MaskedLanes, index: Tensor, carries: Sequence[Tensor]
    ) -> list[Tensor]:
        """The carries after it."""
        lanes.update(zip(region.carries, carries, strict=True))
        self._body(region, lanes, index)
        pairs = zip(region.carries, region.yields, strict=True)
        return [lanes[new].reshape(-1, *old.shape) for old, new in pairs]

    def _body(self, region: Region, lanes: MaskedLanes, index: Tensor) -> None:
        lanes.update(dict.fromkeys(nodes_in(region, "index"), index))
        for node in self._schedule.work(region):
            self.evaluate(node, lanes)

    def evaluate(self, node: Node, lanes: MaskedLanes) -> None:
        match node.op:
            case "loop":
                ends = (self._when if is_conditional(node) else self._loop)(node, lanes)
                lanes.update((result, ends[result.detail]) for result in results_of(node))
            case "each":
                self._each(node, lanes)
            case "write":
                self._write(node, lanes)
            case "gather":
                lanes[node] = indexing.gather(node, lanes, self._device)
            case _:
                lanes[node] = self._value(node, lanes, [lanes[argument] for argument in node.args])

    def _value(self, node: Node, lanes: MaskedLanes, operands: list[Tensor]) -> Tensor | list[Tensor]:
        match node.op, node.detail:
            case "read", column:
                return self._rows[column][lanes.runs * column.rows + operands[0]]
            case "view", _:
                return indexing.view(node, *operands)
            case "scatter", _:
                return indexing.scatter(node, self._device, *operands)
            case "call", _:
                return self._call(node, [self._harmless(operand, lanes.active) for operand in operands])
            case "pointwise", ("require", message):
                return self._require(lanes, message, *operands)
            case "pointwise", ("div" | "fmod",) if not node.dtype.is_floating_point:
                operands[1] = operands[1].masked_fill(operands[1] == 0, 1)  # Its check has failed.
        return values.function_of(node, self._device)(*operands)

    def _call(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        call = node.detail.on(self._device, [operand.shape for operand in node.args])
        operands = list(map(indexing.laid_out, operands, call.strides, strict=True))
        try:
            return call.together(operands)
        except RuntimeError:  # vmap has no rule for it.
            if max(operand.shape[0] for operand in operands) > _MOST_LANES_IN_TURN:
                raise
        return [torch.stack(outputs) for outputs in call.in_turn(operands)]

    def _harmless(self, operand: Tensor, active: Tensor | None) -> Tensor:
        """In an idle lane, an index could be out of range."""
        if active is None or operand.dtype not in (torch.int64, torch.int32):
            return operand
        return operand * per_lane(active, operand.dim() - 1)

    def _require(self, lanes: MaskedLanes, message: str, value: Tensor, condition: Tensor) -> Tensor:
        has_failed = ~condition if condition.dim() == 1 else ~condition.flatten(1).all(1)
        has_failed = has_failed if lanes.active is None else has_failed & lanes.active
        lanes.note(torch.where(has_failed, len(self._messages), NO_FAILURE))
        self._messages.append(message)
        return torch.where(condition, value, value.new_zeros(()))

    def _write(self, node: Node, lanes: MaskedLanes) -> None:
        column, rows = node.detail, self._rows[node.detail]
        places = lanes.runs * column.rows + lanes[node.args[0]]
        if lanes.active is not None:  # Writing the old value back could undo another lane's work.
            places = torch.where(lanes.active, places, len(rows) - 1)
        value = lanes[node.args[1]].reshape(-1, *column.shape)
        rows.index_put_((places,), value.expand(lanes.count, *column.shape))

    def _when(self, node: Node, lanes: MaskedLanes) -> list[Tensor]:
        condition, *starts = (lanes[argument] for argument in node.args)
        active = lanes.active
        lanes.narrow(condition)
        ends = self.turn(node.detail, lanes, lanes.origins.new_zeros(1), starts)
        lanes.active = active
        return [
            torch.where(per_lane(condition, end.dim() - 1), end, start)
            for start, end in zip(starts, ends, strict=True)
        ]

    def _loop(self, node: Node, lanes: MaskedLanes) -> list[Tensor]:
        def in_all_lanes(carries: Sequence[Tensor]) -> list[Tensor]:
            return [lanes.failure, *(carry.expand(lanes.count, *carry.shape[1:]) for carry in carries)]

        def body(index: Tensor, carries: list[Tensor]) -> list[Tensor]:
            lanes.failure = carries[0]
            return in_all_lanes(self.turn(node.detail, lanes, index, carries[1:]))

        starts = in_all_lanes([lanes[argument] for argument in node.args[1:]])
        lanes.failure, *ends = repeated(node.args[0].detail, body, starts)
        return ends

    def _each(self, node: Node, outer: MaskedLanes) -> None:
        """In chunks of equal width, each of which takes some turns of every outer lane."""
        turns, emits = node.args[0].detail, emits_of(node)
        chunks = -(-turns // max(1, self._lanes_at_once(node.detail) // outer.count))
        width = -(-turns // chunks)

        def chunk(first: Tensor | int) -> dict[Node, Tensor]:
            places = torch.arange(outer.count * width, device=self._device)
            lanes, index = MaskedLanes(places // width, outer), first + places % width
            exists = index < turns if chunks * width > turns else None
            if exists is not None:
                lanes.narrow(exists)
            self._body(node.detail, lanes, index if exists is None else index.clamp(max=turns - 1))
            outer.note(lanes.failure.view(-1, width).amin(1))
            shares = {}
            for result, emit in emits.items():
                (value,), is_summed = emit.args, emit.detail[1]
                share = lanes[value].expand(lanes.count, *value.shape)
                if is_summed and exists is not None:
                    share = torch.where(per_lane(exists, len(value.shape)), share, share.new_zeros(()))
                share = share.reshape(outer.count, width, -1)
                shares[result] = share.sum(1, dtype=share.dtype) if is_summed else share
            return shares

        totals = chunk(0) if chunks == 1 else self._in_chunks(chunk, chunks, width, emits, outer)
        for result, total in totals.items():
            whole = total if emits[result].detail[1] else total[:, :turns]
            outer[result] = whole.reshape(outer.count, *result.shape)

    def _in_chunks(
        self,
        chunk: Callable[[Tensor], dict[Node, Tensor]],
        chunks: int,
        width: int,
        emits: dict[Node, Node],
        outer: MaskedLanes,
    ) -> dict[Node, Tensor]:
        def zeros(result: Node, *rows: int) -> Tensor:
            shape = outer.count, *rows, emits[result].args[0].size
            return torch.zeros(shape, dtype=result.dtype, device=self._device)

        sums = {result: zeros(result) for result, emit in emits.items() if emit.detail[1]}
        stacks = {result: zeros(result, chunks * width) for result in emits if result not in sums}

        def body(index: Tensor, carries: list[Tensor]) -> list[Tensor]:
            outer.failure, *totals = carries
            shares = chunk(index * width)
            own = torch.arange(outer.count, device=self._device)[:, None]
            for result, stack in stacks.items():
                stack.index_put_(
                    (own, index * width + torch.arange(width, device=self._device)), shares[result]
                )
            return [outer.failure, *(total + shares[x] for x, total in zip(sums, totals, strict=True))]

        outer.failure, *totals = repeated(chunks, body, [outer.failure, *sums.values()])
        return stacks | dict(zip(sums, totals, strict=True))
