"""Gaussian samples, in a form from which the theory can read their law."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.data.sources import Batch
from fedsgd.errors import SettingError


class Colouring:
    """Maps white noise to noise with a covariance that is given as a number, a diagonal or a matrix.

    It has these `variances` along the columns of `axes`, or along the coordinates if that is None.
    """

    def __init__(self, name: str, covariance: Any) -> None:
        matrix = checks.numbers(name, covariance)
        refusal = SettingError(f"{name} must be symmetric and positive semidefinite")
        self.axes: np.ndarray | None = None
        if matrix.ndim < 2:
            self.variances = matrix
        elif matrix.shape == matrix.shape[:1] * 2 and np.allclose(matrix, matrix.T, rtol=1e-9, atol=0):
            self.variances, self.axes = np.linalg.eigh(matrix)
        else:
            raise refusal
        if self.variances.min() < -1e-12 * self.variances.max():
            raise refusal
        self.variances = self.variances.clip(0)
        deviations = np.sqrt(self.variances)
        self._root = torch.tensor(deviations if self.axes is None else self.axes * deviations @ self.axes.T)

    def __call__(self, z: Tensor) -> Tensor:
        return z * self._root if self.axes is None else z @ self._root


class GaussianRegression:
    """The transform of an endless stream y = hᵀ·truths[agent] + v, with Gaussian h and v."""

    def __init__(self, colour: Colouring, truths: Tensor, noise_variance: float) -> None:
        self.colour, self.truths, self.noise_variance = colour, truths, noise_variance

    def __call__(self, agent: Tensor, z: Tensor) -> Batch:
        features = self.colour(z[:, :-1])
        return features, (features * self.truths[agent]).sum(-1) + math.sqrt(self.noise_variance) * z[:, -1]
