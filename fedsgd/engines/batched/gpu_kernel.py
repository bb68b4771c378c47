"""Runs a graph in lanes on a GPU, where the step is compiled and replayed if it can be."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fedsgd.engines.batched import static, values
from fedsgd.engines.batched.calls import PRODUCTS
from fedsgd.engines.batched.guard import GuardedLoop, restore, saved
from fedsgd.engines.batched.kernel import Kernel, Loop
from fedsgd.engines.batched.masked import Masked
from fedsgd.engines.batched.replay import Replay
from fedsgd.engines.batched.schedule import lane_bytes
from fedsgd.engines.gpu.choice import memory_bytes, refusing_on_failure
from fedsgd.engines.gpu.memory import Inputs, MirroredMemory
from fedsgd.engines.gpu.numerics import exact_float32, fixed_order
from fedsgd.engines.ir import Graph, Node, Region
from fedsgd.engines.primitives import Column
from fedsgd.engines.refusal import Unsuited
from fedsgd.errors import FedSGDError

# A chunk gets this part of all the card's memory. What is free varies, and chunks fix the order of sums.
_CHUNK_SHARE = 1 / 8


class GpuKernel(Kernel):
    """Raises `Unsuited` if this GPU cannot run it. If it `compiles` but cannot, `note` is told why."""

    _memory: MirroredMemory

    def __init__(
        self, graph: Graph, memory: MirroredMemory, compiles: bool, note: Callable[[str], None]
    ) -> None:
        for node in graph.root.walk():
            if (
                node.op == "call"
                and node.detail.name in PRODUCTS
                and not node.args[0].dtype.is_floating_point
            ):
                raise Unsuited("torch multiplies matrices of integers only on the CPU")
        self.device, self._note, self._room = memory.device, note, memory_bytes()
        self._inputs = Inputs(memory.device)
        self._sources = [node.detail for node in graph.root.walk() if node.op == "memory"]
        self._steps, self._varying = static.step_loops(graph) if compiles else [], static.varying(graph)
        with refusing_on_failure(), torch.no_grad(), exact_float32():
            super().__init__(graph, memory)

    def _check_room(self, size: int) -> None:
        if size > self._room:
            raise Unsuited("the working values of one step do not fit in its memory")

    def _lanes_at_once(self, region: Region) -> int:
        return max(1, int(_CHUNK_SHARE * self._room) // max(1, lane_bytes(region)))

    def _table(self, column: Column) -> Tensor:
        return self._memory.lend(column)

    def _shared(self, values: Tensor) -> Tensor:
        return self._inputs.current(values)

    def _give_up(self, reason: str) -> None:
        self._note(f"The GPU runs the step one operation at a time, because {reason}.")

    def _loop(self, node: Node) -> Loop:
        if node not in self._steps:
            return super()._loop(node)
        if reason := static.obstacle(node):
            self._give_up(reason)
            return super()._loop(node)
        body = self._body(node.detail)
        written = dict.fromkeys(x.detail for x in node.detail.walk() if x.op == "write")
        tables = [self._table(column) for column in written]
        contents = saved(tables)
        try:
            counts = {end - first for first, end in self._run_chunks}
            replays = {count: self._replay(node.detail, count) for count in counts}
        except (
            Exception
        ) as error:  # The compiler raises errors of many kinds, and needs Triton and a C compiler.
            first_line = str(error).strip().partition("\n")[0]
            self._give_up(f"compiling it raised {type(error).__name__}: {first_line:.200}")
            replays = {}
        restore(tables, contents)
        return GuardedLoop(node, body, self.device, replays, tables, self._give_up)

    def _replay(self, region: Region, count: int) -> Replay:
        borrowed = self._schedule.borrowed(region)
        # As inputs, constants do not make a sweep compile again, and integers overflow as they should.
        fixed = {x: values.function_of(x, self.device)() for x in borrowed if x.op == "constant"}
        fixed |= {x: self._shared(x.detail)[None] for x in borrowed if x.op == "memory"}
        rows = {x.detail: self._memory.rows[x.detail] for x in region.walk() if x.op in ("read", "write")}
        masked = partial(Masked, self._schedule, lanes_at_once=self._lanes_at_once, device=self.device)
        return Replay(region, count, borrowed, fixed, self._varying, rows, masked, self.device)

    def __call__(self) -> None:
        for column in dict.fromkeys(self.columns):
            self._table(column)
        for source in self._sources:
            self._shared(source)
        try:
            with torch.no_grad(), exact_float32(), fixed_order(True):
                self._run()
        except torch.OutOfMemoryError as error:
            raise FedSGDError(
                "The GPU ran out of memory. Lower the batch size, or use device cpu."
            ) from error
