"""What a training needs to know about its optimizer before it starts."""

import math

from fedsgd.cooperation import Centralized, Federated
from fedsgd.errors import SettingError
from fedsgd.optim import GradientDescent, Optimizer, ProjectedSubgradient
from fedsgd.theory.problem import Problem
from fedsgd.theory.step_size import safe_step_size
from fedsgd.training.optimizers import as_factory, example_optimizer
from fedsgd.training.recipe import Recipe


class UpdateRule:
    """The optimizer's `factory`, an `example` of it, its `constraint`, and any `chosen_lr`."""

    def __init__(self, recipe: Recipe, problem: Problem) -> None:
        model, cooperation = problem.model, recipe.cooperation
        self.factory = as_factory(recipe.optimizer, recipe.model)
        self.example = example = example_optimizer(self.factory, model, recipe.model)
        self.is_ours = isinstance(example, Optimizer)
        is_projected = isinstance(example, ProjectedSubgradient)
        self.averaged = is_projected and bool(example.defaults["average"] and cooperation.updates)
        self.moves_all_weights = sum(len(group["params"]) for group in example.param_groups) >= len(
            model.shapes
        )
        self._decays = is_projected and example.defaults["schedule"] != "constant"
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

        self.chosen_lr: float | None = None
        if self.is_ours and (unset := [group for group in example.param_groups if group["lr"] is None]):
            self.chosen_lr = lr = self._safe_lr(recipe, problem)
            if cooperation.updates:
                problem.notes.append(
                    f"No lr was given, so it is {lr:g}, from the problem's curvature and gradients."
                )
            for group in unset:
                group["lr"] = lr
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

    def _safe_lr(self, recipe: Recipe, problem: Problem) -> float:
        sampler, cooperation = recipe.sampler, recipe.cooperation
        if isinstance(cooperation, Centralized) or cooperation.agents == 1:
            variance = sampler.variance * problem.weights.square().sum().item()
            worst_rows = min(1.0, variance)
        else:  # An agent that steps on its own data meets that data's curvature, and its own optimum's pull.
            variance, worst_rows = max(sampler.variance, 0.01), 1.0
        return safe_step_size(
            problem.risk,
            problem.model.weights().to(problem.evaluated.dtype),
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
