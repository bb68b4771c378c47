"""What the cells of a column mean: numbers, labels or missing values."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsgd.errors import SettingError

from . import bulk
from .sheet import Sheet, folded

_USUAL_MISSING = frozenset({"na", "n/a", "#n/a", "nan", "null", "?"})
_ARROW_TEXT = pd.ArrowDtype(pa.large_string())
_MARKS = {"point": (".", ","), "comma": (",", ".")}
_PLAIN = {
    name: re.compile(rf"[-+−]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?")
    for name, (mark, _) in _MARKS.items()
}
_GROUPED = {
    name: re.compile(rf"[-+−]?[1-9]\d{{0,2}}([{other}'\s]\d{{3}})+([{mark}]\d*)?")
    for name, (mark, other) in _MARKS.items()
}
_DECIMALS_OR_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_ANY_NUMBER = re.compile("|".join(pattern.pattern for pattern in (*_PLAIN.values(), *_GROUPED.values())))


def text_of(cell: Any) -> str:
    """The same for 2, 2.0 and "2.0", so that a label does not depend on the file's format."""
    if isinstance(cell, str):
        text = unicodedata.normalize("NFC", cell.strip())
    elif cell is None or cell is pd.NA or cell != cell:
        return ""
    else:
        text = str(cell)
    whole, point, decimals = text.partition(".")
    return whole if point and not decimals.strip("0") and whole.lstrip("-").isdecimal() else text


def _is_stored_as_number(cell: Any) -> bool:
    return not isinstance(cell, str | bool) and isinstance(cell, Real | Decimal)


def is_number(cell: Any) -> bool:
    return bool(_ANY_NUMBER.fullmatch(cell.strip())) if isinstance(cell, str) else _is_stored_as_number(cell)


def _value(cell: Any, decimal: str = "point", may_group: bool = False) -> float:
    if not isinstance(cell, str):
        return float(cell) if _is_stored_as_number(cell) else np.nan
    text = cell.strip()
    if may_group and _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[{_MARKS[decimal][1]}'\s]", "", text)
    return float(text.replace(",", ".").replace("−", "-")) if _PLAIN[decimal].fullmatch(text) else np.nan


def _marked(cells: Iterable[Any], decimal: str) -> Iterator[str]:
    """The numbers that are written with this decimal mark."""
    mark, plain = _MARKS[decimal][0], _PLAIN[decimal]
    return filter(plain.fullmatch, (cell.strip() for cell in cells if isinstance(cell, str) and mark in cell))


def _shows_decimals(cells: Iterable[Any], decimal: str) -> bool:
    return not all(map(_DECIMALS_OR_THOUSANDS.fullmatch, _marked(cells, decimal)))


def spelling(label: Hashable) -> str:
    """The same for labels that a reader would take for one."""
    return folded(label).strip(" .\0")


def refuse_look_alikes(what: str, labels: Iterable[Hashable], advice: str) -> None:
    spellings: dict[str, Hashable] = {}
    for label in labels:
        if (first := spellings.setdefault(spelling(label), label)) != label:
            raise SettingError(
                f"Among the {what}, {first!r} and {label!r} look like one; spell them alike, or {advice}"
            )


@dataclass(frozen=True)
class Markers:
    """What stands for a missing value, beside an empty cell."""

    own: Sequence[str] = ()
    usual: bool = True

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset({"", *map(str.lower, self.own), *(_USUAL_MISSING if self.usual else ())})

    @cached_property
    def values(self) -> np.ndarray:
        infinite = [float(text) for text in self.own if text.lower() in ("inf", "-inf")]
        return np.array([*infinite, *(_value(text, decimal) for text in self.own for decimal in _MARKS)])


def _distinct(cells: Any) -> tuple[np.ndarray, Any]:
    """Each row's place among the distinct cells, and these. Measurements repeat too seldom to be worth it."""
    if cells.dtype == _ARROW_TEXT and len(pd.unique(first := cells[:1000])) > 0.9 * len(first):
        return np.arange(len(cells)), cells
    return pd.factorize(cells, use_na_sentinel=False)


class Column:
    """One column of a sheet. Work is done once for each distinct cell."""

    def __init__(self, sheet: Sheet, place: int, markers: Markers) -> None:
        self._sheet, self._markers, self.title = sheet, markers, sheet.titles[place]
        stored = sheet.columns[place]
        self.is_categorical = isinstance(stored.dtype, pd.CategoricalDtype)
        try:
            self._codes, cells = _distinct(stored)
        except TypeError as error:
            raise sheet.error(
                f"must have one value in each cell of column {self.title!r}: {error}"
            ) from error
        is_plain = isinstance(cells.dtype, np.dtype) and cells.dtype.kind not in "mM"
        self._cells = np.asarray(cells, dtype=None if is_plain else object)
        self._is_numeric = self._cells.dtype.kind in "iuf"
        self._in_bulk = pa.array(cells) if cells.dtype == _ARROW_TEXT else None

    @cached_property
    def _texts(self) -> np.ndarray:
        return np.array([text_of(cell) for cell in self._cells], dtype=object)

    @cached_property
    def _decimal(self) -> str:
        cells = self._cells if self._in_bulk is None else self._cells[bulk.containing(self._in_bulk, ",")]
        return self._sheet.decimal or ("comma" if any(_marked(cells, "comma")) else "point")

    @cached_property
    def _values(self) -> np.ndarray:
        if self._is_numeric:
            return self._cells.astype(float)
        values = np.full(len(self._cells), np.nan)
        if self._in_bulk is not None:
            values = bulk.plain_numbers(self._in_bulk, _MARKS[self._decimal][0])
        left = np.isnan(values)
        values[left] = [_value(cell, self._decimal, bool(self._sheet.decimal)) for cell in self._cells[left]]
        return values

    @cached_property
    def _is_missing(self) -> np.ndarray:
        marks = self._markers.values
        if self._is_numeric:
            # As a float32, the marker -999.9 is another number.
            marks = marks.astype(self._cells.dtype) if self._cells.dtype.kind == "f" else marks
            return np.isnan(self._values) | np.isin(self._values, marks)
        is_missing, words = np.isin(self._values, marks), np.flatnonzero(np.isnan(self._values))
        is_missing[words] = [text_of(cell).lower() in self._markers.words for cell in self._cells[words]]
        return is_missing

    def has_numbers(self) -> bool:
        return any(map(is_number, self._cells[~self._is_missing]))

    def markers_found(self) -> list[str]:
        return [*filter(None, dict.fromkeys(map(text_of, self._cells[self._is_missing])))]

    def labels(self) -> np.ndarray:
        """Each row's text, or None where it is missing."""
        return np.where(self._is_missing, np.array(None), self._texts)[self._codes]

    def numbers(self, advice: str = "") -> np.ndarray:
        """Each row's number, or NaN where it is missing."""
        is_bad = ~np.isfinite(self._values) & ~self._is_missing
        if is_bad.any() and self._markers.usual:
            is_bad &= [text.lower() != "none" for text in self._texts]  # Among labels it is one of them.
        if is_bad.any():
            row = int(is_bad[self._codes].argmax())
            text = self._texts[self._codes[row]]
            if is_number(text):
                advice = " If thousands are grouped, give data.decimal; a column has one decimal mark."
            raise self._sheet.error(
                f"has {text!r} in column {self.title!r}, not a number. "
                f"If that marks a missing value, list it in data.missing.{advice}",
                row,
            )
        if not self._is_numeric and not self._sheet.decimal:
            self._refuse_doubtful_mark()
        return np.where(self._is_missing, np.nan, self._values)[self._codes]

    def _sheet_shows(self, decimal: str) -> bool:
        sheet = self._sheet
        if decimal not in sheet.known:
            sheet.known[decimal] = any(_shows_decimals(np.asarray(cells), decimal) for cells in sheet.columns)
        return sheet.known[decimal]

    def _refuse_doubtful_mark(self) -> None:
        """Where all marks of a column are as in 1,234 or 1.234, the rest of the sheet must settle them."""
        own, other = self._decimal, "point" if self._decimal == "comma" else "comma"
        if not (text := next(_marked(self._cells, own), "")) or _shows_decimals(self._cells, own):
            return
        customary = "comma" if self._sheet.separator == ";" else "point"
        if self._sheet_shows(other) or not (own == customary or self._sheet_shows(own)):
            raise self._sheet.error(
                f"has {text!r} in column {self.title!r}, whose {own} may mark decimals or thousands. "
                "Give the decimal mark as data.decimal: point or comma."
            )
