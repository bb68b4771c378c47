"""The fused engine: traces the program, and compiles it for the CPU's threads or for a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from fedsgd.engines.base import Program
from fedsgd.engines.cpu import jit as cpu
from fedsgd.engines.gpu.choice import gpu_device, is_faster_on_gpu
from fedsgd.engines.gpu.memory import MirroredMemory
from fedsgd.engines.ir import Graph
from fedsgd.engines.primitives import Memory
from fedsgd.engines.refusal import Unsuited
from fedsgd.engines.traced import TracedEngine


class FusedEngine(TracedEngine):
    """With `device="cuda"` it raises `Unsuited` if there is no GPU that can run the program.

    "auto" takes the device that should finish `steps` steps sooner. If it has to pass over the GPU,
    `passed_over` says why. `vet` sees the graph before it is compiled for the CPU, and may raise.
    """

    name = "fused"

    def __init__(
        self,
        program: Program,
        runs: int,
        seed: int,
        parts: dict[str, Any],
        ignored: tuple[Any, ...] = (),
        *,
        device: str = "cpu",
        steps: int = 1,
        vet: Callable[[Graph], None] = lambda graph: None,
    ) -> None:
        self._wanted, self._steps, self._vet = device, steps, vet
        self.threads = min(runs, torch.get_num_threads())
        self.passed_over: str | None = None
        super().__init__(program, runs, seed, parts, ignored)

    def _start(self, graph: Graph) -> None:
        device, runs = self._wanted, self.runs
        try:
            if device == "cuda" or (
                device == "auto" and is_faster_on_gpu(graph, runs, self._steps, self.threads)
            ):
                self.device, self.memory = "cuda", MirroredMemory(runs, gpu_device())
                self._compile(graph)
                return
        except Unsuited as refusal:
            if device == "cuda":
                raise
            self.device, self.memory, self.passed_over = "cpu", Memory(runs), str(refusal)
        self._vet(graph)
        self._compile(graph)

    def _compile(self, graph: Graph) -> None:
        if isinstance(self.memory, MirroredMemory):
            from fedsgd.engines.gpu import jit as gpu  # Triton is slow to import, and may be missing.

            self.kernel = gpu.Kernel(graph, self.memory)
        else:
            self.kernel = cpu.Kernel(graph, self.memory, self.threads)
