"""Compiles a graph with Triton, which keeps the machine code on disk, and launches it."""

import contextlib
import hashlib
import linecache
import os
import tempfile
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fedsgd.engines.gpu.choice import processors, refusing_on_failure
from fedsgd.engines.gpu.function import Function
from fedsgd.engines.gpu.layout import WARP, team_of_runs
from fedsgd.engines.gpu.lookahead import look_ahead
from fedsgd.engines.gpu.memory import Inputs, MirroredMemory
from fedsgd.engines.interface import cache_folder
from fedsgd.engines.ir import Graph
from fedsgd.engines.primitives import Column
from fedsgd.engines.refusal import Unsuited
lazy from fedsgd.engines.gpu.interpreted import STAND_INS

OPTIONS = {
    # A fused multiply-add inside a reduction would leave the threads with sums that differ in the
    # last bit, and they could then part at a branch.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,  # Keep float32's subnormal numbers.
    "num_stages": 1,  # No load may move ahead of a barrier.
}


@triton.jit
def multiply(a, b):  # type: ignore[no-untyped-def]
    return a * b


@lru_cache(maxsize=32)
def load(text: str) -> Any:
    """The Triton function that this text defines."""
    namespace = {"__name__": __name__, "tl": tl, "libdevice": libdevice, "multiply": multiply}
    if triton.knobs.runtime.interpret:
        namespace |= STAND_INS
    # Triton reads a function's source, as a traceback would.
    name = f"<fedsgd kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), namespace)
    return triton.jit(namespace["kernel"], do_not_specialize=["runs"])


@contextlib.contextmanager
def _our_cache() -> Iterator[None]:
    """Triton cannot work without a folder to write to."""
    folder = cache_folder() / "triton"
    with contextlib.suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        folder.mkdir(exist_ok=True)
    with triton.knobs.cache.scope(), tempfile.TemporaryDirectory() as spare:
        triton.knobs.cache.dir = str(folder) if os.access(folder, os.W_OK) else spare
        yield


class Kernel:
    """The compiled program, bound to its tables. Raises `Unsuited` if this GPU cannot run it."""

    def __init__(self, graph: Graph, memory: MirroredMemory) -> None:
        self._memory, device = memory, memory.device
        team = team_of_runs(graph, memory.runs, processors())
        if team.lanes == 1:
            look_ahead(graph)
        function = Function(graph, team)
        self.text, self._interface = function.text, function.interface
        self.columns = self._interface.columns
        self._grid = (-(-memory.runs // team.lanes),)
        self.options: dict[str, Any] = {"num_warps": team.size // WARP, **OPTIONS}
        self.function = load(self.text)
        self._inputs = Inputs(device)
        with refusing_on_failure():
            scratch = torch.empty(
                self._grid[0] * self._interface.scratch_bytes + 1, dtype=torch.uint8, device=device
            )
            self._failures = torch.zeros(memory.runs, dtype=torch.int32, device=device)
            self._own = self._interface.constant_values().to(device), scratch, self._failures, memory.runs
            arguments = self.arguments()
        if device.type == "cuda":
            self._compile(arguments)

    def _compile(self, arguments: list[Any]) -> None:
        try:
            with _our_cache():
                # A launch of no programs builds and loads all that a real one needs.
                self.function[(0,)](*arguments, **self.options)
        except Exception as error:
            raise Unsuited(f"Triton could not build the kernel: {str(error).strip()[-300:]}") from error

    def arguments(self) -> list[Any]:
        sources = self._interface.inputs.values()
        return [
            *(self._memory.lend(x) if isinstance(x, Column) else self._inputs.current(x) for x in sources),
            *self._own,
        ]

    def __call__(self) -> None:
        with np.errstate(all="ignore"):  # The interpreter computes in NumPy, on padding too.
            self.function[self._grid](*self.arguments(), **self.options)
        codes = self._failures.cpu()
        self._interface.check(int(codes[codes.bool().int().argmax()]))
