"""The built-in datamodules. Import them from `fedsgd.datamodules`."""

from .autoregression import Autoregression, SystemIdentification
from .libsvm import LibSVM
from .preferences import Comparisons, Preferences
from .preprocessing import Preprocessing
from .processes import Process
from .rows import Arrays, BreastCancer
from .series import TimeSeries
from .synthetic import SyntheticClasses, SyntheticLinear, SyntheticSigns
from .table import Table

__all__ = [
    "Arrays",
    "Autoregression",
    "BreastCancer",
    "Comparisons",
    "LibSVM",
    "Preferences",
    "Preprocessing",
    "Process",
    "SyntheticClasses",
    "SyntheticLinear",
    "SyntheticSigns",
    "SystemIdentification",
    "Table",
    "TimeSeries",
]
