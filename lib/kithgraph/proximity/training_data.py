"""Choose what `margin` trains on: a dated graph's latest periods, or else random edges."""

import numpy as np

from kithgraph.graphs.edge_ages import EdgeAges
from kithgraph.graphs.edge_selection import select_edges_before
from kithgraph.graphs.graph import Graph
from kithgraph.proximity.graph import open_walk_graph
from kithgraph.proximity.node_table.shards import NodeValues
from kithgraph.proximity.precomputed import IndexedGraph, index_graph
from kithgraph.proximity.scoring.holdout import Holdout, RandomHoldout, TemporalHoldout
from kithgraph.proximity.scoring.user_sample import UserSample

_LATEST_PERIOD_FRACTION = 0.1
_MIN_ACTIVE_USERS = 50
_SUFFICIENT_ACTIVE_USERS = 8_000
_MAX_PERIODS = 4
_MIN_EARLIER_BINS = 2
"""With one, every earlier edge has the same age, and the effect of age cannot be learned."""


def prepare_training(
    graph: Graph, node_values: NodeValues | None = None
) -> tuple[IndexedGraph, Holdout]:
    """Return `graph` with the precomputed inputs that its model will need, and the labels."""
    pool = UserSample.from_ids(graph.ids)
    indexed_graph = index_graph(graph, graph.times is not None, node_values)
    if period_starts := _index_period_starts(indexed_graph, pool):
        latest_start, *earlier_starts = (start.open() for start in period_starts)
        holdout = TemporalHoldout(latest_start, pool, indexed_graph.open(), tuple(earlier_starts))
        return indexed_graph, holdout
    indexed_graph = indexed_graph._replace(recency=None)
    return indexed_graph, RandomHoldout(indexed_graph.open(), pool)


def _index_period_starts(latest: IndexedGraph, pool: UserSample) -> list[IndexedGraph]:
    """Return the graph at the start of each training period, newest first; none if undated.

    Periods are added until they have `_SUFFICIENT_ACTIVE_USERS` users of `pool` who add an edge.
    """
    starts: list[IndexedGraph] = []
    end, total_user_count = latest, 0
    while end.recency and len(starts) < _MAX_PERIODS:
        start = drop_latest_period(end.graph, end.recency.ages)
        if start is None:
            break
        period = TemporalHoldout(open_walk_graph(start), pool, end.open())
        user_count = len(period.find_active_users().users)
        if user_count < _MIN_ACTIVE_USERS:
            break
        end = index_graph(start, uses_times=True, node_values=latest.node_values)
        starts.append(end)
        total_user_count += user_count
        if total_user_count >= _SUFFICIENT_ACTIVE_USERS:
            break
    return starts


def drop_latest_period(graph: Graph, ages: EdgeAges) -> Graph | None:
    """Return `graph`, whose edges have `ages`, before the time nearest to its last tenth of edges.

    The result is None if `graph` has too few distinct times.
    """
    newer_fractions = ages.fractions.cumsum()[:-_MIN_EARLIER_BINS]
    if len(newer_fractions) == 0:
        return None
    last_bin = np.abs(newer_fractions - _LATEST_PERIOD_FRACTION).argmin()
    return select_edges_before(graph, int(ages.min_times[last_bin]))
