"""The distributed top-k index: building its shards, and searching all of them.

Candidates are partitioned into shards by set size. A task holds one block of sources with their
heaps, and memory-maps one shard at a time.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from kithgraph.arrays.bitmap import mark_members
from kithgraph.arrays.ragged import split_by_cost
from kithgraph.arrays.types import BoolArray, Int32Array, Int64Array
from kithgraph.follow_similarity.approximate_search import (
    build_query_block,
    create_workspace,
    search_shard_approximately,
)
from kithgraph.follow_similarity.comparison import SetComparison
from kithgraph.follow_similarity.frequent_items import (
    FrequentItems,
    build_signature_index,
    label_frequent_items,
)
from kithgraph.follow_similarity.inverted_index import (
    build_inverted_index,
    compute_rank_keys,
    select_subsets,
)
from kithgraph.follow_similarity.neighbour_heaps import (
    BYTES_PER_HEAP_SLOT,
    NeighbourHeaps,
    NeighbourRows,
    create_heaps,
    extract_neighbour_rows,
)
from kithgraph.follow_similarity.overlap_counts import create_overlap_counts
from kithgraph.follow_similarity.planning import read_set_blocks
from kithgraph.follow_similarity.search_budgets import SearchBudgets
from kithgraph.follow_similarity.selection import NodeBuckets
from kithgraph.follow_similarity.sets import UserSets
from kithgraph.follow_similarity.top_k_search import search_shard, search_shard_by_weight
from kithgraph.graphs.ids import group_row_indices
from kithgraph.graphs.node_sets import iter_node_chunks
from kithgraph.runtime.shared_directory import SavedValue, SharedDirectory
from kithgraph.runtime.tasks import parallelize

_APPROXIMATE_SET_COPIES, _APPROXIMATE_BLOCK_FRACTION = 2, 1 / 3
"""A `QueryBlock`'s size over that of its sets; and its part of a task's memory, with its heaps."""


@dataclass(frozen=True)
class ShardedIndex:
    """A handle to the saved index shards, small enough to capture in a task closure."""

    comparison: SetComparison
    directory: SharedDirectory
    shards: list[SavedValue]
    k: int
    frequent_items: SavedValue | None
    """Saved only for approximate search."""
    budgets: SearchBudgets | None = None
    """None for exact search."""

    def find_neighbours(self, users: Int32Array) -> Iterator[NeighbourRows]:
        """Yield batches of top-k rows for `users`, which must be ascending."""
        task_bytes = self.comparison.task_bytes
        if self.budgets is not None:
            sizes = self.comparison.sizes.take(users)
            has_budget = np.isfinite(self.budgets.compute_reads(sizes))
            budgeted_users, users = users[has_budget & (sizes > 0)], users[~has_budget]
            set_bytes = self.comparison.estimate_set_bytes(budgeted_users)
            costs = _APPROXIMATE_SET_COPIES * set_bytes + BYTES_PER_HEAP_SLOT * self.k
            for block in split_by_cost(costs, task_bytes * _APPROXIMATE_BLOCK_FRACTION):
                yield from self._search_approximately(budgeted_users[block], self.budgets)
        costs = self.comparison.estimate_set_bytes(users) + BYTES_PER_HEAP_SLOT * self.k
        for block in split_by_cost(costs, task_bytes / 2):
            yield from self._search_exactly(users[block])

    def _search_exactly(self, users: Int32Array) -> Iterator[NeighbourRows]:
        """Search every shard, and return the rows of `users`."""
        sets, rules = self.comparison.read_sets(users), self.comparison.load_scoring_rules()
        size_order = np.argsort(sets.sizes, kind="stable")
        heaps = create_heaps(len(users), self.k, rules.min_similarity)
        for index, _ in map(self.directory.load_value, self.shards):
            if self.comparison.weighted:
                search_shard_by_weight(rules, sets, heaps, index)
            else:
                overlaps = create_overlap_counts(len(index.users))
                search_shard(rules, sets, size_order, heaps, index, overlaps)
        return self._extract_rows(users, heaps, np.ones(len(users), np.bool_))

    def _search_approximately(
        self, users: Int32Array, budgets: SearchBudgets
    ) -> Iterator[NeighbourRows]:
        """Search every shard within `budgets`, and return the rows of `users`."""
        assert self.frequent_items is not None
        frequent: FrequentItems = self.directory.load_value(self.frequent_items)
        queries = build_query_block(self.comparison.read_sets(users), frequent, budgets)
        rules = self.comparison.load_scoring_rules()
        heaps = create_heaps(len(users), self.k, rules.min_similarity)
        for index, signatures in map(self.directory.load_value, self.shards):
            workspace = create_workspace(len(index.users), len(frequent.items))
            search_shard_approximately(rules, queries, heaps, index, signatures, workspace)
        return self._extract_rows(queries.users, heaps, queries.tolerances == 0)

    def _extract_rows(
        self, users: Int32Array, heaps: NeighbourHeaps, is_exact: BoolArray
    ) -> Iterator[NeighbourRows]:
        """Yield the rows in the `heaps` of `users`, in batches."""
        users_per_batch = self.comparison.rows_per_batch // self.k + 1
        for start in range(0, len(users), users_per_batch):
            batch = slice(start, start + users_per_batch)
            batch_heaps = NeighbourHeaps._make(field[batch] for field in heaps)
            yield extract_neighbour_rows(users[batch], batch_heaps, is_exact[batch])


def estimate_approximate_block_count(
    comparison: SetComparison, set_bytes: float, user_count: float, k: int
) -> float:
    """Return the number of blocks in which approximate search takes `user_count` sources."""
    query_bytes = _APPROXIMATE_SET_COPIES * set_bytes + BYTES_PER_HEAP_SLOT * k * user_count
    return query_bytes / (comparison.task_bytes * _APPROXIMATE_BLOCK_FRACTION)


def save_frequent_items(
    comparison: SetComparison, directory: SharedDirectory, max_rare_popularity: int
) -> SavedValue:
    """Save the counted items that are in more than `max_rare_popularity` sets, in one task."""

    def save_items(node_range: range) -> SavedValue:
        counted_items, item_arrays = comparison.counted_items.read(), [np.empty(0, np.int32)]
        for nodes in iter_node_chunks(node_range, comparison.rows_per_batch):
            is_frequent = comparison.postings.read_degrees(nodes) > max_rare_popularity
            item_arrays.append(nodes[is_frequent & mark_members(counted_items, nodes)])
        items = np.concatenate(item_arrays)
        frequent = label_frequent_items(items, comparison.postings.read_degrees(items))
        return directory.save_value(frequent, "frequent")

    [saved] = parallelize([range(comparison.node_count)]).map(save_items).collect()
    return saved


def build_index_shards(
    comparison: SetComparison,
    node_buckets: NodeBuckets,
    split_keys: Int64Array,
    directory: SharedDirectory,
    frequent_items: SavedValue | None,
) -> list[SavedValue]:
    """Build an inverted index of the candidates, sharded at `split_keys`, in `directory`.

    Only items that occur in a source's set are indexed. With `frequent_items`, the index also
    serves approximate search.
    """
    has_budget = frequent_items is not None
    indexed_items = comparison.counted_items & comparison.source_items

    def assign_shards(sets: UserSets) -> Iterator[tuple[int, UserSets]]:
        """Yield `(shard, sets)` groups of `sets`, restricted to the indexed items."""
        item_filter = indexed_items.read()
        shards = np.searchsorted(
            split_keys, compute_rank_keys(sets.sizes, sets.nodes, has_budget), side="right"
        )
        for shard, rows in group_row_indices(shards):
            if len((shard_sets := select_subsets(sets, rows, item_filter)).nodes):
                yield shard, shard_sets

    def write_shard(blocks: Iterable[UserSets]) -> Iterator[SavedValue]:
        if received := list(blocks):
            index, signatures = build_inverted_index(received, has_budget), None
            if frequent_items is not None:
                signatures = build_signature_index(index, directory.load_value(frequent_items))
            yield directory.save_value((index, signatures), "index")

    keyed_sets = read_set_blocks(comparison, node_buckets, comparison.candidates).flat_map(
        assign_shards
    )
    shuffled = keyed_sets.shuffle(len(split_keys) + 1)
    shards = shuffled.map_partitions(write_shard).collect()
    shuffled.release()
    return shards
