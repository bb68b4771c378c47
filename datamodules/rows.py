"""Real data: from arrays, from LIBSVM files, and a set that ships with scikit-learn."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsgd import checks, files
from fedsgd.data import RowData, Rows
from fedsgd.errors import SettingError


class Arrays(RowData):
    """Rows from NumPy arrays, tensors or DataFrames.

    Args:
        features: One row for each sample.
        targets: Numbers, or labels of any kind.
        agent_ids: Each row's agent, in place of a partition. Agents are numbered in the ids' sorted order.
        test_features: Held-out rows.
        test_targets: Their targets.
        test_agent_ids: Their agents, among those of `agent_ids`.
    """

    def __init__(
        self,
        features: Any,
        targets: Any,
        agent_ids: Any = None,
        test_features: Any = None,
        test_targets: Any = None,
        test_agent_ids: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.features, self.targets, self.agent_ids = features, targets, agent_ids
        self.test_features, self.test_targets, self.test_agent_ids = (
            test_features,
            test_targets,
            test_agent_ids,
        )

    def read(self) -> dict[str, Any]:
        names = [prefix + name for prefix in ("", "test_") for name in ("features", "targets", "agent_ids")]
        return {name: getattr(self, name) for name in names}

    @staticmethod
    def features_of(summary: dict[str, Any], rows: Any) -> list[torch.Tensor]:
        if isinstance(rows, str | Path):
            raise SettingError("The run was trained on arrays, so give its predict an array, from Python")
        features, shape = checks.numbers("rows", rows), summary.get("sizes", {}).get("shape")
        if shape and list(features.shape[1:]) != shape:
            raise SettingError(f"Each row must have the shape {tuple(shape)}, not {features.shape[1:]}")
        return [torch.tensor(features)]


class LibSVM(RowData):
    """A file of lines `label index:value …`, which may be compressed. It is held as a dense array.

    Args:
        path: The training file. Indices start at 1, unless an index 0 appears.
        test_path: A held-out file. Both get the width of the wider one.
    """

    def __init__(self, path: str | Path, test_path: str | Path | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.path = files.existing("data.path", path)
        self.test_path = None if test_path is None else files.existing("data.test_path", test_path)

    def read(self) -> dict[str, Any]:
        paths = {"": self.path} | ({"test_": self.test_path} if self.test_path else {})
        parsed = {prefix: _parse(f"data.{prefix}path", path) for prefix, path in paths.items()}
        width = max(rows.shape[1] for rows, _ in parsed.values())
        first = 0 if any((rows.indices == 0).any() for rows, _ in parsed.values()) else 1
        arrays: dict[str, Any] = {}
        for prefix, (rows, labels) in parsed.items():
            rows.resize(len(labels), width)
            advice = "Use fewer rows or features: sparse data is not kept sparse."
            checks.fits_in_memory(
                f"{paths[prefix].name} as a dense {rows.shape} array", 8 * len(labels) * width, advice
            )
            arrays |= {f"{prefix}features": rows[:, first:].toarray(), f"{prefix}targets": labels}
        return arrays


def _parse(name: str, path: Path) -> tuple[Any, np.ndarray]:
    from sklearn.datasets import load_svmlight_file  # Slow to import, and most runs do not need it.

    text = files.read_text(name, path)
    try:
        rows, labels = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise SettingError(
            f"{name}: {path} is not a LIBSVM file of lines 'label index:value …': {error}"
        ) from error
    if not rows.nnz:
        raise SettingError(f"{name}: {path} holds no line of the form 'label index:value …'")
    return rows, labels


class BreastCancer(RowData):
    """569 breast tumours with 30 measurements each, labelled malignant (0) or benign (1).

    This is the Wisconsin diagnostic set of Wolberg, Street and Mangasarian, as scikit-learn ships
    it. Features are standardised by the mean and deviation of the training rows.
    """

    def read(self) -> dict[str, Any]:
        from sklearn.datasets import load_breast_cancer

        return dict(zip(("features", "targets"), load_breast_cancer(return_X_y=True), strict=True))

    def create(self, agents: int | None, seed: int) -> Rows:
        rows = super().create(agents, seed)
        scale = rows.standardiser()
        return rows.converted(lambda features, targets: (scale(features), targets))
