"""How a step is executed. This package knows tensors and nothing of learning."""

from fedsgd.engines import ordering  # noqa: F401  (It adds its rules to the table of operations.)
from fedsgd.engines.primitives import Table, branching, each, loop, when
from fedsgd.engines.randomness import Draw, draw

__all__ = ["Draw", "Table", "branching", "draw", "each", "loop", "when"]
