"""The built-in models. Import them from `fedsgd.models`."""

from .linear import (
    LinearModel,
    LinearRegression,
    LinearSVM,
    LogisticRegression,
    RobustRegression,
    SoftmaxRegression,
)
from .ranking import Ranking

__all__ = [
    "LinearModel",
    "LinearRegression",
    "LinearSVM",
    "LogisticRegression",
    "Ranking",
    "RobustRegression",
    "SoftmaxRegression",
]
