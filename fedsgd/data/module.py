"""The base class of datamodules: who holds which samples."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, Literal

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fedsgd import checks
from fedsgd.data.dependent import Dependent
from fedsgd.data.sources import Batch, Endless, Rows
from fedsgd.engines.randomness import Draw
from fedsgd.errors import SettingError
from fedsgd.parts import as_call

Source = Rows | Endless | Dependent
Weights = Literal["rows", "equal"] | Sequence[float]


class AgentData(LightningDataModule):
    """Samples that are shared out among agents. A subclass writes `create`.

    Args:
        agents: How many. By default as many as the graph or the data names, or else one.
        weights: Each agent's weight in the risk: its share of the rows, equal, or a list.
        seed: Fixes the partition and any synthetic data. By default it is the training's seed.
        loader_batch_size: For the DataLoaders that other LightningModules get. fedsgd's own
            training takes its batches from the sampler.
    """

    #: The name of the sampler to use where none is given.
    default_sampler = "MiniBatch"

    __str__ = __repr__ = as_call

    def __init__(
        self,
        agents: int | None = None,
        weights: Weights = "rows",
        seed: int | None = None,
        loader_batch_size: int = 32,
    ) -> None:
        super().__init__()
        self.agents = None if agents is None else checks.count("data.agents", agents)
        self.weights = (
            checks.choice("data.weights", weights, ("rows", "equal")) if isinstance(weights, str) else weights
        )
        self.seed = None if seed is None else checks.count("data.seed", seed, least=0)
        self.loader_batch_size = checks.count("data.loader_batch_size", loader_batch_size)

    def create(self, agents: int | None, seed: int) -> Source:
        """The samples of this many agents. With None, the data chooses."""
        raise NotImplementedError(f"{type(self).__name__} must define create(agents, seed)")

    def source(self, seed: int = 0, agents: int | None = None) -> Source:
        """The samples. The arguments serve where this module's own `seed` and `agents` are None."""
        if not hasattr(self, "agents"):
            raise SettingError(f"{type(self).__name__}.__init__ must call super().__init__(**kwargs)")
        return self.create(self.agents or agents, seed if self.seed is None else self.seed)

    def agent_weights(self, source: Source) -> Tensor:
        """The weights p_k, which sum to 1."""
        if not isinstance(self.weights, str):
            weights = torch.tensor(checks.numbers("data.weights", self.weights))
            if weights.shape != (source.agents,) or weights.min() <= 0:
                raise SettingError(
                    f"data.weights must be {source.agents} positive numbers, one for each agent"
                )
        elif self.weights == "rows" and isinstance(source, Rows):
            weights = source.sizes.double()
        else:
            weights = torch.ones(source.agents, dtype=torch.float64)
        return weights / weights.sum()

    def train_dataloader(self) -> Any:
        """Batches of (features, targets) from all agents' rows, with the labels as the data has them."""
        if self.trainer and getattr(self.trainer.lightning_module, "draws_own_samples", False):
            return count()
        source = self.source()
        if not isinstance(source, Rows):
            return DataLoader(_FreshBatches(source, self.loader_batch_size, self.seed or 0), batch_size=None)
        order = torch.Generator().manual_seed(self.seed or 0)
        rows = TensorDataset(source.features, source.targets)
        return DataLoader(rows, self.loader_batch_size, shuffle=True, generator=order)

    def test_dataloader(self) -> Any:
        source = self.source()
        if not isinstance(source, Rows) or source.test is None:
            raise SettingError(
                f"{type(self).__name__} holds no test rows; set test_fraction or give a test set"
            )
        return DataLoader(TensorDataset(*source.test), self.loader_batch_size)


class _FreshBatches(IterableDataset[Batch]):
    def __init__(self, source: Endless | Dependent, batch_size: int, seed: int) -> None:
        self.source, self.batch_size, self.seed = source, batch_size, seed
        self._counter = count()
        self._states: dict[int, Any] = {}

    def __iter__(self) -> Iterator[Batch]:
        for number in self._counter:
            draw = Draw(self.seed).at("loader", number)
            if isinstance(self.source, Endless):
                agents = draw.integers(self.source.agents, self.batch_size)
                yield self.source.transform(agents, draw.normal((self.batch_size, self.source.normals)))
            else:
                yield self._consecutive(self.source, number % self.source.agents, draw)

    def _consecutive(self, source: Dependent, number: int, draw: Draw) -> Batch:
        if source.follows_weights:
            raise SettingError("A process that depends on the weights cannot feed a DataLoader")
        agent, samples = torch.tensor(number), []
        state = self._states[number] if number in self._states else source.start(agent, draw.at("start"))
        for place in range(self.batch_size):
            state, sample = source.advance(state, agent, torch.zeros(0), draw.at(place))
            samples.append(sample)
        self._states[number] = state
        return torch.cat([features for features, _ in samples]), torch.cat([target for _, target in samples])
