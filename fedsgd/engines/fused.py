"""The fused engine: traces the program, and compiles it for the CPU's threads or for a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from fedsgd.engines.base import Program
from fedsgd.engines.cpu import jit as cpu
from fedsgd.engines.gpu.choice import gpu_device, require_triton
from fedsgd.engines.gpu.memory import MirroredMemory
from fedsgd.engines.ir import Graph
from fedsgd.engines.rewrite import for_cpu
from fedsgd.engines.traced import TracedEngine
lazy from fedsgd.engines.gpu import jit as gpu  # Triton is slow to import, and may be missing.


class FusedEngine(TracedEngine):
    """With `device="cuda"` it raises `Unsuited` if there is no GPU that can run the program.

    In place of a device, a function may pick one from the graph, or raise.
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
        device: str | Callable[[Graph], str] = "cpu",
    ) -> None:
        self._wanted = device
        self.threads = min(runs, torch.get_num_threads())
        super().__init__(program, runs, seed, parts, ignored)

    def _start(self, graph: Graph) -> None:
        self.device = self._wanted(graph) if callable(self._wanted) else self._wanted
        if self.device == "cuda":
            self.memory = MirroredMemory(self.runs, gpu_device())
            require_triton()
        self._compile(graph)

    def _compile(self, graph: Graph) -> None:
        if isinstance(self.memory, MirroredMemory):
            self.kernel = gpu.Kernel(graph, self.memory)
        else:
            self.kernel = cpu.Kernel(for_cpu(graph), self.memory, self.threads)
