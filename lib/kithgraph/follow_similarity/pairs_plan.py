"""Plan `--pairs`. Each task scores the rows that it reads, and fetches the sets that they need."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from kithgraph.arrays.bitmap import create_bitmap, mark_members
from kithgraph.arrays.ragged import split_by_cost
from kithgraph.arrays.types import Float64Array, Int32Array
from kithgraph.errors import UserError
from kithgraph.follow_similarity.comparison import EXCLUDED_SIZE, SetComparison
from kithgraph.follow_similarity.pair_scoring import RowPairs, score_pairs
from kithgraph.follow_similarity.planning import SimilarityPlan
from kithgraph.graphs.ids import MISSING_INDEX, group_row_indices
from kithgraph.graphs.node_sets import NodeSet
from kithgraph.runtime.table import Table, regroup_batches
from kithgraph.storage.accounting import record_skipped_count


def plan_input_pairs(comparison: SetComparison, pairs: Table, min_degree: int) -> SimilarityPlan:
    """Plan the scoring of every row of `pairs`.

    An id that is not in the graph has an empty set. It scores 0, unless a filter excludes it.
    """
    schema = pa.schema([*pairs.schema, ("weight", pa.float64()), ("shared", pa.int32())])
    batch_size = 2 * comparison.rows_per_batch

    def get_set_sizes(users: Int32Array, node_filter: NodeSet) -> Int32Array:
        """Return each user's set size, or `EXCLUDED_SIZE` if a filter excludes the user."""
        unknown_size = 0 if node_filter.is_universal and not min_degree else EXCLUDED_SIZE
        sizes, is_known = np.full(len(users), unknown_size, np.int32), users != MISSING_INDEX
        known_users, inverse = np.unique(users[is_known], return_inverse=True)
        is_member = mark_members(node_filter.read(), known_users)
        sizes[is_known] = np.where(is_member, comparison.sizes.take(known_users), EXCLUDED_SIZE)[
            inverse
        ]
        return sizes

    def index_pairs(batch: pa.RecordBatch) -> tuple[Int32Array, Int32Array, Int32Array]:
        """Return the node indices of `src` and `dst`, and each pair's smaller set size."""
        src = comparison.ids.lookup_indices(batch["src"])
        dst = comparison.ids.lookup_indices(batch["dst"])
        sizes = get_set_sizes(src, comparison.sources), get_set_sizes(dst, comparison.candidates)
        return src, dst, np.minimum(*sizes)

    def count_work(batches: Iterable[pa.RecordBatch]) -> Iterator[list[int]]:
        """Yield each batch's counts of rows, reads, pairs with a known id, and excluded pairs."""
        for src, dst, min_sizes in map(index_pairs, regroup_batches(batches, batch_size)):
            known_count = np.sum((src & dst) != MISSING_INDEX)
            excluded_count = np.sum(min_sizes == EXCLUDED_SIZE)
            yield [len(src), int(min_sizes.clip(0).sum()), int(known_count), int(excluded_count)]

    def score_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in regroup_batches(batches, batch_size):
            src, dst, min_sizes = index_pairs(batch)
            weights, shared = np.zeros(len(batch)), np.zeros(len(batch), np.int32)
            has_sets = min_sizes > 0
            weights[has_sets], shared[has_sets] = _score_node_pairs(
                comparison, src[has_sets], dst[has_sets]
            )
            is_output = (min_sizes != EXCLUDED_SIZE) & (weights >= comparison.min_similarity)
            is_output &= shared >= comparison.min_shared
            yield pa.record_batch([*batch.columns, weights, shared], schema).filter(is_output)

    pairs = pairs.ensure_repeatable()
    counts = pairs.batches.map_partitions(count_work).collect()
    row_count, read_count, known_count, excluded_count = np.sum([[0] * 4, *counts], axis=0).tolist()
    if row_count and not known_count:
        raise UserError("No src or dst of --pairs is a src or dst of --graph. Use the same ids.")
    record_skipped_count("pairs", "pairs with a user who is left out", excluded_count)
    cost = {
        "reads": read_count,
        "rows_at_most": row_count - excluded_count,
        "tasks": pairs.batches.partition_count,
    }
    return SimilarityPlan(cost, lambda: (pairs.map_batches(score_batches, schema), {}))


def _score_node_pairs(
    comparison: SetComparison, src: Int32Array, dst: Int32Array
) -> tuple[Float64Array, Int32Array]:
    """Return the similarity and shared count of each pair `(src[i], dst[i])`.

    Only two blocks of sets are in memory at a time.
    """
    users, inverse = np.unique(np.concatenate([src, dst]), return_inverse=True)
    sizes, (src_rows, dst_rows) = (
        comparison.sizes.take(users),
        np.split(inverse.astype(np.int32), 2),
    )
    is_owner = sizes[src_rows] >= sizes[dst_rows]
    owners = np.where(is_owner, src_rows, dst_rows)
    partners = np.where(is_owner, dst_rows, src_rows)
    blocks = list(split_by_cost(comparison.estimate_set_bytes(users), comparison.task_bytes / 4))
    user_blocks = np.repeat(np.arange(len(blocks)), [block.stop - block.start for block in blocks])

    weights, shared = np.empty(len(src)), np.empty(len(src), np.int32)
    rules, bitmap = comparison.load_scoring_rules(), create_bitmap(comparison.node_count)
    for _, tile in group_row_indices(user_blocks[owners] * len(blocks) + user_blocks[partners]):
        tile = tile[np.argsort(owners[tile])]
        sets, rows = [], []
        for end in owners[tile], partners[tile]:
            is_needed = np.bincount(end, minlength=len(users)) > 0
            sets.append(comparison.read_sets(users[is_needed]))
            rows.append((np.cumsum(is_needed, dtype=np.int32) - 1)[end])
        weights[tile], shared[tile] = score_pairs(sets[0], sets[1], RowPairs(*rows), rules, bitmap)
    return weights, shared
