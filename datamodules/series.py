"""A real time series, whose next value is predicted from the last few."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks, files
from fedsgd.data import RowData, Rows
from fedsgd.errors import SettingError
from fedsgd.objective import FlatModel

from .tables import read_columns


class TimeSeries(RowData):
    """Each row predicts one value from the `lags` before it, latest first. Lines are evenly spaced steps.

    Rows are read in order unless a sampler is given. Agents hold consecutive stretches, and
    `test_fraction` holds out the end. A window with a missing value is left out.

    Args:
        path: A text file whose columns are parted by commas, semicolons, tabs or spaces.
        target: The column's title, or its position from 0.
        lags: How many earlier values are features.
        columns: Other columns, whose earlier values are features too.
        missing: Numbers that stand for a missing value, such as [-200].
        standardize: Whether features get mean 0 and variance 1, and targets mean 0, on the training rows.
        test_fraction: The share of rows that is held out, from the end.
    """

    default_sampler = "Sequential"

    def __init__(
        self,
        path: str | Path,
        target: int | str = -1,
        lags: int = 1,
        columns: Sequence[int | str] | int | str = (),
        missing: float | Sequence[float] = (),
        standardize: bool = True,
        test_fraction: float = 0.0,
        agents: int | None = None,
        weights: Any = "rows",
    ) -> None:
        super().__init__(partition="contiguous", test_fraction=test_fraction, agents=agents, weights=weights)
        self.path, self.target, self.lags = (
            files.existing("data.path", path),
            target,
            checks.count("data.lags", lags),
        )
        self.columns, self.missing = [columns] if isinstance(columns, int | str) else list(columns), missing
        self.standardize = checks.switch("data.standardize", standardize)

    def held_out(self, rows: int, count: int, seed: int) -> np.ndarray:
        return np.arange(rows - count, rows)

    def read(self) -> dict[str, Any]:
        table = read_columns("data.path", self.path, [self.target, *self.columns])
        values = table.mask(
            table.isin(np.atleast_1d(checks.numbers("data.missing", self.missing)).tolist())
        ).to_numpy()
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
        notes = [f"Read {is_whole.sum():,} windows of {table.columns[0]}, which runs {span}.{dropped}"]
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
