"""Picks the fastest engine and device that run a program faithfully."""

from typing import Any

import networkx as nx

from fedsgd.engines.base import EagerEngine, Engine
from fedsgd.engines.fused import FusedEngine
from fedsgd.engines.refusal import Unsuited, Untraceable
from fedsgd.errors import SettingError
from fedsgd.training.program import Program
from fedsgd.training.recipe import Recipe


def choose_engine(program: Program, recipe: Recipe, parts: dict[str, Any], notes: list[str]) -> Engine:
    """`parts` are the user's objects that the program calls. Each step down adds its reason to `notes`."""

    def fused(parts: dict[str, Any]) -> Engine:
        try:
            engine = FusedEngine(
                program,
                recipe.runs,
                recipe.seed,
                parts,
                (nx.Graph,),
                device=recipe.device,
                steps=recipe.steps,
            )
        except Unsuited as refusal:
            raise SettingError(
                f"The step cannot run on a GPU, because {refusal}. Use device cpu."
            ) from refusal
        if engine.passed_over:
            notes.append(f"The step runs on the CPU and not on the GPU, because {engine.passed_over}.")
        return engine

    if recipe.engine != "eager":
        reason = None
        if schedule := program.schedule:
            try:
                schedule.compiled = True
                return fused(parts | {"scheduler": recipe.scheduler})
            except Untraceable as refusal:
                schedule.compiled, reason = False, refusal
        try:
            engine = fused(parts)
        except Untraceable as refusal:
            if recipe.engine == "fused" or recipe.device == "cuda":
                only = ", which alone uses a GPU," * (recipe.device == "cuda")
                raise SettingError(
                    f"The fused engine{only} cannot run this step, because {refusal}."
                ) from refusal
            notes.append(f"The step runs on the slow eager engine, because {refusal}.")
        else:
            if reason:
                notes.append(f"The scheduler runs in Python, at microseconds a step, because {reason}.")
            return engine
    return EagerEngine(program, recipe.runs, recipe.seed)
