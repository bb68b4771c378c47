"""Which agent holds each row of a table: the one that a column names, or the one whose file it is in."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsgd.data.row_data import unless_numbers
from fedsgd.errors import SettingError

from .preprocessing import in_order
from .records import Records
from .table_notes import some


class Holders:
    def __init__(self, records: Records, agent_place: int | None) -> None:
        self._records = records
        #: The agent column, if there is one.
        self.fields = [] if agent_place is None else [records.agent_names(agent_place)]

    def numbered(
        self, own: np.ndarray, apart: np.ndarray
    ) -> tuple[np.ndarray | None, np.ndarray | None, list[str]]:
        """The agents of the rows `own`, and of the test files' rows `apart`, where known; and notes."""
        if self.fields:
            return self._by_column(own, apart)
        sheets, tests, sources = self._records.sheets, len(self._records.test_sheets), self._records.sources
        if len(sheets) == 1:
            return None, None, []
        if tests not in (0, 1, len(sheets)):
            raise SettingError(
                f"data.test_path must name one file, or one for each of the {len(sheets)} agents"
            )
        notes = [_roll([Path(sheet.origin).name for sheet in sheets], sources[own], "the files")]
        if tests > 1:
            pairs = zip(self._records.test_sheets, sheets, strict=True)
            paired = [f"{Path(test.origin).name} with {Path(sheet.origin).name}" for test, sheet in pairs]
            notes.append(f"Test files go with the agents in order: {some(paired, 4)}.")
        return sources[own], sources[apart] - len(sheets) if tests > 1 else None, notes

    def names(self, own: np.ndarray, tables: list[Any]) -> list[str] | None:
        """In the agents' order: the column's values, or the files below their common folder."""
        if self.fields:
            return unless_numbers(in_order(self.fields[0].values[own]))
        if len(tables) == 1 or not all(isinstance(table, Path) for table in tables):
            return None
        common = os.path.commonpath(tables)
        return [str(path.relative_to(common)) for path in tables]

    def _by_column(
        self, own: np.ndarray, apart: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None, list[str]]:
        labels, is_test = self.fields[0].values, self._records.is_test
        names = pd.Index(in_order(labels[own]), dtype=object)
        owners = names.get_indexer(labels[own])
        notes = [_roll(names.tolist(), owners, f"the values of column {self.fields[0].title!r}")]
        if lost := sorted(set(labels[: (~is_test).sum()]) - {None, *names}):
            notes.append(f"These have no complete row, and so are no agents: {some([*map(repr, lost)])}.")
        if not len(apart) or len(labels) < len(is_test):
            return owners, None, notes
        test_owners = names.get_indexer(labels[apart])
        if test_owners.min() < 0:
            stranger = labels[apart[test_owners.argmin()]]
            return (
                owners,
                None,
                [*notes, f"The test rows belong to no agents, since {stranger!r} has none to train on."],
            )
        return owners, test_owners, notes


def _roll(names: list[str], owners: np.ndarray, what: str) -> str:
    held = [f"{name!r} ({count:,})" for name, count in zip(names, np.bincount(owners), strict=True)]
    return f"The {len(names):,} agents (and their rows) are {what}, in this order: {some(held, 6)}."
