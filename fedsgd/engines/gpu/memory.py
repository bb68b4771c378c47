"""Tables and data that live on the GPU, and are seen as CPU tensors between blocks."""

from typing import Any

import torch
from torch import Tensor

from fedsgd.engines.primitives import Column, Memory
from fedsgd.engines.recorder import count_of_changes

# Inputs up to this size are copied before every block. Larger ones only when torch saw them change.
_ALWAYS_COPIED_BYTES = 2**24


class MirroredMemory(Memory):
    """A column is copied to the CPU only when it is asked for, and back only if it was then changed.

    So a tensor that was taken before a call of the kernel does not show that call's work.
    """

    def __init__(self, runs: int, device: torch.device) -> None:
        super().__init__(runs)
        self.device = device
        self._on_device: dict[Column, Tensor] = {}
        #: On the device, the rows of all runs in one list, and then a spare one that idle lanes may write.
        self.rows: dict[Column, Tensor] = {}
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
            values, count = self[column], self.runs * column.rows
            rows = torch.zeros(count + 1, *column.shape, dtype=column.dtype, device=self.device)
            self.rows[column], self._on_device[column] = rows, rows[:count].view(values.shape).copy_(values)
        elif column in self._changes and self._changes[column] != count_of_changes(self[column]):
            self._on_device[column].copy_(self[column])
        self._changes.pop(column, None)
        return self._on_device[column]


class Inputs:
    """Copies on the device of tensors that a kernel only reads. Each copy stays at its address."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[Tensor, tuple[Tensor, int]] = {}

    def current(self, values: Tensor) -> Tensor:
        copy, changes = self._copies.get(values, (None, None))
        if copy is None:
            copy = values.to(self._device, copy=True)
        elif values.nbytes <= _ALWAYS_COPIED_BYTES or changes != count_of_changes(values):
            copy.copy_(values)
        self._copies[values] = copy, count_of_changes(values)
        return copy
