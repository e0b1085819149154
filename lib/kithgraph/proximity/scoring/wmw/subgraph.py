"""The subgraph on which an edit is learned: the whole graph, or the nodes near one query."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.top_k import find_top_k
from kithgraph.arrays.types import Float64Array, Int32Array
from kithgraph.kernels import kernel
from kithgraph.proximity.accumulator import AccumulatorSlots, SparseAccumulator, find_slot
from kithgraph.proximity.graph import EMPTY_VECTOR, Query, RankOneEdit, SparseVector, WalkGraph
from kithgraph.proximity.matrices import Matrix, build_weight_matrix, normalize_rows
from kithgraph.proximity.scoring.push import ForwardPush

_EDGE_BUDGET = 10_000
_MIN_PUSH_THRESHOLD = 1e-7
_MAX_FACTOR_ENTRIES = 1000


class Subgraph(NamedTuple):
    """Node indices in ascending order, and a submatrix of A over them."""

    nodes: Int32Array
    matrix: Matrix

    @staticmethod
    def from_graph(graph: WalkGraph) -> "Subgraph":
        nodes = np.arange(graph.node_count, dtype=np.int32)
        return Subgraph(nodes, normalize_rows(build_weight_matrix(graph)).T)

    def remap_query(self, query: Query) -> Query:
        """Return `query` with its nodes replaced by their indices in the subgraph."""
        labels = (self.nodes.searchsorted(nodes).astype(np.int32) for nodes in query[1:])
        return Query(int(self.nodes.searchsorted(query.source)), *labels)

    def build_edit(self, f: Float64Array, g: Float64Array) -> RankOneEdit:
        """Return dense `f` and `g` as a sparse edit, without their smallest positive entries."""
        pruned_f, pruned_g = (self._prune_factor(factor) for factor in (f, g))
        return RankOneEdit(pruned_f, pruned_g, 1 + g.max() * max(0.0, pruned_f.values.sum()))

    def _prune_factor(self, factor: Float64Array) -> SparseVector:
        """Return the negative entries of `factor`, and its `_MAX_FACTOR_ENTRIES` largest ones."""
        is_retained = factor != 0
        if np.count_nonzero(is_retained) > _MAX_FACTOR_ENTRIES:
            is_retained = factor < 0
            is_retained[find_top_k(factor, _MAX_FACTOR_ENTRIES, above=0)] = True
        return SparseVector(self.nodes, factor).select(is_retained)


def extract_local_subgraph(
    graph: WalkGraph, accumulator: SparseAccumulator, c: float, query: Query
) -> Subgraph:
    """Return the subgraph of the labels and the nodes pushed by a short walk from `query`.

    Only pushed nodes have out-edges in it, so `_EDGE_BUDGET` bounds its size.
    """
    source = SparseVector.from_nodes([query.source])
    labels = np.append(query.positives, query.negatives)
    start_vector = SparseVector(
        np.append(source.nodes, labels), np.append(1.0, np.full(len(labels), 1 / len(labels)))
    )
    walk = ForwardPush(graph, accumulator, c, start_vector, RankOneEdit(EMPTY_VECTOR, source))
    walk.advance(
        walk.edges_read + _EDGE_BUDGET, walk.edges_read + 2 * _EDGE_BUDGET, _MIN_PUSH_THRESHOLD
    )
    is_member = walk.get_pushed_mask()
    is_member[accumulator.find_slots(labels)] = True
    nodes = np.sort(walk.nodes[is_member])
    index_by_slot = np.full(len(accumulator), -1, np.int32)
    index_by_slot[accumulator.find_slots(nodes)] = np.arange(len(nodes))
    columns = CsrMatrix(
        np.zeros(len(nodes) + 1, np.int64),
        np.empty(walk.edges_read, np.int32),
        np.empty(walk.edges_read),
    )
    _fill_columns(graph.out, accumulator.slots, nodes, index_by_slot, columns)
    entries = slice(columns.offsets[-1])
    arrays = columns.values[entries], columns.indices[entries], columns.offsets.astype(np.int32)
    return Subgraph(nodes, sparse.csc_array(arrays, shape=(len(nodes), len(nodes))))


@kernel(_nrt=False)
def _fill_columns(
    out: CsrMatrix,
    slots: AccumulatorSlots,
    nodes: Int32Array,
    index_by_slot: Int32Array,
    columns: CsrMatrix,
) -> None:
    """Write each pushed node's transition probabilities to `nodes`, as a row of `columns`."""
    is_weighted = len(out.values) > 0
    entry = 0
    for column in range(len(nodes)):
        node = nodes[column]
        start = out.offsets[node]
        end = out.offsets[node + 1] if slots.estimate[find_slot(slots, node)] > 0 else start
        max_weight, total = 1.0, float(end - start)
        if is_weighted:  # Dividing by the largest weight keeps the total from overflowing.
            max_weight = total = 0.0
            for edge in range(start, end):
                max_weight = max(max_weight, out.values[edge])
            for edge in range(start, end):
                total += out.values[edge] / max_weight
        for edge in range(start, end if max_weight > 0 else start):
            row = index_by_slot[np.uint64(find_slot(slots, out.indices[np.uint64(edge)]))]
            weight = out.values[np.uint64(edge)] / max_weight if is_weighted else 1.0
            columns.indices[np.uint64(entry)] = row
            columns.values[np.uint64(entry)] = weight / total
            entry += row >= 0  # A branch would be unpredictable.
        columns.offsets[column + 1] = entry
