"""Real data: from arrays, and a set that ships with scikit-learn."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
lazy from sklearn.datasets import load_breast_cancer

from fedsgd import checks
from fedsgd.data import RowData, Rows
from fedsgd.data.storage import checked_features, dense_chunks
from fedsgd.errors import SettingError

from .sheets.arrays import titles_of


def _require_titles(name: str, table: Any, titles: list[str] | None) -> None:
    if titles and titles_of(table) not in (None, titles):
        raise SettingError(
            f"{name} must have the training rows' columns, in their order: {str(titles)[:300]}"
        )


class Arrays(RowData):
    """Rows from NumPy arrays, tensors, DataFrames, or SciPy or torch sparse matrices.

    Args:
        features: One row for each sample.
        targets: Numbers, or labels of any kind.
        agent_ids: Each row's agent, in place of a partition. Agents are numbered in the ids' sorted order.
        test_features: Held-out rows.
        test_targets: Their targets.
        test_agent_ids: Their agents, among those of `agent_ids`.
        sparse: Whether only the non-zeros are held. By default they are, for a large and sparse matrix.
    """

    def __init__(
        self,
        features: Any,
        targets: Any,
        agent_ids: Any = None,
        test_features: Any = None,
        test_targets: Any = None,
        test_agent_ids: Any = None,
        sparse: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sparse = None if sparse is None else checks.switch("data.sparse", sparse)
        self.features, self.targets, self.agent_ids = features, targets, agent_ids
        self.test_features, self.test_targets, self.test_agent_ids = (
            test_features,
            test_targets,
            test_agent_ids,
        )

    def read(self) -> dict[str, Any]:
        names = [prefix + name for prefix in ("", "test_") for name in ("features", "targets", "agent_ids")]
        _require_titles("data.test_features", self.test_features, titles_of(self.features))
        return {name: getattr(self, name) for name in names}

    def create(self, agents: int | None, seed: int) -> Rows:
        rows, titles = super().create(agents, seed), titles_of(self.features)
        return replace(rows, report=lambda model, w: {"columns": titles}) if titles else rows

    @staticmethod
    def features_of(summary: dict[str, Any], rows: Any) -> Iterable[Tensor]:
        if isinstance(rows, str | Path):
            raise SettingError("The run was trained on arrays, so give its predict an array, from Python")
        _require_titles("rows", rows, summary.get("columns"))
        features, shape = checked_features("rows", rows), summary.get("sizes", {}).get("shape")
        if shape and list(features.shape[1:]) != shape:
            raise SettingError(f"Each row must have the shape {tuple(shape)}, not {features.shape[1:]}")
        return dense_chunks(features)


class BreastCancer(RowData):
    """569 breast tumours with 30 measurements each, labelled malignant (0) or benign (1).

    This is the Wisconsin diagnostic set of Wolberg, Street and Mangasarian, as scikit-learn ships
    it. Features are standardised by the mean and deviation of the training rows.
    """

    def read(self) -> dict[str, Any]:
        return dict(zip(("features", "targets"), load_breast_cancer(return_X_y=True), strict=True))

    def create(self, agents: int | None, seed: int) -> Rows:
        rows = super().create(agents, seed)
        scale = rows.standardiser()
        return rows.converted(lambda features, targets: (scale(features), targets))
