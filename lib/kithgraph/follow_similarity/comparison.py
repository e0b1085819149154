"""The users and parameters of a similarity run: a handle through which tasks read sets."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kithgraph.arrays.bitmap import mark_members
from kithgraph.arrays.types import Int32Array, Int64Array
from kithgraph.errors import UserError
from kithgraph.follow_similarity.measures import WEIGHTED_JACCARD
from kithgraph.follow_similarity.sets import ScoringRules, UserSets, sum_counted_weights
from kithgraph.graphs.adjacency import ShardedAdjacency
from kithgraph.graphs.ids import ShardedIds
from kithgraph.graphs.node_sets import ALL_NODES, NodeSet, iter_node_chunks
from kithgraph.graphs.sharded_array import ShardedArray

EXCLUDED_SIZE = -1
_BYTES_PER_USER = 40


@dataclass(frozen=True)
class SetComparison:
    """The sets to compare and how to score them, small enough to capture in a task closure."""

    ids: ShardedIds
    """The ids of the compared nodes: one side of a bipartite graph."""
    items: ShardedAdjacency
    postings: ShardedAdjacency
    """For each item, the users whose sets contain it."""
    measure: int
    min_similarity: float
    min_shared: int
    counted_items: NodeSet
    """The items whose popularity is at most `max_popularity`."""
    source_items: NodeSet
    """A superset of the items in the sources' sets."""
    sources: NodeSet
    candidates: NodeSet
    sizes: ShardedArray
    """Each node's number of counted items, or `EXCLUDED_SIZE`."""
    task_bytes: int
    """The memory limit of one task."""
    id_bytes: int
    """The mean size of an id."""

    @property
    def node_count(self) -> int:
        return len(self.items.offsets) - 1

    @property
    def weighted(self) -> bool:
        return self.measure == WEIGHTED_JACCARD

    @property
    def rows_per_batch(self) -> int:
        """The number of output rows that a task builds per batch."""
        return min(1 << 20, self.task_bytes // max(1024, 32 * self.id_bytes) + 1)

    def load_scoring_rules(self) -> ScoringRules:
        return ScoringRules(
            self.measure, self.min_similarity, self.min_shared, self.counted_items.read()
        )

    def select_users(self, node_range: range, node_filter: NodeSet = ALL_NODES) -> Int32Array:
        """Return the nodes of `node_range` that are in `node_filter` and are not excluded."""
        members, user_arrays = node_filter.read(), [np.empty(0, np.int32)]
        for nodes in iter_node_chunks(node_range, self.rows_per_batch):
            sizes = self.sizes.read(int(nodes[0]), int(nodes[-1]) + 1)
            user_arrays.append(nodes[(sizes != EXCLUDED_SIZE) & mark_members(members, nodes)])
        return np.concatenate(user_arrays)

    def estimate_set_bytes(self, users: Int32Array) -> Int64Array:
        """Return the memory size of each user's set. `users` must be ascending."""
        return _BYTES_PER_USER + self.items.read_degrees(users) * (12 if self.weighted else 4)

    def read_sets(self, users: Int32Array) -> UserSets:
        """Return the sets of `users`, which must be ascending."""
        items, totals = self.items.read_rows(users, self.weighted), np.empty(0)
        if self.weighted:
            totals = sum_counted_weights(items, self.counted_items.read())
            if totals.max(initial=0) > np.finfo(float).max / 2:
                raise UserError("One user's weights add up past 9e307. Scale the weights down.")
        return UserSets(users, items, self.sizes.take(users), totals)
