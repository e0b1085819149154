"""Read a graph's rows as if it were undirected."""

import numpy as np

from kithgraph.arrays.scipy_sparse import Sparse, narrow_offsets
from kithgraph.arrays.types import Int32Array
from kithgraph.graphs.adjacency import ShardedAdjacency
from kithgraph.graphs.graph import Graph


def read_symmetric_rows(graph: Graph, nodes: Int32Array) -> Sparse:
    """Return the rows of max(W, Wᵀ) for the ascending `nodes`. W is 0 or 1 without weights."""

    def read_directed_rows(adjacency: ShardedAdjacency) -> Sparse:
        offsets, columns, weights = adjacency.read_rows(nodes, weighted=graph.weighted)
        values = weights if graph.weighted else np.ones(len(columns))
        shape = len(nodes), graph.node_count
        return Sparse((values, columns, narrow_offsets(offsets)), shape=shape)

    rows = read_directed_rows(graph.out)
    return rows if graph.undirected else rows.maximum(read_directed_rows(graph.into))
