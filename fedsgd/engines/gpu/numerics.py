"""torch's global settings while its kernels run a step on a GPU. The user's own come back afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.backends import cudnn
from torch.utils import deterministic
lazy from torch._inductor import config  # Slow to import. torch's switch overwrites a setting in it.


def _set(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _restore_precision(operations: Any, precision: str) -> None:
    # A precision reads as its parent's while it is "none", and should go on following that.
    for value in ("none", precision):
        if operations.fp32_precision != precision:
            operations.fp32_precision = value


@contextmanager
def exact_float32() -> Iterator[None]:
    """No TF32, which keeps only 10 bits of each factor, and no convolutions that are picked by timing."""
    backends: Any = torch.backends
    on_gpu = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    with ExitStack() as stack:
        for operations in (*on_gpu, backends.mkldnn.matmul):
            stack.callback(_restore_precision, operations, operations.fp32_precision)
        # torch has older switches too. Reading one raises if it disagrees with the newer, so both are set.
        with suppress(RuntimeError):
            _set(stack, cudnn, "allow_tf32", False)
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        for operations in on_gpu:
            if operations.fp32_precision == "tf32":
                operations.fp32_precision = "ieee"
        _set(stack, cudnn, "benchmark", False)
        _set(stack, cudnn, "deterministic", True)
        yield


@contextmanager
def fixed_order(is_wanted: bool) -> Iterator[None]:
    """Whether sums avoid atomic additions, whose order varies. torch warns of an operation that cannot."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    with ExitStack() as stack:
        _set(stack, config, "deterministic", is_wanted)
        _set(stack, deterministic, "fill_uninitialized_memory", False)
        stack.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
        torch.use_deterministic_algorithms(is_wanted, warn_only=only_warned or not was_on)
        yield
