"""Least squares, solved exactly in one round."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks, theory
from fedsgd.cooperation.base import Cooperation, Usage
from fedsgd.data import Rows
from fedsgd.errors import SettingError
from fedsgd.sparse import dense
from fedsgd.theory.forms import linear_form, squares, with_ones
from fedsgd.theory.problem import Problem


class LeastSquaresFusion(Cooperation):
    """Each agent sends its own least-squares fit w_k and its features' covariance H_k, once.

        w = (Σ p_k·H_k + l2·I)⁻¹·Σ p_k·(H_k + λ_k·I)·w_k

    λ_k is the penalty of agent k's own fit. The centre counts the penalty once, and so has the optimum of all
    rows, exactly, after the first step. It uses neither the sampler nor the optimizer.

    Assumes: a linear model with a squared loss, finite rows, no constraint and no `Markov` weights.
    """

    suits_constraints = False

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        self.updates = 0

    def examine(self, problem: Problem) -> None:
        rows, name = problem.precise, type(self).__name__
        if problem.process or not isinstance(rows, Rows):
            raise SettingError(f"{name} needs a finite set of rows, but the data is endless; set data.rows")
        if problem.row_law is not None:
            raise SettingError(f"{name} counts all of an agent's rows equally, but the sampler weighs them")
        risk = problem.risk.in_float64()
        if (form := squares(risk, linear_form(risk))) is None:
            raise SettingError(
                f"{name} needs a linear model with a squared loss, such as LinearRegression; "
                f"got {type(risk.model.module).__name__}"
            )
        size, sizes = risk.model.size, rows.sizes.tolist()
        checks.fits_in_memory(
            f"A covariance of {size:,} features", 48 * size**2, "Choose another cooperation."
        )
        self._rows = risk.rows
        kappa = risk.model.l2 / form.scale * risk.rows
        held = (
            (dense(rows.features[own]).flatten(1), rows.targets[own].flatten())
            for own in torch.arange(risk.rows).split(sizes)
        )
        fits = (
            theory.local_fit(with_ones(features, form.bias), targets, kappa) for features, targets in held
        )
        self._fused = torch.from_numpy(theory.fuse(fits, problem.weights.tolist())).to(problem.dtype)
        self.traffic = theory.fusion_traffic(size, sizes, features=size - form.bias)
        problem.notes.append(
            f"The agents send {self.traffic.triangles:,} scalars, where their raw rows would be "
            f"{self.traffic.raw:,}. Neither the sampler nor the optimizer is used."
        )

    def step(self, w: Tensor, state: None) -> tuple[Tensor, None]:
        return self._fused.clone(), state

    def samples_used(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return (steps > 0) * float(self._rows)

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return (steps > 0) * float(self.traffic.triangles)

    def messages_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return (steps > 0) * float(self.agents)

    def summary(self) -> dict[str, Any]:
        return {"fusion": self.traffic._asdict()}
