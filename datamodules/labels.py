"""Codes labels as classes, and merges them into two where some are named as positive."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedsgd.errors import SettingError

from .preprocessing import in_order
from .sheets import spelling, text_of
from .table_notes import some

Values = Sequence[bool | int | float | str] | str | float


class Coding(NamedTuple):
    #: Each row's class.
    codes: np.ndarray
    #: Each class's name, and the labels that were merged into class 1.
    names: list[str]
    positive: list[str] | None


def _positive_labels(wanted: Sequence[Any], labels: list[str]) -> list[str]:
    found = []
    for entry in wanted:
        # A config file cannot tell the word yes from true.
        forms = [text_of(entry)]
        forms += (["yes", "on"] if entry else ["no", "off"]) if isinstance(entry, bool) else []
        matches = [x for x in labels if x == forms[0]] or [
            x for x in labels if spelling(x) in map(spelling, forms)
        ]
        if len(matches) != 1:
            shown = some([*map(repr, labels)])
            raise SettingError(f"data.positive names {entry!r}, but the target's labels are {shown}")
        found += matches
    if set(found) == set(labels):
        raise SettingError("data.positive names all of the target's labels, which leaves none negative")
    return [label for label in labels if label in found]


def coded(values: np.ndarray, wanted: Sequence[Any]) -> Coding:
    """One class for each label, unless some are `wanted` as the positive ones."""
    codes, found = pd.factorize(values)
    texts = np.array([text_of(label) for label in found], dtype=object)
    labels = in_order(texts)
    if not wanted:
        return Coding(pd.Index(labels, dtype=object).get_indexer(texts)[codes], labels, None)
    positive = _positive_labels(wanted, labels)
    names = [some([label for label in labels if label not in positive]), some(positive)]
    return Coding(pd.Index(texts).isin(positive).astype(np.int64)[codes], names, positive)


def refuse_new_labels(own: np.ndarray, apart: np.ndarray, column: str | None = None) -> None:
    """A test file that codes its labels in another way would otherwise only lower the accuracy."""
    if new := sorted(set(apart) - set(own)):
        label = text_of(new[0])
        advice = f", or leave those rows out with data.missing {column}={label}" if column else ""
        raise SettingError(
            f"data.test_path has the label {label!r}, which data.path lacks. Code the labels alike{advice}."
        )
