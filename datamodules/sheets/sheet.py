"""A table whose cells are not yet understood, and how its columns are named."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsgd import checks
from fedsgd.errors import SettingError

_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")


@dataclass(frozen=True)
class Layout:
    """What a user says about a file. Whatever is None is worked out."""

    header: bool | None = None
    skip_lines: int = 0
    decimal: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "skip_lines", checks.count("data.skip_lines", self.skip_lines, least=0))
        if self.header is not None:
            checks.switch("data.header", self.header)
        if self.decimal not in (None, "point", "comma"):
            raise SettingError(f"data.decimal must be point or comma, got {self.decimal!r}")


def folded(title: Any) -> str:
    """The same for names that differ only in letter case, spaces or the form of their characters."""
    return " ".join(unicodedata.normalize("NFKC", str(title)).casefold().split())


def listed(setting: Any) -> list[Any]:
    """A setting that takes one value or several."""
    return [setting] if np.isscalar(setting) else list(setting)


def position(column: str | int) -> int | None:
    return int(column) if re.fullmatch(r"-?\d+", str(column)) else None


@dataclass
class Sheet:
    """Columns of cells as they were stored: text, numbers, or both."""

    #: The setting that gave the table, and the file or object, for messages.
    setting: str
    origin: str
    header: list[str] | None
    columns: Sequence[Any]
    #: Each row's number as the user sees it, and what a row is called there.
    numbers: np.ndarray
    unit: str = "row"
    separator: str | None = None
    decimal: str | None = None
    #: Whether an empty column at the end was dropped.
    ends_empty: bool = False
    #: How the first lines were taken, where that was not given.
    remark: str = ""
    #: The runs of columns that came from one array among several, with the shape of its rows.
    blocks: dict[range, tuple[int, ...]] = field(default_factory=dict)
    #: What is known about the whole sheet, for columns to share.
    known: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def titles(self) -> list[str]:
        if self.header is None:
            return [str(place) for place in range(len(self.columns))]
        return [title or f"Unnamed: {place}" for place, title in enumerate(self.header)]

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, title in enumerate(self.titles):
            places.setdefault(folded(title), []).append(place)
        return places

    def error(self, problem: str, row: int | None = None) -> SettingError:
        where = "" if row is None else f"{self.unit} {self.numbers[row]} of "
        return SettingError(f"{self.setting}: {where}{self.origin} {problem}")

    def has_title(self, title: str) -> bool:
        return folded(title) in self._places

    def titled(self, title: str) -> int:
        near = self._places.get(folded(title), [])
        places = [place for place in near if self.titles[place] == title] or near
        if len(places) > 1:
            raise self.error(f"has several columns named {title!r}")
        if not places:
            known = f"Its columns are {str(self.header)[:300]}."
            if self.header is None:
                known = f"It has no header, so its columns are 0 to {len(self.columns) - 1}."
            advice = " Write a list in brackets, as [a,b]." * ("," in title)
            raise self.error(f"has no column named {title!r}. {known}{advice}")
        return places[0]

    def place(self, column: str | int) -> int:
        """Of the column with this title, or at this position."""
        width, number = len(self.columns), position(column)
        if number is None or (not -width <= number < width and self.has_title(str(column))):
            return self.titled(str(column))
        if not -width <= number < width:
            raise self.error(f"has {width} columns, so there is none at position {number}")
        if self.has_title(str(column)) and (other := self.titled(str(column))) != number % width:
            raise self.error(
                f"has one column named {column} and another at that position. "
                f"Count from the end: they are {other - width} and {number % width - width}."
            )
        return number % width

    def matching(self, titles: Iterable[str] | None, places: Iterable[int], width: int) -> list[int]:
        """Where another table's columns are in this one: by title if both have a header."""
        if titles is not None and self.header is not None:
            return [self.titled(title) for title in titles]
        if len(self.columns) != width:
            raise self.error(f"has {len(self.columns)} columns, where the other rows have {width}")
        return list(places)

    def refuse_totals(self) -> None:
        """A word such as Total that is near the end, and nowhere else in its column, marks no sample."""
        for cells in self.columns if self.unit == "line" else ():
            for row in range(max(0, len(cells) - 5), len(cells)):
                if (
                    re.split(r" ?[:(]", folded(cells[row]))[0] in _SUMMARIES
                    and pd.Index(cells).isin([cells[row]]).sum() == 1
                ):
                    raise self.error("looks like a total, not a measurement; remove it", row)
