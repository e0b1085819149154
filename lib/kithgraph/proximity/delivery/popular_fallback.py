"""`--popular-fallback`: rank recently popular nodes for a source from which no walk leads."""

import functools

import numpy as np

from kithgraph.arrays.top_k import find_top_k
from kithgraph.arrays.types import Float32Array, Int32Array
from kithgraph.proximity.batch import QueryBatch
from kithgraph.proximity.graph import NO_NODES, WalkGraph
from kithgraph.proximity.recency import RECENT_IN_DEGREE
from kithgraph.ranking.filters.masks import ItemMasks


class PopularNodes:
    """Ranks the nodes that have followers by in-degree, which in a dated graph is time-decayed.

    Once used, it holds 8 bytes for each node.
    """

    def __init__(self, graph: WalkGraph, masks: ItemMasks) -> None:
        self._graph, self._masks = graph, masks
        self._top_nodes, self._top_count = NO_NODES, 0

    def rank(
        self, batch: QueryBatch, query_index: int, count: int, stride: int, query_hash: int
    ) -> Int32Array:
        """Return the `count` most popular nodes that the query at `query_index` may rank.

        With a `stride` over 1, only one node in `stride` is considered, chosen by `query_hash`.
        Queries that compete for capped nodes then ask for different ones.
        """
        source = int(batch.sources[query_index])
        node_lists = batch.positives, batch.negatives, batch.excluded
        rows = [nodes.get_row(query_index) for nodes in node_lists]
        known_nodes = np.append(self._graph.get_unwalked_targets(source), source)
        unranked_nodes = np.concatenate([known_nodes, *rows])
        length = count + len(unranked_nodes)
        if batch.candidates is None:
            nodes = self._get_top_nodes(length * stride)
        else:
            candidates = batch.candidates.get_row(query_index)
            nodes = candidates[~self._masks.flag_excluded(candidates)]
            if len(self._masks.candidates):
                nodes = np.append(nodes, self._get_top_nodes(length * stride))
            nodes = self._select_top_nodes(np.unique(nodes), length * stride)
        stride = max(1, len(nodes) // length)
        nodes = nodes[query_hash % stride :: stride]
        return nodes[~np.isin(nodes, unranked_nodes)][:count]

    @functools.cached_property
    def _popularities(self) -> Float32Array:
        """A value for each node that increases with its popularity; −∞ if it has no follower."""
        graph = self._graph
        in_degrees = np.diff(graph.into.offsets)
        values = graph.recency.activity[:, RECENT_IN_DEGREE] if graph.has_recency else in_degrees
        return np.where(in_degrees > 0, values, -np.inf).astype(np.float32)

    @functools.cached_property
    def _eligible_nodes(self) -> Int32Array:
        nodes = np.arange(self._graph.node_count, dtype=np.int32)
        return nodes[self._masks.flag_eligible(nodes, self._graph.target_range)]

    def _get_top_nodes(self, count: int) -> Int32Array:
        """Return the `count` most popular nodes that the rules for all queries allow."""
        if count > self._top_count:
            self._top_count = 2 * count
            self._top_nodes = self._select_top_nodes(self._eligible_nodes, self._top_count)
        return self._top_nodes[:count]

    def _select_top_nodes(self, nodes: Int32Array, count: int) -> Int32Array:
        """Return the `count` most popular of the ascending `nodes`."""
        return nodes[find_top_k(self._popularities[nodes], count)]
