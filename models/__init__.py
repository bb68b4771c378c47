"""The built-in models. Import them from `fedsgd.models`."""

from .linear import (
    LinearModel,
    LinearRegression,
    LinearSVM,
    LogisticRegression,
    RobustRegression,
    SoftmaxRegression,
)
from .neural import MLP, ConvNet
from .ranking import Ranking

__all__ = [
    "MLP",
    "ConvNet",
    "LinearModel",
    "LinearRegression",
    "LinearSVM",
    "LogisticRegression",
    "Ranking",
    "RobustRegression",
    "SoftmaxRegression",
]
