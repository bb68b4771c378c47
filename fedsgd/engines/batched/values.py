"""The pure nodes of `ir`, each as a function of its operands in lanes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsgd.engines.batched.calls import InLanes
from fedsgd.engines.batched.lanes import Lanes
from fedsgd.engines.ir import Node, Shape, coordinates, viewed
from fedsgd.engines.primitives import required

Function = Callable[..., Any]

_RENAMED = {"max": "maximum", "min": "minimum", "shift_left": "bitwise_left_shift"}
_RENAMED |= {"shift_right": "bitwise_right_shift"} | {
    name: f"bitwise_{name}" for name in ("and", "or", "xor")
}


def _pointwise(node: Node) -> Function:
    name, *extra = node.detail
    if name == "cast":
        return lambda x: x.to(node.dtype)
    if name == "require":
        return partial(required, message=extra[0])
    if name == "div" and not node.dtype.is_floating_point:
        return partial(torch.div, rounding_mode="trunc")
    return getattr(torch, _RENAMED.get(name, name))


def _reduce(node: Node) -> Function:
    assert node.detail == "sum", "all other reductions are kept whole"
    axes = tuple(range(1 + len(node.shape), 1 + len(node.args[0].shape)))
    return lambda x: x.sum(axes, dtype=node.dtype)


def _strided(base: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
    return base.as_strided(
        (base.shape[0], *shape), (base.stride(0), *strides), int(base.storage_offset()) + offset
    )


def _view(node: Node) -> Function:
    (strides, offset), shape = node.detail, node.shape
    places = coordinates(node.args[0].shape, shape, strides, offset)
    known: dict[Shape, tuple[Shape, int]] = {}

    def view(base: Tensor) -> Tensor:
        if places is None or base.is_contiguous():
            return _strided(base.contiguous(), shape, strides, offset)
        if (layout := base.stride()[1:]) not in known:
            start, *steps = (sum(a * b for a, b in zip(place, layout, strict=True)) for place in places)
            known[layout] = tuple(steps), start
        return _strided(base, shape, *known[layout])

    return view


def grid_of(shape: Shape, strides: Shape, device: torch.device) -> Tensor:
    """strides·i at each index i."""
    grid = torch.zeros((), dtype=torch.int64, device=device)
    for size, stride in zip(shape, strides, strict=True):
        grid = grid[..., None] + torch.arange(size, device=device) * stride
    return grid


def _lane_starts(lanes: Tensor, size: int, rank: int) -> Tensor:
    return (lanes * size).view(-1, *(1,) * rank)


def gather(node: Node, device: torch.device) -> Callable[[Lanes], Tensor]:
    """It reads the base where that lies, and copies whole slices along the axes where the offset stays."""
    (base, offsets), shape, strides = node.args, node.shape, node.detail
    steady = [axis for axis in range(len(shape)) if offsets.op == "view" and not offsets.detail[0][axis]]
    varying = [axis for axis in range(len(shape)) if axis not in steady]
    outer, outer_strides, inner, inner_strides = (
        tuple(numbers[axis] for axis in axes) for axes in (varying, steady) for numbers in (shape, strides)
    )
    first_of_slices = (slice(None), *(0 if axis in steady else slice(None) for axis in range(len(shape))))
    grid = grid_of(outer, outer_strides, device) if any(outer_strides) else None
    reach = sum((size - 1) * stride for size, stride in zip(inner, inner_strides, strict=True))
    order = (0, *(1 + (varying + steady).index(axis) for axis in range(len(shape))))

    def pick(lanes: Lanes) -> Tensor:
        holder, origins = lanes.find(base)
        whole = holder[base] = holder[base].contiguous()
        starts = lanes[offsets][first_of_slices] if steady else lanes[offsets]
        starts = starts if grid is None else starts + grid
        if whole.shape[0] > 1:
            origins = torch.arange(lanes.count, device=device) if origins is None else origins
            starts = starts + _lane_starts(origins, base.size, len(outer))
        slices = whole.as_strided((whole.numel() - reach, *inner), (1, *inner_strides))
        picked = slices.index_select(0, starts.reshape(-1)).view(-1, *outer, *inner)
        return picked.permute(order) if steady and varying else picked

    return pick


def scatter(node: Node, device: torch.device, *, owns_base: bool) -> Function:
    """If it `owns_base`, nothing else will use that, and the pieces of a `cat` share one buffer."""
    (strides, add), shape = node.detail, node.args[2].shape
    start = viewed(node.args[1])
    is_slice = start.op == "constant" and not add
    is_slice &= all(stride or size == 1 for size, stride in zip(shape, strides, strict=True))
    grid = None if is_slice else grid_of(shape, strides, device)

    def put(base: Tensor, offsets: Tensor, values: Tensor) -> Tensor:
        count = max(base.shape[0], offsets.shape[0], values.shape[0])
        if node.args[0].op == "undefined":
            base = base.new_empty((count, *node.shape))
        elif not owns_base or base.shape[0] < count:
            base = base.expand(count, *node.shape).clone(memory_format=torch.contiguous_format)
        if grid is None:
            _strided(base, shape, strides, start.detail).copy_(values)
            return base
        places = offsets + grid + _lane_starts(torch.arange(count, device=device), node.size, len(shape))
        write = base.view(-1).index_add_ if add else base.view(-1).index_copy_
        write(0, places.reshape(-1), values.expand(places.shape).reshape(-1))
        return base

    return put


def _output(node: Node) -> Function:
    def output(outputs: list[Tensor]) -> Tensor:
        value = outputs[node.detail]
        assert value.shape[1:] == node.shape, f"{node.args[0].detail.name} changed the shape of its result"
        return value.to(node.dtype)

    return output


def function_of(node: Node, device: torch.device) -> Function:
    match node.op:
        case "constant":
            # Through 64 bits, since a constant may lie outside the range of its dtype.
            wide = torch.float64 if node.dtype.is_floating_point else torch.int64
            return torch.tensor([node.detail], dtype=wide).to(node.dtype).to(device).detach
        case "iota":
            return lambda: torch.arange(node.size, device=device)[None]
        case "undefined":
            return lambda: torch.zeros((), dtype=node.dtype, device=device).expand(1, *node.shape)
        case "call" | "check":
            return InLanes(node.detail.on(device, [operand.shape for operand in node.args]))
    return {"pointwise": _pointwise, "reduce": _reduce, "view": _view, "output": _output}[node.op](node)
