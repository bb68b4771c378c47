"""Deals rows out to agents: each row once, and at least one row to each agent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.random import Generator

from fedsgd import checks
from fedsgd.engines.randomness import setup_generator
from fedsgd.errors import SettingError

PartitionName = Literal["iid", "contiguous", "sorted", "shards", "dirichlet"]

_ALPHA, _SHARDS, _BINS = 0.5, 2, 10
_MOST_DIRICHLET_DRAWS = 10**9


@dataclass
class Deal:
    """The agent of each training row and of each test row, and what the run should say about it."""

    owners: np.ndarray
    test_owners: np.ndarray | None
    notes: list[str]


@dataclass
class Partition:
    """The settings of `RowData` that decide who holds which row."""

    name: PartitionName = "iid"
    alpha: float | None = None
    bins: int | None = None
    shards: int | None = None
    sizes: Sequence[float] | None = None
    size_spread: float | None = None

    def __post_init__(self) -> None:
        checks.choice("data.partition", self.name, get_args(PartitionName))
        for setting, user, check in (
            ("alpha", "dirichlet", checks.positive),
            ("bins", "dirichlet", checks.count),
            ("shards", "shards", checks.count),
        ):
            if (value := getattr(self, setting)) is not None:
                if self.name != user:
                    raise SettingError(f"data.{setting} needs data.partition {user}, but that is {self.name}")
                setattr(self, setting, check(f"data.{setting}", value))
        if self.sizes is not None and self.size_spread is not None:
            raise SettingError("Give either data.sizes or data.size_spread, not both")
        if self.sizes is not None and checks.vector("data.sizes", self.sizes).min() <= 0:
            raise SettingError("data.sizes must be positive numbers, one for each agent")
        if self.size_spread is not None:
            checks.non_negative("data.size_spread", self.size_spread)

    @property
    def is_default(self) -> bool:
        return self.name == "iid" and self.sizes is None and self.size_spread is None

    def deal(
        self,
        targets: np.ndarray,
        agents: int | None,
        seed: int,
        test_targets: np.ndarray | None = None,
        test_places: np.ndarray | None = None,
    ) -> Deal:
        """`test_places` counts the training rows before each test row, if those lay among them."""
        rows, agents = len(targets), self._count_agents(agents)
        if agents > rows:
            raise SettingError(
                f"data.agents is {agents:,}, but there are only {rows:,} training rows to share out"
            )
        if self.name in ("shards", "dirichlet") and targets[0].size > 1:
            raise SettingError(
                f"data.partition {self.name} needs one label a row, but each has {targets[0].size} targets"
            )
        labels, random = _first_column(targets), setup_generator(seed, "partition")
        shares, edges = self._shares(agents, seed), self._bin_edges(labels)
        if self.name == "dirichlet":
            owners, notes = self._by_dirichlet(_binned(labels, edges), edges, agents, shares, random)
        else:
            owners, notes = self._in_blocks(labels, _row_counts(rows, agents, shares), random)
        if notes or shares is not None:
            counts = np.bincount(owners)
            notes.append(f"The agents hold from {counts.min():,} to {counts.max():,} training rows.")
        if test_targets is None:
            return Deal(owners, None, notes)
        if self.name == "contiguous" and test_places is not None:
            return Deal(owners, owners[test_places.clip(max=rows - 1)], notes)
        kinds, test_kinds = _binned(labels, edges), _binned(_first_column(test_targets), edges)
        return Deal(
            owners, _following(owners, kinds, test_kinds, setup_generator(seed, "test owners")), notes
        )

    def _count_agents(self, agents: int | None) -> int:
        if self.sizes is None:
            return agents or 1
        if agents not in (None, listed := np.size(self.sizes)):
            raise SettingError(f"data.sizes lists {listed} sizes, but there are {agents} agents")
        return listed

    def _shares(self, agents: int, seed: int) -> np.ndarray | None:
        """Each agent's intended share of the rows, or None if they are equal."""
        if self.sizes is not None:
            logs = np.log(checks.vector("data.sizes", self.sizes))
        elif self.size_spread:
            logs = self.size_spread * setup_generator(seed, "sizes").standard_normal(agents)
        else:
            return None
        shares = np.exp((logs - logs.max()).clip(min=-200))
        return shares / shares.sum()

    def _bin_edges(self, labels: np.ndarray) -> np.ndarray | None:
        """The quantiles that part real targets into kinds, or None if each value is a kind of its own."""
        if self.name not in ("iid", "dirichlet"):
            return None
        if self.bins is None:
            values = np.unique(labels)
            are_whole = (values == values.round()).all()
            if len(values) <= _BINS or (are_whole and len(values) <= max(100, len(labels) // 5)):
                return None
        bins = min(self.bins or _BINS, len(labels)) if self.name == "dirichlet" else 1
        return np.sort(labels)[(np.arange(1, bins) * len(labels) - 1) // bins]

    def _in_blocks(
        self, labels: np.ndarray, counts: np.ndarray, random: Generator
    ) -> tuple[np.ndarray, list[str]]:
        rows, agents = len(labels), np.arange(len(counts))
        if self.name == "iid":
            return agents.repeat(counts)[random.permutation(rows)], []
        if self.name == "contiguous":
            return agents.repeat(counts), []
        owners = np.empty(rows, dtype=np.int64)
        if self.name == "sorted":
            owners[np.argsort(labels, kind="stable")] = agents.repeat(counts)
            return owners, []
        shards = self.shards or _SHARDS
        pieces = counts.clip(max=shards)
        holders = agents.repeat(pieces)
        lengths = (counts[holders] + _ranks_within(pieces)) // pieces[holders]
        order = random.permutation(len(holders))
        owners[_sorted_with_random_ties(labels, random)] = holders[order].repeat(lengths[order])
        return owners, [f"The rows are sorted by target, and dealt out in shards, {shards:,} to an agent."]

    def _by_dirichlet(
        self,
        kinds: np.ndarray,
        edges: np.ndarray | None,
        agents: int,
        shares: np.ndarray | None,
        random: Generator,
    ) -> tuple[np.ndarray, list[str]]:
        alpha, counts = self.alpha or _ALPHA, np.unique(kinds, return_counts=True)[1]
        if len(counts) * agents > _MOST_DIRICHLET_DRAWS:
            raise SettingError(
                f"{len(counts):,} labels and {agents:,} agents need over {_MOST_DIRICHLET_DRAWS:,} Dirichlet "
                "draws. Lower data.agents, or group the targets with data.bins."
            )
        concentrations = alpha * (np.ones(agents) if shares is None else agents * shares)
        owners = np.empty(len(kinds), dtype=np.int64)
        for rows in np.split(_sorted_with_random_ties(kinds, random), counts.cumsum()[:-1]):
            ends = _dirichlet_weights(concentrations, random).cumsum()
            # Evenly spaced from a random start, so that rounding favours no agent.
            spots = (np.arange(len(rows)) + random.random()) * (ends[-1] / len(rows))
            owners[rows] = ends[:-1].searchsorted(spots, side="right")
        what = "labels" if edges is None else "quantile bins of the target"
        notes = [f"Each of {len(counts):,} {what} is shared out in Dirichlet({alpha:g}) proportions."]
        if filled := _fill_empty_agents(owners, agents, random):
            notes.append(f"That left {filled:,} of the agents empty, so each took one row from another.")
        return owners, notes


def _first_column(targets: np.ndarray) -> np.ndarray:
    return targets.reshape(len(targets), -1)[:, 0]


def _binned(labels: np.ndarray, edges: np.ndarray | None) -> np.ndarray:
    return labels if edges is None else edges.searchsorted(labels)


def _ranks_within(counts: np.ndarray) -> np.ndarray:
    """0 … n − 1 for each count n, end to end."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)


def _sorted_with_random_ties(values: np.ndarray, random: Generator) -> np.ndarray:
    shuffled = random.permutation(len(values))
    return shuffled[np.argsort(values[shuffled], kind="stable")]


def _row_counts(rows: int, agents: int, shares: np.ndarray | None) -> np.ndarray:
    """Whole numbers that sum to `rows`, each within 1 of max(1, c·share) for one factor c."""
    if shares is None:
        return np.bincount(np.arange(rows) * agents // rows)
    # With the j smallest agents held at one row, the others share the rest. The right j gives the least c.
    factor = ((rows - np.arange(agents)) / np.sort(shares)[::-1].cumsum()[::-1]).min()
    ends = (factor * shares - 1).clip(min=0).cumsum()[:-1].round().astype(np.int64)
    return 1 + np.diff(ends.clip(max=rows - agents), prepend=0, append=rows - agents)


def _dirichlet_weights(concentrations: np.ndarray, random: Generator) -> np.ndarray:
    """A Dirichlet draw, up to a factor. Gamma(a) = Gamma(a + 1)·U^(1/a), whose log cannot underflow."""
    shapes = concentrations.clip(1e-200, 1e200)
    logs = np.log(random.standard_gamma(shapes + 1)) - random.standard_exponential(len(shapes)) / shapes
    return np.exp(logs - logs.max())


def _fill_empty_agents(owners: np.ndarray, agents: int, random: Generator) -> int:
    """Give each agent without rows a random row that its holder can spare, and count those agents."""
    counts = np.bincount(owners, minlength=agents)
    empty = np.flatnonzero(counts == 0)
    if len(empty):
        spare = _sorted_with_random_ties(owners, random)[_ranks_within(counts) > 0]
        owners[random.choice(spare, len(empty), replace=False)] = empty
    return len(empty)


def _following(
    owners: np.ndarray, kinds: np.ndarray, test_kinds: np.ndarray, random: Generator
) -> np.ndarray:
    """Share out the test rows of each kind as its training rows are, or else those of the nearest kind."""
    values, counts = np.unique(kinds, return_counts=True)
    above = values.searchsorted(test_kinds).clip(max=len(values) - 1)
    below = (above - 1).clip(min=0)
    nearest = np.where(test_kinds - values[below] < values[above] - test_kinds, below, above)
    order, test_counts = _sorted_with_random_ties(nearest, random), np.bincount(nearest)
    kind = nearest[order]
    # Evenly spaced training rows of the kind, listed by agent, lend their owners.
    steps = (_ranks_within(test_counts) * counts[kind] + random.integers(counts)[kind]) // test_counts[kind]
    test_owners = np.empty(len(order), dtype=np.int64)
    test_owners[order] = owners[np.lexsort((owners, kinds))][(counts.cumsum() - counts)[kind] + steps]
    return test_owners
