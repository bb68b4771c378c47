"""What can be known about a problem without training on it."""

from fedsgd.theory.optimum import Optimum, solve

__all__ = ["Optimum", "solve"]
