"""The core types: the graph that a walk reads, a query, and the edit learned for that query.

A[i, j] is the probability of stepping from j to i, so a user's own edges are a column of A.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.top_k import find_top_k
from kithgraph.arrays.types import Float32Array, Float64Array, Int32Array, Int64Array, to_read_only
from kithgraph.graphs.graph import Graph, MappedGraph

NO_NODES: Int32Array = np.empty(0, np.int32)
NO_ROWS = CsrMatrix(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0)).to_read_only()


class Recency(NamedTuple):
    """What the link predictor knows of a dated graph's times. `recency.py` has the definitions."""

    out_ages: NDArray[np.uint8]
    into_ages: NDArray[np.uint8]
    """The age bin of each edge of `WalkGraph.out` and `WalkGraph.into`."""
    decays: Float32Array
    """A row for each age bin."""
    activity: Float32Array
    """A row for each node."""
    components: Int32Array
    """Each node's component label."""
    trending: Int32Array
    """The nodes of highest recent in-degree."""


_NO_AGES = to_read_only(np.empty(0, np.uint8))
_NO_TABLE = to_read_only(np.empty((0, 0), np.float32))
NO_RECENCY = Recency(_NO_AGES, _NO_AGES, _NO_TABLE, _NO_TABLE, NO_ROWS.indices, NO_ROWS.indices)


class WalkGraph(NamedTuple):
    """A graph's out-edges and in-edges. A negative node is a new account, which has no edges."""

    out: CsrMatrix
    into: CsrMatrix
    first_target: int = 0
    """Only nodes from this index on are ranked. In a bipartite graph they are the `dst` side, and
    each edge is stored in both directions, so that a walk alternates between the sides."""
    unwalked: CsrMatrix = NO_ROWS
    """The edges of weight 0 or less, which are in neither `out` nor `into`. Their targets are never
    suggested to their source."""
    recency: Recency = NO_RECENCY
    item_neighbours: CsrMatrix = NO_ROWS
    """In a bipartite graph, each item's nearest items and their cosines."""
    node_values: Float32Array = _NO_TABLE
    """The encoded `--node-features`, with a row for each node."""
    node_value_layout: Int64Array = to_read_only(np.empty((0, 3), np.int64))
    """For each field of `node_values`: its type, its first column and the column after its last."""

    @staticmethod
    def from_mapped(graph: MappedGraph) -> "WalkGraph":
        unwalked = NO_ROWS if graph.nonpositive is None else graph.nonpositive
        return WalkGraph(graph.out, graph.into, graph.target_ids.start, unwalked)

    @property
    def has_recency(self) -> bool:
        return len(self.recency.decays) > 0

    @property
    def node_count(self) -> int:
        return len(self.out.offsets) - 1

    @property
    def target_range(self) -> range:
        """The nodes that can be ranked."""
        return range(self.first_target, self.node_count)

    @property
    def edge_count(self) -> int:
        return len(self.out.indices)

    @property
    def is_undirected(self) -> bool:
        return self.into is self.out

    def transpose(self) -> "WalkGraph":
        """Return a view of the graph with every edge reversed."""
        return self._replace(out=self.into, into=self.out)

    def get_followees(self, node: int) -> Int32Array:
        """Return the out-neighbours of `node`, ascending."""
        return self.out.indices[_get_row_slice(self.out, node)]

    def get_followers(self, node: int) -> Int32Array:
        """Return the in-neighbours of `node`, ascending."""
        return self.into.indices[_get_row_slice(self.into, node)]

    def get_unwalked_targets(self, node: int) -> Int32Array:
        """Return the nodes to which `node` has an edge of weight 0 or less, ascending."""
        return self.unwalked.indices[_get_row_slice(self.unwalked, node)]

    def count_known_targets(self, nodes: Int32Array) -> Int64Array:
        """Return the number of edges from each of `nodes`, walked or not."""
        if len(self.unwalked.indices) == 0:
            return self.get_out_degrees(nodes)
        return self.get_out_degrees(nodes) + self._replace(out=self.unwalked).get_out_degrees(nodes)

    def get_out_degrees(self, nodes: Int32Array) -> Int64Array:
        """Return the out-degree of each of `nodes`."""
        return self.out.offsets[1:][nodes] - self.out.offsets[nodes]

    def get_transition_column(self, node: int) -> "SparseVector":
        """Return the transition probabilities from `node`: its column of A, empty for a sink."""
        targets = self.get_followees(node).copy()
        if len(self.out.values) == 0:
            return SparseVector.from_nodes(targets).normalize()
        return SparseVector(targets, self.out.values[_get_row_slice(self.out, node)]).normalize()


def open_walk_graph(graph: Graph) -> WalkGraph:
    """Memory-map the edges of `graph`, and return them as a `WalkGraph`."""
    return WalkGraph.from_mapped(graph.open())


def _get_row_slice(adjacency: CsrMatrix, node: int) -> slice:
    """Return the slice of `adjacency.indices` for `node`; empty if `node` is negative."""
    has_row = node >= 0 and len(adjacency.indices) > 0
    return slice(*adjacency.offsets[node : node + 2]) if has_row else slice(0)


class SparseVector(NamedTuple):
    """A sparse vector over distinct nodes."""

    nodes: Int32Array
    values: Float64Array

    @staticmethod
    def from_nodes(nodes: Any) -> "SparseVector":
        """Return the vector with the value 1 at each of `nodes`."""
        return SparseVector(np.array(nodes, np.int32), np.ones(len(nodes)))

    @staticmethod
    def sum(*terms: "SparseVector") -> "SparseVector":
        """Return the sum of `terms`, with its nodes ascending."""
        nodes, indices = np.unique(np.concatenate([t.nodes for t in terms]), return_inverse=True)
        values = np.bincount(indices, np.concatenate([t.values for t in terms]), len(nodes))
        return SparseVector(nodes, values.astype(np.float64, copy=False))

    def scale(self, factor: float | Float64Array) -> "SparseVector":
        """Return the vector multiplied by `factor`, a scalar or one value per entry."""
        return SparseVector(self.nodes, self.values * factor)

    def select(self, selector: NDArray[Any]) -> "SparseVector":
        """Return the entries selected by `selector`, a boolean mask or an index array."""
        return SparseVector(self.nodes[selector], self.values[selector])

    def normalize(self) -> "SparseVector":
        """Return the positive entries, rescaled to sum 1 without overflow."""
        nodes, values = self.select(self.values > 0)
        values = values / values.max(initial=0.0)
        return SparseVector(nodes, values / values.sum())

    def select_top_k(self, k: int) -> "SparseVector":
        """Return the `k` largest positive entries, descending. The smaller node wins a tie."""
        return self.select(find_top_k(self.values, k, ids=self.nodes, above=0))


EMPTY_VECTOR = SparseVector.from_nodes(NO_NODES)


class Query(NamedTuple):
    """A source with the nodes that it likes and dislikes: distinct, and in ascending order."""

    source: int
    positives: Int32Array = NO_NODES
    negatives: Int32Array = NO_NODES


class RankOneEdit(NamedTuple):
    """The factors of a query's edited transition matrix A + fgᵀ, which has no negative entry.

    A new account has no index in g, so g is empty and f holds its transition probabilities.
    """

    f: SparseVector
    g: SparseVector
    max_column_sum: float = 1.0
    """An upper bound on the column sums of A + fgᵀ. Times c it is below 1, so the walk
    converges."""


NO_EDIT = RankOneEdit(EMPTY_VECTOR, EMPTY_VECTOR)


def create_replacement_edit(graph: WalkGraph, source: int, weights: SparseVector) -> RankOneEdit:
    """Return the edit that replaces the out-edges of `source` by `weights`, normalized."""
    f = SparseVector.sum(weights.normalize(), graph.get_transition_column(source).scale(-1))
    return RankOneEdit(f.select(f.values != 0), _create_unit_vector(source))


def create_removal_edit(graph: WalkGraph, source: int) -> RankOneEdit:
    """Return the edit that removes the out-edges of `source`, making it a sink."""
    return RankOneEdit(graph.get_transition_column(source).scale(-1), _create_unit_vector(source))


def _create_unit_vector(source: int) -> SparseVector:
    """Return the basis vector e_source, or the empty vector if `source` is negative."""
    return SparseVector.from_nodes([source]) if source >= 0 else EMPTY_VECTOR
