"""The built-in datamodules. Import them from `fedsgd.datamodules`."""

from .rows import Arrays, BreastCancer, LibSVM
from .synthetic import SyntheticClasses, SyntheticLinear

__all__ = ["Arrays", "BreastCancer", "LibSVM", "SyntheticClasses", "SyntheticLinear"]
