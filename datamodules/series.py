"""A real time series, whose next value is predicted from the last few."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks, files
from fedsgd.data import RowData, Rows
from fedsgd.errors import SettingError
from fedsgd.objective import FlatModel

from .sheets import Column, Layout, Markers, Sheet, listed, open_sheet, text_of


def _refuse_split_decimals(sheet: Sheet) -> None:
    """Two columns of whole numbers may be one with decimal commas, unless the first rises as times do."""
    if (
        sheet.separator != ","
        or len(sheet.columns) != 2
        or sheet.header is not None
        or sheet.decimal == "point"
    ):
        return
    if all(re.fullmatch(r"-?\d+|", cell.strip()) for cells in sheet.columns for cell in cells):
        firsts = [int(cell) for cell in sheet.columns[0] if cell.strip()]
        if any(later <= earlier for earlier, later in pairwise(firsts)):
            raise sheet.error("has commas that may part columns or mark decimals; add a header")


class TimeSeries(RowData):
    """Each row predicts one value from the `lags` before it, latest first. Lines are evenly spaced steps.

    Rows are read in order unless a sampler is given. Agents hold consecutive stretches, and
    `test_fraction` holds out the end. A window with a missing value is left out.

    Args:
        path: A file in any of the formats of `Table`.
        target: The column's title, or its position from 0.
        lags: How many earlier values are features.
        columns: Other columns, whose earlier values are features too.
        missing: Numbers or words that stand for a missing value, such as [-200].
        standardize: Whether features get mean 0 and variance 1, and targets mean 0, on the training rows.
        test_fraction: The share of rows that is held out, from the end.
        header: As for `Table`.
        skip_lines: As for `Table`.
        decimal: As for `Table`.
        sheet: As for `Table`.
    """

    default_sampler = "Sequential"

    def __init__(
        self,
        path: str | Path,
        target: int | str = -1,
        lags: int = 1,
        columns: Sequence[int | str] | int | str = (),
        missing: Sequence[float | str] | float | str = (),
        standardize: bool = True,
        test_fraction: float = 0.0,
        agents: int | None = None,
        weights: Any = "rows",
        header: bool | None = None,
        skip_lines: int = 0,
        decimal: Literal["point", "comma"] | None = None,
        sheet: str | None = None,
    ) -> None:
        super().__init__(partition="contiguous", test_fraction=test_fraction, agents=agents, weights=weights)
        self.path, self.target, self.lags = (
            files.existing("data.path", path),
            target,
            checks.count("data.lags", lags),
        )
        self.columns, self.missing = listed(columns), listed(missing)
        self.header, self.skip_lines, self.decimal, self.sheet = header, skip_lines, decimal, sheet
        self.standardize = checks.switch("data.standardize", standardize)

    def held_out(self, rows: int, count: int, seed: int) -> np.ndarray:
        return np.arange(rows - count, rows)

    def _values(self) -> tuple[np.ndarray, str]:
        """The target's column and the others, with NaN for missing values and blank lines; and its title."""
        wanted, markers = [self.target, *self.columns], Markers([text_of(marker) for marker in self.missing])
        layout = Layout(self.header, self.skip_lines, self.decimal, self.sheet)
        sheet = open_sheet("data.path", self.path, layout, wanted=wanted, markers=markers, keep_blank=True)
        places = [sheet.place(column) for column in wanted]
        if len(set(places)) < len(places):
            raise sheet.error("has a column that is asked for twice")
        sheet.refuse_totals()
        _refuse_split_decimals(sheet)
        values = np.column_stack([Column(sheet, place, markers).numbers() for place in places])
        return values, sheet.titles[places[0]]

    def read(self) -> dict[str, Any]:
        values, title = self._values()
        values = values[: np.flatnonzero(~np.isnan(values[:, 0])).max(initial=-1) + 1]
        if len(values) <= self.lags:
            raise SettingError(f"data.lags is {self.lags}, but {self.path} has only {len(values)} values")
        checks.fits_in_memory("The lagged features", 24 * values.size * self.lags, "Lower data.lags.")
        windows = np.lib.stride_tricks.sliding_window_view(values[:-1], self.lags, axis=0)[..., ::-1]
        features, targets = windows.reshape(len(windows), -1), values[self.lags :, 0]
        is_whole = ~np.isnan(features).any(1) & ~np.isnan(targets)
        if not is_whole.any():
            raise SettingError(
                f"Each window of {self.lags + 1} lines in {self.path} has a missing value or a blank line"
            )
        span = f"from {np.nanmin(values[:, 0]):g} to {np.nanmax(values[:, 0]):g}"
        dropped = f" {(~is_whole).sum():,} more have a missing value, and are left out." * (
            not is_whole.all()
        )
        notes = [f"Read {is_whole.sum():,} windows of {title}, which runs {span}.{dropped}"]
        return {"features": features[is_whole], "targets": targets[is_whole], "notes": notes}

    def create(self, agents: int | None, seed: int) -> Rows:
        raw = super().create(agents, seed)
        scale = raw.standardiser() if self.standardize else lambda features: features
        level = raw.targets.mean().item() if self.standardize else 0.0

        def report(model: FlatModel, w: Tensor) -> dict[str, Any]:
            """The coefficients in the series' own units, if the model is affine."""
            centre, width = raw.features.mean(0), raw.features.shape[1]
            lengths = raw.features.std(0, correction=0).clamp(min=1e-6)
            points = torch.cat(
                [
                    centre[None],
                    centre + lengths * torch.eye(width),
                    raw.features[:: 1 + len(raw.features) // 16],
                ]
            )
            outputs = model.output(w, scale(points).to(w.dtype)).double().flatten() + level
            if len(outputs) != len(points):
                return {}
            slopes = (outputs[1 : width + 1] - outputs[0]) / lengths
            intercept = outputs[0] - slopes @ centre
            if not torch.allclose(
                points @ slopes + intercept, outputs, rtol=0, atol=1e-4 * outputs.std().item()
            ):
                return {}
            return {"autoregression": {"intercept": intercept.item(), "coefficients": slopes.tolist()}}

        return replace(
            raw.converted(lambda features, targets: (scale(features), targets - level)), report=report
        )
