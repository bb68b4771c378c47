"""The step size of a fedsgd optimizer that was given none."""

import copy
import math

from fedsgd.cooperation import Alone, Centralized
from fedsgd.errors import SettingError
from fedsgd.objective import Risk
from fedsgd.optim import Constraint, MirrorDescent, Optimizer, ProjectedSubgradient
from fedsgd.theory.problem import Problem
from fedsgd.theory.steepness import steepness
from fedsgd.theory.step_size import batch_curvature, safe_step_size
from fedsgd.training.recipe import Recipe


def _mirror_lr(example: MirrorDescent, recipe: Recipe, problem: Problem) -> tuple[float, str] | None:
    schedule, extent = example.param_groups[0]["schedule"], example.mirror().extent(problem.model.size)
    if schedule == "adagrad":
        if math.isinf(extent):
            raise SettingError(
                "AdaGrad takes its step size from a bounded domain; give optimizer.radius or lr"
            )
        return extent / math.sqrt(2), "the domain's extent"
    if math.isinf(extent) or not (steepest := steepness(problem, example.mirror()).value):
        return None
    steepest *= recipe.sampler.amplification * recipe.cooperation.amplification
    horizon = math.sqrt(recipe.steps) if schedule == "constant" else 2
    return extent / (steepest * horizon), "the domain's extent and the largest gradient"


def _network_lr(recipe: Recipe, problem: Problem, *, pooled: bool) -> float | None:
    """1/(2L), as for a convex model, but with the L of the batches that training meets, in its own mode."""
    sampler, risk, model = recipe.sampler, problem.risk, problem.model.copy(problem.evaluated.dtype)
    rows = max(sampler.nominal_batch_size(1), 1 / sampler.variance if sampler.variance else math.inf)
    if pooled and not problem.habits.mixes_rows:
        rows /= problem.weights.square().sum().item()
    problem.habits.check_batch(rows)
    curvature = batch_curvature(
        Risk(model, risk.features, risk.targets),
        model.weights(),
        rows,
        pooled=pooled,
        normalised=problem.habits.mixes_rows,
    )
    amplification = sampler.amplification * recipe.cooperation.amplification
    return float(f"{1 / (2 * amplification * curvature):.2g}") if 0 < curvature < math.inf else None


def _safe_lr(recipe: Recipe, problem: Problem, constraint: Constraint | None, decays: bool) -> float:
    sampler, cooperation = recipe.sampler, recipe.cooperation
    pooled = isinstance(cooperation, Centralized) or cooperation.agents == 1
    if not problem.is_convex and (lr := _network_lr(recipe, problem, pooled=pooled)):
        return lr
    if pooled:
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
        horizon=1 if decays else recipe.steps,
        reach=constraint.reach(problem.model.size) if constraint else math.inf,
    )


def default_lr(example: Optimizer, recipe: Recipe, problem: Problem) -> tuple[float, str]:
    """The value, and what it comes from."""
    if isinstance(example, MirrorDescent) and (found := _mirror_lr(example, recipe, problem)):
        return float(f"{found[0]:.3g}"), found[1]
    is_scheduled = isinstance(example, ProjectedSubgradient | MirrorDescent)
    decays = is_scheduled and example.param_groups[0]["schedule"] != "constant"
    lr = None if decays else recipe.cooperation.safe_lr(problem)
    if lr is None or recipe.sampler.variance:  # A cooperation's own rule takes no account of noise.
        lr = min(lr or math.inf, _safe_lr(recipe, problem, example.constraint(), decays))
    if lr > (largest := recipe.cooperation.largest_lr / recipe.sampler.amplification):
        return float(f"{largest:.3g}"), "the cooperation's stability limit"
    return float(f"{lr:.3g}"), "the problem's curvature and gradients"


def default_inner_lr(recipe: Recipe, problem: Problem) -> float:
    """A step that one agent can take on one batch. It defines the aim, so the cooperation has no say."""
    alone = copy.copy(recipe)
    alone.cooperation = Alone()
    alone.cooperation.prepare(problem.weights)
    return float(f"{_safe_lr(alone, problem, None, decays=True):.3g}")
