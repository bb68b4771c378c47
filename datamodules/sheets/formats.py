"""Opens a table in any of the formats, each through its own library."""

import io
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor
from torch.utils.data import Dataset

from fedsgd import files
from fedsgd.errors import SettingError

from . import arrays
from .cells import Markers, text_of
from .delimited import Lines, checked_text, split_in_bulk, split_lines
from .headers import SAMPLED_ROWS, Row, find_header, is_blank, rectangle
from .sheet import Layout, Sheet, position

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_NUMPY = (".npy", ".npz")
_PARQUET = (".parquet", ".pq")


def _parsed(setting: str, path: Path, kind: str, parse: Callable[[io.BytesIO], Any]) -> Any:
    contents = io.BytesIO(files.read_bytes(setting, path))
    try:
        return parse(contents)
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise SettingError(f"{setting}: cannot read {path} as {kind}: {error}") from error


def _numpy_arrays(contents: io.BytesIO) -> dict[Any, np.ndarray]:
    loaded = np.load(contents, allow_pickle=False)
    return {0: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)


def _worksheets(contents: io.BytesIO) -> dict[str, pd.DataFrame]:
    return pd.read_excel(
        contents, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine"
    )


def _worksheet_rows(setting: str, path: Path, layout: Layout) -> list[Row]:
    book = _parsed(setting, path, "a spreadsheet", _worksheets)
    if layout.sheet is None:
        # A sheet of notes has one column, or one line.
        spans = {
            name: min((cells != "").any(axis=axis).sum() for axis in (0, 1)) for name, cells in book.items()
        }
        names = [name for name in book if spans[name] >= min(2, max(spans.values()))]
    else:
        names = [name for name in book if name == str(layout.sheet)]
    if len(names) != 1:
        raise SettingError(f"{setting}: {path} has the sheets {[*book]}. Choose one with data.sheet.")
    cells = book[names[0]].to_numpy()[layout.skip_lines :]
    margin = next((place for place, column in enumerate(cells.T) if not is_blank(column)), 0)
    return cells[:, margin:].tolist()


def _joined(head: np.ndarray, tail: pa.Array) -> Any:
    return pd.arrays.ArrowExtensionArray(pa.concat_arrays([pa.array(head, tail.type), tail]))


def _of_lines(
    lines: Lines,
    setting: str,
    path: Path,
    layout: Layout,
    names: list[str],
    markers: Markers,
    keep_blank: bool,
) -> Sheet:
    where, (rows, numbers, separator, tail) = f"{setting}: {path}", lines
    if not (filled := [place for place, row in enumerate(rows) if not is_blank(row)]):
        raise SettingError(f"{where} is not a table: it is empty")
    start, has_header = find_header(
        where, [rows[place] for place in filled], tail, layout.header, names, markers
    )
    kept = range(filled[start], filled[-1] + 1) if keep_blank else filled[start:]
    numbers = [numbers[place] for place in kept]
    cells = rectangle(where, [rows[place] for place in kept], numbers, has_header)
    columns, body_numbers = list(cells[int(has_header) :].T), np.array(numbers[int(has_header) :])
    if tail:
        if len(filled) < SAMPLED_ROWS or len(tail) != len(columns):
            raise SettingError(f"{where} has first lines that do not show its shape")
        columns = [*map(_joined, columns, tail, strict=True)]
        body_numbers = np.append(body_numbers, numbers[-1] + 1 + np.arange(len(tail[0])))
    sheet = Sheet(
        setting,
        str(path),
        [text_of(cell) for cell in cells[0]] if has_header else None,
        columns,
        body_numbers,
        unit="line",
        separator=separator,
        ends_empty=len(rows[filled[-1]]) > cells.shape[1],
        remark=f"header on line {numbers[0]}" if has_header else "no header",
    )
    for row in np.flatnonzero(columns[-1] == cells[0, -1]) if has_header and len(columns) > 1 else ():
        if all(column[row] == title for column, title in zip(columns, cells[0], strict=True)):
            raise sheet.error("repeats the header; remove it", int(row))
    return sheet


def _of_file(setting: str, path: Path, layout: Layout, **reading: Any) -> Sheet:
    sheet_of: Callable[..., Sheet] = partial(_of_lines, setting=setting, path=path, layout=layout, **reading)
    if files.ending(path) in _WORKBOOKS:
        rows = _worksheet_rows(setting, path, layout)
        return sheet_of(Lines(rows, [layout.skip_lines + 1 + place for place in range(len(rows))]))
    where = f"{setting}: {path}"
    text, separator = checked_text(where, files.read_text(setting, path), layout.skip_lines)
    with suppress(SettingError):  # Only the reading of every line can tell what is wrong.
        if lines := split_in_bulk(where, text, separator, layout.skip_lines):
            return sheet_of(lines)
    return sheet_of(split_lines(where, text, separator, layout.skip_lines))


def _of_columns(setting: str, table: Any) -> Sheet:
    if isinstance(table, Path) and files.ending(table) in _PARQUET:
        return arrays.of_frame(setting, str(table), _parsed(setting, table, "Parquet", pd.read_parquet))
    if isinstance(table, Path):
        loaded = _parsed(setting, table, "NumPy arrays of numbers or text", _numpy_arrays)
        return arrays.of_arrays(setting, str(table), loaded)
    if isinstance(table, pd.DataFrame):
        return arrays.of_frame(setting, "the DataFrame", table)
    if isinstance(table, Dataset):
        return arrays.of_dataset(setting, table)
    if isinstance(table, np.ndarray | Tensor | tuple | dict):
        parts = (
            table
            if isinstance(table, dict)
            else dict(enumerate(table if isinstance(table, tuple) else [table]))
        )
        return arrays.of_arrays(setting, "the arrays", parts)
    raise SettingError(f"{setting} must be a file, a DataFrame, arrays or a torch Dataset; got {table!r:.80}")


def open_sheet(
    setting: str,
    table: Any,
    layout: Layout,
    *,
    wanted: Collection[str | int] = (),
    markers: Markers | None = None,
    keep_blank: bool = False,
    headerless: bool = False,
) -> Sheet:
    """The columns that are `wanted` and the `markers` of missing values help to tell a header from data.

    Lines that are known to be `headerless` are so unless the layout says otherwise.
    """
    ending = files.ending(table) if isinstance(table, Path) else None
    if layout.sheet is not None and ending not in _WORKBOOKS:
        raise SettingError(f"data.sheet is for spreadsheets, and {setting} is not one")
    if ending is not None and ending not in _NUMPY + _PARQUET:
        names = [str(column) for column in wanted if position(column) is None]
        layout = replace(layout, header=False) if headerless and layout.header is None else layout
        sheet = _of_file(
            setting, table, layout, names=names, markers=markers or Markers(), keep_blank=keep_blank
        )
    elif layout.header is None and not layout.skip_lines:
        sheet = _of_columns(setting, table)
    else:
        raise SettingError(
            f"data.header and data.skip_lines are for text files and spreadsheets, not this {setting}"
        )
    if not len(sheet.numbers) or not sheet.columns:
        raise sheet.error("has no rows of data")
    return replace(sheet, decimal=layout.decimal)
