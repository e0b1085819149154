"""Iterate over a graph's nodes with their ids, for tables that have one row per node."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from kithgraph.arrays.types import Int32Array
from kithgraph.graphs.graph import Graph
from kithgraph.graphs.node_sets import iter_node_chunks


class NodeBatch(NamedTuple):
    """Consecutive nodes of one side of a graph."""

    nodes: Int32Array
    ids: pa.Array
    side: str
    """`src` or `dst` in a bipartite graph, and otherwise empty."""


def get_common_id_type(graph: Graph) -> pa.DataType:
    """Return the type of a column that holds the ids of both sides of `graph`."""
    return graph.ids.type if graph.ids.type == graph.target_ids.type else pa.string()


def iter_node_batches(graph: Graph, span: range, max_length: int) -> Iterator[NodeBatch]:
    """Yield the nodes in `span`, in order, in batches of at most `max_length`."""
    sides = {"src": graph.ids, "dst": graph.target_ids} if graph.bipartite else {"": graph.ids}
    for side, ids in sides.items():
        side_span = range(max(span.start, ids.start), min(span.stop, ids.start + len(ids)))
        for nodes in iter_node_chunks(side_span, max_length):
            yield NodeBatch(nodes, ids.take(nodes).cast(get_common_id_type(graph)), side)
