"""Files that are never left half written, and checkpoints that are known to be whole."""

import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import torch

from fedsgd.errors import SettingError, StorageError

FORMAT = 1


def replace_file(path: Path, write: Callable[[BinaryIO], object], *, backup: Path | None = None) -> None:
    """The file is the old one or the new one, whenever the process or the machine stops."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        if backup and path.exists():
            os.replace(path, backup)
        os.replace(partial, path)
    # torch.save wraps the system's error in one of its own.
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        kept = " The one before is whole." * path.exists()
        raise StorageError(f"Cannot write {path}: {cause.strerror or cause}.{kept}") from error
    finally:
        partial.unlink(missing_ok=True)


def _as_text(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r"))
    return f"'{cell}" if is_formula and pd.isna(pd.to_numeric(cell, errors="coerce")) else cell


def original_text(cell: str) -> str:
    """Without the apostrophe that `csv_text` may have put before it."""
    return cell[1:] if _as_text(cell[1:]) == cell else cell


def csv_text(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    words = table.select_dtypes(exclude=["number", "bool"])
    return (
        table.assign(**{name: words[name].map(_as_text) for name in words})
        .rename(columns=_as_text)
        .to_csv(index=False)
    )


def write_table(path: Path, table: pd.DataFrame) -> None:
    replace_file(path, lambda file: file.write(csv_text(table).encode()))


def require_known(number: Any, path: Path) -> None:
    if number != FORMAT:
        raise SettingError(f"{path} has the format {number!r}, and this fedsgd reads {FORMAT}; upgrade it")


def read_tensors(path: Path, advice: str = "") -> Any:
    """A file of `torch.save`. Its checksums are tested, which torch does not do, and nothing in it is run."""
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"the checksum of {member} is wrong")
        return torch.load(path, weights_only=True)
    except pickle.UnpicklingError as error:
        raise StorageError(
            f"{path} holds more than tensors and plain values, so it is not opened.{advice}"
        ) from error
    except Exception as error:  # Damage can show as any error of the readers.
        raise StorageError(f"{path} is damaged: {error!s:.200}.{advice}") from error
