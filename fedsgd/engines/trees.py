"""Nested tuples, lists and dicts of tensors: the values that the primitives pass around."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


def map_tree(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """Apply `function(path, leaf)` to each leaf. None is an empty tree."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {key: map_tree(function, tree[key], f"{path}/{key}") for key in sorted(tree, key=str)}
    if isinstance(tree, tuple | list):
        items = [map_tree(function, item, f"{path}/{place}") for place, item in enumerate(tree)]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return function(path, tree)


def flatten(tree: Any) -> dict[str, Any]:
    """The leaves by path, in a fixed order."""
    leaves: dict[str, Any] = {}
    map_tree(leaves.__setitem__, tree)
    return leaves


def rebuild(tree: Any, leaves: Iterable[Any]) -> Any:
    """A tree like `tree` that holds `leaves`."""
    remaining = iter(leaves)
    return map_tree(lambda *_: next(remaining), tree)


def as_tensor(value: Any) -> Tensor:
    """Python floats become float64: torch's default would round them."""
    if isinstance(value, Tensor):
        return value
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def tensors(tree: Any) -> Any:
    return map_tree(lambda _, leaf: as_tensor(leaf), tree)


def copied(tree: Any) -> Any:
    return map_tree(lambda _, leaf: leaf.clone(), tree)


def layout(tree: Any) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each leaf, which state must keep from step to step."""
    return {path: (tuple(leaf.shape), leaf.dtype) for path, leaf in flatten(tree).items()}
