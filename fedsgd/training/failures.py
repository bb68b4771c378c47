"""What can go wrong in the middle of a training, and what the user is told."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedsgd.engines.refusal import is_library
from fedsgd.engines.watch import Watch
from fedsgd.errors import DivergenceError, SettingError
from fedsgd.objective import FlatModel
from fedsgd.theory.model_checks import is_untouched, snapshot
from fedsgd.training.learner import Fault
from fedsgd.training.recipe import Recipe
from fedsgd.training.setup import Setup


@contextmanager
def keeping_buffers(model: FlatModel) -> Iterator[None]:
    """A trace refuses a step that changes the module's own buffers. Eagerly, it shows only afterwards."""
    before = snapshot(model.buffers())
    yield
    if not is_untouched(model.buffers(), before):
        raise SettingError(
            f"{type(model.module).__name__} changed a buffer in training, but not on the trial batches. "
            "Give it the attribute changes_buffers = True."
        )


@contextmanager
def sharing_no_state(recipe: Recipe, ignored: tuple[Any, ...]) -> Iterator[None]:
    """One object serves all runs, and a compression all agents too, so its attributes cannot be state."""
    names = ("compression", "fusion", "attack", "cooperation") if recipe.runs > 1 else ("compression",)
    parts = {name: part for name in names if not is_library(type(part := getattr(recipe, name)).__module__)}
    watch = Watch(parts, ignored, strict=False) if parts else None
    yield
    if watch and (changed := watch.change(within=tuple(parts))):
        raise SettingError(
            f"The step changes {changed}, which all runs, and for a compression all agents, would share. "
            "Keep it in the state that a cooperation's start returns, or use a single run."
        )


def divergence(setup: Setup, step: int, run: int, fault: Fault | None) -> DivergenceError:
    recipe, agent = setup.recipe, None
    place = f"step {step:,}" + (f" of run {run}" if recipe.runs > 1 else "")
    if fault is None:
        cause = "the weights became huge or NaN."
    elif fault.agents > 1:
        cause = f"{fault.agents:,} agents gave NaN or infinity."
    else:
        agent, cause = (
            fault.agent,
            f"agent {fault.agent} gave NaN or infinity. Check its data against the loss.",
        )
    advice = f"Try {setup.rule.advice_on_divergence()}. Features of unlike sizes also call for standardising."
    effects = recipe.cooperation.link.effects
    if "attack" in effects and not recipe.fusion:
        advice = "The attack may be the cause, which a fusion such as Median withstands."
    elif others := effects - {"fusion"}:
        advice += f" The {min(others)} may be the cause too."
    return DivergenceError(f"Training diverged at {place}: {cause} {advice}", step, run, agent)
