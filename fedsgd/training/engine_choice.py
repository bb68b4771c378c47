"""Picks the fastest engine and device that run a program faithfully."""

from collections.abc import Callable
from typing import Any

import torch

from fedsgd.engines.base import EagerEngine, Engine
from fedsgd.engines.batched import BatchedEngine
from fedsgd.engines.cost import is_faster_batched
from fedsgd.engines.fused import FusedEngine
from fedsgd.engines.ir import Graph
from fedsgd.engines.refusal import Unsuited, Untraceable
from fedsgd.errors import SettingError
from fedsgd.training.program import Program
from fedsgd.training.recipe import Recipe

Parts = dict[str, Any]
#: The user's objects that the program calls, and the objects and types inside them that may change.
Watched = tuple[Parts, tuple[Any, ...]]


class _Outpaced(Exception):
    """The fused engine could run the step, but the batched one should be faster."""


class _Choice:
    def __init__(self, program: Program, recipe: Recipe, watched: Watched, notes: list[str]) -> None:
        self.program, self.recipe, self.notes = program, recipe, notes
        self.parts, self._ignored = watched

    def _vet(self, graph: Graph) -> None:
        if self.recipe.engine == "auto" and is_faster_batched(
            graph, self.recipe.runs, torch.get_num_threads()
        ):
            raise _Outpaced("its matrix products are large enough to be faster there")

    def _fused(self, parts: Parts) -> Engine:
        recipe = self.recipe
        try:
            engine = FusedEngine(
                self.program,
                recipe.runs,
                recipe.seed,
                parts,
                self._ignored,
                device=recipe.device,
                steps=recipe.steps,
                vet=self._vet,
            )
        except Unsuited as refusal:
            raise SettingError(
                f"The step cannot run on a GPU, because {refusal}. Use device cpu."
            ) from refusal
        if engine.passed_over:
            self.notes.append(f"The step runs on the CPU and not on the GPU, because {engine.passed_over}.")
        return engine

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
        return self._with_schedule(self._fused)

    def batched(self) -> Engine:
        if self.program.schedule:  # Beside torch's own overhead, the real scheduler costs nothing.
            self.program.schedule.compiled = False
        return BatchedEngine(self.program, self.recipe.runs, self.recipe.seed, self.parts, self._ignored)

    def eager(self) -> Engine:
        return EagerEngine(self.program, self.recipe.runs, self.recipe.seed)

    def fastest(self) -> Engine:
        try:
            return self.fused()
        except (Untraceable, _Outpaced) as error:
            reason = error
        try:
            engine = self.batched()
        except Untraceable as refusal:
            self.notes.append(f"The step runs on the slow eager engine, because {refusal}.")
            return self.eager()
        self.notes.append(f"The step runs on the batched engine, because {reason}.")
        return engine


def choose_engine(program: Program, recipe: Recipe, watched: Watched, notes: list[str]) -> Engine:
    """A step down adds its reason to `notes`."""
    choice, on_gpu = _Choice(program, recipe, watched, notes), recipe.device == "cuda"
    name = "fused" if on_gpu else recipe.engine
    try:
        return choice.fastest() if name == "auto" else getattr(choice, name)()
    except Untraceable as refusal:
        only = ", which alone uses a GPU," * on_gpu
        raise SettingError(f"The {name} engine{only} cannot run this step, because {refusal}.") from refusal
