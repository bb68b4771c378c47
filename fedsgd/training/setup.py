"""The parts of a training, fitted to each other. Training and analysis both start from this."""

from functools import cache, partial

import torch

from fedsgd.data import AgentData, Rows
from fedsgd.errors import SettingError
from fedsgd.links import Link, PerSample
from fedsgd.links.privacy import PrivateBatches
from fedsgd.parts import LINKS
from fedsgd.samplers import Sampler
from fedsgd.theory.outlook import WORK, Outlook
from fedsgd.theory.problem import Problem
from fedsgd.theory.scheme import NoTheory
from fedsgd.training import assumptions
from fedsgd.training.recipe import Recipe
from fedsgd.training.rule import UpdateRule
from fedsgd.training.usage import usage_of


class Problems:
    """Keeps the latest problem, so that the cells of a study read and solve it once."""

    def __init__(self) -> None:
        self._key: tuple[object, ...] = ()
        self._held: tuple[object, ...] = ()  # So that no other object takes an id of the key.
        self._problem: Problem | None = None

    def of(self, recipe: Recipe, data: AgentData) -> Problem:
        objects, agents = (recipe.model, recipe.loss, data), recipe.cooperation.named_agents()
        key = *map(id, objects), agents, recipe.dtype, recipe.seed
        if self._problem is None or key != self._key or not self._problem.suits(recipe.sampler):
            self._key, self._held, self._problem = key, objects, None
            self._problem = Problem(
                recipe.model,
                data,
                loss=recipe.loss,
                sampler=recipe.sampler,
                agents=agents,
                dtype=recipe.dtype and getattr(torch, recipe.dtype),
                seed=recipe.seed,
            )
        return self._problem.for_training()


class Setup:
    def __init__(self, recipe: Recipe, data: AgentData, problems: Problems | None = None) -> None:
        recipe.fit_to(data)
        self.recipe, self.problem = recipe, (problems or Problems()).of(recipe, data)
        problem, cooperation = self.problem, recipe.cooperation
        #: The sampler that the step calls.
        self.sampler = recipe.sampler
        if isinstance(recipe.privacy, PerSample):
            sizes = problem.source.sizes if isinstance(problem.source, Rows) else None
            self.sampler = PrivateBatches(recipe.privacy, recipe.sampler, sizes)
        cooperation.seed = recipe.seed
        cooperation.prepare(problem.weights.to(problem.dtype))
        cooperation.plan_work(partial(usage_of, problem, self.sampler, counted=True))
        cooperation.examine(problem)
        parts = {name: getattr(recipe, name) for name in LINKS}
        may_miss = type(recipe.sampler).estimate is not Sampler.estimate
        cooperation.attach(Link(cooperation.agents, problem.model.size, **parts, may_miss=may_miss))
        if recipe.privacy and not cooperation.updates:
            raise SettingError(
                f"{type(cooperation).__name__} takes no gradients, so privacy would protect nothing"
            )
        problem.notes += cooperation.link.notes()
        self.rule = UpdateRule(recipe, self.problem)
        self.optimum = cache(lambda: self.problem.optimum(self.rule.constraint))

    @property
    def beyond_theory(self) -> str | None:
        """Why none of the theory applies, if a link is the reason."""
        used = self.recipe.cooperation.link.effects | ({"privacy"} if self.recipe.privacy else set())
        return f"it does not cover {min(used)}" if used else None

    def outlook(self, work: float = WORK) -> Outlook:
        """The theory of plain gradient descent with this sampler and cooperation. May raise `NoTheory`."""
        if reason := self.beyond_theory:
            raise NoTheory(reason)
        problem = self.problem
        scheme = (
            assumptions.sampling(self.recipe.sampler, problem),
            assumptions.pooling(self.recipe.cooperation),
        )
        return problem.recall(
            ("outlook", *scheme, work), lambda: Outlook(problem, self.optimum(), *scheme, work)
        )
