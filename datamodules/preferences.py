"""Who is preferred to whom: as a partial order whose rankings are sampled, or as single comparisons."""

import re
import unicodedata
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks, files
from fedsgd.chains import Mixing, PartialOrder, wilson_bound
from fedsgd.data import AgentData, Dependent, RowData, Rows
from fedsgd.data.dependent import has_settled, long_run
from fedsgd.data.sources import Batch
from fedsgd.engines import Draw
from fedsgd.errors import SettingError
from fedsgd.objective import FlatModel

from .tables import read_cells

_BALLOT = re.compile(r"(\d+)\s*:((?:\s*(?:\d+|\{[\d,\s]*\})\s*(?:,|$))*)")
_HEADERS = (("winner", "loser"), ("better", "worse"))


@dataclass
class _Tally:
    """`wins` counts how often the item in one place of `items` was put above that in another."""

    items: list[Hashable]
    wins: dict[tuple[int, int], int]
    names: dict[Hashable, str]

    def report(self, model: FlatModel, w: Tensor) -> dict[str, Any]:
        if len(w) != len(self.items):
            return {}
        ranking = [self.items[place] for place in w.argsort(descending=True, stable=True)]
        return {"ranking": ranking} | (
            {"ranking_names": [self.names.get(x) for x in ranking]} if self.names else {}
        )


def _ballots(lines: list[tuple[int, str]], path: Path) -> Iterator[tuple[int, list[list[int]]]]:
    """Each ballot's count, and its tiers of tied items, best first."""
    for number, line in lines:
        if not (ballot := _BALLOT.fullmatch(line)):
            raise SettingError(f"data.path: line {number} of {path} is not a ballot such as '3: 2,{{1,4}},5'")
        tiers = [[*map(int, re.findall(r"\d+", tier))] for tier in re.findall(r"\{.*?\}|\d+", ballot[2])]
        if sum(map(len, tiers)) > len(set().union(*tiers)):
            raise SettingError(f"data.path: the ballot on line {number} of {path} lists an item twice")
        yield int(ballot[1]), tiers


def _tally(counted: list[tuple[Hashable, Hashable, int]], items: Any, names: dict[Hashable, str]) -> _Tally:
    places = {item: place for place, item in enumerate(items)}
    wins: dict[tuple[int, int], int] = {}
    for winner, loser, count in counted:
        if winner == loser:
            raise SettingError(f"The preferences put {winner!r} above itself")
        wins[places[winner], places[loser]] = wins.get((places[winner], places[loser]), 0) + count
    if not any(wins.values()):
        raise SettingError("The preferences compare no two items")
    return _Tally(list(places), wins, names)


def _from_pairs(pairs: Any) -> _Tally:
    listed = (
        pairs.to_numpy().tolist()
        if hasattr(pairs, "to_numpy")
        else pairs.tolist()
        if hasattr(pairs, "tolist")
        else pairs
    )
    if bad := [
        pair
        for pair in listed
        if isinstance(pair, str) or len(pair) != 2 or any(x != x or x in ("", None) for x in pair)
    ]:
        raise SettingError(f"Each preference must be a pair (better, worse), got {bad[0]!r}")
    items = dict.fromkeys(item for pair in listed for item in pair)
    spellings: dict[str, Hashable] = {}
    for item in items:
        if (
            first := spellings.setdefault(
                unicodedata.normalize("NFKC", str(item)).casefold().strip(" ."), item
            )
        ) != item:
            raise SettingError(
                f"The items {first!r} and {item!r} look like one; spell them alike, or tell them apart"
            )
    is_numbered = all(str(item).isdecimal() for item in items)
    return _tally(
        [(winner, loser, 1) for winner, loser in listed], sorted(items, key=int) if is_numbered else items, {}
    )


def _read(path: Path | None, pairs: Any) -> _Tally:
    if (path is None) == (pairs is None):
        raise SettingError("Give the preferences either as data.path or as data.pairs")
    if path is None:
        return _from_pairs(pairs)
    text = files.read_text("data.path", path)
    lines = [
        (n, line.strip())
        for n, line in enumerate(text.split("\n"), 1)
        if line.strip() and line.lstrip()[0] != "#"
    ]
    if not lines or not re.match(r"\d+\s*:", lines[0][1]):
        cells = read_cells("data.path", path)[0]
        header = cells.iloc[0].str.lower().tolist()
        if not (titles := next((pair for pair in _HEADERS if set(pair) <= set(header)), None)):
            raise SettingError(
                f"data.path: {path} must be a PrefLib file, or a table with the heading winner,loser"
            )
        rows = cells.iloc[1:, [header.index(title) for title in titles]].to_numpy().tolist()
        return _from_pairs([row for row in rows if any(row)])
    ballots = list(_ballots(lines, path))
    stated = dict(re.findall(r"^#\s*NUMBER (ALTERNATIVES|VOTERS):\s*(\d+)", text, re.M))
    if int(stated.get("VOTERS", voters := sum(count for count, _ in ballots))) != voters:
        raise SettingError(
            f"data.path: {path} states {stated['VOTERS']} voters, but holds {voters}. Is it cut short?"
        )
    names = {int(n): name.strip() for n, name in re.findall(r"^#\s*ALTERNATIVE NAME (\d+):(.*)", text, re.M)}
    listed = {item for _, tiers in ballots for tier in tiers for item in tier}
    counted = [
        (a, b, count) for count, tiers in ballots for two in combinations(tiers, 2) for a, b in product(*two)
    ]
    return _tally(counted, sorted(listed | names.keys()), dict(names))  # type: ignore[arg-type]


class Preferences(AgentData):
    """Rankings that respect a partial order, from the chain of Karzanov and Khachiyan. For `Ranking`.

    Args:
        path: A PrefLib file of ballots, or a table with the columns winner and loser.
        pairs: In place of a file, (better, worse) pairs. Each counts as a ballot.
        majority: One item comes before another if at least this share of the ballots that compare them agree.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        pairs: Sequence[Sequence[Any]] | None = None,
        majority: float = 2 / 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.pairs = None if path is None else files.existing("data.path", path), pairs
        self.majority = checks.fraction("data.majority", majority)
        if majority <= 0.5:
            raise SettingError(f"data.majority must be above 0.5, got {majority!r}")

    def _order_of(self, tally: _Tally) -> PartialOrder:
        share, wins, items = Fraction(self.majority).limit_denominator(10**6), tally.wins, tally.items
        agreed = [
            (a, b) for (a, b), won in wins.items() if won and won >= share * (won + wins.get((b, a), 0))
        ]
        try:
            return PartialOrder(items, [(items[a], items[b]) for a, b in agreed])
        except SettingError as error:
            advice = "Raise data.majority, or use Comparisons" if share < 1 else "Use Comparisons"
            raise SettingError(f"{error}. {advice}, which needs no order.") from None

    def order(self) -> PartialOrder:
        return self._order_of(_read(self.path, self.pairs))

    def create(self, agents: int | None, seed: int) -> Dependent:
        order = self._order_of(tally := _read(self.path, self.pairs))
        size = len(order.items)
        places = torch.triu_indices(size, size, 1).T.contiguous()
        shares = torch.full((1, len(places)), 1 / len(places), dtype=torch.float64)

        def start(agent: Tensor, draw: Draw) -> Tensor:
            return order.start()

        def advance(ranking: Tensor, agent: Tensor, w: Tensor, draw: Draw) -> tuple[Tensor, Batch]:
            ranking = order.advance(ranking, draw)
            return ranking, (ranking[places][None], shares)

        def move(ranking: Tensor, agent: Tensor, w: Tensor, draw: Draw) -> tuple[Tensor, Batch]:
            return order.advance(ranking, draw), (ranking[None], shares[:, 0])

        @cache
        def sampled(seed: int) -> tuple[np.ndarray, bool]:
            """How often each item comes before each other one, and whether the chains had mixed."""
            rows = long_run(
                start,
                move,
                agents=1,
                w=shares,
                seed=seed,
                rows=2**13,
                gap=min(size**3 // 16, 10**6 // size) + 1,
            )
            positions = rows.features.argsort(1)
            ahead = [(positions[:, [a]] < positions).double().mean(0) for a in range(size)]
            return torch.stack(ahead).numpy(), has_settled(replace(rows, features=positions))

        def law(precedence: np.ndarray) -> Rows:
            """The mean loss depends only on how often each pair occurs, so a single row holds it."""
            pairs = torch.from_numpy(np.argwhere(precedence))
            weights = torch.from_numpy(precedence[precedence > 0]) / len(places)
            return Rows(
                pairs[None], weights[None], torch.ones(1, dtype=torch.int64), width=size, report=tally.report
            )

        exact = order.precedence()
        fixed = f"{order.before.sum():,} of the {len(places):,} pairs"
        note = f"Majorities of {self.majority:.3g}, and what they imply, fix the order of {fixed}."
        return Dependent(
            agents or 1,
            start,
            advance,
            replace(law(sampled(seed)[0] if exact is None else exact), notes=[note]),
            second_law=None if exact is not None else lambda: law(sampled(seed + 1)[0]),
            mixing=partial(Mixing.of, partial(wilson_bound, size)),
            samples=partial(long_run, start, advance, agents=1, w=shares, seed=seed, rows=0, gap=size * 8),
            is_bounded=True,
            no_risk=""
            if exact is not None or sampled(seed)[1]
            else "the rankings are too many to count, and mix too slowly to sample",
        )


class Comparisons(RowData):
    """One row for each time that a ballot puts one item above another. With `Ranking`, this is Bradley-Terry.

    Args:
        path: A PrefLib file of ballots, or a table with the columns winner and loser.
        pairs: In place of a file, (better, worse) pairs.
    """

    def __init__(
        self, path: str | Path | None = None, pairs: Sequence[Sequence[Any]] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.pairs = None if path is None else files.existing("data.path", path), pairs

    def create(self, agents: int | None, seed: int) -> Rows:
        tally = _read(self.path, self.pairs)
        checks.fits_in_memory("The comparisons", 100 * sum(tally.wins.values()), "Use fewer ballots.")
        pairs = np.repeat(list(tally.wins), list(tally.wins.values()), axis=0)
        rows = self.dealt({"features": pairs[:, None], "targets": np.ones((len(pairs), 1))}, agents, seed)
        return replace(rows, width=len(tally.items), report=tally.report)
