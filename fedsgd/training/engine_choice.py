"""Picks the fastest engine and device that run a program faithfully."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fedsgd.engines.base import EagerEngine, Engine
from fedsgd.engines.batched import BatchedEngine
from fedsgd.engines.batched.cost import batched_seconds_on_cpu, batched_seconds_on_gpu, is_faster_batched
from fedsgd.engines.fused import FusedEngine
from fedsgd.engines.gpu.choice import fused_seconds_on_cpu, fused_seconds_on_gpu, is_worth_a_gpu
from fedsgd.engines.ir import Graph
from fedsgd.engines.refusal import Unsuited, Untraceable
from fedsgd.errors import SettingError
from fedsgd.training.program import Program
from fedsgd.training.recipe import Recipe

Parts = dict[str, Any]
#: The user's objects that the program calls, and the objects and types inside them that may change.
Watched = tuple[Parts, tuple[Any, ...]]


class _Outpaced(Exception):
    """The fused engine could run the step, but the batched one should be faster on this device."""

    def __init__(self, device: str) -> None:
        on_cpu = "its matrix products are large enough to be faster there"
        super().__init__(on_cpu if device == "cpu" else "that spreads one run over the whole GPU")
        self.device = device


class _Choice:
    """Its methods raise `Unsuited` if they take the GPU, and that cannot run the step."""

    def __init__(
        self, program: Program, recipe: Recipe, watched: Watched, notes: list[str], device: str
    ) -> None:
        self.program, self.recipe, self.notes, self.device = program, recipe, notes, device
        self.parts, self._ignored = watched
        self._job, self._threads = (recipe.runs, recipe.steps), torch.get_num_threads()

    def _fused_device(self, graph: Graph) -> str:
        runs, may_batch = self.recipe.runs, self.recipe.engine == "auto"
        if graph.non_zeros and self.device != "cuda":
            return "cpu"  # Only there does a sparse row cost no more than its non-zeros.
        seconds: dict[tuple[str, str], float] = {}
        if self.device != "cuda":
            if may_batch and is_faster_batched(graph, runs, self._threads):
                seconds["batched", "cpu"] = batched_seconds_on_cpu(graph, *self._job, self._threads)
            else:
                seconds["fused", "cpu"] = fused_seconds_on_cpu(graph, *self._job, min(runs, self._threads))
        if self.device == "cuda" or (self.device == "auto" and is_worth_a_gpu(*seconds.values())):
            seconds["fused", "cuda"] = fused_seconds_on_gpu(graph, *self._job)
            if may_batch:
                seconds["batched", "cuda"] = batched_seconds_on_gpu(graph, *self._job)
        engine, device = min(seconds, key=seconds.__getitem__)
        if engine == "batched":
            raise _Outpaced(device)
        return device

    def _batched_device(self, graph: Graph) -> str:
        if self.device != "auto":
            return self.device
        on_cpu = batched_seconds_on_cpu(graph, *self._job, self._threads)
        return (
            "cuda" if is_worth_a_gpu(on_cpu) and batched_seconds_on_gpu(graph, *self._job) < on_cpu else "cpu"
        )

    def _with_schedule(self, make: Callable[[Parts], Engine]) -> Engine:
        """With the scheduler inside the kernel if it can be, and otherwise beside it."""
        if not (schedule := self.program.schedule):
            return make(self.parts)
        try:
            schedule.compiled = True
            return make(self.parts | {"scheduler": self.recipe.scheduler})
        except Untraceable as refusal:
            schedule.compiled = False
            engine = make(self.parts)
            self.notes.append(f"The scheduler runs in Python, at microseconds a step, because {refusal}.")
            return engine

    def fused(self) -> Engine:
        given = self.program, self.recipe.runs, self.recipe.seed
        return self._with_schedule(
            partial(FusedEngine, *given, ignored=self._ignored, device=self._fused_device)
        )

    def batched(self, device: str | None = None) -> Engine:
        if self.program.schedule:  # Beside torch's own overhead, the real scheduler costs nothing.
            self.program.schedule.compiled = False
        return BatchedEngine(
            self.program,
            self.recipe.runs,
            self.recipe.seed,
            self.parts,
            self._ignored,
            device=device or self._batched_device,
            steps=self.recipe.steps,
            note=self.notes.append,
        )

    def eager(self) -> Engine:
        return EagerEngine(self.program, self.recipe.runs, self.recipe.seed)

    def auto(self) -> Engine:
        try:
            return self.fused()
        except (Untraceable, _Outpaced) as error:
            reason = error
        try:
            engine = self.batched(reason.device if isinstance(reason, _Outpaced) else None)
        except Untraceable as refusal:
            if self.device == "cuda":
                raise Unsuited(f"only the eager engine can run it: {refusal}") from refusal
            self.notes.append(f"The step runs on the slow eager engine, because {refusal}.")
            return self.eager()
        self.notes.append(f"The step runs on the batched engine, because {reason}.")
        return engine


def choose_engine(program: Program, recipe: Recipe, watched: Watched, notes: list[str]) -> Engine:
    """A step down adds its reason to `notes`."""

    def on(device: str) -> Engine:
        try:
            return getattr(_Choice(program, recipe, watched, notes, device), recipe.engine)()
        except Untraceable as refusal:
            raise SettingError(
                f"The {recipe.engine} engine cannot run this step, because {refusal}."
            ) from refusal

    try:
        return on(recipe.device)
    except Unsuited as refusal:
        if recipe.device == "cuda":
            raise SettingError(
                f"The step cannot run on a GPU, because {refusal}. Use device cpu."
            ) from refusal
        notes.append(f"The step runs on the CPU and not on the GPU, because {refusal}.")
    return on("cpu")
