"""How a training is divided among the processes of a job: by runs, or else by the cohort."""

import copy
from contextlib import suppress
from typing import Any

from torch import nn

from fedsgd.engines.base import EagerEngine, Engine
from fedsgd.ranks import Group, Ranks
from fedsgd.theory.problem import Model
from fedsgd.training.engine_choice import Watched, choose_engine
from fedsgd.training.program import Program
from fedsgd.training.recipe import Recipe
from fedsgd.training.share import Share
from fedsgd.training.shared_rounds import SharedRounds, obstacle_to_sharing


def adopt_first_start(model: Model, ranks: Ranks) -> None:
    """A module that each process has made for itself has drawn weights of its own."""
    if isinstance(model, nn.Module) and ranks.size > 1:
        start = ranks.of_first(model.state_dict())
        with suppress(RuntimeError):  # It is another model, which the comparison of the trainings will name.
            model.load_state_dict(start)


def _common_engine(
    share: Share, program: Program, recipe: Recipe, watched: Watched, notes: list[str]
) -> Engine:
    """Machines may differ in their choice, but one checkpoint holds them all. The first one decides."""
    own, said = copy.copy(recipe), len(notes)
    own.runs = share.runs
    engine = choose_engine(program, own, watched, notes)
    if (first := share.ranks.of_first((engine.name, engine.device))) != (engine.name, engine.device):
        del notes[said:]
        own.engine, own.device = first  # type: ignore[assignment]
        engine = choose_engine(program, own, watched, notes)
    return engine


def divide(
    steps: dict[str, Any], recipe: Recipe, ranks: Ranks, watched: Watched, notes: list[str]
) -> tuple[Share, Program, Engine]:
    """`steps` are the arguments of `Program`."""
    program: Program
    if isinstance(ranks, Group) and recipe.runs < ranks.size:
        if (obstacle := obstacle_to_sharing(recipe.cooperation, ranks.size)) is None:
            share, program, said = (
                Share(ranks, recipe.runs, whole=True),
                SharedRounds(ranks, **steps),
                list[str](),
            )
            engine = _common_engine(share, program, recipe, watched, said)
            is_eager = isinstance(engine, EagerEngine)
            obstacle = "the eager engine cannot share out a cohort" if is_eager else program.obstacle
            if obstacle is None:
                notes += said
                return share, program, engine
        notes.append(
            f"Only {recipe.runs} of the {ranks.size} processes can help: "
            f"there are no more runs, and {obstacle}."
        )
    share = Share(ranks, recipe.runs)
    program = Program(**steps, first_run=share.first if share.holders > 1 else None)
    engine = _common_engine(share, program, recipe, watched, notes)
    if isinstance(engine, EagerEngine):
        engine.seed_generators(share.first)
    return share, program, engine


def summary(share: Share, program: Program) -> dict[str, Any]:
    """The entry of summary.json. It is empty for one process."""
    if isinstance(program, SharedRounds):
        exchange = {"bytes_a_round": program.bytes, "exchange_seconds": program.seconds}
        return {"count": share.ranks.size, "shared": "cohort", **exchange}
    return {"count": share.ranks.size, "shared": "runs"} if share.ranks.size > 1 else {}


def advice(processes: dict[str, Any], seconds: float) -> list[str]:
    waited = processes.get("exchange_seconds", 0) / max(seconds, 1e-9)
    return [f"Exchanges took {waited:.0%} of the time, so fewer processes may be faster."] * (waited > 0.5)
