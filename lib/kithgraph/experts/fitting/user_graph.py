"""The user graph of the Laplacian term: a similarity graph restricted to a site's users.

Tasks read the users' rows from the graph's shards. Unless the subgraph is small, it stays
distributed, and the driver holds only each user's degree.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.ragged import compute_offsets
from kithgraph.arrays.scipy_sparse import Sparse
from kithgraph.arrays.types import IntArray
from kithgraph.errors import UserError
from kithgraph.experts.settings import TrainingSettings
from kithgraph.experts.sites.questions import get_created_days
from kithgraph.follow_similarity.similarity_graph import build_similarity_graph
from kithgraph.graphs.building import build_graph
from kithgraph.graphs.graph import Graph
from kithgraph.graphs.grouping import reduce_by_key
from kithgraph.graphs.symmetric_rows import read_symmetric_rows
from kithgraph.grmc.laplacian import LaplacianOperator, WeightBlock
from kithgraph.runtime.blocks import Blocks
from kithgraph.runtime.iteration import get_block_count, persist_for_iteration
from kithgraph.runtime.job_context import get_current_job
from kithgraph.runtime.sharing import broadcast, collect
from kithgraph.runtime.tasks import parallelize
from kithgraph.storage.accounting import InputReports
from kithgraph.storage.file_listing import describe_source
from kithgraph.tables.columns import CREATED_AT, Column
from kithgraph.tables.edges import read_laplacian, read_similarity
from kithgraph.tables.id_domains import IdDomain, unify_id_types
from kithgraph.tables.reader import read_table
from kithgraph.tables.time_outliers import find_and_clear_outlying_times

log = logging.getLogger(__name__)

GraphLoader = Callable[[float], Graph | None]
"""Returns the graph as of a day, or None if that is unknown. Infinity selects the full graph."""

_NEIGHBOURS_PER_USER = 50
_FOLLOW_COLUMNS = [
    Column("src", "id", blanks="refused"),
    Column("dst", "id", blanks="refused"),
    CREATED_AT._replace(required=True),
]


class UserGraph(NamedTuple):
    """A similarity graph, and the mapping from a site's users to its nodes."""

    graph: Graph
    nodes: IntArray
    """The node index of each of the site's users, or −1 if absent."""

    @staticmethod
    def from_user_ids(graph: Graph, user_ids: pa.Array) -> UserGraph:
        return UserGraph(graph, graph.ids.lookup_indices(user_ids))

    def find_top_neighbours(self, users: IntArray, count: int) -> IntArray:
        """Return the `count` nodes outside `users` with the largest total edge weight to them."""
        graph, nodes = self.graph, self.nodes[users]
        shared_nodes = broadcast(nodes)
        node_ranges, _ = self._split_by_degree(nodes)

        def emit_neighbour_weights(node_range: range) -> Iterator[pa.RecordBatch]:
            rows = _read_symmetric_rows(
                graph, shared_nodes.open()[node_range.start : node_range.stop]
            )
            is_outside = ~np.isin(rows.indices, shared_nodes.open())
            neighbours = rows.indices[is_outside].astype(np.int64)
            yield pa.record_batch({"node": neighbours, "weight": rows.data[is_outside]})

        def select_top_nodes(totals: pa.Table) -> pa.Table:
            rounded = totals.set_column(
                1, "weight", totals["weight"].cast(pa.float32(), safe=False)
            )
            return rounded.sort_by([("weight", "descending"), ("node", "ascending")])[:count]

        totals = reduce_by_key(
            node_ranges.flat_map(emit_neighbour_weights), "node", node_ranges.partition_count
        )
        top_per_partition = collect(totals.map(pa.table).map(select_top_nodes))
        totals.release()
        return (
            select_top_nodes(pa.concat_tables(top_per_partition))["node"].to_numpy()
            if top_per_partition
            else nodes[:0]
        )

    def build_laplacian(self, users: IntArray, normalized: bool) -> LaplacianOperator:
        """Return the Laplacian of the subgraph induced by `users`."""
        graph, nodes = self.graph, self.nodes[users]
        shared_nodes = broadcast(nodes)
        node_ranges, edge_count = self._split_by_degree(nodes)

        def build_weight_block(node_range: range) -> WeightBlock:
            rows = _read_symmetric_rows(
                graph, shared_nodes.open()[node_range.start : node_range.stop]
            )
            columns = (
                pc.index_in(rows.indices, pa.array(shared_nodes.open())).fill_null(-1).to_numpy()
            )
            is_in_subgraph = columns >= 0
            offsets = compute_offsets(is_in_subgraph)[rows.indptr]
            return WeightBlock(
                node_range.start,
                CsrMatrix(offsets, columns[is_in_subgraph], rows.data[is_in_subgraph]),
            )

        return LaplacianOperator.from_weight_blocks(
            persist_for_iteration(node_ranges.map(build_weight_block), edge_count),
            len(users),
            normalized,
        )

    def _split_by_degree(self, nodes: IntArray) -> tuple[Blocks[range], int]:
        """Return position ranges of `nodes` with about equal edge counts, and the total count."""
        known_positions = _sort_known_positions(nodes)
        degrees = np.ones(len(nodes), np.int64)
        for adjacency in self.graph.out, self.graph.into:
            degrees[known_positions] += adjacency.read_degrees(nodes[known_positions])
        edge_offsets = compute_offsets(degrees)
        block_count = get_block_count(int(edge_offsets[-1]))
        ends = np.searchsorted(
            edge_offsets, edge_offsets[-1] * np.arange(block_count + 1) // block_count
        )
        return parallelize(map(range, ends[:-1], ends[1:])), int(edge_offsets[-1])


def create_graph_loader(
    settings: TrainingSettings, user_domain: IdDomain | None = None
) -> GraphLoader:
    """Return a function that loads the user graph of `settings` as of a given day.

    Only --follows has dates. With a similarity or a Laplacian, any finite day returns None.
    """
    if settings.follows is None:
        graph = _read_undated_graph(settings, user_domain)
        return lambda day: graph if day == math.inf else None
    id_domains = dict.fromkeys(["src", "dst"], user_domain) if user_domain else None
    follows = read_table(settings.get_input("follows"), _FOLLOW_COLUMNS, id_domains).cache()
    [follows] = unify_id_types([find_and_clear_outlying_times(follows, "follows")], ["src", "dst"])

    @functools.cache
    def load_graph_before(day: float) -> Graph | None:
        # An edge without a time has NaN days, and counts as the oldest.
        """Build the similarity graph of the follows created before `day`; None if it is empty."""
        edges = follows.filter(lambda batch: ~(get_created_days(batch) >= day)).select(
            ["src", "dst"]
        )
        if not edges.count():
            return None
        follow_graph = build_graph(edges, "graph").graph
        get_current_job().get_state(InputReports).pop(
            "graph", None
        )  # This job has no input named graph.
        graph = build_similarity_graph(follow_graph, _NEIGHBOURS_PER_USER)
        if graph is None:
            log.warning("No users of --follows share a followee, so there is no graph term.")
        return graph

    return load_graph_before


def check_graph_has_answerers(
    graph: Graph, answerers: pa.Array, settings: TrainingSettings
) -> None:
    """Raise UserError if none of the ids `answerers` is a node of `graph`."""
    if np.all(graph.ids.lookup_indices(answerers) < 0):
        source = next(
            s for s in (settings.laplacian, settings.similarity, settings.follows) if s is not None
        )
        id_columns = "src and dst" if settings.laplacian is None else "row and col"
        raise UserError(
            f"No user_id of {describe_source(settings.answers)}, such as "
            f"{answerers[0].as_py()!r}, is among the {id_columns} of {describe_source(source)}, "
            f"such as {graph.ids.take([0])[0].as_py()!r}.\n"
            "Use the same ids in both, or leave the graph out."
        )


def _read_undated_graph(settings: TrainingSettings, user_domain: IdDomain | None) -> Graph | None:
    """Return the graph of --laplacian or --similarity, or None if it is absent or empty."""
    if settings.laplacian is not None:
        input_spec = settings.get_input("laplacian")
        table = read_laplacian(input_spec, user_domain, allow_empty=True)
    elif settings.similarity is not None:
        input_spec = settings.get_input("similarity")
        table = read_similarity(input_spec, user_domain, allow_empty=True)
    else:
        return None
    if not len(table.head(1)):
        log.warning(
            "%s has no rows, so the fit has no graph term.", describe_source(input_spec.source)
        )
        return None
    return build_graph(
        table,
        input_spec.name,
        duplicate_reduction="max",
        has_diagonal=input_spec.name == "laplacian",
    ).graph


def _read_symmetric_rows(graph: Graph, nodes: IntArray) -> Sparse:
    """Return the rows of max(W, Wᵀ) for `nodes`. The node index −1 gets an empty row."""
    known_positions = _sort_known_positions(nodes)
    row_indices = np.full(len(nodes), len(known_positions))
    row_indices[known_positions] = np.arange(len(known_positions))
    symmetric_rows = read_symmetric_rows(graph, nodes[known_positions])
    return sparse.vstack([symmetric_rows, Sparse((1, graph.node_count))], format="csr")[row_indices]


def _sort_known_positions(nodes: IntArray) -> IntArray:
    """Return the positions in `nodes` of the values other than −1, in ascending node order."""
    return np.argsort(nodes)[np.sum(nodes < 0) :]
