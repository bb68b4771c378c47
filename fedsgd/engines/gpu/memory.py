"""Tables that live on the GPU, and are seen as CPU tensors between blocks."""

from typing import Any

import torch
from torch import Tensor

from fedsgd.engines.primitives import Column, Memory
from fedsgd.engines.recorder import count_of_changes


class MirroredMemory(Memory):
    """A column is copied to the CPU only when it is asked for, and back only if it was then changed.

    So a tensor that was taken before a call of the kernel does not show that call's work.
    """

    def __init__(self, runs: int, device: torch.device) -> None:
        super().__init__(runs)
        self.device = device
        self._on_device: dict[Column, Tensor] = {}
        # For each column whose CPU tensor is up to date: its count of changes when it was copied.
        self._changes: dict[Column, int] = {}

    def _zeros(self, column: Column, size: int) -> Tensor:
        # Copies to pinned memory are several times as fast.
        return torch.zeros(self.runs, size, dtype=column.dtype, pin_memory=self.device.type == "cuda")

    def __getitem__(self, column: Column) -> Tensor:
        values = super().__getitem__(column)
        if column not in self._changes:
            if column in self._on_device:
                values.copy_(self._on_device[column])
            self._changes[column] = count_of_changes(values)
        return values

    def items(self) -> Any:
        return [(column, self[column]) for column in self]

    def values(self) -> Any:
        return [self[column] for column in self]

    def lend(self, column: Column) -> Tensor:
        """The column on the device, for a kernel that is about to change it."""
        if column not in self._on_device:
            self._on_device[column] = self[column].to(self.device, copy=True)
        elif column in self._changes and self._changes[column] != count_of_changes(self[column]):
            self._on_device[column].copy_(self[column])
        self._changes.pop(column, None)
        return self._on_device[column]
