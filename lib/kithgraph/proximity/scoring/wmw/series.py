"""Products with Q = I + cM + … + cᵏMᵏ, which may skip the columns that contribute little."""

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.types import Float64Array, Int32Array
from kithgraph.kernels import kernel
from kithgraph.proximity.matrices import Matrix


class PrunedSeries(NamedTuple):
    """The Neumann series of a matrix M, with scratch arrays for one product at a time."""

    columns: CsrMatrix
    """Row j is column j of M."""
    c: float
    order: int
    residual: Float64Array
    active_nodes: Int32Array
    active_masses: Float64Array

    @staticmethod
    def from_matrix(matrix: Matrix, c: float, order: int) -> "PrunedSeries":
        csc = matrix.tocsc()
        offsets, indices = csc.indptr.astype(np.int64), csc.indices.astype(np.int32, copy=False)
        size = len(offsets) - 1
        scratch = np.empty(size), np.empty(size, np.int32), np.empty(size)
        return PrunedSeries(CsrMatrix(offsets, indices, csc.data), c, order, *scratch)


@kernel(_nrt=False)
def apply_series(
    series: PrunedSeries, tolerance: float, x: Float64Array, product: Float64Array
) -> None:
    """Write Q·`x` to `product`, which may be `x`. A `tolerance` of 0 sums the series exactly.

    Each term propagates only the residuals above `tolerance` × max|x| for each entry of their
    column. The others accumulate. All move at once, so the nodes' order does not affect the result.
    """
    offsets, indices, values = series.columns
    residual = series.residual
    threshold = 0.0
    for node in range(len(x)):
        residual[node], product[node] = x[node], 0.0
        threshold = max(threshold, tolerance * abs(residual[node]))
    for _ in range(series.order):
        active_count = 0
        for node in range(len(x)):
            series.active_nodes[np.uint64(active_count)] = node
            entry_count = offsets[node + 1] - offsets[node]
            active_count += abs(residual[node]) > threshold * (entry_count + 1)
        if active_count == 0:
            break
        for i in range(active_count):
            node = series.active_nodes[i]
            series.active_masses[i] = series.c * residual[node]
            product[node] += residual[node]
            residual[node] = 0.0
        for i in range(active_count):
            node, mass = series.active_nodes[i], series.active_masses[i]
            for entry in range(np.uint64(offsets[node]), np.uint64(offsets[node + 1])):
                residual[np.uint32(indices[entry])] += mass * values[entry]
    for node in range(len(x)):
        product[node] += residual[node]
