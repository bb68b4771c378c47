"""Reading users' files."""

import lzma
import zlib
from pathlib import Path

import fsspec

from fedsgd.errors import SettingError


def existing(name: str, path: str | Path) -> Path:
    file = Path(path).expanduser().absolute()
    if not file.is_file():
        raise SettingError(f"{name}: there is no file {file}")
    return file


def read_text(name: str, path: str | Path) -> str:
    """The file as UTF-8 text, unpacked if its name ends in .gz, .bz2, .xz or .zip."""
    file = existing(name, path)
    try:
        with fsspec.filesystem("file").open(
            str(file), "rt", compression="infer", encoding="utf-8-sig"
        ) as stream:
            return str(stream.read())
    except (OSError, EOFError, UnicodeDecodeError, lzma.LZMAError, zlib.error) as error:
        raise SettingError(f"{name}: cannot read {file} as UTF-8 text: {error}") from error
