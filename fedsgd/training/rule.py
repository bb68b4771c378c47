"""What a training needs to know about its optimizer before it starts."""

import math
from typing import Any

from fedsgd.cooperation import Alone, Centralized, Cooperation, Federated, TokenWalk
from fedsgd.errors import SettingError
from fedsgd.optim import Averaging, GradientDescent, MirrorDescent, Optimizer, ProjectedSubgradient
from fedsgd.theory.problem import Problem
from fedsgd.theory.scheme import NoTheory
from fedsgd.theory.steepness import steepness
from fedsgd.theory.step_size import safe_step_size
from fedsgd.training import streams
from fedsgd.training.optimizers import as_factory, example_optimizer, fill_in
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


class UpdateRule:
    """The optimizer's `factory`, an `example` of it, its `constraint`, and what was `chosen` for it."""

    def __init__(self, recipe: Recipe, problem: Problem) -> None:
        model, cooperation = problem.model, recipe.cooperation
        self.factory = as_factory(recipe.optimizer, recipe.model)
        self.example = example = example_optimizer(self.factory, model, recipe.model)
        self.is_ours = isinstance(example, Optimizer)
        self.averaged = isinstance(example, Averaging) and bool(
            example.defaults["average"] and cooperation.updates
        )
        self.moves_all_weights = sum(len(group["params"]) for group in example.param_groups) >= len(
            model.shapes
        )
        self.chosen: dict[str, Any] = {}
        if isinstance(example, MirrorDescent):
            self._settle_schedule(example, cooperation, problem.notes)
        is_scheduled = isinstance(example, ProjectedSubgradient | MirrorDescent)
        self._decays = is_scheduled and example.param_groups[0]["schedule"] != "constant"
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

        if self.is_ours and any(group["lr"] is None for group in example.param_groups):
            self.chosen["lr"], basis = self._default_lr(recipe, problem)
            if cooperation.updates:
                problem.notes.append(f"No lr was given, so it is {self.chosen['lr']:g}, from {basis}.")
        if isinstance(example, MirrorDescent) and example.defaults["mixing_time"] == "known":
            self.chosen["mixing_time"] = time = _mixing_time(recipe, problem)
            problem.notes.append(f"The step size takes the mixing time as {time:,.0f} steps.")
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

    def _default_lr(self, recipe: Recipe, problem: Problem) -> tuple[float, str]:
        """The value, and what it comes from."""
        if isinstance(self.example, MirrorDescent) and (lr := self._mirror_lr(self.example, recipe, problem)):
            return float(f"{lr:.3g}"), "the domain's extent" + " and the largest gradient" * (
                self.example.param_groups[0]["schedule"] != "adagrad"
            )
        lr = None if self._decays else recipe.cooperation.safe_lr(problem)
        if lr is None or recipe.sampler.variance:  # A cooperation's own rule takes no account of noise.
            lr = min(lr or math.inf, self._safe_lr(recipe, problem))
        return float(f"{lr:.3g}"), "the problem's curvature and gradients"

    def _mirror_lr(self, example: MirrorDescent, recipe: Recipe, problem: Problem) -> float | None:
        schedule, extent = example.param_groups[0]["schedule"], example.mirror().extent(problem.model.size)
        if math.isinf(extent):
            if schedule == "adagrad":
                raise SettingError(
                    "AdaGrad takes its step size from a bounded domain; give optimizer.radius or lr"
                )
            return None
        if schedule == "adagrad":
            return extent / math.sqrt(2)
        steepest = steepness(problem, example.mirror()).value
        steepest *= recipe.sampler.amplification * recipe.cooperation.amplification
        return (
            extent / steepest / (math.sqrt(recipe.steps) if schedule == "constant" else 2)
            if steepest
            else None
        )

    def _safe_lr(self, recipe: Recipe, problem: Problem) -> float:
        sampler, cooperation = recipe.sampler, recipe.cooperation
        if isinstance(cooperation, Centralized) or cooperation.agents == 1:
            variance = sampler.variance * problem.weights.square().sum().item()
            worst_rows = min(1.0, variance)
        else:  # An agent that steps on its own data meets that data's curvature, and its own optimum's pull.
            variance, worst_rows = max(sampler.variance, 0.01), 1.0
        samples = problem.risk
        if process := problem.process:
            samples = problem.risk_on(process.samples()) if process.samples else samples
            # The noise of dependent samples averages out that much more slowly.
            variance *= process.mixing().time() if process.mixing else 1
        return safe_step_size(
            problem.risk,
            problem.model.weights().to(problem.evaluated.dtype),
            samples=samples,
            variance=variance,
            worst_rows=worst_rows,
            amplification=sampler.amplification * cooperation.amplification,
            horizon=1 if self._decays else recipe.steps,
            reach=self.constraint.reach(problem.model.size) if self.constraint else math.inf,
        )

    def advice_on_divergence(self) -> str:
        advice = f"a smaller optimizer.lr than {self.lr:g}" if self.lr else "smaller steps"
        if self.is_ours and self.chosen_lr is None:
            advice += ", or leave it out to have a safe one chosen"
        return advice
