"""Reading users' files."""

import glob
import lzma
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import fsspec
from fsspec.utils import infer_compression

from fedsgd.errors import SettingError

_DAMAGED = (OSError, EOFError, UnicodeDecodeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)


def existing(name: str, path: str | Path) -> Path:
    file = Path(path).expanduser().absolute()
    if not file.is_file():
        raise SettingError(f"{name}: there is no file {file}")
    return file


def matching(name: str, path: str | Path) -> list[Path]:
    """The file of this name, or else those that fit it as a pattern, with site2 before site10."""
    pattern = Path(path).expanduser().absolute()
    if pattern.is_dir():
        raise SettingError(f"{name}: {pattern} is a folder. For its files, give '{pattern / '*.csv'}'")
    # A folder that exists is meant as it is written, brackets and all.
    root = next(folder for folder in pattern.parents if folder.is_dir())
    found = [] if pattern.is_file() else glob.glob(str(pattern.relative_to(root)), root_dir=root)
    found.sort(key=lambda text: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), text), text))
    return [root / text for text in found if (root / text).is_file()] or [existing(name, pattern)]


def ending(path: Path) -> str:
    """The ending that tells the format: .csv for both a.CSV and a.csv.gz."""
    return (path.with_suffix("") if infer_compression(path.name) else path).suffix.lower()


def _read(name: str, path: str | Path, form: str, **options: str) -> Any:
    file = existing(name, path)
    try:
        if infer_compression(file.name) == "zip":
            with zipfile.ZipFile(file) as archive:
                members = [member for member in archive.namelist() if not member.startswith("__MACOSX/")]
            if len(members) != 1:
                raise SettingError(f"{name}: {file} must hold one file and no folder, not {members[:5]}")
        with fsspec.filesystem("file").open(str(file), compression="infer", **options) as stream:
            return stream.read()
    except _DAMAGED as error:
        raise SettingError(f"{name}: cannot read {file}{form}: {error}") from error


def read_bytes(name: str, path: str | Path) -> bytes:
    """The file, unpacked if its name ends in .gz, .bz2, .xz or .zip."""
    return _read(name, path, "", mode="rb")


def read_text(name: str, path: str | Path) -> str:
    """The same as UTF-8 text."""
    return _read(name, path, " as UTF-8 text", mode="rt", encoding="utf-8-sig")
