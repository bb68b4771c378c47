"""Sheets from DataFrames, arrays and torch Datasets."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import Dataset, IterableDataset

from fedsgd import checks
from fedsgd.data.row_data import plain_array
from fedsgd.errors import SettingError

from .sheet import Sheet


def titles_of(table: Any) -> list[str] | None:
    """Those of a DataFrame whose columns are more than numbered."""
    if not isinstance(table, pd.DataFrame) or table.columns.equals(pd.RangeIndex(table.shape[1])):
        return None
    return [str(title).strip() for title in table.columns]


def of_frame(setting: str, origin: str, frame: pd.DataFrame) -> Sheet:
    return Sheet(
        setting, origin, titles_of(frame), [cells for _, cells in frame.items()], np.arange(len(frame))
    )


def of_arrays(setting: str, origin: str, arrays: Mapping[Any, Any]) -> Sheet:
    """The arrays side by side, each with a row a sample. Text keys and frames give the titles."""
    header: list[str] = []
    columns: list[np.ndarray] = []
    blocks = {}
    plain = {key: plain_array(array) for key, array in arrays.items()}
    titles = {key: found for key, array in arrays.items() if (found := titles_of(array))}
    lengths = {key: len(array) if array.ndim else 0 for key, array in plain.items()}
    if len(set(lengths.values())) != 1 or not all(array.size and array.ndim for array in plain.values()):
        raise SettingError(
            f"{setting}: {origin} must hold arrays with a row a sample; their lengths are {lengths}"
        )
    for key, array in plain.items():
        if array.dtype.names:
            fields = {name: array[name] for name in array.dtype.names}
            return of_arrays(setting, origin, {k: x for k, x in plain.items() if k != key} | fields)
        flat = array.reshape(len(array), -1)
        flat = flat.astype(str if flat.dtype.kind in "SMm" else flat.dtype.newbyteorder("="), copy=False)
        width = flat.shape[1]
        if width > 1 and (len(plain) > 1 or array.ndim > 2):
            blocks[range(len(columns), len(columns) + width)] = array.shape[1:]
        name = key if isinstance(key, str) else f"array {key}"
        header += titles.get(key) or (
            [name] if width == 1 else [f"{name}[{place}]" for place in range(width)]
        )
        columns += list(flat.astype(object).T if flat.dtype.kind in "UT" else flat.T)
    is_named = titles or all(isinstance(key, str) for key in plain)
    return Sheet(
        setting, origin, header if is_named else None, columns, np.arange(len(columns[0])), blocks=blocks
    )


def of_dataset(setting: str, dataset: Dataset[Any]) -> Sheet:
    """Each item is a tuple or a dict of arrays, numbers and text. All are read once."""
    origin = f"the {type(dataset).__name__}"
    items: Any = dataset
    if not isinstance(dataset, IterableDataset):
        if not isinstance(dataset, Sized):
            raise SettingError(f"{setting}: {origin} needs a __len__, or must be an IterableDataset")
        items = (dataset[index] for index in range(len(dataset)))
    fields: dict[Any, list[np.ndarray]] = {}
    for index, item in enumerate(items):
        parts = (
            item
            if isinstance(item, Mapping)
            else dict(enumerate(item if isinstance(item, tuple | list) else [item]))
        )
        # Copies, since a dataset may fill the same buffer for each item.
        arrays = {key: plain_array(part).copy() for key, part in parts.items()}
        if index and {key: x.shape for key, x in arrays.items()} != {
            k: x[0].shape for k, x in fields.items()
        }:
            raise SettingError(f"{setting}: item {index} of {origin} has other parts or shapes than item 0")
        for key, array in arrays.items():
            fields.setdefault(key, []).append(array)
        if not index % 1024:
            count = len(dataset) if isinstance(dataset, Sized) else index
            size = sum(200 + 32 * array.size for array in arrays.values())
            checks.fits_in_memory(f"The items of {origin}", count * size, "Take a Subset of it.")
    return of_arrays(setting, origin, {key: np.stack(values) for key, values in fields.items()})
