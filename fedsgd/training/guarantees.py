"""The bounds on the averaged iterate that hold for a training."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedsgd.chains.mixing import spectral_mixing
from fedsgd.cooperation import Centralized, TokenWalk
from fedsgd.optim import MirrorDescent, ProjectedSubgradient
from fedsgd.optim.mirrors import Entropic, Euclidean
from fedsgd.optim.projected import SCHEDULES
from fedsgd.theory.ergodic import ErgodicBound
from fedsgd.theory.outlook import require_same_in_training
from fedsgd.theory.scheme import NoTheory
from fedsgd.theory.steepness import steepness
from fedsgd.training import assumptions, streams
from fedsgd.training.setup import Setup

COVERED = (ProjectedSubgradient, MirrorDescent)
CONFIDENCE = 0.95


def _step_sizes(setup: Setup) -> tuple[float, float]:
    """lr and decay, of step sizes lr/t^decay."""
    lr, group = assumptions.single_lr(setup.recipe, setup.rule), setup.rule.example.param_groups[0]
    time = group.get("mixing_time", 1)
    if group["schedule"] == "adagrad" or time == "online":
        raise NoTheory(
            "these steps adapt to the samples, and it needs fixed ones (inverse_sqrt, with a fixed τ)"
        )
    decay = SCHEDULES[group["schedule"]]
    return group.get("gain", 1) * lr / math.sqrt(time if decay else 2 * time - 1), decay


def guarantees(setup: Setup, steps: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Bounds on the excess risk by their kind, and the constants behind them. May raise `NoTheory`."""
    recipe, problem, rule, size = setup.recipe, setup.problem, setup.rule, setup.problem.model.size
    mirror = rule.example.mirror() if isinstance(rule.example, MirrorDescent) else Euclidean(rule.constraint)
    if not rule.averaged or math.isinf(mirror.extent(size)):
        raise NoTheory(f"for {type(rule.example).__name__}, it needs averaging and a bounded domain")
    if len(rule.example.param_groups) > 1:
        raise NoTheory("it needs a single group of parameters")
    lr, decay = _step_sizes(setup)
    if isinstance(mirror, Entropic):
        centre = torch.full_like(problem.start, mirror.domain.centre(size))
        if decay or mirror.coordinates(size) < 8 or not torch.allclose(problem.model.weights(), centre):
            raise NoTheory(
                "for the entropic map, it needs a constant step, 8 coordinates and a uniform start"
            )
    cooperation, pooling = recipe.cooperation, assumptions.pooling(recipe.cooperation)
    if type(cooperation) not in (Centralized, TokenWalk) and (pooling.alone or not pooling.is_direct):
        raise NoTheory("it covers a single learner, or a single token")
    require_same_in_training(problem)
    limit = steepness(problem, mirror)
    if limit.doubt:
        raise NoTheory(limit.doubt)

    stream = streams.mixing(recipe.sampler, cooperation, problem)
    scaled = limit.value * recipe.sampler.amplification * (cooperation.amplification if pooling.walk else 1)
    bound = ErgodicBound(scaled, mirror.extent(size), stream, from_start=isinstance(mirror, Entropic))
    lines = {"bound": bound.excess_risk(lr, steps, decay)}
    if stream.is_uniform:
        lines["bound_95"] = bound.excess_risk(lr, steps, decay, CONFIDENCE)
    if pooling.walk:
        with suppress(NoTheory):
            spectral = streams.mixing(recipe.sampler, cooperation, problem, spectral_mixing)
            lines["bound_spectral"] = replace(bound, mixing=spectral).excess_risk(lr, steps, decay)
    return lines, {"steepness": bound.steepness, "extent": bound.extent, "mixing_time": stream.time()}
