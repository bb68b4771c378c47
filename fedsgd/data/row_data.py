"""The base class of datamodules that hold a finite set of rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.data.module import AgentData
from fedsgd.data.partitions import Deal, Partition, PartitionName
from fedsgd.data.sources import Rows
from fedsgd.data.storage import checked_features, stored
from fedsgd.engines.randomness import setup_generator
from fedsgd.errors import SettingError


class RowData(AgentData):
    """A finite set of rows, split over agents. A subclass writes `read`.

    Args:
        partition: How rows are dealt out: at random, in blocks of the data's own order, in blocks after
            sorting by target, in random shards of those sorted rows, or each label in Dirichlet
            proportions. Each agent keeps the data's order.
        test_fraction: The share of rows held out at random for `test_accuracy` and `test_loss`.
        alpha: For `dirichlet`: the smaller, the fewer agents share a label. By default 0.5.
        bins: For `dirichlet`: take this many quantile bins of the target as labels. By default 10, for
            real targets.
        shards: For `shards`: how many each agent gets. By default 2.
        sizes: The agents' relative numbers of rows. By default they are equal.
        size_spread: Draw log-normal sizes, whose logarithms have this standard deviation.
    """

    #: Whether only the non-zeros are held. With None they are, if `read` gives a large sparse matrix.
    sparse: bool | None = None

    def __init__(
        self,
        partition: PartitionName = "iid",
        test_fraction: float = 0.0,
        alpha: float | None = None,
        bins: int | None = None,
        shards: int | None = None,
        sizes: Sequence[float] | None = None,
        size_spread: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.partition, self.alpha, self.bins, self.shards = partition, alpha, bins, shards
        self.sizes, self.size_spread = sizes, size_spread
        self._partition()
        self.test_fraction = checks.non_negative("data.test_fraction", test_fraction)
        if test_fraction >= 1:
            raise SettingError(f"data.test_fraction must be below 1, got {test_fraction!r}")

    def _partition(self) -> Partition:
        return Partition(self.partition, self.alpha, self.bins, self.shards, self.sizes, self.size_spread)

    def read(self) -> dict[str, Any]:
        """Arrays `features`, `targets` and perhaps `agent_ids`; with `test_` before them, a test set."""
        raise NotImplementedError(f"{type(self).__name__} must define read()")

    def create(self, agents: int | None, seed: int) -> Rows:
        return self.dealt(self.read(), agents, seed)

    def held_out(self, rows: int, count: int, seed: int) -> np.ndarray:
        return setup_generator(seed, "test").permutation(rows)[:count]

    def split(self, rows: int, seed: int, owners: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The places of the training rows, and of those that `test_fraction` holds out."""
        is_held = np.zeros(rows, dtype=bool)
        if self.test_fraction:
            is_held[self.held_out(rows, max(1, round(self.test_fraction * rows)), seed)] = True
            if owners is not None:
                # An agent whose rows were all drawn keeps its first.
                firsts = np.unique(owners, return_index=True)[1]
                is_held[firsts[np.bincount(owners, ~is_held) == 0]] = False
                if not is_held.any():
                    raise SettingError("data.test_fraction holds out no row, since each agent must keep one")
            if is_held.all():
                raise SettingError(f"data.test_fraction leaves none of the {rows} rows to train on")
        return np.flatnonzero(~is_held), np.flatnonzero(is_held)

    def dealt(self, contents: dict[str, Any], agents: int | None, seed: int) -> Rows:
        """What `read` gives, checked and shared out."""
        arrays = {name: value for name, value in contents.items() if value is not None}
        given, targets, names = _checked(arrays)
        features, storage_notes = stored(given, self.sparse)
        test = (features[1], targets[1]) if len(targets) > 1 else None
        if self.test_fraction and test is not None:
            raise SettingError("data.test_fraction cannot be combined with a separate test set")
        named = _names_and_codes("data.agent_ids", _ids(arrays, "")) if "agent_ids" in arrays else None
        training, held = self.split(len(targets[0]), seed, named[1] if named else None)
        if len(held):
            test = (features[0][held], targets[0][held])
        partition = self._partition()
        if named is None:
            are_among = len(held) and held[0] < training[-1]
            deal = partition.deal(
                targets[0][training].numpy(),
                agents,
                seed,
                test_targets=None if test is None else test[1].numpy(),
                test_places=training.searchsorted(held) if are_among else None,
            )
        elif partition.is_default:
            deal = _named_owners(arrays, *named, training, held, agents)
        else:
            raise SettingError(
                "The data names each row's agent, so it takes no data.partition, sizes or size_spread"
            )
        order = torch.from_numpy(training[np.argsort(deal.owners, kind="stable")])
        return Rows(
            features[0][order],
            targets[0][order],
            torch.from_numpy(np.bincount(deal.owners)),
            test,
            names,
            notes=[*arrays.get("notes", []), *storage_notes, *deal.notes],
            test_owners=None if deal.test_owners is None else torch.from_numpy(deal.test_owners),
            agent_names=None if named is None else unless_numbers(named[0]),
        )


def plain_array(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)


def unless_numbers(names: Iterable[Any]) -> list[str] | None:
    """The agents' names as text, or None if each is just the agent's number."""
    texts = [str(name) for name in names]
    return None if texts == [str(number) for number in range(len(texts))] else texts


def _names_and_codes(name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    codes, names = pd.factorize(values, sort=True)
    if codes.min() < 0:
        raise SettingError(f"{name} holds a missing value at index {codes.argmin()}")
    return names, codes


def _checked(arrays: dict[str, Any]) -> tuple[list[Any], list[Tensor], list[str] | None]:
    """Features and targets of the training set and any test set, and the names of text labels."""
    if ("test_features" in arrays) != ("test_targets" in arrays):
        raise SettingError("data.test_features and data.test_targets must be given together")
    if "test_agent_ids" in arrays and not {"agent_ids", "test_targets"} <= arrays.keys():
        raise SettingError("data.test_agent_ids needs data.agent_ids and a separate test set")
    prefixes = ["", "test_"] if "test_features" in arrays else [""]
    features = [
        checked_features(f"data.{prefix}features", arrays[f"{prefix}features"]) for prefix in prefixes
    ]
    targets = [plain_array(arrays[f"{prefix}targets"]) for prefix in prefixes]
    for prefix, rows, labels in zip(prefixes, features, targets, strict=True):
        if rows.ndim < 2 or 0 in rows.shape or rows.shape[1:] != features[0].shape[1:]:
            raise SettingError(
                f"data.{prefix}features must have a row for each sample, all alike; its shape is {rows.shape}"
            )
        if labels.shape[:1] != rows.shape[:1]:
            raise SettingError(
                f"data.{prefix}features has {rows.shape[0]} rows, but the targets' shape is {labels.shape}"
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
    return features, [torch.tensor(y.copy()) for y in targets], names


def _ids(arrays: dict[str, Any], prefix: str) -> np.ndarray:
    ids, rows = plain_array(arrays[f"{prefix}agent_ids"]), len(arrays[f"{prefix}targets"])
    if ids.shape != (rows,):
        raise SettingError(
            f"data.{prefix}agent_ids must hold one id for each of the {rows} rows; its shape is {ids.shape}"
        )
    return ids


def _named_owners(
    arrays: dict[str, Any],
    names: np.ndarray,
    codes: np.ndarray,
    training: np.ndarray,
    held: np.ndarray,
    agents: int | None,
) -> Deal:
    if agents not in (None, len(names)):
        raise SettingError(f"The data names {len(names)} agents, but data.agents or the graph has {agents}")
    if "test_agent_ids" not in arrays:
        return Deal(codes[training], codes[held] if len(held) else None, [])
    test_ids = _ids(arrays, "test_")
    test_codes = pd.Index(names).get_indexer(test_ids)
    if test_codes.min() < 0:
        raise SettingError(
            f"The test rows name agent {test_ids[test_codes.argmin()]}, who has no training rows"
        )
    return Deal(codes[training], test_codes, [])
