"""Arrow's speed for the lines and cells that can mean only one thing. The rest is left to Python."""

import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv


def _holds(cells: pa.Array, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells, pattern)).as_py()


def columns_of(text: str, separator: str) -> list[pa.Array] | None:
    """The cells as `csv` would give them, if the lines are equally long, none blank, and simply quoted."""
    names = [str(place) for place in range(1 + text[: text.find("\n")].count(separator))]
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=separator, quote_char=False, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    columns = [cells.combine_chunks() for cells in table.columns]
    if " " in text:
        columns = [pc.ascii_ltrim(cells, " ") for cells in columns]
    if '"' in text:
        if not all(_holds(cells, '^("[^"]*"|[^"]*)$') for cells in columns):
            return None
        columns = [pc.ascii_trim(cells, '"') for cells in columns]
    if any(pc.max(pc.binary_length(cells)).as_py() > csv.field_size_limit() for cells in columns):
        return None
    return columns if any(_holds(cells, "[[:graph:]]") for cells in columns) else None


def containing(cells: pa.Array, text: str) -> np.ndarray:
    return np.asarray(pc.match_substring(cells, text).fill_null(False))


def plain_numbers(cells: pa.Array, mark: str) -> np.ndarray:
    """The cells' values where they are bare ASCII numbers with this decimal mark, and NaN elsewhere."""
    is_plain = pc.match_substring_regex(cells, rf"^-?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d\d?)?$")
    plain = pc.if_else(is_plain, cells, None)
    return np.array(pc.cast(plain if mark == "." else pc.replace_substring(plain, mark, "."), pa.float64()))
