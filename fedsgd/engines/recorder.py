"""Records a step as `ir`, by running it once on placeholder tensors.

Placeholders are real tensors, so torch itself works out shapes, dtypes and views. The tracer keeps
one node for each storage: a tensor is a strided view of that node, and an in-place operation
replaces it. Tensors that depend on no placeholder are computed on the spot and become constants.

Every use of torch's private interfaces is in this file.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode

from fedsgd.engines import trees
from fedsgd.engines.ir import Graph, Node, Region
from fedsgd.engines.operations import RULES
from fedsgd.engines.refusal import Untraceable

aten = torch.ops.aten

DTYPES = (torch.float64, torch.float32, torch.int64, torch.int32, torch.bool)
_IGNORES_VALUES = frozenset(
    {"empty_like", "zeros_like", "ones_like", "full_like", "zero"}
    | {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
)
_DIVISIONS = frozenset({"div", "floor_divide", "remainder", "fmod"})
_ALSO_DECOMPOSED = frozenset(
    {"_log_softmax", "_softmax", "gelu", "leaky_relu", "elu", "hardtanh"}
    | {"native_layer_norm", "native_group_norm", "native_batch_norm", "norm"}
    | {"select_scatter", "repeat", "embedding", "isinf", "logaddexp", "lerp", "exp2"}
)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        **get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED]),
        **core_aten_decompositions(),
    }


@cache
def _arity(name: str) -> int:
    """How many of the operation's arguments its rule takes."""
    parameters = inspect.signature(RULES[name]).parameters.values()
    return 99 if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(parameters) - 2


@cache
def _defaults(func: Any) -> dict[str, Any]:
    """The operation's arguments in their order. torch builds its schema anew at each reading."""
    return {entry.name: entry.default_value for entry in func._schema.arguments}


@contextmanager
def untraced() -> Iterator[None]:
    """Run torch operations for real in the middle of a trace."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def storage_id(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata


def count_of_changes(tensor: Tensor) -> int:
    """It grows whenever torch changes this tensor, or a view of it, in place."""
    return 0 if tensor.is_inference() else tensor._version


def tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    return [t for value in values for t in tensors_in(value)] if isinstance(values, tuple | list) else []


def is_composite(func: Any) -> bool:
    """Whether torch itself does this operation by calling others."""
    return func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def has_decomposition(func: Any) -> bool:
    return func in _decompositions()


def vmapped(function: Callable[..., list[Tensor]], operands: Sequence[Tensor], count: int) -> list[Tensor]:
    """`torch.vmap` without its costly front end. An operand with one row serves all `count` of them.

    Where torch has no batching rule it raises, since its own loop over the rows would warn at each call.
    """
    may_loop = _functorch._is_vmap_fallback_enabled()  # type: ignore[attr-defined]
    _functorch._set_vmap_fallback_enabled(False)  # type: ignore[attr-defined]
    level = _functorch._vmap_increment_nesting(count, "error")
    try:
        rows = (x[0] if x.shape[0] == 1 else _functorch._add_batch_dim(x, 0, level) for x in operands)
        return [_functorch._remove_batch_dim(output, level, count, 0) for output in function(*rows)]
    finally:
        _functorch._vmap_decrement_nesting()
        _functorch._set_vmap_fallback_enabled(may_loop)  # type: ignore[attr-defined]


def _batch_norm_in_training(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: bool, momentum: float, eps: float
) -> Any:
    """torch's own changes the running statistics, though its schema says that it changes nothing."""
    outputs = aten.native_batch_norm(x, weight, bias, None, None, True, momentum, eps)
    count = x.numel() // x.shape[1]
    mean += momentum * (outputs[1] - mean)
    variance += momentum * ((outputs[2] ** -2 - eps).clamp(min=0) * (count / (count - 1)) - variance)
    return outputs


class DispatchMode(TorchDispatchMode):
    """While active, its `__torch_dispatch__` is given each ATen operation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here runs under torch.compile, and the guard against it is slow.

    @staticmethod
    def arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All of the operation's arguments by name, in their order and with their defaults."""
        return {
            name: args[place] if place < len(args) else kwargs.get(name, default)
            for place, (name, default) in enumerate(_defaults(func).items())
        }


@dataclass
class _Storage:
    owner: torch.UntypedStorage  # Held so that its address is not reused during the trace.
    born: Region | None  # None: it existed before the trace.
    node: Node | None = None  # None: the real contents are the value.
    write_back: Callable[[], Any] | None = None
    stale: bool = False
    rows_taken: list[_Storage] = field(default_factory=list)


class Recorder(DispatchMode):
    """While active, turns each ATen operation on placeholders into nodes of `graph`."""

    dtypes: tuple[torch.dtype, ...] = DTYPES

    def __init__(self, filler: float) -> None:
        """Real placeholders hold `filler`. Two traces with unlike fillers differ if one leaks into Python."""
        super().__init__()
        with untraced():  # By whether the placeholder is real.
            self._fillers = torch.tensor(filler > 0), torch.tensor(filler, dtype=torch.float64)
        self.graph = Graph()
        self._storages: dict[int, _Storage] = {}
        self._memories: dict[tuple[int, torch.dtype], Tensor] = {}

    def _storage(self, tensor: Tensor, born: Region | None = None) -> _Storage:
        key = storage_id(tensor)
        if key not in self._storages:
            with torch._C.DisableTorchFunction():
                self._storages[key] = _Storage(tensor.untyped_storage(), born)
        return self._storages[key]

    def is_traced(self, tensor: Tensor) -> bool:
        storage = self._storages.get(storage_id(tensor)) if tensor.layout == torch.strided else None
        return storage is not None and storage.node is not None

    def placeholder(self, node: Node) -> Tensor:
        """A new tensor that stands for `node`."""
        with untraced():
            return self._bind(torch.empty(node.shape, dtype=node.dtype), node)

    def node(self, tensor: Tensor) -> Node:
        """The tensor's present value."""
        with untraced():
            return self._node(tensor)

    def memory(self, tensor: Tensor) -> Node:
        """The tensor as the kernel will find it at each call, rather than as it is now."""
        with untraced():
            return self._view(self._whole_storage(tensor, copy=False), tensor)

    def is_local(self, tensor: Tensor) -> bool:
        """Whether the body being traced made this tensor, and so may change it."""
        return self._storage(tensor).born is self.graph.region

    def mark_row_of(self, row: Tensor, base: Tensor, indices: list[Any]) -> None:
        """`row` is a copy of `base[indices]` where eager PyTorch gives a view, so keep the two in step."""
        with untraced():
            whole, target = row.detach(), base.detach()
        self._storage(row).write_back = lambda: aten.index_put_(target, indices, whole)
        self._storage(base).rows_taken.append(self._storage(row))

    def _view(self, whole: Node, tensor: Tensor) -> Node:
        return self.graph.view(whole, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def _flat(self, tensor: Tensor) -> Tensor:
        return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)

    def _whole_storage(self, tensor: Tensor, copy: bool) -> Node:
        flat = self._flat(tensor)
        flat = flat.clone() if copy else self._memories.setdefault((storage_id(tensor), flat.dtype), flat)
        return self.graph.add("memory", (), tuple(flat.shape), flat.dtype, flat)

    def _node(self, tensor: Tensor) -> Node:
        if tensor.dtype not in self.dtypes or tensor.layout != torch.strided or not tensor.is_cpu:
            raise Untraceable(f"it uses a {tensor.dtype} tensor ({tensor.layout}, on {tensor.device})")
        if not tensor.numel():
            raise Untraceable("it uses a tensor with no elements")
        storage = self._storage(tensor)
        if storage.stale:
            raise Untraceable("it uses a row picked by a tensor index after changing the tensor it came from")
        if storage.node is None:
            return self._constant(tensor, fresh=storage.born is not None)
        if storage.node.dtype != tensor.dtype:
            raise Untraceable("it reinterprets a tensor's bytes as another dtype")
        if storage.node.region not in self.graph.region.outwards():
            raise Untraceable("it keeps a tensor in a Python object from one call to the next")
        return self._view(storage.node, tensor)

    def _constant(self, tensor: Tensor, fresh: bool) -> Node:
        if not tensor.dim() and not math.isnan(number := tensor.item()):
            return self.graph.constant(number, tensor.dtype)
        first = tensor[(0,) * tensor.dim()]
        if first == tensor[(-1,) * tensor.dim()] and (tensor == first).all():
            return self.graph.broadcast(self.graph.constant(first.item(), tensor.dtype), tuple(tensor.shape))
        if fresh and tensor.dtype == torch.int64 and tensor.dim() == 1 and (tensor.diff() == 1).all():
            return self.graph.iota(len(tensor)) + first.item()
        # A tensor made during the trace may yet be changed in place.
        return self._view(self._whole_storage(tensor, copy=fresh), tensor)

    def _bind(self, tensor: Tensor, node: Node) -> Tensor:
        """Make `node` the value of a tensor that fills its storage."""
        if tensor.dtype not in self.dtypes or not tensor.is_cpu:
            raise Untraceable(f"it makes a {tensor.dtype} tensor on {tensor.device}")
        order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
        node = self.graph.broadcast(self.graph.cast(node, tensor.dtype), tuple(tensor.shape))
        self._storage(tensor, self.graph.region).node = self.graph.permute(node, order)
        tensor.detach().copy_(self._fillers[tensor.is_floating_point()])
        return tensor

    def _assign(self, target: Tensor, source: Tensor) -> Tensor:
        storage = self._storage(target)
        if not self.is_local(target):
            raise Untraceable("it changes, in place, a tensor that lives outside the step's state")
        if storage.stale:
            raise Untraceable(
                "it changes a row picked by a tensor index after changing the tensor it came from"
            )
        if storage.node is None and not self.is_traced(source):
            target.copy_(source)
        else:
            value = self.graph.broadcast(self._node(source), tuple(target.shape))
            flat = self._flat(target)
            if target.numel() == len(flat) and 0 not in target.stride():
                self._bind(target, value)
            else:
                offset = self.graph.constant(int(target.storage_offset()), torch.int64)
                self._bind(flat, self.graph.scatter(self._node(flat), offset, value, target.stride()))
        outdated = list(storage.rows_taken)
        if storage.write_back:
            with self:
                storage.write_back()
        for row in outdated:
            row.stale = True
            outdated += row.rows_taken
        storage.stale = False
        return target

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Untraceable(f"it draws from one of torch's own generators ({name})")
        if name == "lift_fresh":  # How torch.tensor announces a tensor that it has just made.
            self._storage(args[0], self.graph.region)
            return args[0]
        if func.namespace == "profiler" or (torch.Tag.inplace_view in func.tags and "resize" not in name):
            return func(*args, **kwargs)
        if func.is_view or name == "_unsafe_view":
            views = func(*args, **kwargs)
            # `to` and `reshape` are declared as views, but they copy when they have to.
            if all(storage_id(view) == storage_id(args[0]) for view in tensors_in(views)):
                return views
            return self._decompose(func, args, kwargs)
        if name == "native_batch_norm" and args[5] and args[3] is not None:
            with self:
                return _batch_norm_in_training(*args)
        if func._schema.is_mutable:
            return self._mutate(func, name, args, kwargs)
        inputs = tensors_in([*args, *kwargs.values()])
        if name in _IGNORES_VALUES or not any(map(self.is_traced, inputs)):
            outputs = func(*args, **kwargs)
            for output in tensors_in(outputs):
                self._storage(output.zero_() if "empty" in name else output, self.graph.region)
            return outputs
        if name in ("_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            raise Untraceable("it needs a tensor's value as a plain Python number")
        if name == "_assert_async":
            condition = self.graph.cast(self._node(args[0]), torch.bool)
            condition.require(condition, ": ".join(["a check failed", *args[1:]]).removesuffix("."))
            return None
        return self._compute(func, name, args, kwargs)

    def _compute(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a pure operation on traced values."""
        if func.namespace == "aten" and name in RULES:
            return self._lower(func, name, args, kwargs)
        return self._decompose(func, args, kwargs)

    def _mutate(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        if name == "copy_":
            return self._assign(args[0], args[1])
        target = kwargs.pop("out", args[0] if name.endswith("_") else None)
        pure_name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
        if not isinstance(target, Tensor) or not hasattr(aten, pure_name):
            raise Untraceable(f"it calls {func}, which has no form that leaves its operands alone")
        with self:
            value = getattr(aten, pure_name)(*args, **kwargs)
        if value.shape != target.shape or not torch.can_cast(value.dtype, target.dtype):
            raise Untraceable(f"the result of {name} does not fit the tensor that it is written to")
        return self._assign(target, value)

    def _lower(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = list(self.arguments(func, args, kwargs).items())
        for key, value in given[_arity(name) :]:
            if value != _defaults(func)[key]:
                raise Untraceable(f"the fused engine has no rule for {name} with {key}={value}")
        operands = [
            trees.map_tree(lambda _, x: self._node(x) if isinstance(x, Tensor) else x, value)
            for _, value in given[: _arity(name)]
        ]
        examples = [self._example(x, 0) for x in args]
        if name in _DIVISIONS:
            examples[1] = self._example(args[1], 1)
        outputs = func(*examples, **kwargs)
        nodes = RULES[name](self.graph, outputs, *operands)
        for output, node in zip(tensors_in(outputs), trees.flatten(nodes).values(), strict=True):
            self._bind(output, node)
        return outputs

    def _example(self, value: Any, number: int) -> Any:
        """A stand-in for whole-number placeholders, on which the real operation cannot fail."""
        if isinstance(value, list | tuple):
            return [self._example(entry, number) for entry in value]
        is_whole = isinstance(value, Tensor) and not value.is_floating_point() and self.is_traced(value)
        return torch.full_like(value, number) if is_whole else value

    def _decompose(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self:
            outputs = _decompositions().get(func, func.decompose)(*args, **kwargs)
            if outputs is NotImplemented:
                raise Untraceable(f"the fused engine has no rule for {func}")
            # A decomposition may hand back its input where the real operation makes a new tensor.
            inputs = {storage_id(tensor) for tensor in tensors_in([*args, *kwargs.values()])}
            return trees.map_tree(lambda _, x: x.clone() if storage_id(x) in inputs else x, outputs)
