"""What Triton's interpreter lacks, so that kernels can be checked on a machine with no GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

from fedsgd.engines.gpu.arithmetic import LIBDEVICE


def _through_torch(function: Callable[..., torch.Tensor], *operands: tl.tensor) -> tl.tensor:
    like = max(operands, key=lambda operand: len(operand.shape))
    values = function(*(torch.tensor(operand.handle.data) for operand in operands)).numpy()
    kind = tl.block_type(like.dtype, list(values.shape)) if like.shape else like.dtype
    return tl.tensor(TensorHandle(values, like.dtype), kind)


def _range(count: tl.tensor) -> Iterator[tl.tensor]:
    """As on the GPU, the index is an int64 and no Python number."""
    return (tl.full([], index, tl.int64) for index in range(count.handle.data.item()))


def _binary_op(*arguments: Any) -> TensorHandle:
    """The interpreter's own gives a comparison the type of its operands, which then spoils a broadcast."""
    result = InterpreterBuilder.binary_op(interpreter_builder, *arguments)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


interpreter_builder.binary_op = _binary_op


def _sqrt(x: torch.Tensor) -> torch.Tensor:
    """On some processors torch's own is not exactly rounded."""
    return torch.from_numpy(np.sqrt(x.numpy()))


_FUNCTIONS = {ours: getattr(torch, ours) for ours in LIBDEVICE} | {"sqrt": _sqrt}
STAND_INS = {
    "libdevice": SimpleNamespace(
        **{theirs: partial(_through_torch, _FUNCTIONS[ours]) for ours, theirs in LIBDEVICE.items()}
    ),
    "range": _range,
}
