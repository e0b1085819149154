"""A dense matrix with a row for each node, stored as one shard for each `RowPartition`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kithgraph.arrays.types import Float32Array, Float64Array, FloatArray, to_read_only
from kithgraph.embeddings.transitions import RowPartition, add_entry_products
from kithgraph.runtime.shared_directory import SavedValue, SharedDirectory, get_machine_cache
from kithgraph.runtime.shared_scratch import get_shared_scratch
from kithgraph.runtime.tasks import parallelize

PassResult = tuple[Float32Array, FloatArray]
"""A partition's rows of the next matrix, and a small statistic of them for the driver."""


@dataclass(frozen=True)
class ShardedMatrix:
    """A handle on a matrix X that passes replace, small enough for a task's closure."""

    directory: SharedDirectory
    name: str
    pass_index: int
    shards: list[SavedValue]

    @staticmethod
    def create(
        name: str,
        partitions: list[RowPartition],
        build_rows: Callable[[RowPartition], Float32Array],
    ) -> ShardedMatrix:
        """Return the matrix of the rows that `build_rows` returns in each partition's task."""
        directory = get_shared_scratch()
        rows = parallelize(partitions).map(build_rows)
        shards = rows.map(lambda shard: directory.save_value(shard, f"{name}-0")).collect()
        return ShardedMatrix(directory, name, 0, shards)

    def read_rows(self, partition: RowPartition) -> Float32Array:
        """In a task, map the rows of `partition`."""
        return to_read_only(self.directory.load_value(self.shards[partition.index]))

    def multiply(self, partition: RowPartition, adds_identity: bool = False) -> Float32Array:
        """In a task, return the rows `partition` of P·X, or of (I + P)·X."""
        shape = self.read_rows(partition).shape
        product = self.read_rows(partition).copy() if adds_identity else np.zeros(shape, np.float32)
        for index, shard in enumerate(self.shards):
            vectors = to_read_only(self.directory.load_value(shard))
            for entries in partition.iter_entries(self.directory, index):
                add_entry_products(entries, vectors, product)
        return product

    def run_pass(
        self,
        partitions: list[RowPartition],
        function: Callable[[ShardedMatrix, RowPartition], PassResult],
    ) -> tuple[ShardedMatrix, Float64Array]:
        """Return the matrix that `function` computes from this one, and the sum of its statistics.

        This matrix's files are deleted.
        """
        directory, next_index = self.directory, self.pass_index + 1

        def run_task(partition: RowPartition) -> tuple[SavedValue, FloatArray]:
            cache = get_machine_cache(directory.driver_cache)
            for stale_index in range(self.pass_index):  # This machine's copies of remote shards.
                for path in cache.glob(f"{self.name}-{stale_index}.*"):
                    path.unlink(missing_ok=True)
            rows, statistic = function(self, partition)
            return directory.save_value(rows, f"{self.name}-{next_index}"), statistic

        shards, statistics = zip(*parallelize(partitions).map(run_task).collect(), strict=True)
        directory.delete_values(self.shards)
        total = sum(statistics, np.zeros(statistics[0].shape))
        return replace(self, pass_index=next_index, shards=list(shards)), total
