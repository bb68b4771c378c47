"""From a file to rows that are checked and ready to train on, against only parsing it."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from benchmarks.problems import table
from benchmarks.report import Cases, Options, Row, versus
from benchmarks.timing import seconds_of
from fedsgd.datamodules import LibSVM, Table, TimeSeries

MOST_ROWS, COLUMNS = 200_000, 22


def _csv(rows: pd.DataFrame, path: Path) -> None:
    rows.to_csv(path, index=False)


def _with_text(rows: pd.DataFrame, path: Path) -> None:
    _csv(rows.assign(x0=(rows["x0"] > 0).map({True: "north", False: "south"})), path)


def _libsvm(rows: pd.DataFrame, path: Path) -> None:
    dump_svmlight_file(rows.iloc[:, :-1].to_numpy(copy=True), rows["y"], str(path), zero_based=False)


# The file's name, what writes it, the datamodule and the library's reader.
FILES: dict[str, tuple[str, Callable[..., Any], Callable[..., Any], Callable[..., Any]]] = {
    "Table, CSV of numbers": ("a.csv", _csv, Table, pd.read_csv),
    "Table, CSV with text": ("a.csv", _with_text, Table, pd.read_csv),
    "Table, Parquet": ("a.parquet", pd.DataFrame.to_parquet, Table, pd.read_parquet),
    "TimeSeries, CSV": ("a.csv", _csv, partial(TimeSeries, target="x0", lags=5), pd.read_csv),
    "LibSVM": ("a.txt", _libsvm, LibSVM, load_svmlight_file),
}


def _compare(name: str, seconds: float) -> Row:
    file, write, datamodule, parse = FILES[name]
    count = round(MOST_ROWS * min(1, seconds))
    features, labels, _ = table(count, COLUMNS - 1)
    with tempfile.TemporaryDirectory() as folder:
        write(pd.DataFrame(features.round(6)).add_prefix("x").assign(y=labels), path := Path(folder) / file)
        own = seconds_of(lambda: datamodule(path).create(None, 0))
        row = versus(parse.__name__, seconds_of(partial(parse, path)), own, "s")
    return row | {"note": f"{count:,} × {COLUMNS}"}


def readers(options: Options) -> Cases:
    return {name: partial(_compare, name, options.seconds) for name in FILES}
