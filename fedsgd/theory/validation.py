"""How a model fares on rows that it was not fitted to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.data import AgentData, Rows
from fedsgd.engines.randomness import setup_generator
from fedsgd.errors import SettingError
from fedsgd.objective import Loss, Risk
from fedsgd.theory.optimum import solve
from fedsgd.theory.problem import Model, Problem

PENALTIES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


@dataclass(frozen=True)
class CrossValidation:
    """`table` has each `l2`, its held-out `loss` and the `loss_stderr` over folds. `l2` has the least."""

    l2: float
    table: pd.DataFrame


@dataclass(frozen=True)
class Generalisation:
    """Mean losses, without the penalty, of the exact minimiser of the training risk.

    `excess` is how far `test_loss` lies above the least that any weights have on the population.
    """

    train_loss: float
    test_loss: float
    excess: float | None = None

    @property
    def gap(self) -> float:
        return self.test_loss - self.train_loss


def _finite(problem: Problem) -> Risk:
    if not isinstance(problem.source, Rows):
        raise SettingError("Endless data has no training set to overfit; set data.rows")
    return problem.risk.in_float64()


def _fitted(risk: Risk, where: str) -> Tensor:
    if (optimum := solve(risk)).weights is None:
        raise SettingError(f"There is no single fit {where}, because {optimum.reason}")
    return optimum.weights


def cross_validate(
    model: Model,
    data: AgentData,
    l2: Sequence[float] = PENALTIES,
    folds: int = 5,
    *,
    loss: Loss | None = None,
    seed: int = 0,
) -> CrossValidation:
    """Choose the penalty. Each fold of random rows is held out in turn, and the rest solved exactly.

    The model's own `l2` is ignored, and any test rows of the data are left out.
    """
    risk = _finite(Problem(model, data, loss=loss, seed=seed))
    penalties = [checks.non_negative("l2", value) for value in checks.vector("l2", l2).tolist()]
    if checks.count("folds", folds, least=2) > risk.rows:
        raise SettingError(f"folds is {folds}, but there are only {risk.rows} rows")
    fold_of = torch.from_numpy(setup_generator(seed, "folds").permutation(risk.rows) % folds)
    losses = np.empty((len(penalties), folds))
    for fold in range(folds):
        training, held = risk.within(fold_of != fold), risk.within(fold_of == fold)
        for place, penalty in enumerate(penalties):
            risk.model.module.l2 = penalty  # type: ignore[assignment]
            losses[place, fold] = held.mean_loss(_fitted(training, f"with l2 = {penalty:g}")).item()
    means = losses @ torch.bincount(fold_of, risk.row_shares()).numpy()
    errors = losses.std(1, ddof=1) / math.sqrt(folds)
    table = pd.DataFrame({"l2": penalties, "loss": means, "loss_stderr": errors})
    return CrossValidation(penalties[means.argmin()], table)


def generalisation(
    model: Model,
    data: AgentData,
    population: AgentData | None = None,
    *,
    loss: Loss | None = None,
    seed: int = 0,
) -> Generalisation:
    """Fit `data` exactly, and test on its held-out rows, or on the `population` that it was drawn from."""
    problem = Problem(model, data, loss=loss, seed=seed)
    training = _finite(problem)
    w = _fitted(training, "to the training rows")
    if population is None:
        if problem.test_risk is None:
            raise SettingError("There are no held-out rows; set data.test_fraction, or give a population")
        return Generalisation(
            training.mean_loss(w).item(), problem.test_risk.in_float64().mean_loss(w).item()
        )
    wider = Problem(model, population, loss=loss, seed=seed)
    if wider.model.shapes != problem.model.shapes:
        raise SettingError("The population has other features or classes than the data")
    test = wider.risk.in_float64()
    test.model.module.l2 = 0.0  # type: ignore[assignment]
    tested, least = test.mean_loss(w).item(), solve(test).risk
    return Generalisation(training.mean_loss(w).item(), tested, None if least is None else tested - least)
