"""Build a graph from an edge table: count rows, assign node indices, then sort each direction.

An arc is a directed entry of an adjacency matrix. An undirected edge is stored as two arcs.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.arrays.types import Int32Array, Int64Array
from kithgraph.errors import UserError
from kithgraph.graphs.adjacency import ShardedAdjacency
from kithgraph.graphs.graph import MISSING_TIME, EdgeValues, Graph
from kithgraph.graphs.grouping import get_bytes_per_task, get_edges_per_task
from kithgraph.graphs.id_indexing import assign_indices, sample_rows
from kithgraph.graphs.ids import ShardedIds
from kithgraph.graphs.sorting import (
    NO_TIMES,
    DuplicateReduction,
    EdgeBlock,
    SortedEdges,
    choose_key_boundaries,
    pack_edge_keys,
    sort_edges,
)
from kithgraph.runtime.progress import track_stage
from kithgraph.runtime.shared_scratch import get_shared_scratch
from kithgraph.runtime.table import Table, regroup_batches
from kithgraph.runtime.tasks import parallelize, parallelize_range
from kithgraph.storage.accounting import record_skipped_count

log = logging.getLogger(__name__)

EndpointIds = tuple[ShardedIds, ShardedIds]
"""The id indices of the src and dst columns."""
ArcKeyFunction = Callable[[Int32Array, Int32Array], Iterator[Int64Array]]
"""Maps src and dst indices to packed arc keys: one array for each arc of an edge."""


class GraphBuildResult(NamedTuple):
    """A graph, and the node, edge and skipped-row counts for its manifest."""

    graph: Graph
    counts: dict[str, int]


class EdgeTableStatistics(NamedTuple):
    """Row counts and a random sample of an edge table."""

    row_count: int
    self_loop_count: int
    zero_weight_count: int
    negative_weight_count: int
    missing_time_count: int
    sample: pa.RecordBatch
    keeps_zeros: bool = False
    """Whether a row of weight 0 is an edge. In a similarity table it is not."""

    @property
    def edge_row_count(self) -> int:
        """The number of rows that become edges, before duplicates are merged."""
        return (
            self.row_count
            - self.self_loop_count
            - (0 if self.keeps_zeros else self.zero_weight_count)
        )


def build_graph(
    edges: Table,
    input_name: str,
    *,
    undirected: bool = False,
    bipartite: bool = False,
    duplicate_reduction: DuplicateReduction = "sum",
    keeps_zeros: bool = False,
    has_diagonal: bool = False,
) -> GraphBuildResult:
    """Build a graph from `edges` (`src, dst[, weight][, created_at]`), in three passes.

    With `has_diagonal`, self-loops are a matrix's diagonal, and are not reported as skipped rows.
    """
    edges = edges.ensure_repeatable()
    edges_per_task = get_edges_per_task(edges.schema)
    is_weighted = "weight" in edges.schema.names
    with track_stage("Counting edges"):
        statistics = compute_edge_statistics(
            edges, input_name, bipartite, keeps_zeros, has_diagonal
        )
    if not statistics.edge_row_count:
        raise UserError(
            f"The graph has no edges: of {statistics.row_count:,} rows, "
            f"{statistics.self_loop_count:,} are self-loops and "
            f"{statistics.zero_weight_count:,} have weight 0. Check the input's columns."
        )
    if statistics.missing_time_count == statistics.row_count:
        edges = _drop_times(edges)
    elif statistics.missing_time_count:
        log.warning("%s: %s rows have no time", input_name, f"{statistics.missing_time_count:,}")
    has_times = "created_at" in edges.schema.names
    arcs_per_row = 2 if undirected or bipartite else 1
    value_bytes = 8 * (is_weighted + has_times)
    stored_bytes_per_edge = 2 * (4 + value_bytes)
    shuffled_bytes_per_edge = arcs_per_row * (8 + value_bytes)
    get_shared_scratch().check_free_space(
        statistics.edge_row_count * (stored_bytes_per_edge + shuffled_bytes_per_edge),
        f"{statistics.edge_row_count:,} edges",
    )

    with track_stage("Numbering ids"):
        ids = index_endpoint_ids(edges, statistics, ["src"] if bipartite else ["src", "dst"], 0)
        target_ids = index_endpoint_ids(edges, statistics, ["dst"], len(ids)) if bipartite else ids
    node_count = target_ids.start + len(target_ids)
    with track_stage("Sorting edges"):
        make_arc_keys = _make_symmetric_keys if arcs_per_row == 2 else _make_directed_keys
        out, (src, dst) = _build_sorted_arcs(
            edges, statistics, (ids, target_ids), make_arc_keys, duplicate_reduction
        )
    into = out
    arc_count = len(out.adjacency.indices)
    if arcs_per_row == 1:
        with track_stage("Reversing edges"):
            boundaries = choose_key_boundaries(
                pack_edge_keys(dst, src),
                node_count=node_count,
                edge_count=arc_count,
                edges_per_task=edges_per_task,
            )
            blocks = parallelize_range(arc_count, edges_per_task).map(
                lambda span: out.read_block(span, is_reversed=True)
            )
            into = sort_edges(blocks, "into", boundaries)

    counts = {
        "nodes": node_count,
        "edges": arc_count // arcs_per_row,
        "rows": statistics.row_count,
        "self_loops": statistics.self_loop_count,
        "zero_weights": statistics.zero_weight_count,
        "negative_weights": statistics.negative_weight_count,
        "repeated_edges": statistics.edge_row_count - arc_count // arcs_per_row,
    }
    if has_times:
        counts["missing_times"] = statistics.missing_time_count
    record_skipped_count(input_name, "repeated edges", counts["repeated_edges"])
    log.info("Graph: %s nodes, %s edges", f"{node_count:,}", f"{counts['edges']:,}")
    graph = Graph(
        ids,
        target_ids,
        out.adjacency,
        into.adjacency,
        zero_weight_count=statistics.zero_weight_count if keeps_zeros else 0,
        negative_weight_count=statistics.negative_weight_count,
        times=EdgeValues(out.times, into.times) if has_times else None,
    )
    return GraphBuildResult(graph, counts)


def build_upper_triangle(
    edges: Table, statistics: EdgeTableStatistics
) -> tuple[ShardedIds, ShardedAdjacency]:
    """Return the id index and the upper-triangular adjacency matrix of `edges`.

    Each unordered pair is stored once, in the row of the smaller id, with its maximum weight.
    """
    ids = index_endpoint_ids(edges, statistics, ["src", "dst"], 0)
    arcs, _ = _build_sorted_arcs(edges, statistics, (ids, ids), _make_upper_triangle_keys, "max")
    return ids, arcs.adjacency


def compute_edge_statistics(
    edges: Table,
    input_name: str,
    bipartite: bool = False,
    keeps_zeros: bool = False,
    has_diagonal: bool = False,
) -> EdgeTableStatistics:
    """Count and sample `edges`, and record the skipped rows under `input_name`."""
    edges_per_task, max_bytes = get_edges_per_task(edges.schema), get_bytes_per_task()
    is_weighted, has_times = "weight" in edges.schema.names, "created_at" in edges.schema.names

    def summarize_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[EdgeTableStatistics]:
        """Yield the row counts and a sample of each batch."""
        for batch in regroup_batches(batches, edges_per_task // 2 + 1, max_bytes):
            non_loops = batch if bipartite else _drop_self_loops(batch)
            weights = non_loops["weight"].to_numpy() if is_weighted else np.empty(0)
            yield EdgeTableStatistics(
                row_count=len(batch),
                self_loop_count=len(batch) - len(non_loops),
                zero_weight_count=int(np.count_nonzero(weights == 0)),
                negative_weight_count=int(np.count_nonzero(weights < 0)),
                missing_time_count=batch["created_at"].null_count if has_times else 0,
                sample=sample_rows(batch, edges_per_task),
            )

    summaries = edges.batches.map_partitions(summarize_batches).collect()
    samples = [summary.sample.cast(edges.schema) for summary in summaries]
    statistics = EdgeTableStatistics(
        row_count=sum(summary.row_count for summary in summaries),
        self_loop_count=sum(summary.self_loop_count for summary in summaries),
        zero_weight_count=sum(summary.zero_weight_count for summary in summaries),
        negative_weight_count=sum(summary.negative_weight_count for summary in summaries),
        missing_time_count=sum(summary.missing_time_count for summary in summaries),
        sample=pa.concat_batches([*samples, pa.RecordBatch.from_pylist([], edges.schema)]),
        keeps_zeros=keeps_zeros,
    )
    if not has_diagonal:
        record_skipped_count(input_name, "self-loops", statistics.self_loop_count)
    if not keeps_zeros:
        record_skipped_count(input_name, "edges of weight 0", statistics.zero_weight_count)
    return statistics


def _drop_times(edges: Table) -> Table:
    schema = edges.schema.remove(edges.schema.get_field_index("created_at"))
    return Table(schema, edges.batches.map(lambda batch: batch.select(schema.names)))


def _drop_self_loops(batch: pa.RecordBatch) -> pa.RecordBatch:
    is_non_loop = pc.not_equal(batch["src"], batch["dst"])
    return batch.filter(is_non_loop) if is_non_loop.false_count else batch


def index_endpoint_ids(
    edges: Table, statistics: EdgeTableStatistics, column_names: list[str], start: int
) -> ShardedIds:
    """Assign node indices, from `start`, to the distinct ids in the columns `column_names`."""
    batches = edges.batches.flat_map(
        lambda batch: [pa.record_batch({"id": batch[name]}) for name in column_names]
    )
    sample = pa.concat_arrays([statistics.sample[name] for name in column_names])
    ids_per_task = 2 * get_edges_per_task(edges.schema)
    id_count = statistics.row_count * len(column_names)
    return assign_indices(batches, sample, id_count, ids_per_task, start)[0]


def _build_sorted_arcs(
    edges: Table,
    statistics: EdgeTableStatistics,
    endpoint_ids: EndpointIds,
    make_arc_keys: ArcKeyFunction,
    duplicate_reduction: DuplicateReduction,
) -> tuple[SortedEdges, tuple[Int32Array, Int32Array]]:
    """Return the sorted arcs of `edges`, and the src and dst indices of `statistics.sample`."""
    src_ids, dst_ids = endpoint_ids
    edges_per_task = get_edges_per_task(edges.schema)
    node_count = dst_ids.start + len(dst_ids)
    max_bytes = get_bytes_per_task()

    def lookup_endpoints(batch: pa.RecordBatch) -> tuple[Int32Array, Int32Array]:
        """Return the node indices of the `src` and `dst` columns of `batch`."""
        return src_ids.lookup_indices(batch["src"]), dst_ids.lookup_indices(batch["dst"])

    def to_edge_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[EdgeBlock]:
        """Convert `batches` to blocks of arc keys, omitting the rows that are not edges."""
        for batch in regroup_batches(batches, edges_per_task // 2 + 1, max_bytes):
            src, dst = lookup_endpoints(batch)
            if min(src.min(), dst.min()) < 0:
                raise UserError("The edges changed while they were being read. Run the job again.")
            is_edge, weights, times = src != dst, np.empty(0), NO_TIMES
            if "weight" in batch.schema.names:
                is_edge &= statistics.keeps_zeros | (batch["weight"].to_numpy() != 0)
                weights = batch["weight"].to_numpy()[is_edge]
            if "created_at" in batch.schema.names:
                microseconds = batch["created_at"].cast(pa.int64()).fill_null(MISSING_TIME)
                times = microseconds.to_numpy()[is_edge]
            yield from (
                EdgeBlock(keys[is_edge], weights, times) for keys in make_arc_keys(src, dst)
            )

    [sample] = parallelize([statistics.sample]).map(lookup_endpoints).collect()
    keys = list(make_arc_keys(*sample))
    arc_count = statistics.edge_row_count * len(keys)
    boundaries = choose_key_boundaries(
        np.concatenate(keys),
        node_count=node_count,
        edge_count=arc_count,
        edges_per_task=edges_per_task,
    )
    blocks = edges.batches.map_partitions(to_edge_blocks)
    return sort_edges(blocks, "out", boundaries, duplicate_reduction), sample


def _make_directed_keys(src: Int32Array, dst: Int32Array) -> Iterator[Int64Array]:
    """Yield the keys of the arcs src → dst."""
    yield pack_edge_keys(src, dst)


def _make_symmetric_keys(src: Int32Array, dst: Int32Array) -> Iterator[Int64Array]:
    """Yield the keys of the arcs src → dst, then those of dst → src."""
    yield pack_edge_keys(src, dst)
    yield pack_edge_keys(dst, src)


def _make_upper_triangle_keys(src: Int32Array, dst: Int32Array) -> Iterator[Int64Array]:
    """Yield the keys of the arcs from each edge's smaller node index to its larger."""
    yield pack_edge_keys(np.minimum(src, dst), np.maximum(src, dst))
