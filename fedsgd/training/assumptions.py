"""Reads the theory's terms off a training's parts, or raises `NoTheory`.

A subclass may do anything, so only the very classes that the theory is about count.
"""

import math
from dataclasses import replace

import torch

from fedsgd.cooperation import (
    DGD,
    EXTRA,
    NEXT,
    Alone,
    AugDGM,
    Centralized,
    Cooperation,
    Diffusion,
    DIGing,
    ExactDiffusion,
    Federated,
    FedSGD,
    Gossip,
    LeastSquaresFusion,
    MultitaskDiffusion,
    NetworkMethod,
    PushSum,
    TokenWalk,
)
from fedsgd.data import Endless
from fedsgd.samplers import Bernoulli, FullBatch, Markov, MiniBatch, Queue, Sampler, Sequential
from fedsgd.theory.network.recursions import Method, Recursion
from fedsgd.theory.problem import Problem
from fedsgd.theory.scheme import NoTheory, Pooling, Sampling
from fedsgd.training.recipe import Recipe
from fedsgd.training.rule import UpdateRule, beyond_plain_steps

_METHODS: dict[type, Method] = {
    DGD: "dgd",
    Diffusion: "atc",
    PushSum: "atc",  # Where its u stays 1.
    MultitaskDiffusion: "multitask",
    EXTRA: "extra",
    ExactDiffusion: "exact_diffusion",
    DIGing: "diging",
    NEXT: "next",
    AugDGM: "aug_dgm",
}


def _uncovered(part: object) -> NoTheory:
    return NoTheory(f"it does not cover {type(part).__name__}")


def sampling(sampler: Sampler, problem: Problem) -> Sampling:
    if problem.process:
        raise NoTheory("for gradient descent, it covers no process of dependent samples")
    if type(sampler) is MiniBatch or (type(sampler) is Sequential and isinstance(problem.source, Endless)):
        return Sampling(sampler.batch_size)
    if type(sampler) is FullBatch:
        return Sampling(math.inf)
    if type(sampler) is Markov or type(sampler) is Queue:
        return Sampling(
            sampler.batch_size, chains=tuple(sampler.chains), starts_stationary=sampler.initial is None
        )
    if type(sampler) is Bernoulli:
        return replace(sampling(sampler.inner, problem), p=sampler.p)
    raise _uncovered(sampler)


def _recursion(method: NetworkMethod) -> Recursion:
    combination = method.combination
    if combination.period > 1:
        raise NoTheory("it covers no graph that varies in time")
    if combination.by_columns and not combination.is_doubly_stochastic:
        raise NoTheory("it covers PushSum only where the rows of its matrix sum to 1 too")
    return Recursion(
        method.order if isinstance(method, Diffusion) else _METHODS[type(method)],  # type: ignore[arg-type]
        combination.matrices[0],
        method.law,
        method.scales.double().numpy(),
        method.strength if isinstance(method, MultitaskDiffusion) else 0.0,
    )


def pooling(cooperation: Cooperation) -> Pooling:
    is_single = cooperation.agents == 1
    if type(cooperation) is Centralized:
        return Pooling()
    if type(cooperation) is Alone:
        return Pooling(alone=not is_single)
    if type(cooperation) is Federated or type(cooperation) is FedSGD:
        if not (cooperation.is_plain and cooperation.common_effort):
            raise NoTheory("it covers uniform cohorts that work equally and on time, and a plain server step")
        cohort = cooperation.cohort_size if cooperation.cohort_size < cooperation.agents else None
        return Pooling(cohort=cohort, local_steps=cooperation.common_effort, gain=cooperation.server_lr)
    if type(cooperation) is TokenWalk:
        if cooperation.tokens > 1:
            raise NoTheory("it covers a single token")
        aims = cooperation.scales.double() * torch.from_numpy(cooperation.law)
        if not torch.allclose(aims, cooperation.weights.double(), rtol=1e-6, atol=0):
            raise NoTheory("without reweight, the token minimises another risk than the one measured")
        return Pooling(walk=None if is_single else cooperation.chain)
    if isinstance(cooperation, NetworkMethod) and type(cooperation) in _METHODS:
        return Pooling(network=None if is_single else _recursion(cooperation))
    if type(cooperation) is Gossip:
        raise NoTheory("Gossip takes no gradient steps")
    if type(cooperation) is LeastSquaresFusion:
        raise NoTheory("LeastSquaresFusion reaches the optimum in one step")
    raise _uncovered(cooperation)


def constant_lr(recipe: Recipe, rule: UpdateRule) -> float:
    """The step size, if the optimizer is plain gradient descent with a single, constant one."""
    if (extra := beyond_plain_steps(rule.example)) == type(rule.example).__name__:
        raise NoTheory(f"it is that of the built-in rules, not of {extra}")
    if extra:
        raise NoTheory(f"it is that of plain gradient descent, without {extra}")
    return single_lr(recipe, rule)


def single_lr(recipe: Recipe, rule: UpdateRule) -> float:
    """The lr of all weights, if nothing changes the optimizer's work from outside."""
    optimizer, groups = rule.example, rule.example.param_groups
    if (
        "step" in vars(optimizer)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
    ):
        raise NoTheory("the optimizer has hooks")
    if recipe.scheduler:
        raise NoTheory("it needs a constant lr, and there is a scheduler")
    rates = {float(group["lr"]) for group in groups}
    if len(rates) > 1 or not min(rates) > 0 or not rule.moves_all_weights:
        raise NoTheory("it needs one positive lr for all weights")
    return rates.pop()
