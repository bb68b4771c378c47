"""The parts of a training, fitted to each other. Training and analysis both start from this."""

from functools import cache

import torch

from fedsgd.data import AgentData
from fedsgd.theory.outlook import WORK, Outlook
from fedsgd.theory.problem import Problem
from fedsgd.training import assumptions
from fedsgd.training.recipe import Recipe
from fedsgd.training.rule import UpdateRule


class Problems:
    """Keeps the latest problem, so that the cells of a study read and solve it once."""

    def __init__(self) -> None:
        self._latest: tuple[tuple[object, ...], tuple[object, ...], Problem] | None = None

    def of(self, recipe: Recipe, data: AgentData) -> Problem:
        agents, law = recipe.cooperation.named_agents(), recipe.sampler.row_law()
        objects = recipe.model, recipe.loss, data
        key = *map(id, objects), agents, recipe.dtype, recipe.seed, None if law is None else law.tolist()
        if self._latest is None or self._latest[0] != key:
            self._latest = None
            problem = Problem(
                recipe.model,
                data,
                loss=recipe.loss,
                sampler=recipe.sampler,
                agents=agents,
                dtype=recipe.dtype and getattr(torch, recipe.dtype),
                seed=recipe.seed,
            )
            self._latest = key, objects, problem  # Holding the objects keeps their ids from being reused.
        return self._latest[2].for_training(recipe.sampler)


class Setup:
    def __init__(self, recipe: Recipe, data: AgentData, problems: Problems | None = None) -> None:
        self.recipe, self.problem = recipe, (problems or Problems()).of(recipe, data)
        recipe.cooperation.prepare(self.problem.weights.to(self.problem.dtype))
        recipe.cooperation.examine(self.problem)
        self.rule = UpdateRule(recipe, self.problem)
        self.optimum = cache(lambda: self.problem.optimum(self.rule.constraint))

    def outlook(self, work: float = WORK) -> Outlook:
        """The theory of plain gradient descent with this sampler and cooperation. May raise `NoTheory`."""
        problem = self.problem
        scheme = (
            assumptions.sampling(self.recipe.sampler, problem),
            assumptions.pooling(self.recipe.cooperation),
        )
        return problem.recall(
            ("outlook", *scheme, work), lambda: Outlook(problem, self.optimum(), *scheme, work)
        )
