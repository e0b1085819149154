"""`via` and `via_count`: the source's followees who follow each ranked node."""

import numpy as np
from numpy.typing import NDArray

from kithgraph.arrays.bitmap import Bitmap
from kithgraph.arrays.ragged import RaggedArray, compute_offsets
from kithgraph.arrays.sorted_search import contains_sorted
from kithgraph.arrays.types import Int32Array, Int64Array
from kithgraph.graphs.adjacency import get_degree, get_neighbours
from kithgraph.kernels import kernel
from kithgraph.proximity.graph import WalkGraph
from kithgraph.ranking.filters.masks import ItemMasks, is_excluded

_MAX_VIA_NODES = 3
_MARKS_PER_SEARCH = 8
"""Approximately how many followers can be marked in the time of one binary search."""


class ViaFinder:
    """Intersects followees with followers exactly, reading each node's followers once per batch."""

    def __init__(self, graph: WalkGraph, masks: ItemMasks) -> None:
        self._graph, self._masks = graph, masks
        self._marks = np.zeros(graph.node_count, np.bool_)

    def find(
        self,
        sources: Int32Array,
        excluded: RaggedArray,
        ranked_nodes: RaggedArray,
    ) -> tuple[RaggedArray, Int32Array]:
        """Return the first `_MAX_VIA_NODES` via nodes of each ranked node, and their full count.

        A via node is a followee of the source that follows the ranked node. `excluded` and
        `ranked_nodes` have a row for each of `sources`.
        """
        followees = _collect_allowed_followees(self._graph, self._masks.excluded, sources, excluded)
        row_queries = ranked_nodes.entry_rows
        keys = np.sort(ranked_nodes.values.astype(np.int64) << 32 | np.arange(len(row_queries)))
        via_nodes, via_counts = _intersect_with_followers(
            self._graph, followees, row_queries, keys, self._marks
        )
        is_filled = np.arange(_MAX_VIA_NODES) < via_counts[:, None]
        offsets = compute_offsets(np.minimum(via_counts, _MAX_VIA_NODES))
        return RaggedArray(offsets, via_nodes[is_filled]), via_counts


@kernel
def _collect_allowed_followees(
    graph: WalkGraph, global_exclusions: Bitmap, sources: Int32Array, excluded: RaggedArray
) -> RaggedArray:
    """Return the followees of each of `sources`, minus global and per-query exclusions."""
    followee_count = 0
    for source in sources:
        followee_count += get_degree(graph.out, source) if source >= 0 else 0
    offsets, nodes, count = (
        np.zeros(len(sources) + 1, np.int64),
        np.empty(followee_count, np.int32),
        0,
    )
    for query_index, source in enumerate(sources):
        query_exclusions = excluded.values[
            excluded.offsets[query_index] : excluded.offsets[query_index + 1]
        ]
        if source >= 0:
            for node in get_neighbours(graph.out, source):
                if not is_excluded(global_exclusions, query_exclusions, node):
                    nodes[count], count = node, count + 1
        offsets[query_index + 1] = count
    return RaggedArray(offsets, nodes)


@kernel
def _intersect_with_followers(
    graph: WalkGraph,
    followees: RaggedArray,
    row_queries: Int64Array,
    keys: Int64Array,
    marks: NDArray[np.bool_],
) -> tuple[Int32Array, Int32Array]:
    """Return each ranking row's first via nodes and via count: `followees` ∩ the node's followers.

    `keys` is sorted, with the ranked node in the high 32 bits and the row index in the low 32.
    `row_queries` maps a row to its query. `marks` is scratch memory, all False on entry and exit.
    """
    via_nodes, via_counts = (
        np.empty((len(keys), _MAX_VIA_NODES + 1), np.int32),
        np.empty(len(keys), np.int32),
    )
    offsets, nodes, start = followees.offsets, followees.values, 0
    while start < len(keys):
        node, end, search_count = keys[start] >> 32, start, 0
        while end < len(keys) and keys[end] >> 32 == node:
            query_index = row_queries[keys[end] & 0xFFFFFFFF]
            end, search_count = (
                end + 1,
                search_count + offsets[query_index + 1] - offsets[query_index],
            )
        followers = get_neighbours(graph.into, node)
        is_marked = len(followers) <= _MARKS_PER_SEARCH * search_count
        for i in range(len(followers) if is_marked else 0):
            marks[np.uint32(followers[i])] = True
        for key in keys[start:end]:
            row, count = key & 0xFFFFFFFF, 0
            for i in range(offsets[row_queries[row]], offsets[row_queries[row] + 1]):
                followee = nodes[np.uint64(i)]
                via_nodes[row, min(count, _MAX_VIA_NODES)] = followee  # The last column is scratch.
                count += (
                    marks[np.uint32(followee)]
                    if is_marked
                    else contains_sorted(followers, followee)
                )
            via_counts[row] = count
        for i in range(len(followers) if is_marked else 0):
            marks[np.uint32(followers[i])] = False
        start = end
    return via_nodes[:, :_MAX_VIA_NODES], via_counts
