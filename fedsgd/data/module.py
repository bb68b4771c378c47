"""The base classes of datamodules: who holds which samples."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fedsgd import checks
from fedsgd.data.dependent import Dependent
from fedsgd.data.sources import Batch, Endless, Rows
from fedsgd.engines.randomness import Draw, setup_generator
from fedsgd.errors import SettingError

Source = Rows | Endless | Dependent
Weights = Literal["rows", "equal"] | Sequence[float]
Partition = Literal["iid", "contiguous", "sorted"]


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


class RowData(AgentData):
    """A finite set of rows, split over agents. A subclass writes `read`.

    Args:
        partition: How rows are dealt out in near-equal shares: at random, in blocks of the data's
            own order, or in blocks after sorting by target. Each agent keeps the data's order.
        test_fraction: The share of rows held out at random for `test_accuracy` and `test_loss`.
    """

    def __init__(self, partition: Partition = "iid", test_fraction: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.partition = checks.choice("data.partition", partition, ("iid", "contiguous", "sorted"))
        self.test_fraction = checks.non_negative("data.test_fraction", test_fraction)
        if test_fraction >= 1:
            raise SettingError(f"data.test_fraction must be below 1, got {test_fraction!r}")

    def read(self) -> dict[str, Any]:
        """Arrays `features` and `targets`, and perhaps `agent_ids`, `test_features` and `test_targets`."""
        raise NotImplementedError(f"{type(self).__name__} must define read()")

    def create(self, agents: int | None, seed: int) -> Rows:
        return self.dealt(self.read(), agents, seed)

    def held_out(self, rows: int, count: int, seed: int) -> np.ndarray:
        return setup_generator(seed, "test").permutation(rows)[:count]

    def dealt(self, contents: dict[str, Any], agents: int | None, seed: int) -> Rows:
        """What `read` gives, checked and shared out."""
        arrays = {name: value for name, value in contents.items() if value is not None}
        features, targets, names = _checked(arrays)
        rows = len(targets[0])
        training = np.arange(rows)
        test = (features[1], targets[1]) if len(targets) > 1 else None
        if self.test_fraction:
            if test is not None:
                raise SettingError("data.test_fraction cannot be combined with a separate test set")
            held = np.sort(self.held_out(rows, max(1, round(self.test_fraction * rows)), seed))
            test, training = (features[0][held], targets[0][held]), np.setdiff1d(training, held)
            if not len(training):
                raise SettingError(f"data.test_fraction leaves none of the {rows} rows to train on")
        if "agent_ids" in arrays:
            owners = _named_owners(arrays["agent_ids"], rows, training, agents)
        else:
            owners = self._deal(targets[0][training].numpy(), agents or 1, seed)
        order = torch.from_numpy(training[np.argsort(owners, kind="stable")])
        return Rows(
            features[0][order],
            targets[0][order],
            torch.from_numpy(np.bincount(owners)),
            test,
            names,
            notes=arrays.get("notes", []),
        )

    def _deal(self, targets: np.ndarray, agents: int, seed: int) -> np.ndarray:
        """The agent of each row."""
        rows = len(targets)
        if agents > rows:
            raise SettingError(
                f"data.agents is {agents:,}, but there are only {rows:,} training rows to share out"
            )
        places = np.arange(rows)
        if self.partition == "iid":
            places = setup_generator(seed, "partition").permutation(rows)
        elif self.partition == "sorted":
            places = np.argsort(np.argsort(targets.reshape(rows, -1)[:, 0], kind="stable"))
        return places * agents // rows


def _plain(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)


def _names_and_codes(name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    codes, names = pd.factorize(values, sort=True)
    if codes.min() < 0:
        raise SettingError(f"{name} holds a missing value at index {codes.argmin()}")
    return names, codes


def _checked(arrays: dict[str, Any]) -> tuple[list[Tensor], list[Tensor], list[str] | None]:
    """Features and targets of the training set and any test set, and the names of text labels."""
    if ("test_features" in arrays) != ("test_targets" in arrays):
        raise SettingError("data.test_features and data.test_targets must be given together")
    prefixes = ["", "test_"] if "test_features" in arrays else [""]
    features = [checks.numbers(f"data.{prefix}features", arrays[f"{prefix}features"]) for prefix in prefixes]
    targets = [_plain(arrays[f"{prefix}targets"]) for prefix in prefixes]
    for prefix, rows, labels in zip(prefixes, features, targets, strict=True):
        if rows.ndim < 2 or not rows.size or rows.shape[1:] != features[0].shape[1:]:
            raise SettingError(
                f"data.{prefix}features must have a row for each sample, all alike; its shape is {rows.shape}"
            )
        if labels.shape[:1] != rows.shape[:1]:
            raise SettingError(
                f"data.{prefix}features has {len(rows)} rows, but the targets' shape is {labels.shape}"
            )
    names = None
    if targets[0].dtype.kind in "OUST":
        found, codes = _names_and_codes(
            "data.targets", np.concatenate([labels.ravel() for labels in targets])
        )
        names, targets = [str(name) for name in found], np.split(codes, [len(targets[0])])[: len(prefixes)]
    for place, labels in enumerate(targets):
        whole = labels.dtype.kind in "iub"
        targets[place] = (
            labels.astype(np.int64) if whole else checks.numbers(f"data.{prefixes[place]}targets", labels)
        )
    return (
        [torch.from_numpy(np.require(x, requirements=["C", "W"])) for x in features],
        [torch.tensor(y.copy()) for y in targets],
        names,
    )


def _named_owners(agent_ids: Any, rows: int, training: np.ndarray, agents: int | None) -> np.ndarray:
    ids = _plain(agent_ids)
    if ids.shape != (rows,):
        raise SettingError(
            f"data.agent_ids must hold one id for each of the {rows} rows; its shape is {ids.shape}"
        )
    names, codes = _names_and_codes("data.agent_ids", ids)
    if agents not in (None, len(names)):
        raise SettingError(
            f"data.agent_ids names {len(names)} agents, but data.agents or the graph has {agents}"
        )
    if len(empty := np.setdiff1d(codes, codes[training])):
        raise SettingError(f"data.test_fraction leaves agent {names[empty[0]]} with no training rows")
    return codes[training]
