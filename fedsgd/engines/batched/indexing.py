"""Views, gathers and scatters that assume no layout in memory, so that a compiler may fuse or move them.

Those of `values` read strides and addresses. That is quicker to call, but fixes where each value lies.
"""

import math

import torch
from torch import Tensor

from fedsgd.engines.batched.lanes import Lanes
from fedsgd.engines.batched.values import grid_of
from fedsgd.engines.ir import Node, Shape, dense_strides, viewed


def _widest_first(strides: Shape) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _permuted(lanes: Tensor, order: list[int]) -> Tensor:
    return lanes if order == sorted(order) else lanes.permute(0, *(1 + axis for axis in order))


def _unpermuted(lanes: Tensor, order: list[int]) -> Tensor:
    return _permuted(lanes, [order.index(axis) for axis in range(len(order))])


def _flat(lanes: Tensor) -> Tensor:
    return lanes if lanes.dim() == 2 else lanes.reshape(lanes.shape[0], -1)


def per_lane(scalars: Tensor, rank: int) -> Tensor:
    """One scalar for each lane, shaped to go with values that have `rank` dimensions in each lane."""
    return scalars.view(-1, *(1,) * rank) if rank else scalars


def laid_out(lanes: Tensor, strides: Shape | None) -> Tensor:
    if strides is None:
        return lanes
    order = _widest_first(strides)
    return _unpermuted(_permuted(lanes, order).contiguous(), order)


def view(node: Node, base: Tensor) -> Tensor:
    strides, offset = node.detail
    order = _widest_first(strides)
    sizes, steps = [node.shape[axis] if strides[axis] else 1 for axis in order], [strides[a] for a in order]
    reaches = [(size - 1) * step for size, step in zip(sizes, steps, strict=True)]
    value = base if node.args[0].size == 1 else _flat(base)
    if 1 + sum(reaches) < node.args[0].size:
        value = value[:, offset : offset + 1 + sum(reaches)]
    if tuple(steps) != dense_strides(sizes):
        for axis, step in enumerate(filter(None, steps)):
            value = value.unfold(-1, 1 + sum(reaches[axis + 1 :]), step)
    value = _unpermuted(value.reshape(base.shape[0], *sizes), order)
    return value if value.shape[1:] == node.shape else value.expand(-1, *node.shape)


def gather(node: Node, lanes: Lanes, device: torch.device) -> Tensor:
    base, offsets = node.args
    holder, origins = lanes.find(base)
    whole, places = _flat(holder[base]), lanes[offsets]
    places = places + grid_of(node.shape, node.detail, device) if any(node.detail) else places
    if whole.shape[0] == 1:
        return whole[0][places]
    origins = torch.arange(lanes.count, device=device) if origins is None else origins
    return whole[per_lane(origins, len(node.shape)), places]


def scatter(node: Node, device: torch.device, base: Tensor, offsets: Tensor, values: Tensor) -> Tensor:
    (strides, add), shape, start = node.detail, node.args[2].shape, viewed(node.args[1])
    count, order = max(x.shape[0] for x in (base, offsets, values)), _widest_first(strides)
    base, values = _flat(base).expand(count, -1), values.expand(count, *shape)
    is_dense = tuple(strides[axis] for axis in order) == dense_strides([shape[axis] for axis in order])
    if start.op == "constant" and is_dense and not add:
        end = start.detail + math.prod(shape)
        result = base.slice_scatter(_flat(_permuted(values, order)), 1, start.detail, end)
    else:
        own = per_lane(torch.arange(count, device=device), len(shape))
        result = base.contiguous().index_put((own, offsets + grid_of(shape, strides, device)), values, add)
    return result.reshape(count, *node.shape)
