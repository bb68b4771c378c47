"""What passes between a kernel and its caller, on any target."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from fedsgd.engines.ir import Node
from fedsgd.engines.primitives import Column
from fedsgd.errors import FedSGDError

_LITERALS = frozenset({0, 1, math.inf})


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("FEDSGD_CACHE") or Path(base) / "fedsgd")


def is_literal(constant: Node) -> bool:
    """All other constants are inputs, so that runs which differ only in them share a kernel."""
    value = constant.detail
    return not constant.dtype.is_floating_point or abs(value) in _LITERALS or math.isnan(value)


@dataclass
class Interface:
    """What the kernel needs from its caller, collected while it is written."""

    inputs: dict[Node | Column, Tensor | Column] = field(default_factory=dict)
    constants: dict[Node, int] = field(default_factory=dict)
    failures: dict[str, int] = field(default_factory=dict)
    scratch_bytes: int = 0

    @property
    def columns(self) -> list[Column]:
        return [source for source in self.inputs.values() if isinstance(source, Column)]

    def input(self, key: Node | Column) -> int:
        """The place of a column or a `memory` node among the inputs."""
        self.inputs.setdefault(key, key.detail if isinstance(key, Node) else key)
        return list(self.inputs).index(key)

    def constant(self, node: Node) -> int:
        """The place of a real number in `constant_values`."""
        return self.constants.setdefault(node, len(self.constants))

    def constant_values(self) -> Tensor:
        return torch.tensor([node.detail for node in self.constants], dtype=torch.float64)

    def scratch(self, length: int) -> int:
        """The start of so many new bytes of working memory."""
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + length + -length % 64
        return start

    def failure(self, message: str) -> int:
        """The code, from 1, by which the kernel reports this failure."""
        return self.failures.setdefault(message, len(self.failures) + 1)

    def check(self, code: int) -> None:
        if code:
            raise FedSGDError(f"The step stopped because {list(self.failures)[code - 1]}.")
