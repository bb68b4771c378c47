"""Differentiation that keeps no intermediate values, and works them out again when it needs them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsgd.engines import trees

Function = Callable[..., tuple[Tensor, ...]]


def _pullback(function: Function, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The first `count` tensors are the function's inputs, and the rest are the slopes of its outputs."""
    with torch.enable_grad():
        inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in tensors[:count]]
        pairs = [
            pair for pair in zip(function(*inputs), tensors[count:], strict=True) if pair[0].requires_grad
        ]
        if not pairs:
            return tuple(map(torch.zeros_like, inputs))
        outputs, slopes = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, inputs, slopes, create_graph=True, materialize_grads=True)


class _Recomputed(torch.autograd.Function):
    """Its derivative is again one of these. torch's `checkpoint` would keep all for a second derivative."""

    @staticmethod
    def forward(function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.detach().clone() for output in function(*(x.detach() for x in inputs)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        return None, *_Recomputed.apply(partial(_pullback, ctx.function, len(inputs)), *inputs, *slopes)


def recomputed[T](function: Callable[[Tensor], T], w: Tensor) -> T:
    """`function(w)`, with derivatives of any order. It must give the same tensors at each call."""
    if not (torch.is_grad_enabled() and w.requires_grad):
        return function(w)
    layout: Any = None

    def leaves(w: Tensor) -> tuple[Tensor, ...]:
        nonlocal layout
        result = function(w)
        layout = trees.map_tree(lambda *_: 0, result)
        return tuple(trees.flatten(result).values())

    outputs = _Recomputed.apply(leaves, w)
    return trees.rebuild(layout, outputs)
