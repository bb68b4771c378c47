"""Splits delimited text into cells."""

import csv
import io
import re
from itertools import islice

from fedsgd import checks
from fedsgd.errors import SettingError

_SAMPLED_LINES = 50
# In order of preference: beside semicolons or tabs, commas mark decimals.
_SEPARATORS = ";\t,| "


def _separator(text: str) -> str:
    """The mark that is on most of the first lines. A title may lack it, and any text may hold spaces."""
    unquoted = re.sub(r'"[^"]*"', "x", text[: 2**22])
    lines = [*islice((line.strip(" ") for line in unquoted.split("\n") if line.strip()), _SAMPLED_LINES)]
    counts = {mark: sum(mark in line for line in lines) for mark in _SEPARATORS}
    best = max(_SEPARATORS[:-1], key=counts.__getitem__)
    return next((mark for mark in (best, " ") if 2 * counts[mark] > len(lines)), ",")


def split_lines(where: str, text: str, skip_lines: int) -> tuple[list[list[str]], list[int], str]:
    """The cells of each row, the line on which it ends, and the separator."""
    text = "".join(text.split("\n", skip_lines)[skip_lines:])
    separator = _separator(text)
    cells = text.count("\n") + (len(text) // 8 if separator == " " else text.count(separator))
    checks.fits_in_memory(f"{where}, read as text,", 100 * cells, "Save it as Parquet, or use fewer rows.")
    first = text.lstrip().partition("\n")[0].strip()
    if separator == "," and re.fullmatch(r"\S+ +-?\d+,\d+", first) and first.count(",") == 1:
        raise SettingError(
            f"{where} starts with {first!r}, whose comma may part columns or mark decimals; add a header"
        )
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
    return rows, numbers[1:], separator
