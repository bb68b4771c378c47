"""The fused engine: traces the program, and compiles it for the CPU's threads or for a GPU."""

from typing import Any

import torch

from fedsgd.engines.base import Engine, Program
from fedsgd.engines.cpu import jit as cpu
from fedsgd.engines.gpu.choice import gpu_device, is_faster_on_gpu
from fedsgd.engines.gpu.memory import MirroredMemory
from fedsgd.engines.ir import Graph, Node
from fedsgd.engines.liveness import prune
from fedsgd.engines.primitives import Column, Memory
from fedsgd.engines.refusal import Unsuited, Untraceable, users_line
from fedsgd.engines.tracer import trace
from fedsgd.engines.watch import Watch
from fedsgd.errors import FedSGDError


def _equal(first: Graph, second: Graph) -> bool:
    left, right = list(first.root.walk()), list(second.root.walk())
    twin: dict[Node, Node] = dict(zip(left, right, strict=False))

    def alike(a: Node, b: Node) -> bool:
        if (a.op, a.shape, a.dtype) != (b.op, b.shape, b.dtype) or tuple(map(twin.get, a.args)) != b.args:
            return False
        if a.op == "memory":
            return a.detail.data_ptr() == b.detail.data_ptr() or a.detail.view(torch.uint8).equal(
                b.detail.view(torch.uint8)
            )
        return a.op in ("loop", "each") or repr(a.detail) == repr(b.detail)

    return len(left) == len(right) and all(map(alike, left, right))


class FusedEngine(Engine):
    """Raises `Untraceable`, with the reason, for a program that it could not repeat faithfully.

    `parts` are the user's objects that the program calls, by name. Their Python-side state is
    watched, except inside objects of the `ignored` types.

    With `device="cuda"` it raises `Unsuited` if there is no GPU that can run the program. "auto" takes
    the device that should finish `steps` steps sooner. If it has to pass over the GPU, `passed_over`
    says why.
    """

    name = "fused"

    def __init__(
        self,
        program: Program,
        runs: int,
        seed: int,
        parts: dict[str, Any],
        ignored: tuple[type, ...] = (),
        *,
        device: str = "cpu",
        steps: int = 1,
    ) -> None:
        super().__init__(program, runs, seed)
        self._parts, self._ignored = parts, ignored
        self._seed = torch.tensor([seed])
        self.threads = min(runs, torch.get_num_threads())
        self.passed_over: str | None = None
        graph = self._checked_trace()
        try:
            if device == "cuda" or (device == "auto" and is_faster_on_gpu(graph, runs, steps, self.threads)):
                self.device, self.memory = "cuda", MirroredMemory(runs, gpu_device())
                self._compile(graph)
                return
        except Unsuited as refusal:
            if device == "cuda":
                raise
            self.device, self.memory, self.passed_over = "cpu", Memory(runs), str(refusal)
        self._compile(graph)

    def _trace(self, filler: float) -> Graph:
        try:
            self._watch = Watch(self._parts, self._ignored)
            graph = trace(self.program, self._seed, self._watch, filler)
        except Exception as error:
            # Any other error may come from the placeholders. If it is real, it recurs eagerly.
            cause = str(error) if isinstance(error, FedSGDError) else f"tracing it raised {error!r:.200}"
            raise Untraceable(cause + users_line(error)) from error
        prune(graph)
        return graph

    def _checked_trace(self) -> Graph:
        graph = self._trace(torch.nan)
        if not _equal(graph, self._trace(1e30)):
            raise Untraceable(
                "two traces of it differ, as when it reads a tensor outside PyTorch or keys its state by id()"
            )
        return graph

    def _compile(self, graph: Graph) -> None:
        if isinstance(self.memory, MirroredMemory):
            from fedsgd.engines.gpu import jit as gpu  # Triton is slow to import, and may be missing.

            self.kernel: cpu.Kernel | gpu.Kernel = gpu.Kernel(graph, self.memory)
        else:
            self.kernel = cpu.Kernel(graph, self.memory, self.threads)

    def _follow(self, changed: str) -> None:
        """Compile again, because something that the trace baked in has changed between blocks."""
        kept: set[Column] = set(self.kernel.columns)
        try:
            self._compile(self._checked_trace())
            if not kept.issuperset(self.kernel.columns):
                raise Untraceable("it needs state that was not kept until now")
        except (Untraceable, Unsuited) as refusal:
            raise FedSGDError(
                f"{changed} changed during training, and the step no longer compiles: {refusal}. "
                "Use the eager engine."
            ) from refusal

    def __call__(self) -> None:
        if changed := self._watch.change():
            self._follow(changed)
        self.kernel()
