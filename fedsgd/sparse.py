"""A matrix of features that stores only its non-zeros, and passes for the dense tensor."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedsgd import checks
from fedsgd.engines import trees
from fedsgd.engines.primitives import machine
from fedsgd.engines.recorder import DispatchMode
from fedsgd.engines.watch import Unwatched
from fedsgd.errors import SettingError

_DENSE_VALUES = 2**21  # The most that a chunk of rows has once it is made dense.
FEW_ROWS = 16  # So many are cheaper to hand out dense.

aten = torch.ops.aten

_PRODUCTS = frozenset({"matmul", "__matmul__", "mm", "mv"})
_RESHAPES = frozenset({"flatten", "reshape", "view", "contiguous", "detach"})
_CASTS = frozenset({"to", "type_as", "float", "double"})
_EXPORTS = frozenset({"numpy", "tolist", "__array__", "__repr__"})


class _Product(torch.autograd.Function):
    """A SciPy matrix times a tensor's first dimension. It has derivatives of any order, and suits vmap."""

    @staticmethod
    def forward(matrix: Any, right: Tensor) -> Tensor:
        product = matrix @ right.detach().reshape(len(right), -1).double().numpy()
        return torch.from_numpy(product.reshape(matrix.shape[0], *right.shape[1:])).to(right.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.matrix = inputs[0]

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[None, Tensor]:
        return None, _Product.apply(ctx.matrix.T, slope)

    @staticmethod
    def vmap(info: Any, in_dims: Any, matrix: Any, right: Tensor) -> tuple[Tensor, int]:
        return _Product.apply(matrix, right.movedim(in_dims[1], -1)), right.dim() - 1


class SparseRows(Tensor, Unwatched):
    """Any operation gives what it would on the dense tensor, which it may not change in place.

    Products, picking rows, casts, and the rows' sums, maxima and norms cost only the non-zeros. Anything
    else works on a dense copy, if that fits in memory. `uses` counts those `copies`, and the
    `columns` that the rows were multiplied by.
    """

    matrix: sparse.csr_array
    uses: Counter[str]

    def __new__(cls, matrix: Any, dtype: torch.dtype = torch.float64, uses: Any = None) -> SparseRows:
        return Tensor._make_wrapper_subclass(cls, matrix.shape, dtype=dtype)

    def __init__(self, matrix: Any, dtype: torch.dtype = torch.float64, uses: Any = None) -> None:
        """`matrix` is in CSR form, in float64, with no entry twice and with values that `dtype` can hold."""
        self.matrix, self.uses = matrix, Counter() if uses is None else uses
        self._longest = max(1, int(np.diff(matrix.indptr).max(initial=0)))
        # An empty row reads some other row's entry, so there has to be one.
        entries = (matrix.indices, matrix.data) if matrix.nnz else (np.zeros(1), np.zeros(1))
        self._starts, self._columns, self._numbers = (
            torch.from_numpy(np.require(array, kind, ["C", "W"]))
            for array, kind in zip((matrix.indptr, *entries), (np.int64, np.int64, np.float64), strict=True)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return SparseRows, (self.matrix, self.dtype)

    def __deepcopy__(self, memo: Any) -> SparseRows:
        return SparseRows(self.matrix, self.dtype)

    def _holding(self, values: Tensor) -> SparseRows:
        """The same places with other values."""
        entries = values.double().numpy()[: self.matrix.nnz], self.matrix.indices, self.matrix.indptr
        return SparseRows(sparse.csr_array(entries, self.matrix.shape), values.dtype, self.uses)

    def dense_rows(self, rows: Tensor) -> Tensor:
        """All shapes here are static, so that every engine can run it."""
        starts, ends = (self._starts.index_select(0, rows + shift)[:, None] for shift in (0, 1))
        # A short row repeats its last entry, which puts the same value in the same place again.
        places = torch.minimum(starts + torch.arange(self._longest), ends - 1).clamp(min=0)
        values = torch.where(ends > starts, self._numbers[places], 0).to(self.dtype)
        blank = torch.zeros(len(rows), self.matrix.shape[1], dtype=self.dtype)
        matrix = blank.index_put((torch.arange(len(rows))[:, None], self._columns[places]), values)
        machine().note_non_zeros(matrix, starts, ends, self._columns, self._numbers)
        return matrix

    def to_dense(self, *args: Any, **kwargs: Any) -> Tensor:
        checks.fits_in_memory(
            "A dense copy of the {:,} sparse rows of {:,} features".format(*self.matrix.shape),
            8 * math.prod(self.matrix.shape),
            "Use fewer rows or features.",
        )
        self.uses["copies"] += 1
        return torch.from_numpy(self.matrix.toarray()).to(self.dtype)

    def __getitem__(self, index: Any) -> Tensor:
        """Many rows stay sparse. A few, and those that a step picks, are an ordinary tensor."""
        if isinstance(index, slice):
            if len(places := range(len(self))[index]) == len(self) and places.step == 1:
                return self
            if len(places) > FEW_ROWS and places.step == 1 and not machine().tracing:
                return SparseRows(self.matrix[index], self.dtype, self.uses)
            index = torch.tensor(places, dtype=torch.int64)
        rows = torch.as_tensor(index) if isinstance(index, int | list | np.ndarray | Tensor) else None
        if rows is None or rows.dtype != torch.int64:
            return self.to_dense()[index]
        if rows.dim() == 1 and len(rows) > FEW_ROWS and not machine().tracing:
            return SparseRows(self.matrix[rows.numpy()], self.dtype, self.uses)
        self.uses["copies"] += 1
        picked = self.dense_rows(torch.where(rows < 0, rows + len(self), rows).reshape(-1))
        return picked.view(*rows.shape, self.matrix.shape[1])

    def _times(self, right: Any) -> Tensor | None:
        if not isinstance(right, Tensor) or isinstance(right, SparseRows) or right.layout != torch.strided:
            return None
        if right.dim() not in (1, 2) or len(right) != self.shape[1] or not right.is_floating_point():
            return None
        self.uses["columns"] += right.shape[1:].numel()
        return _Product.apply(self.matrix, right)

    def _cheaply(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """What a model may do to its features at the cost of their non-zeros. None for anything else."""
        if name == "__get__" or self.requires_grad:  # Only the dense copy has a derivative in the features.
            return None
        if name in _PRODUCTS and len(args) == 1 and not kwargs:
            return self._times(args[0])
        if func is torch.nn.functional.linear:
            named = dict(zip(("weight", "bias"), args, strict=False)) | kwargs
            product = self._times(named["weight"].t())
            return product if product is None or named.get("bias") is None else product + named["bias"]
        if name in _RESHAPES:
            after = func(torch.empty(self.shape, dtype=self.dtype, device="meta"), *args, **kwargs)
            return self if (after.shape, after.dtype) == (self.shape, self.dtype) else None
        if name in _CASTS:
            after = func(torch.empty(1, dtype=self.dtype), *args, **kwargs)
            if after.is_cpu and after.is_floating_point():
                with torch._C._DisableFuncTorch():  # Its wrappers would hide the values from SciPy.
                    return self if after.dtype == self.dtype else self._holding(self._numbers.to(after.dtype))
        return None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if args and isinstance(rows := args[0], SparseRows):
            if name in _EXPORTS:
                return func(rows.to_dense(), *args[1:], **kwargs)
            if (result := rows._cheaply(func, name, args[1:], kwargs)) is not None:
                return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def _from_non_zeros(self, func: Any, given: dict[str, Any]) -> Tensor | None:
        """Operations that keep zeros zero, and reductions along the rows. None for anything else."""
        values, other = self._numbers.to(self.dtype), given.get("other", given.get("exponent"))
        if func is aten.abs.default:
            return self._holding(values.abs())
        if isinstance(other, int | float) and math.isfinite(other):
            keeps_zeros = func is aten.mul.Tensor or (func is aten.pow.Tensor_Scalar and other > 0)
            return self._holding(func(values, other)) if keeps_zeros else None
        if given.get("keepdim") or given.get("dtype"):
            return None
        if func is aten.mean.default:
            return values.sum() / self.numel()
        along_rows = given.get("dim") in ([1], [-1])
        if func is aten.linalg_vector_norm.default and given["ord"] == 2 and given["dim"] is None:
            return values.norm()
        if func is aten.linalg_vector_norm.default and given["ord"] == 2 and along_rows:
            return torch.from_numpy(self.matrix.power(2).sum(1)).sqrt().to(self.dtype)
        if func is aten.sum.dim_IntList and along_rows:
            return torch.from_numpy(self.matrix.sum(1)).to(self.dtype)
        if func is aten.amax.default and along_rows:
            return torch.from_numpy(self.matrix.max(1).toarray().ravel()).to(self.dtype)
        return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = DispatchMode.arguments(func, args, kwargs := kwargs or {})
        for entry in func._schema.arguments:
            if entry.alias_info and entry.alias_info.is_write and isinstance(given[entry.name], SparseRows):
                raise SettingError("Sparse features cannot be changed in place; set data.sparse false")
        if isinstance(args[0], SparseRows) and (result := args[0]._from_non_zeros(func, given)) is not None:
            return result
        args, kwargs = trees.map_tree(lambda _, value: dense(value), (args, kwargs))
        return func(*args, **kwargs)


def dense(features: Tensor) -> Tensor:
    return features.to_dense() if isinstance(features, SparseRows) else features


def chunks(shape: Sequence[int], rows: int | None = None) -> list[slice]:
    """Slices of this many rows; by default, of as many as may be made dense at once."""
    rows = rows or max(1, _DENSE_VALUES // math.prod(shape[1:]))
    return [slice(first, first + rows) for first in range(0, shape[0], rows)]


def row_by_row(function: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    """`function(features)`, which treats each row apart, in bounded memory whatever it does to them."""
    if not isinstance(features, SparseRows):
        return function(features)
    return torch.cat([function(features[rows]) for rows in chunks(features.shape)])
