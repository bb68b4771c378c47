"""Finds the table among rows of cells: past a title, with or without a header."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from fedsgd import checks
from fedsgd.errors import SettingError

from .cells import Markers, is_number, text_of
from .sheet import folded

Row = list[Any]

SAMPLED_ROWS = 50


def is_blank(cells: Sequence[Any]) -> bool:
    return not any(map(text_of, cells))


def _below(rows: list[Row], tail: Sequence[Any], place: int) -> Iterator[Any]:
    """A column's cells under the first row."""
    yield from (row[place] if place < len(row) else "" for row in rows[1:])
    if tail:
        yield from tail[place].to_pylist() if place < len(tail) else [""] * len(tail[0])


def _looks_like_header(rows: list[Row], tail: Sequence[Any], markers: Markers) -> bool | None:
    """None where the signs disagree."""
    # The places of words above numbers, and of numbers; whether each new word stands above few others.
    words: list[int] = []
    numbers: list[int] = []
    fresh: list[bool] = []
    top, repeated = rows[0], False
    for place, cell in enumerate(top):
        if (text := text_of(cell)).lower() in markers.words:
            continue
        below = _below(rows, tail, place)
        present = [*islice((x for x in below if text_of(x).lower() not in markers.words), 9)]
        if is_number(cell):
            numbers.append(place)
        elif 2 * sum(map(is_number, present)) > len(present):
            words.append(place)
        else:
            counts = Counter(map(text_of, _below(rows, tail, place)))
            repeated |= text in counts
            # A new word above a few recurring ones is likely their title. Above dates or names it is no sign.
            fresh.append(text not in counts and 0 < 5 * len(counts) <= counts.total())
    if not numbers:
        return None if repeated and any(fresh) and not words else bool(words or (fresh and not repeated))
    is_numbering = [str(top[place]).strip() for place in numbers] == [*map(str, range(len(numbers)))]
    if (
        is_numbering
        and not repeated
        and (len(numbers) > 1 or words or (len(top) == 2 and not text_of(top[0])))
    ):
        # As pandas heads unnamed columns. A row of data could be the same, if each of its values recurs.
        recur = (text_of(top[place]) in map(text_of, _below(rows, tail, place)) for place in numbers)
        return True if words or not all(recur) else None
    return None if words or (fresh and all(fresh) and not repeated) else False


def _first_full_row(rows: list[Row]) -> int:
    """The first row that fills all columns but one, as a header does and a title does not."""
    filled = [sum(bool(text_of(cell)) for cell in row) for row in rows[:SAMPLED_ROWS]]
    width = max(filled[len(filled) // 2 :])
    least = max(width - 1, min(width, 2))
    return next(place for place, count in enumerate(filled) if count >= least and len(rows[place]) >= width)


def find_header(
    where: str,
    rows: list[Row],
    tail: Sequence[Any],
    header: bool | None,
    names: Collection[str],
    markers: Markers,
) -> tuple[int, bool]:
    """Among rows that are not blank, where the table starts and whether it starts with a header."""

    def has_names(row: Row) -> bool:
        return bool(names) and set(map(folded, names)) <= set(map(folded, row))

    if header is False:
        return 0, False
    start = _first_full_row(rows)
    is_titled = start and not has_names(rows[0])
    if is_titled and (has_names(rows[start]) or _looks_like_header(rows[start:], tail, markers)):
        return start, True
    found = header or has_names(rows[0]) or _looks_like_header(rows, tail, markers)
    if found is None:
        shown = str([text_of(cell) for cell in rows[0]])[:200]
        raise SettingError(
            f"{where} starts with {shown}, which may be a header or a row of data. Give data.header true or "
            "false, or data.skip_lines if it is a title."
        )
    return 0, found


def rectangle(where: str, rows: list[Row], numbers: list[int], has_header: bool) -> np.ndarray:
    """The cells as a matrix, without the empty columns that separators at the ends of lines make."""
    lengths = {place: len(row) for place, row in enumerate(rows) if not is_blank(row)}
    usual, width = Counter(lengths.values()).most_common(1)[0][0], 0
    for row in rows:
        if not is_blank(row[width:]):
            width = max(place for place, cell in enumerate(row) if text_of(cell)) + 1
    # Only the header may differ from the other lines, by a separator at the end.
    if has_header and min(lengths.values()) >= width:
        del lengths[0]
    if len(set(lengths.values())) > 1:
        place = next(place for place, length in lengths.items() if length != usual)
        fault = "lacks a value" if lengths[place] < usual else "has too many values"
        raise SettingError(
            f"{where} is not a table: line {numbers[place]} of it {fault}, with {lengths[place]} where "
            f"others have {usual}. Is there a title above it (give data.skip_lines), a note below it, or "
            "are there decimal commas?"
        )
    checks.fits_in_memory(f"{where}, as a table,", 16 * len(rows) * width, "Use fewer rows or columns.")
    cells = np.full((len(rows), width), "", dtype=object, order="F")
    for place, row in enumerate(rows):
        cells[place, : len(row)] = row[:width]
    return cells
