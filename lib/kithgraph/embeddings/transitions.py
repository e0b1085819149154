"""The random-walk matrix P = D⁻¹W of an undirected graph, partitioned for products with vectors.

Nodes are split into ranges. A task owns the rows of one range, and groups their entries by the
range of their column. It can then multiply by one range's vectors at a time, so its memory does not
depend on the graph's size.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.ragged import compute_offsets
from kithgraph.arrays.scipy_sparse import Sparse
from kithgraph.arrays.types import Float32Array, Int32Array, Int64Array, to_read_only
from kithgraph.graphs.graph import Graph
from kithgraph.graphs.grouping import get_rows_per_task
from kithgraph.graphs.ids import group_row_indices
from kithgraph.graphs.symmetric_rows import read_symmetric_rows
from kithgraph.grmc.sparse_products import prefetch_row
from kithgraph.kernels import kernel
from kithgraph.runtime import sizing
from kithgraph.runtime.blocks import split_range
from kithgraph.runtime.iteration import get_block_count
from kithgraph.runtime.shared_directory import SavedValue, SharedDirectory
from kithgraph.runtime.shared_scratch import get_shared_scratch
from kithgraph.runtime.tasks import parallelize

_SHARDS_PER_TASK_MEMORY = 3
"""A task holds two ranges' vectors, and the last third of its memory is for entries."""
_BYTES_PER_NODE = 32
"""A task's arrays for each of its nodes, other than the vector."""
_ENTRIES_PER_NODE_COST = 12
"""The dense arithmetic on one vector takes about as long as multiplying this many entries."""
_COST_SAMPLES_PER_RANGE = 64
_MAX_CHUNK_ENTRIES = 1 << 21


class Entries(NamedTuple):
    """Matrix entries, whose `rows` and `columns` count from the start of their node ranges."""

    rows: Int32Array
    columns: Int32Array
    values: Float32Array


class _EntryChunk(NamedTuple):
    """The entries of consecutive rows. Those of column range i are at `offsets[i:i + 2]`."""

    offsets: Int64Array
    entries: Entries


@dataclass(frozen=True)
class RowPartition:
    """A handle on the rows of one node range: the input of one task in each pass."""

    index: int
    nodes: range
    entry_count: int
    connected_count: int
    """The number of nodes that have a neighbour."""
    degrees: SavedValue
    """Each node's number of neighbours."""
    chunks: list[SavedValue]

    def iter_entries(self, directory: SharedDirectory, column_range: int) -> Iterator[Entries]:
        """Yield the entries whose columns are in the node range with index `column_range`."""
        for chunk in self.chunks:
            offsets, entries = directory.load_value(chunk)
            start, stop = offsets[column_range : column_range + 2]
            yield Entries(*(to_read_only(array[start:stop]) for array in entries))


def build_row_partitions(graph: Graph, dimensions: int) -> list[RowPartition]:
    """Write P to scratch, in node ranges whose vectors of length `dimensions` fit in a task."""
    directory = get_shared_scratch()
    node_ranges = _choose_node_ranges(graph, dimensions)
    range_starts = np.array([nodes.start for nodes in node_ranges], np.int32)
    max_chunk_entries = min(_MAX_CHUNK_ENTRIES, get_rows_per_task() // 2 + 1)

    def build_partition(index: int) -> RowPartition:
        span = node_ranges[index]
        nodes = np.arange(span.start, span.stop, dtype=np.int32)
        chunk_indices = (_count_arcs_before(graph, nodes) + nodes) // max_chunk_entries
        degrees, chunks = np.zeros(len(nodes), np.int32), []
        for chunk_nodes in np.split(nodes, np.flatnonzero(np.diff(chunk_indices)) + 1):
            weights, rows = read_symmetric_rows(graph, chunk_nodes), chunk_nodes - span.start
            degrees[rows] = np.diff(weights.indptr)
            chunk = _build_entry_chunk(weights, rows, range_starts)
            chunks.append(directory.save_value(chunk, "transitions"))
        counts = int(degrees.sum()), int(np.count_nonzero(degrees))
        return RowPartition(index, span, *counts, directory.save_value(degrees, "degrees"), chunks)

    return parallelize(range(len(node_ranges))).map(build_partition).collect()


@kernel(fastmath=True, _nrt=False)
def add_entry_products(entries: Entries, vectors: Float32Array, out: Float32Array) -> None:
    """Add the product of the matrix `entries` and `vectors` to `out`."""
    rows, columns, values = entries
    for entry in range(len(rows)):
        prefetch_row(columns, entry, vectors)
        prefetch_row(rows, entry, out)
        value, source, target = values[entry], vectors[columns[entry]], out[rows[entry]]
        for i in range(len(target)):
            target[i] += value * source[i]


def _choose_node_ranges(graph: Graph, dimensions: int) -> list[range]:
    """Return nonempty node ranges of about equal work, each within task memory."""
    node_count, node_bytes = graph.node_count, 4 * dimensions + _BYTES_PER_NODE
    max_length = max(1, sizing.get_task_memory() // (_SHARDS_PER_TASK_MEMORY * node_bytes))
    range_count = get_block_count(graph.edge_count * (1 if graph.undirected else 2))
    if range_count * max_length < node_count:
        range_count = sizing.round_to_waves(node_count / max_length)
    sample = np.linspace(0, node_count, _COST_SAMPLES_PER_RANGE * range_count, dtype=np.int64)
    [arc_counts] = parallelize([sample]).map(lambda s: _count_arcs_before(graph, s)).collect()
    costs = arc_counts + _ENTRIES_PER_NODE_COST * sample
    bounds = np.interp(np.linspace(0, costs[-1], range_count + 1), costs, sample).round()
    return [
        range(start + part.start, start + part.stop)
        for start, stop in itertools.pairwise(bounds.astype(int).tolist())
        for part in split_range(stop - start, math.ceil((stop - start) / max_length))
    ]


def _count_arcs_before(graph: Graph, nodes: Int32Array | Int64Array) -> Int64Array:
    """Return the number of stored arcs in the rows before each of the ascending `nodes`."""
    counts: Int64Array = graph.out.offsets.take(nodes)
    return counts if graph.undirected else counts + graph.into.offsets.take(nodes)


def _build_entry_chunk(weights: Sparse, rows: Int32Array, range_starts: Int32Array) -> _EntryChunk:
    """Scale each of the `rows` of `weights` to sum 1, and group the entries by column range."""
    degrees = np.diff(weights.indptr)
    starts, lengths = weights.indptr[:-1][degrees > 0], degrees[degrees > 0]
    # Dividing by the maximum first keeps the sum of any finite weights finite.
    values = weights.data / np.repeat(np.maximum.reduceat(weights.data, starts), lengths)
    values /= np.repeat(np.add.reduceat(values, starts), lengths)
    column_ranges = np.searchsorted(range_starts[1:], weights.indices, side="right")
    groups = [positions for _, positions in group_row_indices(column_ranges)]
    order = np.concatenate([np.empty(0, np.int64), *groups])
    entries = Entries(
        np.repeat(rows, degrees)[order],
        (weights.indices - range_starts[column_ranges]).astype(np.int32, copy=False)[order],
        values.astype(np.float32)[order],
    )
    range_lengths = np.bincount(column_ranges, minlength=len(range_starts))
    return _EntryChunk(compute_offsets(range_lengths), entries)
