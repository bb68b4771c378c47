"""Splits delimited text into cells."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from fedsgd import checks
from fedsgd.errors import SettingError

from . import bulk

_SAMPLED_LINES = 50
# Python splits this many lines of a long table, and Arrow the others.
_HEAD_LINES, _LONG_LINES = 100, 1000
# In order of preference: beside semicolons or tabs, commas mark decimals.
_SEPARATORS = ";\t,| "


class Lines(NamedTuple):
    #: The cells of each row, and the line on which it ends.
    rows: list[list[Any]]
    numbers: list[int]
    separator: str | None = None
    #: The lines after those, as Arrow's columns. None is blank, and all are as long as the last row.
    tail: Sequence[Any] = ()


def _separator(text: str) -> str:
    """The mark that is on most of the first lines. A title may lack it, and any text may hold spaces."""
    unquoted = re.sub(r'"[^"]*"', "x", text[: 2**22])
    lines = [*islice((line.strip(" ") for line in unquoted.split("\n") if line.strip()), _SAMPLED_LINES)]
    counts = {mark: sum(mark in line for line in lines) for mark in _SEPARATORS}
    best = max(_SEPARATORS[:-1], key=counts.__getitem__)
    return next((mark for mark in (best, " ") if 2 * counts[mark] > len(lines)), ",")


def checked_text(where: str, text: str, skip_lines: int) -> tuple[str, str]:
    """What follows the skipped lines, and its separator."""
    text = "".join(text.split("\n", skip_lines)[skip_lines:])
    separator = _separator(text)
    cells = text.count("\n") + (len(text) // 8 if separator == " " else text.count(separator))
    checks.fits_in_memory(f"{where}, read as text,", 100 * cells, "Save it as Parquet, or use fewer rows.")
    first = found[0].strip() if (found := re.search(r"\S.*", text)) else ""
    if separator == "," and re.fullmatch(r"\S+ +-?\d+,\d+", first) and first.count(",") == 1:
        raise SettingError(
            f"{where} starts with {first!r}, whose comma may part columns or mark decimals; add a header"
        )
    return text, separator


def split_lines(where: str, text: str, separator: str, skip_lines: int) -> Lines:
    lines = io.StringIO(text)
    reader = csv.reader(
        (line.replace("\t", " ").strip() for line in lines) if separator == " " else lines,
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
    )
    rows, numbers = [], [skip_lines]
    try:
        for row in reader:
            rows.append(row)
            numbers.append(skip_lines + reader.line_num)
    except csv.Error as error:
        raise SettingError(
            f"{where} has a stray or unclosed quote from line {numbers[-1] + 1} on: {error}"
        ) from error
    return Lines(rows, numbers[1:], separator)


def split_in_bulk(where: str, text: str, separator: str, skip_lines: int) -> Lines | None:
    """The same many times faster, for a long table whose lines are regular after the first few."""
    starts = [0, *(found.end() for found in islice(re.finditer("\n", text), _LONG_LINES))]
    if separator == " " or len(starts) <= _LONG_LINES:
        return None
    # Both parts hold one line, which so vouches that the tail fits the head.
    if not (columns := bulk.columns_of(text[starts[_HEAD_LINES - 1] :].rstrip("\n"), separator)):
        return None
    head = split_lines(where, text[: starts[_HEAD_LINES]], separator, skip_lines)
    return head._replace(tail=[cells[1:] for cells in columns])
