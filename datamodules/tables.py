"""Columns from a delimited text file."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedsgd import files
from fedsgd.errors import SettingError

_MISSING = ("", "na", "n/a", "nan", "null", "none", "?")
_SUMMARIES = [
    form(word) for word in ("total", "sum", "mean", "average") for form in (str, str.title, str.upper)
]


def read_cells(name: str, path: Path) -> tuple[pd.DataFrame, str]:
    """Every cell as text, with blank lines kept and rows indexed by their line; and the separator."""
    text = files.read_text(name, path)
    body = text.lstrip("\n")
    first = re.sub(r'"[^"]*"', "", body.partition("\n")[0])
    is_spaced = len(first.split()) > 1 and len(body.strip().rpartition("\n")[2].split()) > 1
    separator = next((mark for mark in ";\t," if mark in first), r"\s+" if is_spaced else ",")
    try:
        cells = pd.read_csv(
            io.StringIO(body),
            sep=separator,
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise SettingError(
            f"{name}: {path} is not a table with the same columns on each line ({str(error).strip()}). "
            "Is there a title above it, or are there decimal commas?"
        ) from error
    cells.index += 1 + len(text) - len(body)
    if separator == "," and re.fullmatch(r"\S+ +-?\d+,\d+", first.strip()):
        raise SettingError(
            f"{name}: in {path}, the comma of {first!r} may part columns or mark decimals; add a header"
        )
    is_empty = cells.fillna("") == ""
    if (
        len(separator) > 1
        and (is_short := is_empty.any(axis="columns") & ~is_empty.all(axis="columns")).any()
    ):
        raise SettingError(
            f"{name}: line {is_short.idxmax()} of {path} lacks a value, and spaces cannot show which"
        )
    return cells.fillna("").apply(lambda column: column.str.strip()), separator


def _position(column: str | int) -> int | None:
    return int(column) if re.fullmatch(r"-?\d+", str(column)) else None


def _place(column: str | int, header: list[str], path: Path) -> int:
    if (position := _position(column)) is not None:
        if not -len(header) <= position < len(header):
            raise SettingError(f"{path} has {len(header)} columns, so there is none at position {position}")
        return position % len(header)
    places = [place for place, title in enumerate(header) if title == column]
    places = places or [
        place for place, title in enumerate(header) if title.lower() == str(column).strip().lower()
    ]
    if len(places) != 1:
        count = "several columns" if places else "no column"
        raise SettingError(
            f"{path} has {count} named {column!r}. Its first line is: {', '.join(header)[:300]}"
        )
    return places[0]


def _numbers(cells: pd.Series, separator: str) -> tuple[pd.Series, pd.Series]:
    """The values, and where a cell is neither a number nor a mark for a missing one."""
    values = pd.to_numeric(cells if separator == "," else cells.str.replace(",", "."), errors="coerce")
    return values, ~np.isfinite(values) & ~cells.str.lower().isin(_MISSING)


def read_columns(name: str, path: Path, columns: Sequence[str | int]) -> pd.DataFrame:
    """These columns, by title or by position, as floats. Missing values and blank lines give NaN."""
    cells, separator = read_cells(name, path)
    header = cells.iloc[0].tolist()
    places = [_place(column, header, path) for column in columns]
    numbered = [str(place) for place in range(max(2, len(header)))]  # As pandas heads unnamed columns.
    has_header = (
        any(_position(column) is None for column in columns)
        or _numbers(cells.iloc[0, places], separator)[1].any()
        or header in (numbered, ["", *numbered[:-1]])
    )
    if (sums := cells.iloc[1:].tail(5).isin(_SUMMARIES).any(axis="columns")).any():
        raise SettingError(
            f"{name}: line {sums.idxmax()} of {path} looks like a total, not a measurement; remove it"
        )
    whole = cells.apply(lambda column: column.str.fullmatch(r"-?\d+|")).all(axis=None)
    if separator == "," and len(header) == 2 and not has_header and whole:
        firsts = pd.to_numeric(cells[0], errors="coerce").dropna()
        if not (firsts.diff().iloc[1:] > 0).all():  # As a column of times would be.
            raise SettingError(
                f"{name}: the commas of {path} may part columns or mark decimals; add a header"
            )
    found = {}
    for place in places:
        column, title = cells.iloc[int(has_header) :, place], header[place] if has_header else str(place)
        found[title], is_bad = _numbers(column, separator)
        if is_bad.any():
            line = is_bad.idxmax()
            raise SettingError(
                f"{name}: line {line} of {path} has {column[line]!r} in column {title}, not a number"
            )
        commas = column[column.str.contains(",")]
        if separator != ";" and len(commas) and commas.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all():
            raise SettingError(
                f"{name}: in {path}, the comma of {commas.iloc[0]!r} may mark decimals or thousands"
            )
    if len(found) < len(places):
        raise SettingError(f"{name}: a column of {path} is asked for twice")
    return pd.DataFrame(found, dtype=float)
