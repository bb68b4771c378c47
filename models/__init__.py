"""The built-in models. Import them from `fedsgd.models`."""

from .linear import (
    LinearModel,
    LinearRegression,
    LinearSVM,
    LogisticRegression,
    RobustRegression,
    SoftmaxRegression,
)

__all__ = [
    "LinearModel",
    "LinearRegression",
    "LinearSVM",
    "LogisticRegression",
    "RobustRegression",
    "SoftmaxRegression",
]
