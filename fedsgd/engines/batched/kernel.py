"""Runs a graph in lanes.

A lane whose loop has ended is taken out, not masked. So it cannot write, fail or spread a NaN, and
a loop costs the turns that its lanes really take, however unequal they are.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.engines.batched import values
from fedsgd.engines.batched.lanes import Lanes, taken
from fedsgd.engines.batched.schedule import (
    Schedule,
    emits_of,
    lane_bytes,
    lanes_at_once,
    nodes_in,
    results_of,
)
from fedsgd.engines.ir import Graph, Node, Region
from fedsgd.engines.primitives import Column, Memory

Step = Callable[[Lanes], None]


def _chunks(count: int, most: int) -> Iterator[tuple[int, int]]:
    """The bounds of about equal chunks."""
    pieces = -(-count // most)
    return ((count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces))


class Kernel:
    """On the CPU. A subclass for another device says where the tables and the data lie there."""

    device = torch.device("cpu")

    def __init__(self, graph: Graph, memory: Memory) -> None:
        self._check_room(lane_bytes(graph.root))
        self._memory, self._schedule = memory, Schedule(graph)
        self.columns: list[Column] = []
        self._run_chunks = list(_chunks(memory.runs, self._lanes_at_once(graph.root)))
        self._program = self._body(graph.root)

    def _check_room(self, size: int) -> None:
        checks.fits_in_memory("The working values of one step", size, "Lower the batch size or the cohort.")

    def _lanes_at_once(self, region: Region) -> int:
        return lanes_at_once(region)

    def _table(self, column: Column) -> Tensor:
        return self._memory[column]

    def _shared(self, values: Tensor) -> Tensor:
        return values

    def __call__(self) -> None:
        with torch.inference_mode():
            self._run()

    def _run(self) -> None:
        for bounds in self._run_chunks:
            self._program(Lanes(torch.arange(*bounds, device=self.device)))

    def _body(self, region: Region) -> Step:
        steps = [(self._step(node), self._schedule.dropped[node]) for node in self._schedule.work(region)]

        def body(lanes: Lanes) -> None:
            for step, dropped in steps:
                step(lanes)
                for node in dropped:
                    del lanes[node]

        return body

    def _loop(self, node: Node) -> Loop:
        return Loop(node, self._body(node.detail), self.device)

    def _step(self, node: Node) -> Step:
        match node.op:
            case "loop":
                return self._loop(node)
            case "each":
                return _Each(node, self._body(node.detail), self._lanes_at_once(node.detail), self.device)
            case "read" | "write":
                self.columns.append(node.detail)
                return partial(_read if node.op == "read" else _write, node, self._table(node.detail))
            case "memory":
                shared = self._shared(node.detail)
                return _applying(node, lambda: shared[None])
            case "run":
                return lambda lanes: lanes.__setitem__(node, lanes.runs)
            case "gather":
                pick = values.gather(node, self.device)
                return lambda lanes: lanes.__setitem__(node, pick(lanes))
            case "scatter":
                owns_base = self._schedule.owns_base(node)
                return _applying(node, values.scatter(node, self.device, owns_base=owns_base))
        return _applying(node, values.function_of(node, self.device))


def _applying(node: Node, function: values.Function) -> Step:
    arguments = node.args

    def step(lanes: Lanes) -> None:
        lanes[node] = function(*map(lanes.__getitem__, arguments))

    return step


def _read(node: Node, table: Tensor, lanes: Lanes) -> None:
    lanes[node] = table[lanes.runs, lanes[node.args[0]]]


def _write(node: Node, table: Tensor, lanes: Lanes) -> None:
    rows, value = lanes[node.args[0]], lanes[node.args[1]].reshape(-1, *node.detail.shape)
    table[lanes.runs, rows.expand(lanes.count)] = value.expand(lanes.count, *value.shape[1:])


class Loop:
    def __init__(self, node: Node, body: Step, device: torch.device) -> None:
        self._node, self._body, self._device = node, body, device
        self._indices, self._results = nodes_in(node.detail, "index"), results_of(node)

    def __call__(self, lanes: Lanes) -> None:
        counts, *carries = (lanes[argument] for argument in self._node.args)
        fewest, most = (counts, counts) if counts.shape[0] == 1 else counts.aminmax()
        if (turns := int(most)) <= 0 or int(fewest) == turns:
            carries = self._turns(lanes, range(turns), carries)
        else:
            carries = self._ragged(lanes, counts.long(), carries)
        for result in self._results:
            lanes[result] = carries[result.detail]

    def _turns(self, lanes: Lanes, turns: range, carries: list[Tensor]) -> list[Tensor]:
        region: Region = self._node.detail
        for turn in turns:
            lanes.update(zip(region.carries, carries, strict=True))
            for index in self._indices:
                lanes[index] = torch.full((1,), turn, device=self._device)
            self._body(lanes)
            carries = [
                lanes[new] if new.shape == old.shape else lanes[new].reshape(-1, *old.shape)
                for old, new in zip(region.carries, region.yields, strict=True)
            ]
        return carries

    def _ragged(self, lanes: Lanes, counts: Tensor, starts: list[Tensor]) -> list[Tensor]:
        """With the lanes in order of their counts, those that go on are always a tail of the list."""
        counts, order = counts.sort(stable=True)
        ends = [start.expand(lanes.count, *start.shape[1:]).clone() for start in starts]
        lengths, sizes = (x.tolist() for x in counts.clamp(min=0).unique_consecutive(return_counts=True))
        carries, done = [taken(start, order) for start in starts], 0
        for length, size in zip(lengths, sizes, strict=True):
            if length:
                carries = self._turns(Lanes(order, lanes), range(done, length), carries)
                for end, carry in zip(ends, carries, strict=True):
                    end[order[:size]] = carry[:size]
            order, done = order[size:], length
            carries = [carry if carry.shape[0] == 1 else carry[size:] for carry in carries]
        return ends


class _Each:
    def __init__(self, node: Node, body: Step, at_once: int, device: torch.device) -> None:
        self._turns, self._body, self._at_once, self._device = node.args[0].detail, body, at_once, device
        self._indices, self._outputs = nodes_in(node.detail, "index"), list(emits_of(node).items())

    def __call__(self, outer: Lanes) -> None:
        count = outer.count * self._turns
        totals = [
            (torch.zeros if emit.detail[1] else torch.empty)(
                (outer.count, *result.shape), dtype=result.dtype, device=self._device
            )
            for result, emit in self._outputs
        ]
        for first, end in _chunks(count, self._at_once):
            places = torch.arange(first, end, device=self._device)
            lanes = Lanes(places // self._turns, outer)
            for index in self._indices:
                lanes[index] = places % self._turns
            self._body(lanes)
            for total, (_, emit) in zip(totals, self._outputs, strict=True):
                (value,), is_summed = emit.args, emit.detail[1]
                rows, shares = total.view(-1, *value.shape), lanes[value].expand(lanes.count, *value.shape)
                if is_summed:  # In order, so that the sum does not depend on the chunks.
                    rows.index_add_(0, lanes.origins, shares)
                else:
                    rows[first:end] = shares
        outer.update(zip((result for result, _ in self._outputs), totals, strict=True))
