"""The rows of several sheets as one set: which columns are used, their types, and which rows are whole."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsgd.errors import SettingError

from .preprocessing import Preprocessing, in_order
from .sheets import Column, Sheet, refuse_look_alikes

_MOST_LEVELS = 1000
_DATE = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}.*|.{0,20}\d:\d\d.*|\d{4}-\d\d|(\d{1,2}[ -])?\w{3,9}[ -](\d+, )?\d{4}"
)
_AMOUNT = re.compile(r"[(+−$€£¥ -]*\d[\d.,'\s]*(e[-+]?\d+)?[^\d+]{0,8}")


@dataclass
class Field:
    """One column over all sheets: floats with NaN, or labels with None, where a value is missing."""

    title: str
    values: np.ndarray
    #: How the missing values were written, apart from empty cells.
    markers: list[str]

    @property
    def is_text(self) -> bool:
        return self.values.dtype == object


def _refuse_doubtful_levels(title: str, labels: np.ndarray) -> None:
    """Text that is probably no category would otherwise become one feature for each value."""
    present = labels[~pd.isna(labels)]
    levels = pd.unique(present)
    advice = "List the column in data.ignore, or in data.categorical to take each value as a level."
    for pattern, kind in ((_DATE, "dates or times"), (_AMOUNT, "numbers with units or signs")):
        if len(found := [*filter(pattern.fullmatch, levels)]) > 0.8 * len(levels):
            raise SettingError(
                f"Column {title!r} holds {kind}, such as {found[0]!r}, not plain numbers. {advice}"
            )
    if len(levels) > min(_MOST_LEVELS, max(10, len(present) / 2)):
        raise SettingError(
            f"Column {title!r} has {len(levels):,} different texts in {len(present):,} rows, such as "
            f"{levels[0]!r}, so it looks like names or free text. {advice}"
        )
    refuse_look_alikes(f"values of column {title!r}", levels, "list the column in data.categorical")


def _refuse_respelled_codes(title: str, labels_by_sheet: list[np.ndarray]) -> None:
    """A spreadsheet saves the code 01 as 1, and the two would count as different ones."""
    known: dict[float, set[str]] = {}
    for labels in labels_by_sheet:
        own: dict[float, set[str]] = {}
        texts = in_order(labels)
        for text, number in zip(
            texts, pd.to_numeric(np.array(texts, dtype=object), errors="coerce"), strict=True
        ):
            if abs(number) < 2**53:
                own.setdefault(number, set()).add(text)
        for number, spellings in own.items():
            if known.setdefault(number, spellings).isdisjoint(spellings):
                raise SettingError(
                    f"Column {title!r} has {min(known[number])!r} in one file and {min(spellings)!r} in "
                    "another; spell them alike"
                )


class Records:
    """All sheets end to end. Columns are named by their place in `model`, which the others must fit."""

    def __init__(
        self,
        sheets: list[Sheet],
        test_sheets: list[Sheet],
        model: Sheet,
        plan: Preprocessing,
        categorical: Collection[int],
    ) -> None:
        self.sheets, self.test_sheets, self._all = sheets, test_sheets, sheets + test_sheets
        self._model, self._plan, self._categorical = model, plan, categorical
        #: The number of each row's sheet.
        self.sources = np.arange(len(self._all)).repeat([len(sheet.numbers) for sheet in self._all])
        self.is_test = self.sources >= len(sheets)

    def _columns(self, place: int, sheets: Sequence[Sheet]) -> list[Column]:
        title, width = self._model.titles[place], len(self._model.columns)
        titles = None if self._model.header is None else [title]
        return [
            self._plan.column(sheet, sheet.matching(titles, [place], width)[0], title) for sheet in sheets
        ]

    def _field(self, place: int, columns: list[Column], as_text: bool) -> Field:
        advice = " If the column holds categories, list it in data.categorical."
        values = [column.labels() if as_text else column.numbers(advice) for column in columns]
        if as_text and len(values) > 1:
            _refuse_respelled_codes(self._model.titles[place], values)
        markers = dict.fromkeys(marker for column in columns for marker in column.markers_found())
        return Field(self._model.titles[place], np.concatenate(values), [*markers])

    def field(self, place: int) -> Field:
        """Numeric if any cell is a number, so that a slip among numbers is an error and not a category."""
        columns = self._columns(place, self._all)
        if place in self._categorical or any(column.is_categorical for column in columns):
            return self._field(place, columns, as_text=True)
        found = self._field(place, columns, as_text=not any(column.has_numbers() for column in columns))
        if found.is_text:
            _refuse_doubtful_levels(found.title, found.values)
        return found

    def agent_names(self, place: int) -> Field:
        """Names stay text, also where they are digits. They end early if a test sheet lacks the column."""
        title = self._model.titles[place]
        in_all = self._model.header is None or all(
            x.header is None or x.has_title(title) for x in self.test_sheets
        )
        found = self._field(place, self._columns(place, self._all if in_all else self.sheets), as_text=True)
        if place not in self._categorical:
            refuse_look_alikes("agents", in_order(found.values), "list their column in data.categorical")
        return found
