"""Select the users to compare, and compute their set sizes in tasks."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.bitmap import mark_members
from kithgraph.arrays.ragged import split_by_cost
from kithgraph.arrays.top_k import find_top_k
from kithgraph.arrays.types import Int32Array, Int64Array
from kithgraph.errors import UserError
from kithgraph.follow_similarity.comparison import EXCLUDED_SIZE, SetComparison
from kithgraph.follow_similarity.measures import MEASURES
from kithgraph.follow_similarity.sets import sum_counted_weights
from kithgraph.follow_similarity.settings import SimilaritySettings
from kithgraph.graphs.adjacency import ShardedAdjacency
from kithgraph.graphs.graph import Graph
from kithgraph.graphs.grouping import estimate_id_bytes, get_bytes_per_task, get_rows_per_task
from kithgraph.graphs.ids import ShardedIds
from kithgraph.graphs.node_sets import ALL_NODES, NodeSet, iter_node_chunks
from kithgraph.graphs.sharded_array import Shard, ShardedArray
from kithgraph.ranking.filters.rule_tables import split_rules
from kithgraph.runtime import sizing
from kithgraph.runtime.shared_scratch import get_shared_scratch
from kithgraph.runtime.table import Table, regroup_batches
from kithgraph.runtime.tasks import parallelize, parallelize_range
from kithgraph.storage.accounting import record_skipped_count

_REPORTED_HUB_COUNT = 5


class NodeBuckets(NamedTuple):
    """Small node ranges and the memory size of their sets, from which the driver plans tasks."""

    bounds: Int64Array
    """Bucket i covers the nodes `bounds[i]:bounds[i + 1]`."""
    bytes: Int64Array

    def split_ranges(self, max_bytes: float, node_range: range | None = None) -> list[range]:
        """Split `node_range`, by default all nodes, into ranges whose sets fit in `max_bytes`."""
        start, stop = (
            self.bounds[[0, -1]] if node_range is None else (node_range.start, node_range.stop)
        )
        first = int(np.searchsorted(self.bounds, start, side="right")) - 1
        last = int(np.searchsorted(self.bounds, stop))
        bounds = self.bounds[first : last + 1].clip(start, stop).tolist()
        groups = split_by_cost(self.bytes[first:last], max_bytes)
        return [range(bounds[group.start], bounds[group.stop]) for group in groups]


class SetStatistics(NamedTuple):
    """Statistics of the sets, collected on the driver."""

    node_buckets: NodeBuckets
    user_count: int
    """The number of selected users with at least one counted item."""
    hubs: dict[str, int]
    """The ids of the most popular items, with the number of sets that contain each."""


def build_comparison(
    settings: SimilaritySettings, graph: Graph, user_tables: dict[str, Table]
) -> tuple[SetComparison, SetStatistics]:
    """Return the comparison and set statistics for `graph`, after the filters in `settings`.

    `user_tables` holds any of the tables `users`, `sources` and `candidates`.
    """
    by_followers = settings.sets == "followers"
    ids, item_ids = (graph.target_ids, graph.ids) if by_followers else (graph.ids, graph.target_ids)
    items, postings = (graph.into, graph.out) if by_followers else (graph.out, graph.into)
    user_sets = {
        name: _read_user_set(table, name, ids, graph.node_count)
        for name, table in user_tables.items()
    }
    users, sources, candidates = (
        user_sets.get(n, ALL_NODES) for n in ("users", "sources", "candidates")
    )
    counted_items = _select_counted_items(postings, settings.max_popularity)
    source_items = ALL_NODES
    if "sources" in user_sets and settings.pairs is None:  # Read only reachable sets.
        if settings.top_k is None:
            reached = sources.read_neighbours(items).concat(sources.read_neighbours(postings))
        else:
            source_items = NodeSet.from_blocks(sources.read_neighbours(items), graph.node_count)
            reached = (source_items & counted_items).read_neighbours(postings)
        candidates &= NodeSet.from_blocks(reached, graph.node_count)
    # With --friendship every weight is 1, which meets any threshold.
    min_similarity = 0.0 if settings.friendship else float(settings.min_similarity)
    empty_sizes = ShardedArray(get_shared_scratch(), np.int32, [])
    selection_fields = (
        MEASURES[settings.measure],
        min_similarity,
        settings.min_shared,
        counted_items,
        source_items,
        users & sources,
        users & candidates,
    )
    task_bytes, id_bytes = sizing.get_task_memory(), estimate_id_bytes(ids)
    comparison = SetComparison(
        ids, items, postings, *selection_fields, empty_sizes, task_bytes, id_bytes
    )
    return _measure_sets(
        comparison, item_ids, settings.min_degree, settings.max_degree or graph.node_count
    )


def _read_user_set(table: Table, name: str, ids: ShardedIds, node_count: int) -> NodeSet:
    """Return the nodes in the `user_id` column of `table`, and record unknown ids as skipped."""
    max_rows, max_bytes = get_rows_per_task(), get_bytes_per_task()
    batches = table.batches.map_partitions(lambda rows: regroup_batches(rows, max_rows, max_bytes))
    rules = split_rules(Table(table.schema, batches), "user_id", ids.lookup_indices)
    if rules.has_only_unknown_items:
        raise UserError(
            f"No user_id of --{name} (such as {table.head(1)[0][0].as_py()!r}) is among the src "
            f"and dst of --graph (such as {ids.take([ids.start])[0].as_py()!r}). "
            "Use the same ids in both."
        )
    record_skipped_count(name, f"{name} that are not in the graph", rules.unknown_count)
    return rules.build_global_set(node_count)


def _select_counted_items(postings: ShardedAdjacency, max_popularity: int | None) -> NodeSet:
    """Return the items that occur in at most `max_popularity` sets; all items if it is None."""
    node_count, max_task_rows = len(postings.offsets) - 1, get_rows_per_task()
    if max_popularity is None:
        return ALL_NODES
    items = parallelize_range(node_count, 8 * max_task_rows).flat_map(
        lambda node_range: iter_node_chunks(node_range, max_task_rows)
    )
    return NodeSet.from_blocks(
        items.map(
            lambda item_chunk: item_chunk[postings.read_degrees(item_chunk) <= max_popularity]
        ),
        node_count,
    )


class _ChunkStatistics(NamedTuple):
    """The set sizes and partial `SetStatistics` of one chunk of nodes."""

    sizes: Shard
    node_buckets: list[tuple[int, int]]
    """Each bucket's end node and size in bytes."""
    user_count: int
    hubs: list[tuple[int, int]]
    """`(-popularity, node)` of the most popular items."""


def _measure_sets(
    comparison: SetComparison, item_ids: ShardedIds, min_size: int, max_size: int
) -> tuple[SetComparison, SetStatistics]:
    """Save every node's set size. Return `comparison` with those sizes, and the set statistics.

    Users with a size outside `min_size` to `max_size` get `EXCLUDED_SIZE`.
    """
    ids, items, directory = comparison.ids, comparison.items, comparison.sizes.directory
    max_task_rows = get_rows_per_task()
    bucket_bytes = min(comparison.task_bytes // 64, len(items.indices) // 64)

    def measure_chunk(nodes: Int32Array) -> _ChunkStatistics:
        is_user = mark_members(comparison.sources.read(), nodes)
        is_user |= mark_members(comparison.candidates.read(), nodes)
        users = nodes[is_user & (nodes >= ids.start) & (nodes < ids.start + len(ids))]
        counts = _compute_set_sizes(comparison, users)
        is_selected = (counts >= min_size) & (counts <= max_size)
        users = users[is_selected]
        counts = counts[is_selected]
        sizes = np.full_like(nodes, EXCLUDED_SIZE)
        sizes[users - nodes[0]] = counts
        costs = comparison.estimate_set_bytes(users)
        node_buckets = [
            (users[r.stop - 1] + 1, costs[r].sum()) for r in split_by_cost(costs, bucket_bytes)
        ]
        is_item = (nodes >= item_ids.start) & (nodes < item_ids.start + len(item_ids))
        popularity = comparison.postings.read_degrees(nodes) * is_item
        hubs = find_top_k(popularity, _REPORTED_HUB_COUNT, above=0)
        return _ChunkStatistics(
            Shard(directory.save_array("sizes", sizes), len(sizes)),
            np.array(node_buckets).tolist(),
            int(np.count_nonzero(counts)),
            [(-int(popularity[i]), int(nodes[i])) for i in hubs],
        )

    node_ranges = parallelize_range(len(items.indices), 8 * max_task_rows).map(
        items.find_node_range
    )
    chunk_results = (
        node_ranges.flat_map(
            lambda node_range: iter_node_chunks(node_range, max_task_rows // 2 + 1)
        )
        .map(measure_chunk)
        .collect()
    )
    ends, costs = np.array(
        [(0, 0), *(bucket for chunk in chunk_results for bucket in chunk.node_buckets)]
    ).T
    hubs = sorted(hub for chunk in chunk_results for hub in chunk.hubs)[:_REPORTED_HUB_COUNT]
    [names] = parallelize([[node for _, node in hubs]]).map(item_ids.take).collect()
    statistics = SetStatistics(
        NodeBuckets(ends, costs[1:]),
        sum(chunk.user_count for chunk in chunk_results),
        {str(name): -count for name, (count, _) in zip(names.to_pylist(), hubs, strict=True)},
    )
    sizes = replace(comparison.sizes, shards=[chunk.sizes for chunk in chunk_results])
    return replace(comparison, sizes=sizes), statistics


def _compute_set_sizes(comparison: SetComparison, users: Int32Array) -> Int64Array:
    """Return the number of counted items in each user's set."""
    sizes = comparison.items.read_degrees(users)
    if not comparison.counted_items.is_universal:
        counted_items = comparison.counted_items.read()
        for group in list(split_by_cost(sizes, comparison.task_bytes // 16)):
            sizes[group] = sum_counted_weights(
                comparison.items.read_rows(users[group]), counted_items
            )
    return sizes
