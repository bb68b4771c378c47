"""The fused engine: traces the program, compiles it, and shares the runs out among threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import torch

from fedsgd.engines.base import Engine, Program
from fedsgd.engines.cpu.jit import Kernel
from fedsgd.engines.ir import Graph, Node
from fedsgd.engines.liveness import prune
from fedsgd.engines.primitives import Column
from fedsgd.engines.refusal import Untraceable, users_line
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
    """

    name = "fused"

    def __init__(
        self, program: Program, runs: int, seed: int, parts: dict[str, Any], ignored: tuple[type, ...] = ()
    ) -> None:
        super().__init__(program, runs, seed)
        self._parts, self._ignored = parts, ignored
        self._seed = torch.tensor([seed])
        self.threads = min(runs, torch.get_num_threads())
        self._compile()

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

    def _compile(self) -> None:
        graph = self._trace(torch.nan)
        if not _equal(graph, self._trace(1e30)):
            raise Untraceable(
                "two traces of it differ, as when it reads a tensor outside PyTorch or keys its state by id()"
            )
        self.kernel = Kernel(graph, self.memory, runs_per_thread=self.runs // self.threads)

    def _follow(self, changed: str) -> None:
        """Compile again, because something that the trace baked in has changed between blocks."""
        kept: set[Column] = set(self.kernel.columns)
        try:
            self._compile()
            if not kept.issuperset(self.kernel.columns):
                raise Untraceable("it needs state that was not kept until now")
        except Untraceable as refusal:
            raise FedSGDError(
                f"{changed} changed during training, and the step no longer compiles: {refusal}. "
                "Use the eager engine."
            ) from refusal

    def __call__(self) -> None:
        if changed := self._watch.change():
            self._follow(changed)
        if self.threads == 1:
            return self.kernel(0, self.runs)
        bounds = [self.runs * thread // self.threads for thread in range(self.threads + 1)]
        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(lambda share: self.kernel(*share), pairwise(bounds)))
