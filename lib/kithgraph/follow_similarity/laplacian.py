"""The `laplacian` command.

After pairs are deduplicated, a pair's two entries depend on other rows only through the degrees. So
entries stream through the tasks that read them, and no matrix row is ever gathered.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.arrays.types import Float64Array, Int32Array
from kithgraph.errors import UserError
from kithgraph.follow_similarity.settings import LaplacianSettings
from kithgraph.graphs.building import (
    EdgeTableStatistics,
    build_upper_triangle,
    compute_edge_statistics,
    index_endpoint_ids,
)
from kithgraph.graphs.grouping import get_bytes_per_task, get_edges_per_task, sum_by_key
from kithgraph.graphs.id_indexing import assign_indices, save_weight_sums
from kithgraph.graphs.ids import ShardedIds, group_row_indices
from kithgraph.graphs.node_sets import iter_node_chunks
from kithgraph.graphs.sharded_array import Shard, ShardedArray
from kithgraph.result import Result
from kithgraph.runtime.blocks import Blocks, split_range
from kithgraph.runtime.progress import track_stage
from kithgraph.runtime.shared_scratch import get_shared_scratch
from kithgraph.runtime.table import Table, regroup_batches
from kithgraph.runtime.tasks import parallelize_range
from kithgraph.storage.accounting import record_skipped_count
from kithgraph.storage.stored import find_output
from kithgraph.tables.edges import read_similarity

log = logging.getLogger(__name__)


class _UniquePairs(NamedTuple):
    """Deduplicated `src, dst, weight` batches, whose endpoints are either ids or node indices."""

    batches: Blocks[pa.RecordBatch]
    ids: ShardedIds
    degrees: ShardedArray
    """Each node's sum of weights."""
    to_ids: Callable[[pa.Array], pa.Array]
    to_indices: Callable[[pa.Array], Int32Array]


def run_laplacian(settings: LaplacianSettings) -> Result:
    """Return the Laplacian of `settings.similarity` as a `row, col, value` table."""
    table = read_similarity(
        settings.get_input("similarity"), needs_weights=True, allow_empty=True
    ).ensure_repeatable()
    id_type, max_task_edges = table.schema.field("src").type, get_edges_per_task(table.schema)
    schema = pa.schema({"row": id_type, "col": id_type, "value": pa.float64()})
    with track_stage("Counting pairs"):
        statistics = compute_edge_statistics(table, "similarity")
    input_facts = _get_input_facts(settings.similarity)
    prepare_pairs = _wrap_unique_pairs if input_facts.get("each_pair_once") else _deduplicate_pairs
    with track_stage("Summing degrees"):
        pairs, ids, degrees, to_ids, to_indices = prepare_pairs(table, statistics)
    edge_bytes = max(1, statistics.sample.nbytes // max(1, len(statistics.sample)))
    max_bytes = get_bytes_per_task()
    normalized = settings.normalized
    batch_size = min(max_task_edges // 4, max_bytes // edge_bytes) + 1

    def get_sqrt_degrees(ends: pa.Array) -> Float64Array:
        distinct = ends.dictionary_encode()
        order = np.argsort(nodes := to_indices(distinct.dictionary))
        sqrt_degrees = np.empty(len(order))
        sqrt_degrees[order] = np.sqrt(degrees.take(nodes[order]))
        return np.take(sqrt_degrees, np.asarray(distinct.indices))

    def build_off_diagonal_entries(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in regroup_batches(batches, batch_size, max_bytes):
            src, dst, values = batch["src"], batch["dst"], -batch["weight"].to_numpy()
            if normalized:
                values /= get_sqrt_degrees(src) * get_sqrt_degrees(dst)
            src, dst = to_ids(src), to_ids(dst)
            yield pa.record_batch([src, dst, values], schema)
            yield pa.record_batch([dst, src, values], schema)

    def build_diagonal_entries(index_range: range) -> Iterator[pa.RecordBatch]:
        for nodes in iter_node_chunks(index_range, batch_size):
            node_ids, sums = ids.take(nodes), degrees.take(nodes)
            yield pa.record_batch(
                [node_ids, node_ids, np.ones(len(node_ids)) if normalized else sums], schema
            )

    diagonals = parallelize_range(len(ids), 4 * max_task_edges).flat_map(build_diagonal_entries)
    entries = pairs.map_partitions(build_off_diagonal_entries).concat(diagonals)
    missing_count = input_facts.get("users_without_weight", 0)
    if statistics.edge_row_count < statistics.row_count:
        missing_count += _count_ids(table, statistics) - len(ids)
    if missing_count:
        log.warning(
            "%s of %s users have no weight in --similarity, so the Laplacian has no row for them.",
            f"{missing_count:,}",
            f"{missing_count + len(ids):,}",
        )
    facts = {"nodes": len(ids), "users_without_weight": missing_count}
    return Result({"": Table(schema, entries)}, facts)


def _get_input_facts(source: Any) -> dict[str, Any]:
    """Return the facts of `source` if it is a kithgraph result, or else none."""
    output = source if isinstance(source, Result) else find_output(source)
    return {} if output is None else output.facts


def _count_ids(table: Table, statistics: EdgeTableStatistics) -> int:
    """Return the number of distinct ids in `table`, including those with no weight."""
    return len(index_endpoint_ids(table, statistics, ["src", "dst"], 0))


def _wrap_unique_pairs(table: Table, statistics: EdgeTableStatistics) -> _UniquePairs:
    """Index the ids and sum the degrees of a `table` whose pairs are already unique."""
    sample = pa.concat_arrays([statistics.sample["src"], statistics.sample["dst"]])
    ends = table.batches.flat_map(_split_endpoints)
    max_task_edges = get_edges_per_task(table.schema)
    ids, degrees = assign_indices(ends, sample, 2 * statistics.edge_row_count, max_task_edges)
    return _UniquePairs(table.batches, ids, degrees, lambda ids: ids, ids.lookup_indices)


def _deduplicate_pairs(table: Table, statistics: EdgeTableStatistics) -> _UniquePairs:
    """Return each pair of node indices once, with its largest weight. Drop weights of 0."""
    if statistics.row_count and statistics.self_loop_count == statistics.row_count:
        raise UserError("--similarity has no pair of two different ids. Check its columns.")
    if not statistics.edge_row_count:
        return _wrap_unique_pairs(Table.from_arrow(table.schema.empty_table()), statistics)
    if statistics.edge_row_count < statistics.row_count:
        # An id that is in no pair must get no node index.
        table = Table(table.schema, table.batches.map(_drop_non_edges))
        statistics = compute_edge_statistics(table, "similarity")
    ids, triangle = build_upper_triangle(table, statistics)
    pair_count, max_task_edges = len(triangle.indices), get_edges_per_task(table.schema)
    record_skipped_count("similarity", "repeated pairs", statistics.edge_row_count - pair_count)

    def read_pair_batches(index_range: range) -> Iterator[pa.RecordBatch]:
        for subrange in split_range(len(index_range), 4):
            src, dst, weight = triangle.read_edges(index_range[subrange.start : subrange.stop])
            yield pa.record_batch({"src": src, "dst": dst, "weight": weight})

    batches = parallelize_range(pair_count, max_task_edges).flat_map(read_pair_batches)
    return _UniquePairs(
        batches, ids, _sum_degrees(batches, len(ids), max_task_edges), ids.take, np.asarray
    )


def _drop_non_edges(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Drop the self-loops and the rows of weight 0."""
    return batch.filter((pc.field("src") != pc.field("dst")) & (pc.field("weight") != 0))


def _sum_degrees(
    pairs: Blocks[pa.RecordBatch], node_count: int, max_task_edges: int
) -> ShardedArray:
    """Sum the weights of `pairs` by node index. Every node must have a positive weight."""
    directory, max_bytes = get_shared_scratch(), get_bytes_per_task()

    def assign_shards(ends: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.Table]]:
        """Yield `(shard, partial sums)` for the `id, value` batches in `ends`."""
        for batch in regroup_batches(ends, max_task_edges, max_bytes):
            sums = sum_by_key(pa.table(batch), "id")
            for shard, rows in group_row_indices(sums["id"].to_numpy() // max_task_edges):
                yield shard, sums.take(rows)

    def write_shard(partial_sums: Iterable[pa.Table]) -> Iterator[Shard]:
        degrees = np.zeros(min(max_task_edges, node_count))
        for sums in partial_sums:
            with np.errstate(over="ignore"):
                np.add.at(degrees, sums["id"].to_numpy() % max_task_edges, sums["value"].to_numpy())
        yield save_weight_sums(directory, np.trim_zeros(degrees, "b"))

    shard_count = math.ceil(node_count / max_task_edges)
    shuffled = pairs.flat_map(_split_endpoints).map_partitions(assign_shards).shuffle(shard_count)
    shards = shuffled.map_partitions(write_shard).collect()
    shuffled.release()
    return ShardedArray(directory, np.float64, shards)


def _split_endpoints(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
    """Return two `id, value` batches: the weights by `src`, and by `dst`."""
    return [pa.record_batch({"id": batch[end], "value": batch["weight"]}) for end in ("src", "dst")]
