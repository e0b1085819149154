"""Refine clusters node by node: each moves to the cluster that its random walks most often reach.

Frequencies are relative to the mean over all nodes, so a large cluster has no advantage.
"""

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import Float32Array, Int32Array, Int64Array
from kithgraph.embeddings.sharded_matrix import PassResult, ShardedMatrix
from kithgraph.embeddings.transitions import RowPartition
from kithgraph.grmc.low_rank import iter_row_slices, multiply_transposed
from kithgraph.runtime.shared_directory import SavedValue, SharedDirectory
from kithgraph.runtime.sharing import broadcast
from kithgraph.runtime.tasks import parallelize

MAX_CODE_LENGTH = 128
"""Up to this many clusters, a label diffuses as a one-hot vector; above, as a random one."""
_STEP_COUNT = 12
_MIN_ADVANTAGE = 1e-5
"""A node stays unless another cluster's frequency is higher by more than rounding errors."""


class NodeLabels(NamedTuple):
    """A handle on an integer for each node, small enough for a task's closure."""

    directory: SharedDirectory
    shards: list[SavedValue]
    mapping: Int32Array
    """The label of each stored value."""

    @property
    def label_count(self) -> int:
        return int(self.mapping.max()) + 1

    def read_labels(self, partition_index: int) -> Int32Array:
        """In a task, return the labels of one partition's nodes."""
        values: Int32Array = self.directory.load_value(self.shards[partition_index])
        return self.mapping[values]


def refine_clusters(clusters: NodeLabels, partitions: list[RowPartition]) -> NodeLabels:
    """Return the refined `clusters`, numbered by descending size.

    A cluster that would lose most of its nodes keeps them all, so none becomes empty.
    """
    directory, cluster_count = clusters.directory, clusters.label_count
    codes = broadcast(_build_codes(cluster_count))
    matrix = ShardedMatrix.create(
        "labels", partitions, lambda partition: codes.open()[clusters.read_labels(partition.index)]
    )
    for _ in range(_STEP_COUNT):
        matrix, column_sums = matrix.run_pass(partitions, _diffuse_labels)
    mean_row = column_sums / sum(partition.entry_count for partition in partitions)

    def propose_moves(partition: RowPartition) -> tuple[SavedValue, Int64Array]:
        """Save each node's best cluster, and return each cluster's staying minus leaving nodes."""
        current, frequencies = clusters.read_labels(partition.index), matrix.read_rows(partition)
        best = np.empty_like(current)
        for rows in iter_row_slices(len(best)):
            scores = (frequencies[rows] - mean_row) @ codes.open().T
            scores[np.arange(len(scores)), current[rows]] += _MIN_ADVANTAGE
            best[rows] = scores.argmax(axis=1)
        best = np.where(directory.load_value(partition.degrees) > 0, best, current)
        votes = np.bincount(current, np.where(best == current, 1, -1), cluster_count)
        return directory.save_value(best, "moves"), votes

    moves, votes = zip(*parallelize(partitions).map(propose_moves).collect(), strict=True)
    is_frozen = np.sum(votes, axis=0) < 0
    directory.delete_values(matrix.shards)

    def apply_moves(index: int) -> tuple[SavedValue, Int64Array]:
        current = clusters.read_labels(index)
        labels = np.where(is_frozen[current], current, directory.load_value(moves[index]))
        return directory.save_value(labels, "clusters"), np.bincount(labels, None, cluster_count)

    shards, sizes = zip(*parallelize(range(len(moves))).map(apply_moves).collect(), strict=True)
    ranks = np.argsort(np.argsort(-np.sum(sizes, axis=0), kind="stable"))
    return NodeLabels(directory, list(shards), ranks.astype(np.int32))


def _build_codes(cluster_count: int) -> Float32Array:
    """Return a unit vector for each cluster. They are orthogonal, or nearly so."""
    if cluster_count <= MAX_CODE_LENGTH:
        return np.eye(cluster_count, dtype=np.float32)
    signs = np.random.default_rng(0).choice([-1, 1], (cluster_count, MAX_CODE_LENGTH))
    return np.asarray(signs / MAX_CODE_LENGTH**0.5, np.float32)


def _diffuse_labels(matrix: ShardedMatrix, partition: RowPartition) -> PassResult:
    """Take one step of the walk. Return the new rows, and their sum weighted by degree.

    The first step is lazy, so that the walk is not periodic on a bipartite graph.
    """
    is_lazy = matrix.pass_index == 0
    rows = matrix.multiply(partition, adds_identity=is_lazy)
    if is_lazy:
        rows /= 2
    degrees = matrix.directory.load_value(partition.degrees)
    return rows, multiply_transposed(degrees[:, None], rows)
