"""What the fused and the batched engine share: a trace that is checked, and renewed when it goes stale."""

from typing import Any, Protocol

import torch

from fedsgd.engines.base import Engine, Program
from fedsgd.engines.ir import Graph, Node
from fedsgd.engines.liveness import prune
from fedsgd.engines.primitives import Column
from fedsgd.engines.recorder import Recorder
from fedsgd.engines.refusal import Unsuited, Untraceable, users_line
from fedsgd.engines.tracer import trace
from fedsgd.engines.watch import Watch
from fedsgd.errors import FedSGDError


class Kernel(Protocol):
    """A graph that is bound to its tables. A call does it once for each run."""

    columns: list[Column]

    def __call__(self) -> None: ...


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

    return len(left) == len(right) and all(map(alike, left, right, strict=True))


class TracedEngine(Engine):
    """Raises `Untraceable`, with the reason, for a program that it could not repeat faithfully.

    `parts` are the user's objects that the program calls, by name. Their Python-side state is
    watched, except inside the `ignored` objects, and objects of the `ignored` types.
    """

    recorder = Recorder
    kernel: Kernel

    def __init__(
        self, program: Program, runs: int, seed: int, parts: dict[str, Any], ignored: tuple[Any, ...] = ()
    ) -> None:
        super().__init__(program, runs, seed)
        self._parts, self._ignored = parts, ignored
        self._seed = torch.tensor([seed])
        self._start(self._checked_trace())

    def _start(self, graph: Graph) -> None:
        self._compile(graph)

    def _compile(self, graph: Graph) -> None:
        """Set `kernel`."""
        raise NotImplementedError

    def _trace(self, filler: float) -> Graph:
        try:
            self._watch = Watch(self._parts, self._ignored)
            graph = trace(self.program, self._seed, self._watch, self.recorder(filler))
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
