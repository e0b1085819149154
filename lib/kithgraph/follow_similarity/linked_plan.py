"""Plan the default mode, which scores linked pairs, and `--friendship`.

Users are partitioned into *windows* whose sets fill half of a task's memory. A task holds one
window, and streams blocks of rows against it. Work is ordered by window: the position of row u
against window w is `w * width + u`, and each task gets a range of positions of equal cost.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kithgraph.arrays.bitmap import build_ranked_bitmap, create_bitmap, mark_members
from kithgraph.arrays.types import Float64Array, Int32Array, Int64Array
from kithgraph.follow_similarity.comparison import EXCLUDED_SIZE, SetComparison
from kithgraph.follow_similarity.linked_pairs import iter_tile_pairs
from kithgraph.follow_similarity.measures import can_reach_similarity
from kithgraph.follow_similarity.pair_scoring import RowPairs, score_pairs
from kithgraph.follow_similarity.planning import (
    SimilarityPlan,
    balance_tasks,
    build_similarity_schema,
    read_set_blocks,
    sample_edges,
)
from kithgraph.follow_similarity.selection import NodeBuckets
from kithgraph.follow_similarity.sets import UserSets
from kithgraph.runtime.table import Table
from kithgraph.runtime.tasks import parallelize


def plan_linked_pairs(
    comparison: SetComparison, node_buckets: NodeBuckets, friendship: bool
) -> SimilarityPlan:
    """Plan the scoring of each linked pair once. With `friendship`, every weight is 1."""
    windows = node_buckets.split_ranges(comparison.task_bytes / 2)
    width = int(node_buckets.bounds[-1])
    read_counts, row_counts = _estimate_tile_costs(
        comparison, node_buckets, np.array([window.stop for window in windows])
    )
    ends = np.arange(len(windows))[:, None] * width + node_buckets.bounds[1:]
    tasks, cost = balance_tasks(np.append(0, ends), read_counts * (not friendship), row_counts)

    def score_tiles(positions: range) -> Iterator[pa.RecordBatch]:
        for window_index, window in enumerate(windows):
            start = positions.start - window_index * width
            stop = positions.stop - window_index * width
            if row_range := range(max(0, start), min(width, stop)):
                blocks = node_buckets.split_ranges(comparison.task_bytes / 4, row_range)
                yield from _score_window(comparison, window, blocks, friendship)

    table = Table(
        build_similarity_schema(comparison.ids.type), parallelize(tasks).flat_map(score_tiles)
    )
    return SimilarityPlan(cost, lambda: (table, {}))


def _estimate_tile_costs(
    comparison: SetComparison, node_buckets: NodeBuckets, window_ends: Int64Array
) -> tuple[Float64Array, Float64Array]:
    """Return the estimated read and row counts of each (window, node bucket), ordered by window."""
    pairs_per_link = 0.5 if comparison.items is comparison.postings else 1.0

    def estimate_block_costs(sets: UserSets) -> tuple[Int64Array, NDArray[Any], NDArray[Any]]:
        """Return the tiles that the links of `sets` fall in, with their read and row counts."""
        rows, targets, stride = sample_edges(sets)
        sizes, other_sizes = sets.sizes[rows], comparison.sizes.take(targets)
        is_pair = other_sizes != EXCLUDED_SIZE
        is_pair &= can_reach_similarity(
            comparison.measure, comparison.min_similarity, sizes, other_sizes
        )
        bucket = np.searchsorted(node_buckets.bounds, sets.nodes[rows], side="right") - 1
        tile = (
            np.searchsorted(window_ends, targets, side="right") * len(node_buckets.bytes) + bucket
        )
        tiles, pair_tiles = np.unique(tile[is_pair], return_inverse=True)
        reads = np.bincount(pair_tiles, np.minimum(sizes, other_sizes)[is_pair])
        return (
            tiles,
            reads * stride * pairs_per_link,
            np.bincount(pair_tiles) * stride * pairs_per_link,
        )

    read_counts, row_counts = np.zeros((2, len(window_ends) * len(node_buckets.bytes)))
    for tiles, block_reads, block_rows in (
        read_set_blocks(comparison, node_buckets).map(estimate_block_costs).collect()
    ):
        read_counts[tiles] += block_reads
        row_counts[tiles] += block_rows
    return read_counts, row_counts


def _score_window(
    comparison: SetComparison, window_range: range, blocks: list[range], friendship: bool
) -> Iterator[pa.RecordBatch]:
    """Yield `src, dst, weight` batches for the links from `blocks` into `window_range`."""
    window = comparison.read_sets(comparison.select_users(window_range))
    window_rows, bitmap = build_ranked_bitmap(window.nodes), create_bitmap(comparison.node_count)
    rules, schema = comparison.load_scoring_rules(), build_similarity_schema(comparison.ids.type)
    sources, candidates = comparison.sources.read(), comparison.candidates.read()
    undirected, batch_size = comparison.items is comparison.postings, comparison.rows_per_batch

    def is_requested_pair(src: Int32Array, dst: Int32Array) -> NDArray[np.bool_]:
        """Return a mask of the pairs whose `src` is a source and whose `dst` is a candidate."""
        return mark_members(sources, src) & mark_members(candidates, dst)

    def score_batch(owners: UserSets, partners: UserSets, pairs: RowPairs) -> pa.RecordBatch:
        ends = owners.nodes[pairs.owners], partners.nodes[pairs.partners]
        low, high = np.minimum(*ends), np.maximum(*ends)
        is_low_to_high = is_requested_pair(low, high)
        requested = np.flatnonzero(is_low_to_high | is_requested_pair(high, low))
        weights = np.ones(len(requested))
        if not friendship:
            pairs = RowPairs(pairs.owners[requested], pairs.partners[requested])
            weights, shared_counts = score_pairs(owners, partners, pairs, rules, bitmap)
            weights[shared_counts < rules.min_shared] = 0
        is_output = (weights > 0) & (weights >= rules.min_similarity)
        src, dst = (
            np.where(is_low_to_high, *choices)[requested[is_output]]
            for choices in [(low, high), (high, low)]
        )
        ids = comparison.ids
        return pa.record_batch([ids.take(src), ids.take(dst), weights[is_output]], schema)

    def score_tile(block_sets: UserSets) -> Iterator[pa.RecordBatch]:
        for owners, partners, pairs in iter_tile_pairs(
            block_sets, window, window_rows, undirected, 4 * batch_size
        ):
            for start in range(0, len(pairs.owners), batch_size):
                yield score_batch(
                    owners, partners, RowPairs(*(end[start : start + batch_size] for end in pairs))
                )

    for block in blocks:
        yield from score_tile(comparison.read_sets(comparison.select_users(block)))
