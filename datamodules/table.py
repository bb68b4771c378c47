"""A user's own table: one row for each sample."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from torch import Tensor

from fedsgd import checks, files
from fedsgd.data import RowData, Rows
from fedsgd.errors import SettingError

from . import table_notes
from .holders import Holders
from .labels import Values, coded, refuse_new_labels
from .preprocessing import Preprocessing
from .records import Field, Records
from .sheets import Layout, Markers, Sheet, listed, open_sheet, position, text_of

Columns = Sequence[int | str] | int | str


def _located(setting: str, given: Any) -> Any:
    """Paths become absolute. An array is wrapped, so that the run's config does not record the data."""
    if isinstance(given, str | Path):
        files.matching(setting, given)
        return Path(given).expanduser().absolute()
    if isinstance(given, list) or (
        isinstance(given, tuple) and all(isinstance(x, str | Path) for x in given)
    ):
        if not given:
            raise SettingError(f"{setting} is an empty list")
        return [_located(setting, entry) for entry in given]
    if isinstance(given, np.ndarray | Tensor | tuple):
        return dict(enumerate(given if isinstance(given, tuple) else [given]))
    return given


def _tables(setting: str, given: Any) -> list[Any]:
    if isinstance(given, list):
        return [table for entry in given for table in _tables(setting, entry)]
    return [] if given is None else files.matching(setting, given) if isinstance(given, Path) else [given]


def _whole_rows(records: Records, needed: Sequence[Field], files_are_agents: bool) -> np.ndarray:
    """Which rows have all the needed values. Neither an agent's file nor the test set may lose all."""
    is_whole = np.ones(len(records.sources), dtype=bool)
    for field in needed:
        is_whole[: len(field.values)] &= ~pd.isna(field.values)
    firsts = np.arange(len(records.sheets)) if files_are_agents else np.zeros(len(records.sheets), dtype=int)
    groups = np.append(firsts, [len(records.sheets)] * len(records.test_sheets)).astype(int)[records.sources]
    if len(emptied := np.setdiff1d(groups, groups[is_whole])):
        group = emptied[0]
        raise [*records.sheets, *records.test_sheets][group].error(
            f"has no complete row. The missing values are {table_notes.gaps(needed, groups == group)}. "
            "List such columns in data.ignore, or set data.impute true."
        )
    return is_whole


class Table(RowData):
    """A table with one row for each sample. Text columns become one feature for each level.

    Args:
        path: A CSV, TSV, Parquet, Excel or NumPy file, which may be compressed. A list, or a pattern such
            as 'sites/*.csv', gives one file to each agent. From Python, also a DataFrame, an array, a
            tuple (features, targets) or a torch Dataset.
        target: The column to predict: its title, or its position from 0. The last is -1.
        columns: The columns that give features. By default all but the target and the agent column.
        agent_column: The column that names each row's agent.
        standardize: Whether numeric columns get mean 0 and variance 1 on the training rows. By default
            they do, unless there is a scale.
        scale: Divide numeric columns by this instead, such as 255 for pixels.
        ignore: Columns to leave out.
        categorical: Columns whose values are levels, even if they look like numbers or names.
        positive: The labels that form the positive class. All others are negative.
        missing: More markers of a missing value, such as [-200, unknown]. With chol=0, for one column.
        usual_missing: Whether NA, N/A, NaN, null and ? mark a missing value. An empty cell always does.
        impute: Whether a missing feature becomes the training mean, or no level. If not, its row is left out.
        test_path: Held-out rows, in one file or in one for each agent.
        header: Whether the first line holds titles. By default this is worked out.
        skip_lines: The number of lines above the table.
        decimal: The decimal mark, after which the other mark groups thousands. By default it is worked out.
        sheet: The name of the worksheet, if several hold tables.
    """

    def __init__(
        self,
        path: Sequence[str | Path] | str | Path | Any,
        target: int | str = -1,
        columns: Columns | None = None,
        agent_column: int | str | None = None,
        standardize: bool | None = None,
        scale: float | None = None,
        ignore: Columns = (),
        categorical: Columns = (),
        positive: Values = (),
        missing: Values = (),
        usual_missing: bool = True,
        impute: bool = False,
        test_path: Sequence[str | Path] | str | Path | Any = None,
        header: bool | None = None,
        skip_lines: int = 0,
        decimal: Literal["point", "comma"] | None = None,
        sheet: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.test_path = _located("data.path", path), _located("data.test_path", test_path)
        self.target, self.agent_column = target, agent_column
        self.columns = None if columns is None else listed(columns)
        self.ignore, self.categorical = listed(ignore), listed(categorical)
        self.positive, self.missing = listed(positive), listed(missing)
        self.standardize = None if standardize is None else checks.switch("data.standardize", standardize)
        self.scale = None if scale is None else checks.positive("data.scale", scale)
        self.usual_missing = checks.switch("data.usual_missing", usual_missing)
        self.impute = checks.switch("data.impute", impute)
        self.header, self.skip_lines, self.decimal, self.sheet = header, skip_lines, decimal, sheet
        if path is None:
            raise SettingError("data.path must name the table")
        if standardize and scale is not None:
            raise SettingError(
                "Give either data.scale or data.standardize true: standardising undoes a scale"
            )
        if columns is not None and self.ignore:
            raise SettingError("Give either data.columns or data.ignore, not both")

    def _markers(self) -> tuple[list[str], list[tuple[str, str]]]:
        """Those for all columns, and those written as column=marker."""
        parts = [text_of(entry).rpartition("=") for entry in self.missing]
        return [x for column, _, x in parts if not column], [(column, x) for column, _, x in parts if column]

    def _open(self) -> tuple[list[Sheet], list[Sheet]]:
        given = {
            name: _tables(name, getattr(self, name.removeprefix("data.")))
            for name in ("data.path", "data.test_path")
        }
        paths = pd.Index([x.resolve() for tables in given.values() for x in tables if isinstance(x, Path)])
        if paths.has_duplicates:
            raise SettingError(f"data.path and data.test_path name {paths[paths.duplicated()][0]} twice")
        layout = Layout(self.header, self.skip_lines, self.decimal, self.sheet)
        wanted, markers = (
            [self.target, *(self.columns or ())],
            Markers(self._markers()[0], self.usual_missing),
        )
        training, test = (
            [open_sheet(name, table, layout, wanted=wanted, markers=markers) for table in tables]
            for name, tables in given.items()
        )
        for sheet in training + test:
            sheet.refuse_totals()
        return training, test

    def _plan(self, model: Sheet, agent: int | None) -> Preprocessing:
        """Which columns do what, before any value is read."""
        target, width = model.place(self.target), len(model.columns)
        if self.columns is None:
            unused = {target, agent, *map(model.place, self.ignore)}
            # What pandas and R write before the table is a row number, which may give the target away.
            unused |= {0} if model.titles[0] == "Unnamed: 0" else set()
            places = [place for place in range(width) if place not in unused]
        else:
            places = [model.place(column) for column in self.columns]
        if target in (*places, agent):
            raise model.error(
                f"has column {model.titles[target]!r} as the target, and also as a feature or the agent"
            )
        if len(set(places)) < len(places):
            raise model.error("has a column that is asked for twice")
        if not places:
            raise model.error(f"has no column left for features; its columns are {model.titles[:12]}")
        if any(target in block for block in model.blocks):
            raise model.error(
                f"has its target in an array of several values a row ({model.titles[target]}). "
                "Name the array of targets with data.target, or use Arrays for targets that are vectors."
            )
        shape = next((shape for block, shape in model.blocks.items() if [*block] == places), ())
        common, single = self._markers()
        column_missing: dict[str, list[str]] = {}
        for column, marker in single:
            column_missing.setdefault(model.titles[model.place(column)], []).append(marker)
        return Preprocessing(
            [model.titles[place] for place in places],
            model.header is not None,
            places,
            target,
            width,
            model.titles[target],
            missing=common,
            column_missing=column_missing,
            usual_missing=self.usual_missing,
            decimal=self.decimal,
            scale=self.scale or 1.0,
            shape=[*shape] if len(shape) > 1 else None,
        )

    def _require_like(self, model: Sheet, sheet: Sheet, plan: Preprocessing) -> None:
        """Otherwise the order of the files would decide the target and the features."""
        if sheet.header is None or sheet is model:
            return
        if position(self.target) is not None and sheet.place(self.target) != sheet.titled(plan.target):
            raise sheet.error(
                f"has its columns in another order than {model.origin}; give data.target by title"
            )
        extra = [x for x in sheet.titles if not model.has_title(x) and not x.startswith("Unnamed: ")]
        if extra and self.columns is None:
            raise sheet.error(f"has the column {extra[0]!r}, which {model.origin} lacks; give data.columns")

    def _features(self, records: Records, plan: Preprocessing) -> list[Field]:
        """An empty column would leave no row whole, so the plan loses it, unless it was asked for."""
        found = {place: records.field(place) for place in plan.places}
        if self.columns is None:
            found = {place: x for place, x in found.items() if not pd.isna(x.values).all()} or found
        if len(found) < len(plan.places) or any(x.is_text for x in found.values()):
            plan.shape = None
        plan.places, plan.columns = [*found], [x.title for x in found.values()]
        return [*found.values()]

    def _coded_targets(self, values: np.ndarray, plan: Preprocessing) -> np.ndarray:
        if values.dtype != object and not self.positive:
            is_whole = (values == values.round()).all() and abs(values).max() < 2**53
            return values.astype(np.int64) if is_whole else values
        codes, plan.labels, plan.positive = coded(values, self.positive)
        return codes

    @staticmethod
    def features_of(summary: dict[str, Any], rows: Any, **layout: Any) -> list[Tensor]:
        return [Preprocessing(**summary["preprocessing"]).apply(rows, **layout)]

    def create(self, agents: int | None, seed: int) -> Rows:
        sheets, test_sheets = self._open()
        model = next((sheet for sheet in sheets if sheet.header is not None), sheets[0])
        agent = None if self.agent_column is None else model.place(self.agent_column)
        plan = self._plan(model, agent)
        for sheet in sheets:
            self._require_like(model, sheet, plan)
        records = Records(sheets, test_sheets, model, plan, {model.place(x) for x in self.categorical})
        fields, target = self._features(records, plan), records.field(plan.target_place)
        holders = Holders(records, agent)
        needed = [target, *holders.fields, *(() if self.impute else fields)]
        is_kept, is_test = _whole_rows(records, needed, agent is None), records.is_test
        own, apart = np.flatnonzero(is_kept & ~is_test), np.flatnonzero(is_kept & is_test)
        owners, test_owners, agent_notes = holders.numbered(own, apart)
        training, held = (own[places] for places in self.split(len(own), seed, owners))

        standardize = self.scale is None if self.standardize is None else self.standardize
        plan.fit([x.values[training] for x in fields], standardize, self.impute)
        # The test files' rows come last.
        features = np.split(plan.features([x.values[is_kept] for x in fields]), [len(own)])
        if target.is_text or self.positive:
            refuse_new_labels(target.values[own], target.values[apart], target.title)
        targets = np.split(self._coded_targets(target.values[is_kept], plan), [len(own)])
        notes = [table_notes.of_rows("rows", sheets, ~is_test, is_kept, needed)]
        contents = {"features": features[0], "targets": targets[0], "agent_ids": owners, "notes": notes}
        if test_sheets:
            notes.append(table_notes.of_rows("test rows", test_sheets, is_test, is_kept, needed))
            contents |= {
                "test_features": features[1],
                "test_targets": targets[1],
                "test_agent_ids": test_owners,
            }
        notes += table_notes.of_columns(plan, fields, training, np.concatenate([held, apart]))
        notes += table_notes.of_unused(model, {*plan.places, plan.target_place, agent})
        notes += [table_notes.of_target(plan, targets[0], own.searchsorted(training)), *agent_notes]
        entries = {"preprocessing": asdict(plan)}
        return replace(
            self.dealt(contents, agents, seed),
            label_names=plan.labels,
            agent_names=holders.names(own, _tables("data.path", self.path)),
            report=lambda model, w: entries,
        )
