"""What a training needs to know about its optimizer before it starts."""

import math
from typing import Any

import torch

from fedsgd.cooperation import Alone, Centralized, Cooperation, Federated, TokenWalk
from fedsgd.cooperation.meta import MetaLearning
from fedsgd.errors import SettingError
from fedsgd.optim import Averaging, GradientDescent, MirrorDescent, Optimizer, ProjectedSubgradient
from fedsgd.theory.problem import Problem
from fedsgd.theory.scheme import NoTheory
from fedsgd.training import streams
from fedsgd.training.default_lr import default_inner_lr, default_lr
from fedsgd.training.optimizers import Factory, as_factory, example_optimizer, fill_in
from fedsgd.training.recipe import Recipe


def _mixing_time(recipe: Recipe, problem: Problem) -> float:
    try:
        if math.isinf(time := streams.mixing(recipe.sampler, recipe.cooperation, problem).time()):
            raise NoTheory("the stream mixes too slowly to tell")
    except NoTheory as reason:
        raise SettingError(
            f"optimizer.mixing_time cannot be known, because {reason}. Give a number."
        ) from None
    return time


def _server(cooperation: Cooperation, problem: Problem, given_model: Any) -> Factory | None:
    if (rule := cooperation.server_rule()) is None:
        return None
    example = example_optimizer(factory := as_factory(rule, given_model), problem.model, given_model)
    if isinstance(example, Optimizer) and (
        example.defaults["lr"] is None
        or isinstance(example, Averaging | MirrorDescent)
        or example.constraint()
    ):
        raise SettingError("cooperation.server_optimizer needs an lr, and can neither average nor project")
    return factory


def beyond_plain_steps(optimizer: torch.optim.Optimizer) -> str | None:
    """The class or the setting that makes the optimizer more than w ← w − lr·g, if there is one."""
    if type(optimizer) not in (GradientDescent, torch.optim.SGD):
        return type(optimizer).__name__
    extras = ("momentum", "weight_decay", "maximize")
    return next((name for name in extras if any(group.get(name) for group in optimizer.param_groups)), None)


class UpdateRule:
    """The optimizer's `factory`, an `example` of it, its `constraint`, and what was `chosen` for it."""

    def __init__(self, recipe: Recipe, problem: Problem) -> None:
        model, cooperation = problem.model, recipe.cooperation
        self.factory = as_factory(recipe.optimizer, recipe.model)
        self.example = example = example_optimizer(self.factory, model, recipe.model)
        self.server = _server(cooperation, problem, recipe.model)
        self.is_ours = isinstance(example, Optimizer)
        self.averaged = isinstance(example, Averaging) and bool(
            example.defaults["average"] and cooperation.updates
        )
        self.moves_all_weights = sum(len(group["params"]) for group in example.param_groups) >= len(
            model.shapes
        )
        if cooperation.needs_plain_steps and (extra := beyond_plain_steps(example)):
            raise SettingError(
                f"{type(cooperation).__name__} needs plain steps w ← w − lr·g, and would miss its target "
                f"with {extra}. Use GradientDescent, with a scheduler if you like, or another method."
            )
        self.chosen: dict[str, Any] = {}
        if isinstance(example, MirrorDescent):
            self._settle_schedule(example, cooperation, problem.notes)
        self.constraint = example.constraint() if isinstance(example, Optimizer) else None
        if self.constraint:
            if not cooperation.suits_constraints:
                raise SettingError(
                    f"{type(cooperation).__name__} does not find the optimum when {type(example).__name__} "
                    "projects on a set; drop the constraint, or choose another cooperation"
                )
            start = model.weights()
            self.constraint.project_([start])
            model.load(start)

        if isinstance(example, Optimizer) and any(group["lr"] is None for group in example.param_groups):
            earlier = recipe.earlier_lr and (recipe.earlier_lr, "the run that is resumed")
            self.chosen["lr"], basis = earlier or default_lr(example, recipe, problem)
            if cooperation.updates:
                problem.notes.append(f"No lr was given, so it is {self.chosen['lr']:g}, from {basis}.")
        if isinstance(example, MirrorDescent) and example.defaults["mixing_time"] == "known":
            self.chosen["mixing_time"] = time = _mixing_time(recipe, problem)
            problem.notes.append(f"The step size takes the mixing time as {time:,.0f} steps.")
        if isinstance(cooperation, MetaLearning):
            given = cooperation.inner_lr
            cooperation.inner_step = step = default_inner_lr(recipe, problem) if given is None else given
            problem.notes += [f"No inner_lr was given, so it is {step:g}."] * (given is None)
        self.chosen_lr = self.chosen.get("lr")
        for group in example.param_groups:
            fill_in(group, self.chosen)
        first = example.param_groups[0].get("lr")
        self.lr = float(first) if isinstance(first, int | float) and cooperation.updates else None
        if isinstance(cooperation, Federated) and type(example) not in (
            GradientDescent,
            ProjectedSubgradient,
        ):
            problem.notes.append(
                "Each agent keeps its optimizer's state between rounds."
                if cooperation.keep_state
                else "Optimizer state is reset each round; cooperation.keep_state keeps it."
            )

    def _settle_schedule(self, example: MirrorDescent, cooperation: Cooperation, notes: list[str]) -> None:
        """Agents that scale their steps by their own gradients pull a shared model to another optimum."""
        group, name = example.param_groups[0], type(cooperation).__name__
        is_shared = cooperation.agents > 1 and not isinstance(cooperation, Centralized | TokenWalk | Alone)
        is_reset = isinstance(cooperation, Federated) and not cooperation.keep_state
        if group["schedule"] is None:
            self.chosen["schedule"] = "inverse_sqrt" if is_shared or is_reset else example.default_schedule()
            fill_in(group, self.chosen)
            notes.append(f"No schedule was given, so it is {group['schedule']}.")
        if (is_shared or is_reset) and (group["schedule"] == "adagrad" or group["mixing_time"] == "online"):
            raise SettingError(
                f"Under {name}, steps that adapt to each agent's own gradients miss the optimum. "
                "Use optimizer.schedule inverse_sqrt, with a number as optimizer.mixing_time."
            )

    def advice_on_divergence(self) -> str:
        advice = f"a smaller optimizer.lr than {self.lr:g}" if self.lr else "smaller steps"
        if self.is_ours and self.chosen_lr is None:
            advice += ", or leave it out to have a safe one chosen"
        return advice
