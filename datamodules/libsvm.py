"""Files in the LIBSVM format."""

import io
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor
lazy from sklearn.datasets import load_svmlight_file  # Slow to import, and most runs do not need it.
lazy from sklearn.preprocessing import normalize

from fedsgd import checks, files
from fedsgd.data import RowData, Rows
from fedsgd.data.storage import dense_chunks
from fedsgd.errors import SettingError

from .labels import Values, coded, refuse_new_labels
from .sheets import listed

_FORM = "'label index:value …'"


def _parse(name: str, path: Path) -> tuple[csr_array, np.ndarray]:
    """The rows, with each value in the column of its index as written, and the labels."""
    text = files.read_text(name, path)
    try:
        rows, labels = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise SettingError(f"{name}: {path} is not a LIBSVM file of lines {_FORM}: {error!s:.200}") from error
    if not rows.nnz:
        raise SettingError(f"{name}: {path} holds no line of the form {_FORM}")
    if not (is_finite := np.isfinite(rows.data)).all():
        raise _entry_error(name, path, rows, is_finite.argmin(), "a missing or infinite value at index")
    return csr_array(rows), labels


def _entry_error(name: str, path: Path, rows: Any, entry: Any, what: str, rest: str = "") -> SettingError:
    row = rows.indptr.searchsorted(entry, side="right")
    return SettingError(f"{name}: row {row:,} of {path} has {what} {rows.indices[entry]}{rest}")


@dataclass
class _Treatment:
    """All that turns a file into what the model sees. summary.json keeps it."""

    first_index: int
    width: int
    unit_length: bool
    #: The labels that were merged into class 1.
    positive: list[str] | None = None

    def features(self, rows: csr_array) -> csr_array:
        entries = rows.data, rows.indices - self.first_index, rows.indptr
        rows = csr_array(entries, (rows.shape[0], self.width))
        # By the largest value first, so that no square overflows or vanishes.
        return normalize(normalize(rows, norm="max")) if self.unit_length else rows


class LibSVM(RowData):
    """A file of lines `label index:value …`, which may be compressed.

    Args:
        path: The training file. Indices start at 1, unless an index 0 appears.
        test_path: A held-out file. Both get the width of the wider one.
        positive: The labels that form the positive class. All others are negative.
        unit_length: Whether each row is scaled to a Euclidean length of 1. An empty row stays empty.
        sparse: Whether only the non-zeros are held. By default they are, if the data is large and sparse.
    """

    def __init__(
        self,
        path: str | Path,
        test_path: str | Path | None = None,
        positive: Values = (),
        unit_length: bool = False,
        sparse: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path = files.existing("data.path", path)
        self.test_path = None if test_path is None else files.existing("data.test_path", test_path)
        self.positive, self.unit_length = listed(positive), checks.switch("data.unit_length", unit_length)
        self.sparse = None if sparse is None else checks.switch("data.sparse", sparse)

    def read(self) -> dict[str, Any]:
        paths = {"": self.path} | ({"test_": self.test_path} if self.test_path else {})
        parsed = {prefix: _parse(f"data.{prefix}path", path) for prefix, path in paths.items()}
        first = 0 if any((rows.indices == 0).any() for rows, _ in parsed.values()) else 1
        treatment = _Treatment(first, max(x.shape[1] for x, _ in parsed.values()) - first, self.unit_length)
        targets = [checks.numbers(f"data.{prefix}targets", y) for prefix, (_, y) in parsed.items()]
        contents: dict[str, Any] = {"treatment": treatment, "notes": []}
        if self.positive:
            refuse_new_labels(targets[0], targets[-1])
            codes, contents["names"], treatment.positive = coded(np.concatenate(targets), self.positive)
            targets = np.split(codes, [len(targets[0])])
            contents["notes"].append(
                f"The positive labels are {contents['names'][1]}, in {targets[0].sum():,} of the "
                f"{len(targets[0]):,} rows of {self.path.name}."
            )
        for (prefix, (rows, _)), labels in zip(parsed.items(), targets, strict=False):
            contents |= {f"{prefix}features": treatment.features(rows), f"{prefix}targets": labels}
        return contents

    def create(self, agents: int | None, seed: int) -> Rows:
        contents = self.read()
        rows, entries = self.dealt(contents, agents, seed), {"libsvm": asdict(contents["treatment"])}
        return replace(rows, label_names=contents.get("names"), report=lambda model, w: entries)

    @staticmethod
    def features_of(summary: dict[str, Any], rows: str | Path, **layout: Any) -> Iterable[Tensor]:
        """A new file's features as the training of this summary.json had them, in dense float64 chunks.

        The file's labels are ignored. It is checked whole before the first chunk is made.
        """
        if layout:
            raise SettingError(f"{min(layout)} is for tables, but the run was trained on a LIBSVM file")
        if not isinstance(rows, str | Path):
            raise SettingError("The run was trained on a LIBSVM file, so the new rows must be in one too")
        if "libsvm" not in summary:
            raise SettingError("The summary is not that of a training on a LIBSVM file")
        treatment, path = (
            checks.filled(_Treatment, summary["libsvm"], "libsvm."),
            files.existing("rows", rows),
        )
        written, _ = _parse("rows", path)
        first, last = treatment.first_index, treatment.first_index + treatment.width - 1
        if (is_outside := (written.indices < first) | (written.indices > last)).any():
            known = f", but the model was trained on indices {first} to {last}"
            raise _entry_error("rows", path, written, is_outside.argmax(), "the index", known)
        return dense_chunks(treatment.features(written))
