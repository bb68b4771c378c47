"""Picks the fastest engine that runs a program faithfully."""

from typing import Any

import networkx as nx

from fedsgd.engines.base import EagerEngine, Engine
from fedsgd.engines.fused import FusedEngine
from fedsgd.engines.refusal import Untraceable
from fedsgd.errors import SettingError
from fedsgd.training.program import Program
from fedsgd.training.recipe import Recipe


def choose_engine(program: Program, recipe: Recipe, parts: dict[str, Any], notes: list[str]) -> Engine:
    """`parts` are the user's objects that the program calls. Each step down adds its reason to `notes`."""

    def fused(parts: dict[str, Any]) -> Engine:
        return FusedEngine(program, recipe.runs, recipe.seed, parts, ignored=(nx.Graph,))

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
            if recipe.engine == "fused":
                raise SettingError(f"The fused engine cannot run this step, because {refusal}.") from refusal
            notes.append(f"The step runs on the slow eager engine, because {refusal}.")
        else:
            if reason:
                notes.append(f"The scheduler runs in Python, at microseconds a step, because {reason}.")
            return engine
    return EagerEngine(program, recipe.runs, recipe.seed)
