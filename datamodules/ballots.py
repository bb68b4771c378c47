"""Counts who is preferred to whom, from PrefLib files, tables of pairs, or pairs in Python."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import Any

from torch import Tensor

from fedsgd import files
from fedsgd.errors import SettingError
from fedsgd.objective import FlatModel

from .sheets import Layout, open_sheet, refuse_look_alikes

_BALLOT = re.compile(r"(\d+)\s*:((?:\s*(?:\d+|\{[\d,\s]*\})\s*(?:,|$))*)")
_HEADERS = (("winner", "loser"), ("better", "worse"))


@dataclass
class Tally:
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


def _tally(counted: list[tuple[Hashable, Hashable, int]], items: Any, names: dict[Hashable, str]) -> Tally:
    places = {item: place for place, item in enumerate(items)}
    wins: dict[tuple[int, int], int] = {}
    for winner, loser, count in counted:
        if winner == loser:
            raise SettingError(f"The preferences put {winner!r} above itself")
        wins[places[winner], places[loser]] = wins.get((places[winner], places[loser]), 0) + count
    if not any(wins.values()):
        raise SettingError("The preferences compare no two items")
    return Tally(list(places), wins, names)


def _from_pairs(pairs: Any) -> Tally:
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
    refuse_look_alikes("items", items, "tell them apart")
    is_numbered = all(str(item).isdecimal() for item in items)
    return _tally(
        [(winner, loser, 1) for winner, loser in listed], sorted(items, key=int) if is_numbered else items, {}
    )


def read_preferences(path: Path | None, pairs: Any) -> Tally:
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
        sheet = open_sheet("data.path", path, Layout(header=True))
        if not (titles := next((pair for pair in _HEADERS if all(map(sheet.has_title, pair))), None)):
            raise SettingError(
                f"data.path: {path} must be a PrefLib file, or a table with the heading winner,loser"
            )
        rows = zip(*(map(str.strip, sheet.columns[sheet.titled(title)]) for title in titles), strict=True)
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
