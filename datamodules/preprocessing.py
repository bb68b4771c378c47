"""Turns a table's columns into features, in the same way for training rows and for any later ones."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedsgd import checks, files
from fedsgd.data.sources import mean_and_deviation
from fedsgd.errors import SettingError

from .sheets import Column, Layout, Markers, Sheet, open_sheet, spelling


def in_order(labels: np.ndarray) -> list[str]:
    """The distinct labels: by value if all are numbers, and otherwise as text sorts."""
    distinct = sorted(label for label in pd.unique(labels) if label is not None)
    values = pd.to_numeric(np.array(distinct, dtype=object), errors="coerce")
    return distinct if pd.isna(values).any() else [distinct[place] for place in values.argsort(kind="stable")]


@dataclass
class Preprocessing:
    """What a `Table` took from its training rows. `Preprocessing(**summary["preprocessing"])` is a copy."""

    #: The titles of the columns that give features, or their positions if there was no header.
    columns: list[str]
    has_header: bool
    #: Where these columns and the target lie among all `width` columns.
    places: list[int]
    target_place: int
    width: int
    target: str
    #: What marks a missing value in all columns, and in single ones.
    missing: list[str] = field(default_factory=list)
    column_missing: dict[str, list[str]] = field(default_factory=dict)
    usual_missing: bool = True
    decimal: str | None = None
    #: Each categorical column's levels, one feature each. The other columns are numeric.
    levels: dict[str, list[str]] = field(default_factory=dict)
    #: For each numeric column, what replaces a missing value. With None, no value may be missing.
    fill: list[float] | None = None
    #: A numeric x becomes (x − mean)/deviation, or 0 for a deviation of 0; or else x/scale.
    mean: list[float] | None = None
    deviation: list[float] | None = None
    scale: float = 1.0
    #: The shape of one row's features, if they are not a vector.
    shape: list[int] | None = None
    #: The name of each class, unless the targets are numbers; and the labels that were merged into class 1.
    labels: list[str] | None = None
    positive: list[str] | None = None

    @property
    def feature_names(self) -> list[str]:
        """What each feature, and so each weight of a linear model, stands for."""
        names = [
            [f"{x}={level}" for level in self.levels[x]] if x in self.levels else [x] for x in self.columns
        ]
        return [name for group in names for name in group]

    def column(self, sheet: Sheet, place: int, title: str) -> Column:
        own = self.missing + self.column_missing.get(title, [])
        return Column(sheet, place, Markers(own, self.usual_missing))

    def fit(self, values: Sequence[np.ndarray], standardize: bool, impute: bool) -> None:
        """Learn from the training rows' values: floats for a numeric column, and otherwise labels."""
        fill, moments = [], []
        for title, column in zip(self.columns, values, strict=True):
            if (is_missing := pd.isna(column)).all():
                raise SettingError(
                    f"Column {title!r} has no value in the training rows; list it in data.ignore"
                )
            if column.dtype == object:
                self.levels[title] = in_order(column)
            else:
                fill.append(float(column[~is_missing].mean()))
                moments.append(mean_and_deviation(torch.from_numpy(np.where(is_missing, fill[-1], column))))
                if not moments[-1][1].isfinite():
                    raise SettingError(f"Column {title!r} has values too large to square; rescale it")
        self.fill = fill if impute else None
        if standardize:
            self.mean, self.deviation = ([pair[part].item() for pair in moments] for part in (0, 1))

    def features(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """A label that is missing, or that no training row had, gives zeros."""
        rows, width = len(values[0]), len(self.feature_names)
        advice = "Use fewer rows, or fewer columns with many levels."
        checks.fits_in_memory(f"{rows:,} rows of {width:,} features", 24 * rows * width, advice)
        features, start, number = np.zeros((width, rows)), 0, 0
        for title, column in zip(self.columns, values, strict=True):
            if title in self.levels:
                codes = pd.Index(self.levels[title], dtype=object).get_indexer(column)
                features[start + codes[codes >= 0], np.flatnonzero(codes >= 0)] = 1
                start += len(self.levels[title])
                continue
            filled = column if self.fill is None else np.where(np.isnan(column), self.fill[number], column)
            if self.mean is None or self.deviation is None:
                features[start] = filled / self.scale
            elif self.deviation[number]:
                features[start] = (filled - self.mean[number]) / self.deviation[number]
            start, number = start + 1, number + 1
        return features.T.reshape(rows, *(self.shape or [width]))

    def apply(self, table: Any, **layout: Any) -> Tensor:
        """The features of new rows, one for each, from a file, a DataFrame, arrays or a Dataset.

        The target may be absent. `layout` takes `header`, `skip_lines`, `decimal` and `sheet`.
        """
        sheet = open_sheet(
            "rows",
            files.existing("rows", table) if isinstance(table, str | Path) else table,
            checks.filled(Layout, {"decimal": self.decimal} | layout),
            wanted=self.columns,
            markers=Markers(self.missing, self.usual_missing),
            keep_blank=True,  # Leaving one out would put all later predictions beside the wrong rows.
            headerless=not self.has_header,
        )
        if (
            sheet.separator == "," and "decimal" not in layout
        ):  # The training's comma would make 2.125 thousands.
            sheet.decimal = None
        sheet.refuse_totals()
        if self.fill is None and sheet.unit == "line":
            for row, cells in enumerate(zip(*map(np.asarray, sheet.columns), strict=True)):
                if not any(str(cell).strip() for cell in cells):
                    raise sheet.error(
                        "is empty. Remove it, so that each prediction lines up with its row", row
                    )
        lacks_target = len(sheet.columns) == self.width - 1
        is_doubtful = len(self.places) < self.width - 1 or (
            sheet.ends_empty and self.target_place < self.width - 1
        )
        if lacks_target and is_doubtful and (sheet.header is None or not self.has_header):
            raise sheet.error(
                "has one column too few, and it is not clear which. Give them all; the target may be NA"
            )
        places = [place - (lacks_target and place > self.target_place) for place in self.places]
        places = sheet.matching(self.columns if self.has_header else None, places, self.width - lacks_target)
        values, unseen = [], []
        for title, place in zip(self.columns, places, strict=True):
            column = self.column(sheet, place, title)
            values.append(column.labels() if title in self.levels else column.numbers())
            if self.fill is None and (is_missing := pd.isna(values[-1])).any():
                problem = f"has no value in column {title!r}, and the training had no data.impute"
                raise sheet.error(problem, int(is_missing.argmax()))
            if title in self.levels:
                known = {spelling(level).lstrip("0"): level for level in self.levels[title]}
                for label in sorted(set(values[-1]) - {None, *self.levels[title]}):
                    if level := known.get(spelling(label).lstrip("0")):
                        raise sheet.error(f"has {label!r} in column {title!r}, where training had {level!r}")
                    unseen.append(f"{title}={label}")
        if unseen:
            print(
                f"No training row had these levels, so they give zeros: {', '.join(unseen[:10])}",
                file=sys.stderr,
            )
        return torch.from_numpy(np.ascontiguousarray(self.features(values)))
