"""Node vectors by randomized subspace iteration. docs/embeddings.md describes the method.

The n × d matrix X stays in shards, one for each node range. A pass is one stage of tasks, which
write the next X and return its d × d Gram matrix. The driver factorizes that, as GRMC's randomized
SVD does, and the next pass applies the resulting transform.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import Float32Array, FloatArray
from kithgraph.embeddings.sharded_matrix import PassResult, ShardedMatrix
from kithgraph.embeddings.transitions import RowPartition
from kithgraph.graphs.graph import Graph
from kithgraph.graphs.hashing import Hashes, hash_ids, mix_bits
from kithgraph.graphs.node_batches import NodeBatch, iter_node_batches
from kithgraph.grmc.low_rank import compute_eigenpairs, iter_row_slices, multiply_transposed
from kithgraph.kernels import kernel

_ITERATION_COUNT = 8
_DEGREE_REGULARIZATION = 2
"""Added to each degree, in multiples of the mean degree, before a neighbour is weighted by it."""
_EIGENVALUE_RIDGE = 1e-4
"""Relative to the largest eigenvalue. It keeps rounding errors small if X has a rank below d."""
_BATCH_LENGTH = 4096


class VectorBatch(NamedTuple):
    """The final vectors of consecutive nodes."""

    nodes: NodeBatch
    rows: slice
    """The positions of the nodes within their partition."""
    vectors: Float32Array


class NodeVectors(NamedTuple):
    """A handle on the vectors: the rows of `matrix`·`transform`, scaled to unit length."""

    matrix: ShardedMatrix
    transform: Float32Array

    def iter_batches(self, graph: Graph, partition: RowPartition) -> Iterator[VectorBatch]:
        """In a task, yield the vectors of `partition`."""
        shard, start = self.matrix.read_rows(partition), 0
        for batch in iter_node_batches(graph, partition.nodes, _BATCH_LENGTH):
            rows = slice(start, start + len(batch.nodes))
            yield VectorBatch(batch, rows, normalize_rows(shard[rows] @ self.transform))
            start = rows.stop


def compute_vectors(graph: Graph, partitions: list[RowPartition], dimensions: int) -> NodeVectors:
    """Return vectors of length `dimensions` for the nodes of `graph`, whose P is `partitions`."""
    entry_count = sum(partition.entry_count for partition in partitions)
    mean_degree = entry_count / sum(partition.connected_count for partition in partitions)

    def run_iteration(
        transform: Float32Array, matrix: ShardedMatrix, partition: RowPartition
    ) -> PassResult:
        rows = normalize_rows(_apply_transform(matrix.multiply(partition), transform))
        gram = _compute_gram(rows)
        if matrix.pass_index + 1 < _ITERATION_COUNT:  # Weight the rows for the next iteration.
            degrees = matrix.directory.load_value(partition.degrees) / mean_degree
            rows *= ((degrees + _DEGREE_REGULARIZATION) ** -0.5).astype(np.float32)[:, None]
        return rows, gram

    def average_neighbours(matrix: ShardedMatrix, partition: RowPartition) -> PassResult:
        return _apply_transform(matrix.multiply(partition), transform), np.empty(0)

    def add_neighbours(matrix: ShardedMatrix, partition: RowPartition) -> PassResult:
        rows = matrix.multiply(partition, adds_identity=True)
        return rows, _compute_gram(rows)

    matrix = ShardedMatrix.create(
        "vectors", partitions, lambda partition: _draw_vectors(graph, partition, dimensions)
    )
    transform = np.eye(dimensions, dtype=np.float32)
    for _ in range(_ITERATION_COUNT):
        matrix, gram = matrix.run_pass(partitions, functools.partial(run_iteration, transform))
        transform = compute_gram_power(gram, -0.25)
    matrix, _ = matrix.run_pass(partitions, average_neighbours)
    matrix, gram = matrix.run_pass(partitions, add_neighbours)
    return NodeVectors(matrix, compute_gram_power(gram, -0.25))


def normalize_rows(vectors: Float32Array) -> Float32Array:
    """Scale each nonzero row of `vectors` to unit length in place, and return `vectors`."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors /= np.where(lengths > 0, lengths, 1)[:, None]
    return vectors


def compute_gram_power(gram: FloatArray, exponent: float) -> Float32Array:
    """Return `gram` to the power `exponent`, up to scale. With −¼, it maps U·S·Vᵀ to U·√S·Vᵀ.

    Unlike U·√S, that is a continuous function of the matrix: it does not depend on the signs or the
    order of the singular vectors.
    """
    values, vectors = compute_eigenpairs(gram)
    factors = (values / values[0] + _EIGENVALUE_RIDGE) ** exponent
    return np.asarray((vectors * factors) @ vectors.T, np.float32)


def _compute_gram(rows: Float32Array) -> Float32Array:
    return multiply_transposed(rows, rows, np.float32).astype(np.float32)


def _apply_transform(matrix: Float32Array, transform: Float32Array) -> Float32Array:
    """Multiply `matrix` by `transform` in place, and return it."""
    for rows in iter_row_slices(len(matrix)):
        matrix[rows] = matrix[rows] @ transform
    return matrix


def _draw_vectors(graph: Graph, partition: RowPartition, dimensions: int) -> Float32Array:
    """Return the initial rows of X, each of which depends only on its node's id.

    The dst side of a bipartite graph starts at zero. Otherwise the iteration would run two
    independent walks, one from each side, which would each get half of the dimensions.
    """
    vectors = np.zeros((len(partition.nodes), dimensions), np.float32)
    for nodes, ids, side in iter_node_batches(graph, partition.nodes, _BATCH_LENGTH):
        if side != "dst":
            _fill_uniform(hash_ids(ids), vectors[nodes[0] - partition.nodes.start :])
    return vectors


@kernel
def _fill_uniform(seeds: Hashes, out: Float32Array) -> None:
    """Fill row i of `out` with values in [−0.5, 0.5), by SplitMix64 from `seeds[i]`."""
    for row, state in enumerate(seeds):
        for column in range(out.shape[1]):
            state += np.uint64(0x9E3779B97F4A7C15)
            out[row, column] = np.int64(mix_bits(state)) / 2.0**64
