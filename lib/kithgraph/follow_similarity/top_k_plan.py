"""Plan `--top-k`: estimate its cost, build the index, and distribute the sources over tasks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kithgraph.arrays.bitmap import mark_members
from kithgraph.arrays.types import Int64Array
from kithgraph.follow_similarity.comparison import SetComparison
from kithgraph.follow_similarity.inverted_index import compute_rank_keys
from kithgraph.follow_similarity.planning import (
    SimilarityPlan,
    balance_tasks,
    build_similarity_schema,
    hash_nodes,
    read_set_blocks,
    sample_edges,
)
from kithgraph.follow_similarity.recall import build_exact_recall_facts, calibrate_budgets
from kithgraph.follow_similarity.search_budgets import (
    SIZE_CLASS_NAMES,
    SearchBudgets,
    classify_sizes,
)
from kithgraph.follow_similarity.selection import NodeBuckets, SetStatistics
from kithgraph.follow_similarity.sets import UserSets
from kithgraph.follow_similarity.settings import SimilaritySettings
from kithgraph.follow_similarity.sharded_index import (
    ShardedIndex,
    build_index_shards,
    estimate_approximate_block_count,
    save_frequent_items,
)
from kithgraph.graphs.sorting import pack_edge_keys
from kithgraph.runtime.progress import track_stage
from kithgraph.runtime.shared_scratch import get_shared_scratch
from kithgraph.runtime.table import Table
from kithgraph.runtime.tasks import parallelize

_ENTRIES_PER_USER = 3
"""The index's memory overhead per user, in posting list entries."""
_SAMPLES_PER_SHARD = 256
_MAX_EXACT_READS_PER_EDGE = 500
"""Up to this cost, exact search takes about as long as preparing the graph and writing the rows."""
_BUDGETED_READ_COST = 10
"""Relative cost of a budgeted read: many are cache misses, while most exact reads are pruned."""
_BYTES_PER_ENTRY, _BYTES_PER_WEIGHTED_ENTRY, _BYTES_PER_APPROXIMATE_ENTRY = 32, 80, 21
"""Task memory per entry of a shard. Half the time of a large approximate search is spent finding
each item's list in each shard, so its shards are as large as building them allows."""
_TASKS_PER_BLOCK, _MIN_TASK_LIMIT = 1.05, 16
"""Each block of sources maps every shard, so a large approximate search has one block per task."""


def plan_top_k(
    comparison: SetComparison, statistics: SetStatistics, settings: SimilaritySettings
) -> SimilarityPlan:
    """Plan a top-k search whose `src` and `dst` are the graph's original ids."""
    plan, ids = plan_top_k_by_index(comparison, statistics, settings), comparison.ids
    schema = _get_schema(ids.type, settings.approximate)

    def convert_to_ids(batch: pa.RecordBatch) -> pa.RecordBatch:
        src, dst, *other_columns = batch.columns
        return pa.record_batch([ids.take(src), ids.take(dst), *other_columns], schema)

    def run_search() -> tuple[Table, dict[str, Any]]:
        table, facts = plan.run()
        return Table(schema, table.batches.map(convert_to_ids)), facts

    return SimilarityPlan(plan.cost, run_search)


def plan_top_k_by_index(
    comparison: SetComparison, statistics: SetStatistics, settings: SimilaritySettings
) -> SimilarityPlan:
    """Plan a top-k search whose `src` and `dst` are node indices."""
    node_buckets = statistics.node_buckets
    k = max(1, min(settings.top_k or 1, statistics.user_count - 1))
    entry_bytes = _BYTES_PER_WEIGHTED_ENTRY if comparison.weighted else _BYTES_PER_ENTRY
    stride = comparison.task_bytes // entry_bytes // _SAMPLES_PER_SHARD + 1
    budgets = SearchBudgets(k, settings.budget)
    set_blocks = read_set_blocks(comparison, node_buckets)
    block_costs = set_blocks.map(
        lambda sets: _estimate_block_cost(comparison, node_buckets, sets, stride, budgets)
    ).collect()
    read_counts, budget_sums, source_counts = np.zeros((3, len(node_buckets.bytes)))
    class_counts, class_reads = np.zeros((2, len(SIZE_CLASS_NAMES)), np.int64)
    for block in block_costs:
        read_counts[block.bucket_indices] += block.read_counts
        budget_sums[block.bucket_indices] += block.budget_sums
        source_counts[block.bucket_indices] += block.source_counts
        class_counts += block.class_counts
        class_reads += block.class_reads
    is_cheap = read_counts.sum() <= _MAX_EXACT_READS_PER_EDGE * len(comparison.items.indices)
    has_budget = settings.approximate and (settings.budget is not None or not is_cheap)
    sample = np.concatenate([np.zeros(0, np.int64), *(block.sample_keys for block in block_costs)])
    sample = np.sort(compute_rank_keys(sample >> 32, sample & 0xFFFFFFFF, has_budget))
    if has_budget:
        entry_bytes = _BYTES_PER_APPROXIMATE_ENTRY
    shard_count = len(sample) * stride // max(1, comparison.task_bytes // entry_bytes) + 1
    split_keys = np.unique(sample[np.arange(1, shard_count) * len(sample) // shard_count])
    row_counts = np.minimum(read_counts, k * source_counts)
    if has_budget:
        block_count = estimate_approximate_block_count(
            comparison, node_buckets.bytes.sum(), source_counts.sum(), k
        )
        tasks, cost = balance_tasks(
            node_buckets.bounds,
            np.minimum(read_counts, budget_sums),
            row_counts,
            _BUDGETED_READ_COST,
            max(_MIN_TASK_LIMIT, _TASKS_PER_BLOCK * block_count),
        )
    else:
        tasks, cost = balance_tasks(node_buckets.bounds, read_counts, row_counts)
    set_bytes = len(sample) * stride * (12 if comparison.weighted else 4)
    index_bytes = set_bytes * (3 if has_budget else 1)
    schema = _get_schema(pa.int32(), settings.approximate)

    def run_search() -> tuple[Table, dict[str, Any]]:
        """Build the index, and return the lazy result table and any recall facts."""
        directory = get_shared_scratch()
        directory.check_free_space(
            index_bytes + 2 * set_bytes, f"The lists of {statistics.user_count:,} users"
        )
        with track_stage("Indexing sets"):
            frequent = None
            if has_budget:
                frequent = save_frequent_items(comparison, directory, budgets.max_rare_popularity)
            shards = build_index_shards(comparison, node_buckets, split_keys, directory, frequent)
        sharded_index = ShardedIndex(comparison, directory, shards, k, frequent)
        facts = build_exact_recall_facts(class_counts) if settings.approximate else {}
        if has_budget:
            calibrated_budgets, facts = calibrate_budgets(
                sharded_index, budgets, node_buckets, class_counts, class_reads
            )
            sharded_index = replace(sharded_index, budgets=calibrated_budgets)

        def search_node_range(task_range: range) -> Iterator[pa.RecordBatch]:
            for node_range in node_buckets.split_ranges(comparison.task_bytes / 2, task_range):
                for rows in sharded_index.find_neighbours(
                    comparison.select_users(node_range, comparison.sources)
                ):
                    yield pa.record_batch([getattr(rows, name) for name in schema.names], schema)

        return Table(schema, parallelize(tasks).flat_map(search_node_range)), facts

    return SimilarityPlan(cost | {"index_bytes": index_bytes}, run_search)


def _get_schema(id_type: pa.DataType, approximate: bool) -> pa.Schema:
    fields = [*build_similarity_schema(id_type), ("rank", pa.int32()), ("shared", pa.int32())]
    return pa.schema([*fields, ("exact", pa.bool_())] if approximate else fields)


class _BlockCost(NamedTuple):
    """A block's search cost by node bucket, and a sample of its candidates for sharding."""

    bucket_indices: Int64Array
    read_counts: NDArray[Any]
    budget_sums: NDArray[Any]
    source_counts: NDArray[Any]
    class_counts: Int64Array
    """The number of sources in each size class. `class_reads` has their exact search's reads."""
    class_reads: Int64Array
    sample_keys: Int64Array
    """One candidate's `size << 32 | user` for every `stride` entries of the index."""


def _estimate_block_cost(
    comparison: SetComparison,
    node_buckets: NodeBuckets,
    sets: UserSets,
    stride: int,
    budgets: SearchBudgets,
) -> _BlockCost:
    """Estimate the reads for the sources in `sets`, and sample its candidates at `stride`."""
    is_source, is_candidate = (
        mark_members(node_set.read(), sets.nodes) & (sets.sizes > 0)
        for node_set in (comparison.sources, comparison.candidates)
    )
    rows, items, edge_stride = sample_edges(sets)
    is_read = is_source[rows] & mark_members(comparison.counted_items.read(), items)
    bucket = np.searchsorted(node_buckets.bounds, sets.nodes, side="right") - 1
    bucket_indices, bucket = np.unique(bucket, return_inverse=True)
    edge_reads = comparison.postings.read_degrees(items) * is_read * edge_stride
    size_classes, class_count = classify_sizes(sets.sizes), len(SIZE_CLASS_NAMES)
    sample_counts = (
        (sets.sizes + _ENTRIES_PER_USER + hash_nodes(sets.nodes, stride)) // stride * is_candidate
    )
    sample = np.repeat(pack_edge_keys(sets.sizes, sets.nodes), sample_counts)
    return _BlockCost(
        bucket_indices,
        np.bincount(bucket[rows], edge_reads, len(bucket_indices)),
        np.bincount(bucket, budgets.compute_reads(sets.sizes) * is_source),
        np.bincount(bucket, is_source),
        np.bincount(size_classes[is_source], minlength=class_count),
        np.bincount(size_classes[rows], edge_reads, class_count).astype(np.int64),
        sample,
    )
