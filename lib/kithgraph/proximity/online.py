"""QUINT from Python, one query at a time, with no Spark session."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from kithgraph.arrays.ragged import RaggedArray
from kithgraph.arrays.types import Int32Array
from kithgraph.errors import UserError
from kithgraph.graph_algorithms.graph_frames import build_graph_frame
from kithgraph.graphs.ids import ShardedIds
from kithgraph.graphs.job import build_node_table
from kithgraph.proximity.engine import QueryStatus
from kithgraph.proximity.graph import NO_NODES, SparseVector
from kithgraph.proximity.scoring.calibration import Calibration
from kithgraph.proximity.settings import QuerySettings, check_edits_supported
from kithgraph.proximity.snapshot import Snapshot
from kithgraph.runtime.jars import require_graphframes
from kithgraph.storage.reloading import Reloader
from kithgraph.tables.python_ids import convert_ids

if TYPE_CHECKING:
    from graphframes import GraphFrame

Id = int | str


class Closest(NamedTuple):
    """One query's result, with the values that `quint` would write."""

    nodes: list[Id]
    """The ranked node ids, by descending score."""
    scores: list[float]
    status: QueryStatus
    error_bound: float
    preferences_met: float | None
    f: dict[Id, float]
    g: dict[Id, float]
    """With `edits=True`: the transition probability from j to i changed by f[i]·g[j]."""
    via: list[list[Id]]
    """For each node, up to three of the source's followees who follow it."""
    via_count: list[int]
    depth: int | None


class Proximity:
    """A graph, mapped and calibrated once. It takes `quint`'s settings, and threads may share it.

    Example:
        Proximity("out/graph", top_k=5).query(42, positives=[7], negatives=[9]).nodes
    """

    def __init__(self, graph: Any, **settings: Any) -> None:
        self._settings = QuerySettings.from_options({"graph": graph, **settings})
        self._reloader = Reloader(self._settings, functools.partial(Snapshot, self._settings))

    @property
    def calibration(self) -> Calibration:
        """The walk parameters in use."""
        return self._reloader.current.calibration

    def reload(self) -> bool:
        """Load the current version of the graph, the model and the tables, while queries continue.

        Return False, and load nothing, if every input is a path whose files are unchanged. After an
        error, queries still use the previous version.
        """
        return self._reloader.reload()

    def query(
        self,
        source: Id,
        positives: Iterable[Id] = (),
        negatives: Iterable[Id] = (),
        *,
        top_k: int | None = None,
        exclude: Iterable[Id] = (),
        candidates: Iterable[Id] | None = None,
        edits: bool = False,
    ) -> Closest:
        """Rank the nodes closest to `source`, using its liked and disliked nodes.

        `top_k` replaces the setting of that name, and `exclude` and `candidates` add to the tables
        of those names, for this query alone.
        """
        snapshot = self._reloader.current
        mapped = snapshot.mapped_graph
        if edits:
            check_edits_supported(self._settings, mapped.bipartite)
        if top_k is not None:
            top_k = QuerySettings.from_options({"graph": "", "top_k": top_k}).top_k
        source_id = _convert_source(snapshot, source)
        sources = mapped.ids.lookup_indices(source_id)
        liked = _find_nodes(snapshot, positives, "positives")
        disliked = _find_nodes(snapshot, negatives, "negatives")
        excluded = _collect_filter_nodes(snapshot, "exclude", source_id, exclude)
        query_candidates = None
        if candidates is not None or "candidates" in snapshot.rules_by_source:
            query_candidates = _collect_filter_nodes(
                snapshot, "candidates", source_id, () if candidates is None else candidates
            )
        with snapshot.acquire_workspace() as (engine, via_finder):
            answer = engine.run_query(
                int(sources[0]), liked, disliked, excluded, query_candidates, top_k=top_k
            )
            via, via_counts = via_finder.find(
                sources,
                RaggedArray.from_rows([excluded]),
                RaggedArray.from_rows([answer.top.nodes]),
            )
        via_ids = mapped.target_ids.take(via.values).to_pylist()
        via_offsets = via.offsets.tolist()
        scores_by_id = _to_dict_by_id(mapped.target_ids, answer.top)
        return Closest(
            nodes=list(scores_by_id),
            scores=list(scores_by_id.values()),
            status=answer.status,
            error_bound=answer.error_bound,
            preferences_met=answer.preferences_met,
            f=_to_dict_by_id(mapped.target_ids, answer.edit.f) if edits else {},
            g=_to_dict_by_id(mapped.ids, answer.edit.g) if edits else {},
            via=[via_ids[start:end] for start, end in itertools.pairwise(via_offsets)],
            via_count=via_counts.tolist(),
            depth=answer.depth,
        )

    def learned_network(
        self, source: Id, positives: Iterable[Id] = (), negatives: Iterable[Id] = ()
    ) -> GraphFrame:
        """Return the graph as edited by this query's feedback, as a GraphFrame. Requires Spark."""
        from kithgraph.proximity.edited_graph import (
            build_edited_edge_table,
        )  # SciPy is slow to import.

        snapshot = self._reloader.current
        if snapshot.graph.bipartite:
            raise UserError("A GraphFrame has one id space, so it cannot hold a bipartite graph.")
        if "graph" in self._reloader.find_changed_inputs():
            raise UserError("`graph` has changed, and Spark's tasks read its files. Call `reload`.")
        [source_node] = snapshot.mapped_graph.ids.lookup_indices(_convert_source(snapshot, source))
        liked = _find_nodes(snapshot, positives, "positives")
        disliked = _find_nodes(snapshot, negatives, "negatives")
        with snapshot.acquire_workspace() as workspace:
            answer = workspace.engine.run_query(int(source_node), liked, disliked)
        if answer.preferences_met is None or answer.status == "new_source":
            raise UserError(f"Source {source!r} has no edited graph: status {answer.status}.")
        require_graphframes()
        snapshot.resources.retain_until_exit()  # The DataFrames are lazy.
        return build_graph_frame(
            build_edited_edge_table(snapshot.graph, answer.edit).to_dataframe(),
            build_node_table(snapshot.graph).to_dataframe(),
        )


def _collect_filter_nodes(
    snapshot: Snapshot, filter_name: str, source_id: pa.Array, node_ids: Iterable[Id]
) -> Int32Array:
    """Return the known `node_ids` as nodes, plus table `filter_name`'s for `source_id`."""
    nodes = _find_nodes(snapshot, node_ids, filter_name)
    table_nodes = NO_NODES
    if nodes_by_source := snapshot.rules_by_source.get(filter_name):
        table_nodes = nodes_by_source.get(source_id.cast(pa.string())[0].as_py(), NO_NODES)
    return np.union1d(nodes[nodes >= 0], table_nodes)


def _convert_source(snapshot: Snapshot, source: Id) -> pa.Array:
    """Return `source` as an array of one id."""
    source_id = _to_id_array(source, snapshot.mapped_graph.ids.type, "source")
    if len(source_id) != 1:
        raise UserError(f"`source` must be one id, not {len(source_id)}.")
    return source_id


def _find_nodes(snapshot: Snapshot, values: Iterable[Id], parameter: str) -> Int32Array:
    """Return the node of each of `values`, the argument `parameter`; negative if unknown."""
    target_ids = snapshot.mapped_graph.target_ids
    id_array = _to_id_array(values, target_ids.type, parameter)
    nodes = target_ids.lookup_indices(id_array) if len(id_array) else NO_NODES
    if parameter == "exclude" and (nodes < 0).any():
        unknown_ids = id_array.filter(nodes < 0).cast(pa.string())
        snapshot.mismatch_index.check_unknown_ids(unknown_ids, parameter)
    return nodes


def _to_id_array(values: Any, id_type: pa.DataType, parameter: str) -> pa.Array:
    """Return `convert_ids`, except that Python integers are not formatted and parsed again."""
    ids = values if isinstance(values, list | tuple) else [values]
    if pa.types.is_integer(id_type) and all(type(x) is int and abs(x) < 2**63 for x in ids):
        return pa.array(ids, id_type)
    return convert_ids(values, id_type, parameter)


def _to_dict_by_id(ids: ShardedIds, vector: SparseVector) -> dict[Id, float]:
    """Return `vector` as a dict from node id to value, in the same order."""
    return dict(zip(ids.take(vector.nodes).to_pylist(), vector.values.tolist(), strict=True))
