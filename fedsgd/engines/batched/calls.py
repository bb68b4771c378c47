"""An ATen operation that was kept whole, and how to do it in many lanes at once."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fedsgd.engines import trees
from fedsgd.engines.ir import Shape
from fedsgd.engines.recorder import tensors_in, vmapped

PRODUCTS = frozenset({"mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm"})
# On a GPU, only these are sure to take any layout that the CPU takes. Group normalisation does not.
_TAKE_CHANNELS_LAST = re.compile("convolution|pool|batch_norm")


@dataclass(frozen=True)
class _Operand:
    """Stands for a tensor among a call's arguments."""

    place: int


def _required_strides(func: Any, tensor: Tensor) -> Shape | None:
    """Some kernels assume the layout that torch's front end gave their operand, without a check."""
    takes_any = torch.Tag.pointwise in func.tags or func.overloadpacket.__name__ in PRODUCTS
    is_dense = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    return tensor.stride() if is_dense and not takes_any else None


def _laid_out(lanes: Tensor, strides: Shape | None) -> Tensor:
    if strides is None or lanes.stride() == (wanted := (lanes[0].numel(), *strides)):
        return lanes
    if all(
        old == new or size == 1 for old, new, size in zip(lanes.stride(), wanted, lanes.shape, strict=True)
    ):
        return lanes.as_strided(lanes.shape, wanted)
    return lanes.new_empty_strided(lanes.shape, wanted).copy_(lanes)


def _filled(argument: Any, operands: Sequence[Tensor]) -> Any:
    if type(argument) is _Operand:
        return operands[argument.place]
    return [_filled(entry, operands) for entry in argument] if type(argument) is list else argument


@dataclass(frozen=True)
class Call:
    """Two calls are equal if their `text` is, which keeps 1 apart from 1.0."""

    text: str
    func: Any = field(compare=False, repr=False)
    args: list[Any] = field(compare=False, repr=False)
    kwargs: dict[str, Any] = field(compare=False, repr=False)
    strides: list[Shape | None] = field(compare=False, repr=False)

    @classmethod
    def of(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, list[Tensor]]:
        """The call, and its operands."""
        operands: list[Tensor] = []

        def note(_: str, value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.numel():
                return value
            operands.append(value)
            return _Operand(len(operands) - 1)

        listed, named = trees.map_tree(note, (list(args), kwargs))
        strides = [_required_strides(func, operand) for operand in operands]
        return cls(repr((func, listed, named, strides)), func, listed, named, strides), operands

    @property
    def name(self) -> str:
        return self.func.overloadpacket.__name__

    def on(self, device: torch.device, shapes: Sequence[Shape]) -> Call:
        """For operands of these shapes. It was recorded with the CPU's name, empty tensors and layouts."""

        def moved(_: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return torch.empty(value.shape, dtype=value.dtype, device=device)
            return device if isinstance(value, torch.device) else value

        args, kwargs = trees.map_tree(moved, (self.args, self.kwargs))
        strides = self.strides
        if device.type != "cpu" and not _TAKE_CHANNELS_LAST.search(self.name):
            rows = (tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))) for shape in shapes)
            strides = [recorded and row for recorded, row in zip(strides, rows, strict=True)]
        return replace(self, args=args, kwargs=kwargs, strides=strides)

    def once(self, *operands: Tensor) -> list[Tensor]:
        named = {key: _filled(value, operands) for key, value in self.kwargs.items()}
        return tensors_in(self.func(*_filled(self.args, operands), **named))

    def together(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The first dimension of an operand is the lane, or has one entry for all lanes."""
        if (count := max(operand.shape[0] for operand in operands)) > 1:
            return vmapped(self.once, operands, count)
        return [output[None] for output in self.once(*(operand[0] for operand in operands))]

    def in_turn(self, operands: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        """One lane after another. For each output, its value in each lane."""
        count = max(operand.shape[0] for operand in operands)
        lanes = zip(*(operand.expand(count, *operand.shape[1:]) for operand in operands), strict=True)
        return zip(*(self.once(*lane) for lane in lanes), strict=True)


class InLanes:
    """Does a call in all lanes together, or in one after another where vmap has no rule for it."""

    def __init__(self, call: Call) -> None:
        self._call, self._together = call, True

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        call, count = self._call, max(operand.shape[0] for operand in operands)
        laid_out = list(map(_laid_out, operands, call.strides, strict=True))
        if count == 1:
            return call.together(laid_out)
        if self._together:
            try:
                return call.together(laid_out)
            except RuntimeError:  # A real error recurs below.
                self._together = False
        return [_stacked(outputs) for outputs in call.in_turn(laid_out)]


def _stacked(outputs: Sequence[Tensor]) -> Tensor:
    """torch.stack would lose a layout such as channels-last, which the next call wants again."""
    first = torch.empty_like(outputs[0], device="meta")
    stack = outputs[0].new_empty_strided((len(outputs), *first.shape), (first.numel(), *first.stride()))
    for row, output in zip(stack, outputs, strict=True):
        row.copy_(output)
    return stack
