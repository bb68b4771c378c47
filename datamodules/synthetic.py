"""Gaussian data with a known model, as a finite set or as an endless stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from fedsgd import checks
from fedsgd.data import AgentData, Endless, Rows, Source
from fedsgd.data.gaussian import Colouring, GaussianRegression
from fedsgd.engines.randomness import setup_generator
from fedsgd.errors import SettingError

Covariance = float | Sequence[float] | Sequence[Sequence[float]]


class _Synthetic(AgentData):
    """
    Args:
        features: How many. By default as many as the other settings imply, or else 10.
        rows: Each agent's number of rows, or a list with one for each. Without it, samples never repeat.
        covariance: Of the features: a number, the diagonal, or a full matrix.
        heterogeneity: How far each agent's own model lies from the common one, in root mean square.
    """

    def __init__(
        self,
        features: int | None = None,
        rows: int | Sequence[int] | None = None,
        covariance: Covariance = 1.0,
        heterogeneity: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.features = None if features is None else checks.count("data.features", features)
        self.rows, self.covariance = rows, covariance
        self.heterogeneity = checks.non_negative("data.heterogeneity", heterogeneity)

    def _width(self, *others: np.ndarray) -> int:
        covariance = checks.numbers("data.covariance", self.covariance)
        widths = {*covariance.shape, *(array.shape[-1] for array in others), self.features} - {None}
        if len(widths) > 1:
            raise SettingError(
                f"data.features, data.covariance and data.truth imply different widths: {widths}"
            )
        return next(iter(widths), None) or 10

    def _count_agents(self, agents: int | None) -> int:
        if np.ndim(self.rows) == 0:  # type: ignore[arg-type]
            return agents or 1
        if agents not in (None, listed := np.size(self.rows)):  # type: ignore[arg-type]
            raise SettingError(f"data.rows lists {listed} sizes, but there are {agents} agents")
        return listed

    def _for_each_agent(self, common: np.ndarray, agents: int, seed: int) -> Tensor:
        """Each agent's version of the common vectors. Their plain mean is the common one."""
        if not self.heterogeneity or agents == 1:
            return torch.tensor(common).expand(agents, *common.shape)
        shifts = setup_generator(seed, "agents").normal(size=(agents, *common.shape))
        shifts -= shifts.mean(0)
        return torch.from_numpy(
            common + self.heterogeneity * shifts / np.sqrt(np.square(shifts).sum(-1).mean())
        )

    def _finite_if_asked(self, stream: Endless, seed: int) -> Source:
        if self.rows is None:
            return stream
        sizes = torch.tensor(
            [checks.count("data.rows", size) for size in np.ravel(self.rows).tolist()]
        ).expand(stream.agents)
        checks.fits_in_memory(
            "The synthetic rows", 24 * sizes.double().sum().item() * stream.normals, "Lower data.rows."
        )
        normals = setup_generator(seed, "rows").standard_normal((int(sizes.sum()), stream.normals))
        return Rows(
            *stream.transform(torch.repeat_interleave(sizes), torch.from_numpy(normals)), sizes.clone()
        )


class SyntheticLinear(_Synthetic):
    """y = hᵀw° + v, with Gaussian features h and independent Gaussian noise v.

    Args:
        noise_variance: The variance of v.
        truth: The true weights w°, or one row of them for each agent. By default a random unit vector.
    """

    def __init__(
        self,
        features: int | None = None,
        noise_variance: float = 0.01,
        truth: Sequence[float] | Sequence[Sequence[float]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(features=features, **kwargs)
        self.noise_variance = checks.non_negative("data.noise_variance", noise_variance)
        self.truth = truth

    def _truths(self, agents: int | None, seed: int) -> Tensor:
        if self.truth is None:
            direction = setup_generator(seed, "truth").normal(size=self._width())
            return self._for_each_agent(
                direction / np.linalg.norm(direction), self._count_agents(agents), seed
            )
        truth = np.atleast_1d(checks.numbers("data.truth", self.truth))
        self._width(truth)
        if truth.ndim == 1:
            return self._for_each_agent(truth, self._count_agents(agents), seed)
        if truth.ndim > 2 or self._count_agents(agents or len(truth)) != len(truth) or self.heterogeneity:
            raise SettingError("data.truth must be a vector, or one row for each agent with no heterogeneity")
        return torch.tensor(truth)

    def create(self, agents: int | None, seed: int) -> Source:
        truths = self._truths(agents, seed)
        transform = GaussianRegression(
            Colouring("data.covariance", self.covariance), truths, self.noise_variance
        )
        stream = Endless(len(truths), truths.shape[1] + 1, transform, alike=bool((truths == truths[0]).all()))
        return self._finite_if_asked(stream, seed)


class SyntheticClasses(_Synthetic):
    """Equally likely classes 0, 1, …, each a Gaussian cloud about its own mean.

    Args:
        classes: How many. Two classes have opposite means.
        separation: The distance of each mean from the origin, in a random direction.
    """

    def __init__(
        self, features: int | None = None, classes: int = 2, separation: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(features=features, **kwargs)
        self.classes = checks.count("data.classes", classes, least=2)
        self.separation = checks.non_negative("data.separation", separation)

    def create(self, agents: int | None, seed: int) -> Source:
        directions = setup_generator(seed, "truth").normal(size=(self.classes, self._width()))
        if self.classes == 2:
            directions[0] = -directions[1]
        common = self.separation * directions / np.linalg.norm(directions, axis=1, keepdims=True)
        means, colour = (
            self._for_each_agent(common, self._count_agents(agents), seed),
            Colouring("data.covariance", self.covariance),
        )
        boundaries = torch.from_numpy(ndtri(np.arange(1, self.classes) / self.classes))

        def transform(agent: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
            labels = (z[:, -1:] > boundaries).sum(-1)
            return means[agent, labels] + colour(z[:, :-1]), labels

        stream = Endless(
            len(means), common.shape[1] + 1, transform, self.classes, alike=not self.heterogeneity
        )
        return self._finite_if_asked(stream, seed)


class SyntheticSigns(AgentData):
    """A benchmark for `LinearSVM`: features uniform on ±1, and labels sign(hᵀw°) of which some are flipped.

    Args:
        features: How many. The direction of w° is uniform on a sphere of the ℓ₁ norm.
        rows: Each agent's number of rows.
        flip: The probability that a label is wrong.
    """

    def __init__(self, features: int = 500, rows: int = 50, flip: float = 0.05, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.features, self.rows = checks.count("data.features", features), checks.count("data.rows", rows)
        self.flip = checks.fraction("data.flip", flip) if flip else 0.0

    def create(self, agents: int | None, seed: int) -> Source:
        random, rows = setup_generator(seed, "rows"), (agents or 1) * self.rows
        checks.fits_in_memory("The synthetic rows", 24 * rows * self.features, "Lower data.rows.")
        truth, features = (
            random.laplace(size=self.features),
            random.choice([-1.0, 1.0], (rows, self.features)),
        )
        labels = np.where((features @ truth > 0) != (random.random(rows) < self.flip), 1, -1)
        return Rows(
            torch.from_numpy(features), torch.from_numpy(labels), torch.full((agents or 1,), self.rows)
        )
