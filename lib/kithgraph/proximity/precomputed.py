"""Global inputs of the link predictor, which tasks compute once for a graph and write to shards."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kithgraph.arrays.types import Float32Array, Int32Array, to_read_only
from kithgraph.follow_similarity.selection import build_comparison
from kithgraph.follow_similarity.settings import SimilaritySettings
from kithgraph.follow_similarity.top_k_plan import plan_top_k_by_index
from kithgraph.graphs.adjacency import ShardedAdjacency
from kithgraph.graphs.edge_ages import EdgeAges, compute_edge_ages
from kithgraph.graphs.graph import EdgeValues, Graph
from kithgraph.graphs.grouping import get_rows_per_task
from kithgraph.graphs.node_sets import iter_node_chunks
from kithgraph.graphs.sharded_array import Shard, ShardedArray
from kithgraph.graphs.sorting import EdgeBlock, choose_key_boundaries, pack_edge_keys, sort_edges
from kithgraph.proximity.candidates.connectivity import label_components
from kithgraph.proximity.candidates.item_neighbours import ITEM_NEIGHBOUR_COUNT
from kithgraph.proximity.graph import NO_RECENCY, NO_ROWS, Recency, WalkGraph
from kithgraph.proximity.node_table.shards import NodeValues
from kithgraph.proximity.recency import (
    ACTIVITY_WIDTH,
    RECENT_IN_DEGREE,
    build_decay_table,
    compute_activity,
)
from kithgraph.runtime.progress import track_stage
from kithgraph.runtime.shared_scratch import get_shared_scratch
from kithgraph.runtime.tasks import parallelize, parallelize_range

_TRENDING_COUNT = 50
_MAX_SAMPLED_KEYS = 10_000
_ITEM_SIMILARITY_OPTIONS = {
    "graph": "",
    "top_k": ITEM_NEIGHBOUR_COUNT,
    "measure": "cosine",
    "sets": "followers",
    "approximate": True,
}


class _ShardedRecency(NamedTuple):
    """The fields of `Recency`, with those that grow with the graph in shards."""

    ages: EdgeAges
    decays: Float32Array
    activity: ShardedArray
    components: ShardedArray
    trending: Int32Array

    def open(self) -> Recency:
        """Map the shards."""
        activity = self.activity.memory_map().reshape(-1, ACTIVITY_WIDTH)
        arrays = (*self.ages.bins.open(), self.decays, activity, self.components.memory_map())
        return Recency(*map(to_read_only, (*arrays, self.trending)))


class IndexedGraph(NamedTuple):
    """A graph and what was precomputed for it. Small enough for a task's closure."""

    graph: Graph
    recency: _ShardedRecency | None = None
    item_neighbours: ShardedAdjacency | None = None
    node_values: NodeValues | None = None

    def open(self) -> WalkGraph:
        """Map every array, on the driver or in a task."""
        graph = WalkGraph.from_mapped(self.graph.open())._replace(
            recency=self.recency.open() if self.recency else NO_RECENCY,
            item_neighbours=self.item_neighbours.memory_map() if self.item_neighbours else NO_ROWS,
        )
        return self.node_values.attach_to(graph) if self.node_values else graph


def index_graph(
    graph: Graph, uses_times: bool, node_values: NodeValues | None = None
) -> IndexedGraph:
    """Precompute item neighbours if `graph` is bipartite, and recency if `uses_times`."""
    recency = compute_recency(graph) if uses_times else None
    item_neighbours = _find_item_neighbours(graph) if graph.bipartite else None
    return IndexedGraph(graph, recency, item_neighbours, node_values)


def _find_item_neighbours(graph: Graph) -> ShardedAdjacency:
    """Return each item's nearest items, weighted by the cosine of their sets of users."""

    def to_edge_block(rows: pa.RecordBatch) -> EdgeBlock:
        keys = pack_edge_keys(np.asarray(rows["src"]), np.asarray(rows["dst"]))
        return EdgeBlock(keys, np.array(rows["weight"]))

    settings = SimilaritySettings.from_options(_ITEM_SIMILARITY_OPTIONS)
    items = range(graph.target_ids.start, graph.node_count)
    boundaries = choose_key_boundaries(
        np.array(items[:: 1 + len(items) // _MAX_SAMPLED_KEYS]) << 32,
        node_count=graph.node_count,
        edge_count=len(items) * ITEM_NEIGHBOUR_COUNT,
        edges_per_task=get_rows_per_task() // 2 + 1,
    )
    with track_stage("Finding item neighbours"):
        comparison, statistics = build_comparison(settings, graph, {})
        plan = plan_top_k_by_index(comparison, statistics, settings)
        table, _ = plan.run()
        # Sorting needs one block, even if no two items share a user.
        empty_block = parallelize([EdgeBlock(np.empty(0, np.int64), np.empty(0))])
        blocks = table.batches.map(to_edge_block).concat(empty_block)
        return sort_edges(blocks, "item-neighbours", boundaries).adjacency


def compute_recency(graph: Graph) -> _ShardedRecency:
    """Rank the edges of the dated `graph` in time, and summarize each node's activity."""
    ages = compute_edge_ages(graph)
    decays = build_decay_table(ages.fractions)
    with track_stage("Summarizing activity"):
        activity, trending = _write_activity(graph, ages.bins, decays)
        return _ShardedRecency(ages, decays, activity, _write_components(graph), trending)


def _write_activity(
    graph: Graph, bins: EdgeValues, decays: Float32Array
) -> tuple[ShardedArray, Int32Array]:
    """Write every node's activity. Also return the targets of highest recent in-degree."""
    scratch, first_target = get_shared_scratch(), graph.target_ids.start
    nodes_per_shard = get_rows_per_task() // ACTIVITY_WIDTH + 1

    def write_shard(nodes: Int32Array) -> tuple[Shard, Int32Array, Float32Array]:
        out_offsets, into_offsets = graph.out.offsets.memory_map(), graph.into.offsets.memory_map()
        activity = compute_activity(nodes, out_offsets, into_offsets, *bins.open(), decays)
        is_target = nodes >= first_target
        popularity = activity[is_target, RECENT_IN_DEGREE]
        top = np.argsort(-popularity, kind="stable")[:_TRENDING_COUNT]
        shard = Shard(scratch.save_array("activity", activity.ravel()), activity.size)
        return shard, nodes[is_target][top], popularity[top]

    spans = parallelize_range(graph.node_count, nodes_per_shard)
    node_chunks = spans.flat_map(lambda span: iter_node_chunks(span, nodes_per_shard))
    shards, top_nodes, popularities = zip(*node_chunks.map(write_shard).collect(), strict=True)
    top = np.argsort(-np.concatenate(popularities), kind="stable")[:_TRENDING_COUNT]
    return ShardedArray(scratch, np.float32, list(shards)), np.concatenate(top_nodes)[top]


def _write_components(graph: Graph) -> ShardedArray:
    """Write each node's component label, in one task that needs 4 bytes for each node."""
    scratch = get_shared_scratch()

    def write_shard(_: object) -> Shard:
        labels = label_components(graph.out.memory_map())
        return Shard(scratch.save_array("components", labels), len(labels))

    shards = parallelize([None]).map(write_shard).collect()
    return ShardedArray(scratch, np.int32, shards)
