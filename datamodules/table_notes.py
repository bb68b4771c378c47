"""What a run says about the table that it read. Each note stays short, however wide the table."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from .preprocessing import Preprocessing
from .records import Field
from .sheets import Sheet


def some(texts: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(text if len(text) < 70 else f"{text[:67]}…" for text in texts[:most])
    return shown + f" and {len(texts) - most:,} more" * (len(texts) > most)


def _titles(titles: Sequence[str], has_header: bool, most: int = 12) -> str:
    """Positions are given as ranges."""
    if has_header:
        return some([repr(title) for title in titles], most)
    places = np.array(titles, dtype=int)
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    return some(
        [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs], most
    )


def gaps(fields: Sequence[Field], among: np.ndarray) -> str:
    """The columns with missing values among these rows, worst first."""
    counts = [(int(pd.isna(x.values[among[: len(x.values)]]).sum()), x) for x in fields]
    return some(
        [
            f"{count:,} in column {x.title!r}" + f" (as {some([*map(repr, x.markers)], 3)})" * bool(x.markers)
            for count, x in sorted(counts, key=lambda pair: -pair[0])
            if count
        ],
        6,
    )


def of_rows(
    what: str, sheets: Sequence[Sheet], own: np.ndarray, is_kept: np.ndarray, needed: Sequence[Field]
) -> str:
    names = [f"{Path(x.origin).name}{f' ({x.remark})' * bool(x.remark)}" for x in sheets]
    note = f"Read {(own & is_kept).sum():,} {what} from {some(names, 4)}."
    if (is_lost := own & ~is_kept).any():
        note += f" Left out {is_lost.sum():,} more, with missing values: {gaps(needed, is_lost)}."
    return note


def of_columns(
    plan: Preprocessing, fields: Sequence[Field], training: np.ndarray, test: np.ndarray
) -> list[str]:
    numeric, kinds = [x for x in fields if not x.is_text], []
    if numeric:
        how = (
            "standardised"
            if plan.mean is not None
            else f"divided by {plan.scale:g}"
            if plan.scale != 1
            else "as they are"
        )
        kinds.append(
            f"{len(numeric):,} numeric, {how} ({_titles([x.title for x in numeric], plan.has_header)})"
        )
    if plan.levels:
        levels = [
            f"{repr(x) if plan.has_header else x} with {len(found):,}" for x, found in plan.levels.items()
        ]
        kinds.append(f"{len(levels):,} categorical, with a feature for each level ({some(levels, 15)})")
    notes = [f"The {len(plan.feature_names):,} features come from these columns: {'; '.join(kinds)}."]
    if constant := [x.title for x in fields if pd.Series(x.values[training]).nunique() == 1]:
        shown = _titles(constant, plan.has_header, 4)
        notes.append(f"Columns that are constant in the training rows: {len(constant):,} ({shown}).")
    is_used = np.zeros(len(fields[0].values), dtype=bool)
    is_used[training] = is_used[test] = True
    if filled := gaps(fields, is_used):
        notes.append(f"Missing values became the training mean, or no level: {filled}.")
    unseen = [
        f"{level!r} in column {x.title!r}"
        for x in fields
        if x.is_text
        for level in sorted(set(x.values[test]) - {None, *plan.levels[x.title]})
    ]
    if unseen:
        notes.append(f"Levels that only test rows have count as no level: {some(unseen, 4)}.")
    return notes


def of_unused(model: Sheet, used: Collection[int | None]) -> list[str]:
    titles = [title for place, title in enumerate(model.titles) if place not in used]
    return [f"Columns that are not used: {_titles(titles, model.header is not None, 6)}."] if titles else []


def of_target(plan: Preprocessing, targets: np.ndarray, training: np.ndarray) -> str:
    counts = Counter(targets[training].tolist())
    lead = f"The target is column {repr(plan.target) if plan.has_header else plan.target}"
    if plan.labels is None and (len(counts) > 12 or targets.dtype.kind == "f"):
        return f"{lead}, with numbers from {min(counts):g} to {max(counts):g}."
    names = [repr(label) for label in plan.labels] if plan.labels else None
    if names is None:
        coding = [f"{value} ({count:,})" for value, count in sorted(counts.items())]
    else:
        coding = [f"{code} for {name} ({counts[code]:,})" for code, name in enumerate(names)]
    ending = " A binary model takes the second as positive." * (len(coding) == 2)
    return f"{lead}, with these values (and training rows): {some(coding)}.{ending}"
