"""Kernels that multiply sparse matrices by thin dense matrices."""

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.prefetch import prefetch
from kithgraph.arrays.types import FloatArray, IntArray
from kithgraph.kernels import kernel

_PREFETCH_DISTANCE = 12
_CACHE_LINE_BYTES = 64


@kernel(inline="always")
def prefetch_row(columns: IntArray, entry: int, dense: FloatArray) -> None:
    """Prefetch the row of `dense` needed `_PREFETCH_DISTANCE` entries after `entry`."""
    start = columns[min(entry + _PREFETCH_DISTANCE, len(columns) - 1)] * dense.shape[1]
    for position in range(start, start + dense.shape[1], _CACHE_LINE_BYTES // dense.itemsize):
        prefetch(dense, position)


@kernel(fastmath=True)
def compute_dot(left: FloatArray, right: FloatArray) -> float:
    """Return the inner product. Unlike BLAS, this is cheap to call and accepts mixed dtypes."""
    total = 0.0
    for i in range(len(left)):
        total += np.float64(left[i]) * right[i]
    return total


@kernel(fastmath=True, _nrt=False)
def add_product(rows: CsrMatrix, dense: FloatArray, out: FloatArray) -> None:
    """Add rows · dense to `out`."""
    for row in range(len(rows.offsets) - 1):
        target = out[row]
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            prefetch_row(rows.indices, entry, dense)
            value, source = dense.dtype.type(rows.values[entry]), dense[rows.indices[entry]]
            for i in range(len(target)):
                target[i] += value * source[i]


@kernel(fastmath=True, _nrt=False)
def add_transposed_product(rows: CsrMatrix, dense: FloatArray, out: FloatArray) -> None:
    """Add rowsᵀ · dense to `out`."""
    for row in range(len(rows.offsets) - 1):
        source = dense[row]
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            prefetch_row(rows.indices, entry, out)
            value, target = rows.values[entry], out[rows.indices[entry]]
            for i in range(len(source)):
                target[i] += value * source[i]


@kernel(fastmath=True, _nrt=False)
def sample_product(rows: CsrMatrix, left: FloatArray, right: FloatArray, out: FloatArray) -> None:
    """Write left · rightᵀ to `out` at the stored entries of `rows`, in the order of its values."""
    for row in range(len(rows.offsets) - 1):
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            prefetch_row(rows.indices, entry, right)
            out[entry] = compute_dot(left[row], right[rows.indices[entry]])


@kernel(fastmath=True)
def add_rows(rows: IntArray, dense: FloatArray, out: FloatArray) -> None:
    """Add `dense` to out[rows], without a temporary copy."""
    for row in range(len(rows)):
        source, target = dense[row], out[rows[row]]
        for i in range(len(source)):
            target[i] += source[i]


def compute_product(rows: CsrMatrix, dense: FloatArray) -> FloatArray:
    """Return rows · dense."""
    out = np.zeros((len(rows.offsets) - 1, dense.shape[1]), dense.dtype)
    add_product(rows, dense, out)
    return out
