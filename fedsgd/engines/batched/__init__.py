"""The batched engine: the traced step as real torch operations, on all runs and agents at once."""

from collections.abc import Callable
from typing import Any

from fedsgd.engines.base import Program
from fedsgd.engines.batched.cost import is_worth_compiling
from fedsgd.engines.batched.kernel import Kernel
from fedsgd.engines.batched.recorder import WholeRecorder
from fedsgd.engines.gpu.choice import gpu_device
from fedsgd.engines.gpu.memory import MirroredMemory
from fedsgd.engines.ir import Graph
from fedsgd.engines.traced import TracedEngine
lazy from fedsgd.engines.batched import gpu_kernel  # torch's compiler is slow to import.


class BatchedEngine(TracedEngine):
    """It takes `device` as the fused engine does.

    On a GPU it compiles the step if `steps` are enough to repay that. If it then cannot, `note` is told why.
    """

    name = "batched"
    recorder = WholeRecorder

    def __init__(
        self,
        program: Program,
        runs: int,
        seed: int,
        parts: dict[str, Any],
        ignored: tuple[Any, ...] = (),
        *,
        device: str | Callable[[Graph], str] = "cpu",
        steps: int = 1,
        note: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._wanted, self._steps, self._note = device, steps, note
        super().__init__(program, runs, seed, parts, ignored)

    def _start(self, graph: Graph) -> None:
        self.device = self._wanted(graph) if callable(self._wanted) else self._wanted
        if self.device == "cuda":
            self.memory = MirroredMemory(self.runs, gpu_device())
        self._compile(graph)

    def _compile(self, graph: Graph) -> None:
        if isinstance(self.memory, MirroredMemory):
            compiles = is_worth_compiling(graph, self.runs, self._steps)
            self.kernel = gpu_kernel.GpuKernel(graph, self.memory, compiles, self._note)
        else:
            self.kernel = Kernel(graph, self.memory)
