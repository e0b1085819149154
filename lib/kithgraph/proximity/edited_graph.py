"""The edge table of one query's edited graph A + fgᵀ, computed in tasks from the mapped graph."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from scipy import sparse

from kithgraph.graphs.graph import Graph
from kithgraph.proximity.graph import RankOneEdit, SparseVector, open_walk_graph
from kithgraph.proximity.matrices import Matrix, build_weight_matrix, normalize_rows
from kithgraph.runtime.table import Table
from kithgraph.runtime.tasks import parallelize_range

_EDGES_PER_TASK = 1 << 22


def build_edited_edge_table(graph: Graph, edit: RankOneEdit) -> Table:
    """Return the edges of `graph` after `edit`, as a table.

    Its columns are `src`, `dst`, the transition probability `weight`, and `change`, the part of
    `weight` that is due to `edit`.
    """
    mapped_graph = graph.open()
    id_fields = dict.fromkeys(("src", "dst"), mapped_graph.ids.type)
    schema = pa.schema(id_fields | {"weight": pa.float64(), "change": pa.float64()})

    def build_edge_batches(node_range: range) -> Iterator[pa.RecordBatch]:
        """Yield the edited out-edges of the nodes in `node_range` that have a positive weight."""
        ids = graph.open().ids
        rows = np.array(node_range, np.int32)
        change = (
            _to_column_matrix(edit.g, len(ids))[node_range.start : node_range.stop]
            @ _to_column_matrix(edit.f, len(ids)).T
        )
        edited_rows = (
            normalize_rows(build_weight_matrix(open_walk_graph(graph), rows)) + change
        ).tocoo()
        if edited_rows.nnz:
            src, dst = edited_rows.coords
            columns = [ids.take(rows[src]), ids.take(dst), edited_rows.data, change[src, dst]]
            yield pa.record_batch(columns, schema).filter(edited_rows.data > 0)

    nodes_per_task = max(1, mapped_graph.node_count * _EDGES_PER_TASK // mapped_graph.edge_count)
    return Table(
        schema,
        parallelize_range(mapped_graph.node_count, nodes_per_task).flat_map(build_edge_batches),
    )


def _to_column_matrix(vector: SparseVector, node_count: int) -> Matrix:
    """Return `vector` as a sparse matrix of shape (`node_count`, 1)."""
    entries = vector.values, (vector.nodes, np.zeros_like(vector.nodes))
    return sparse.csr_array(entries, shape=(node_count, 1))
