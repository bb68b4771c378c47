"""Two forms of data: rows that agents hold, and endless streams of fresh samples."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.engines import Draw
from fedsgd.objective import FlatModel
from fedsgd.sparse import SparseRows

Batch = tuple[Tensor, Tensor]
Conversion = Callable[[Tensor, Tensor], Batch]

# What a sampler is told about an endless stream, whose row numbers mean nothing.
ENDLESS_ROWS = 2**31


def mean_and_deviation(values: Tensor) -> tuple[Tensor, Tensor]:
    """Over rows. A deviation that only rounding made is 0."""
    mean, deviation = values.mean(0), values.std(0, correction=0)
    return mean, torch.where(deviation <= 1e-14 * mean.abs(), 0, deviation)


@dataclass
class Rows:
    """Agent 0's rows, then agent 1's, and so on. `sizes` counts them, and `test` is held out.

    If the labels were text, `label_names` lists them and the targets are places in that list.
    The features may be `SparseRows`, but those of a batch are always dense.
    """

    features: Tensor
    targets: Tensor
    sizes: Tensor
    test: Batch | None = None
    label_names: list[str] | None = None
    #: What a model is told as its `features`, where that is not the size of a row.
    width: int | None = None
    #: What the run should say about how the data was read.
    notes: list[str] = field(default_factory=list)
    #: Entries for summary.json that put a model's weights in the data's own terms.
    report: Callable[[FlatModel, Tensor], dict[str, Any]] | None = None
    #: The agent of each test row, where that is known. An agent may have none.
    test_owners: Tensor | None = None
    #: What the data calls each agent, if not by its number.
    agent_names: list[str] | None = None

    def __post_init__(self) -> None:
        self.agents = len(self.sizes)
        self._starts = self.sizes.cumsum(0) - self.sizes

    def rows(self, agent: Tensor) -> Tensor:
        return self.sizes[agent]

    def batch(self, agent: Tensor, indices: Tensor, draw: Draw) -> Batch:
        places = self._starts[agent] + indices
        if isinstance(self.features, SparseRows):
            return self.features.dense_rows(places), self.targets.index_select(0, places)
        return self.features.index_select(0, places), self.targets.index_select(0, places)

    def examples(self) -> Rows:
        return self

    def labels(self) -> Tensor:
        return torch.cat([self.targets, *(self.test or ())[1:]]).unique()

    def standardiser(self) -> Callable[[Tensor], Tensor]:
        """A map that gives these rows' features mean 0 and variance 1. A constant one becomes 0."""
        mean, deviation = mean_and_deviation(self.features)
        deviation = torch.where(deviation > 0, deviation, torch.inf)
        return lambda features: (features - mean) / deviation

    def converted(self, convert: Conversion) -> Rows:
        features, targets = convert(self.features, self.targets)
        return replace(self, features=features, targets=targets, test=self.test and convert(*self.test))


@dataclass
class Endless:
    """Each sample is `transform(agent, z)`, for a fresh row z of `normals` standard normal values.

    `classes` is None for real targets. `alike` says that the transform ignores the agent.
    """

    agents: int
    normals: int
    transform: Callable[[Tensor, Tensor], Batch]
    classes: int | None = None
    alike: bool = False

    def rows(self, agent: Tensor) -> Tensor:
        return torch.tensor(ENDLESS_ROWS)

    def batch(self, agent: Tensor, indices: Tensor, draw: Draw) -> Batch:
        return self.transform(agent, draw.at("sample").normal((len(indices), self.normals)))

    def labels(self) -> Tensor | None:
        return None if self.classes is None else torch.arange(self.classes)

    def converted(self, convert: Conversion) -> Endless:
        return replace(self, transform=lambda agent, z: convert(*self.transform(agent, z)))

    def materialised(self, normals: Tensor) -> Rows:
        """The rows that these values give, one matrix of `normals` for each agent."""
        agents, rows = normals.shape[:2]
        features, targets = self.transform(
            torch.arange(agents).repeat_interleave(rows), normals.flatten(0, 1)
        )
        return Rows(features, targets, torch.full((agents,), rows))

    def examples(self) -> Rows:
        """A few of agent 0's samples."""
        return self.materialised(Draw(0).normal((1, 16, self.normals)))

    def _for_all_agents(self, rows: int, make: Callable[[], Tensor]) -> Rows:
        """The rows of ±z for the `rows` values that `make` gives, with one agent if all are alike."""
        agents = 1 if self.alike else self.agents
        checks.fits_in_memory(
            "The sample on which the risk of endless data is measured",
            3 * 8 * agents * 2 * rows * self.normals,
            "Give data.rows, or lower the features or the number of agents.",
        )
        z = make()
        return self.materialised(torch.cat([z, -z]).expand(agents, -1, -1))

    def cubature(self, variant: int) -> Rows:
        """The fewest rows over which any quadratic function of z has exactly its true mean."""

        def turned_axes() -> Tensor:
            mirror = Draw(variant).normal(self.normals)
            axes = torch.eye(self.normals) - 2 * torch.outer(mirror, mirror) / (mirror @ mirror)
            return axes * self.normals**0.5

        return self._for_all_agents(self.normals, turned_axes)

    def least_stand_in(self) -> int:
        """The fewest rows that `stand_in` gives."""
        return 4 * self.normals * (1 if self.alike else self.agents)

    def stand_in(self, rows: int, seed: int) -> Rows:
        """At least `rows` rows in all, whose law is close to the stream's.

        They come from scrambled Sobol points, adjusted to have exactly the covariance of z.
        """
        half = max(rows, self.least_stand_in()) // (2 if self.alike else 2 * self.agents)

        def whitened() -> Tensor:
            points = torch.quasirandom.SobolEngine(self.normals, scramble=True, seed=seed)
            z = torch.special.ndtri(points.draw(half, dtype=torch.float64) + 2.0**-31)
            root = torch.linalg.cholesky(z.T @ z / half, upper=True)
            return torch.linalg.solve_triangular(root, z, upper=True, left=False)

        return self._for_all_agents(half, whitened)
