"""Several processes that work on one job. This package knows nothing of learning."""

from fedsgd.ranks.group import ALONE, Group, Ranks
from fedsgd.ranks.launch import is_follower, join, launched

__all__ = ["ALONE", "Group", "Ranks", "is_follower", "join", "launched"]
