"""Checks a data set's features, and holds them dense or sparse."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedsgd import checks
from fedsgd.errors import SettingError
from fedsgd.sparse import FEW_ROWS, SparseRows, chunks

# Left to choose, rows are sparse if they have more values than this, and a smaller share of non-zeros.
_SMALL, _FAIRLY_DENSE = 2**23, 0.1


def _from_torch(value: Tensor) -> Any:
    if value.dim() != 2 or value.dense_dim():
        return value.to_dense()
    entries = value.detach().cpu().to_sparse_coo().coalesce()
    values = entries.values() if value.is_complex() else entries.values().double()
    return sparse.coo_array((values.numpy(), tuple(entries.indices().numpy())), tuple(value.shape))


def checked_features(name: str, value: Any) -> Any:
    """A finite float64 array. A SciPy or torch sparse matrix gives a CSR array of our own."""
    if isinstance(value, SparseRows):
        value = value.matrix
    elif isinstance(value, Tensor) and value.layout != torch.strided:
        value = _from_torch(value)
    if not sparse.issparse(value):
        return checks.numbers(name, value)
    if value.ndim != 2 or value.dtype.kind == "c":
        raise SettingError(f"{name} must be a matrix of real numbers; got {value.dtype} of {value.shape}")
    matrix = sparse.csr_array(value.astype(np.float64))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if not (is_finite := np.isfinite(matrix.data)).all():
        first = is_finite.argmin()
        place = [int(matrix.indptr.searchsorted(first, side="right")) - 1, int(matrix.indices[first])]
        raise SettingError(f"{name} holds a missing or infinite value at index {place}")
    return matrix


def _as_dense(array: Any) -> Tensor:
    if sparse.issparse(array):
        array = SparseRows(array).to_dense().numpy()
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def dense_chunks(array: Any) -> Iterable[Tensor]:
    """A sparse matrix in dense chunks of bounded size, and a dense array as a copy."""
    if not sparse.issparse(array):
        return [torch.from_numpy(array.copy())]
    return (_as_dense(array[rows]) for rows in chunks(array.shape))


def stored(arrays: list[Any], keep_sparse: bool | None) -> tuple[list[Tensor], list[str]]:
    """The checked features of the training set and any test set, held alike, and a note that says how."""
    if not keep_sparse and not any(map(sparse.issparse, arrays)):
        return [*map(_as_dense, arrays)], []
    if arrays[0].ndim != 2:
        raise SettingError(f"data.sparse needs a matrix of features, but their shape is {arrays[0].shape}")
    matrices = [sparse.csr_array(array) for array in arrays]
    rows, width = sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1]
    share = sum(matrix.nnz for matrix in matrices) / (rows * width)
    if keep_sparse is None:
        keep_sparse = rows * width > _SMALL and share < _FAIRLY_DENSE
    checks.fits_in_memory(
        f"A batch of {FEW_ROWS} rows of {width:,} features", 8 * FEW_ROWS * width, "Use fewer features."
    )
    note = (
        f"The {rows:,} rows of {width:,} features are {100 * share:.3g}% non-zero, and are held "
        f"{'sparse' if keep_sparse else 'dense'}; data.sparse sets that."
    )
    return [SparseRows(x) if keep_sparse else _as_dense(x) for x in matrices], [note]
