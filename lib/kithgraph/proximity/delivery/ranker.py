"""Rank a batch of queries under the rules that need no other task: `--sent` and the fallback."""

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.bitmap import add_members, create_bitmap
from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.pair_keys import merge_rows
from kithgraph.arrays.ragged import RaggedArray
from kithgraph.arrays.types import Int32Array, Int64Array
from kithgraph.graphs.hashing import hash_ids
from kithgraph.proximity.batch import AnswerBatch, QueryBatch, RankingLengths, run_query_batch
from kithgraph.proximity.delivery.popular_fallback import PopularNodes
from kithgraph.proximity.engine import QueryEngine
from kithgraph.proximity.precomputed import IndexedGraph, compute_recency
from kithgraph.proximity.prepared import PreparedRanker
from kithgraph.proximity.queries import QueryInputBatch
from kithgraph.proximity.settings import QuintSettings

_MAX_EXTRA_NODES = 1_000
"""The bound on the nodes that a query ranks, or links that it predicts, because of its history."""
_LINK_COUNT_STEP = 32
_CAPPED_LINKS_PER_SLOT = 3
_REFILL_WORK_LIMIT = 200_000
"""If nearly all nodes are full, an unlimited walk would search the whole graph for the others."""
_INVALID_STATUSES = {"conflicting_sources", "unreadable_label", "too_many_labels"}


class RankedBatch(NamedTuple):
    """A batch of queries, and their results with a row for each query."""

    inputs: QueryInputBatch
    answers: AnswerBatch


class DeliveryPlan(NamedTuple):
    """What a task needs to create a `DeliveryRanker`. Small enough for its closure."""

    ranker: PreparedRanker
    with_edits: bool
    max_exposure: int | None
    popularity_graph: IndexedGraph | None
    """With `--popular-fallback`, the graph, with its recency if it is dated."""

    @staticmethod
    def create(ranker: PreparedRanker, settings: QuintSettings) -> "DeliveryPlan":
        """Return the plan. The fallback needs a dated graph's recency even if `ranker` does not."""
        indexed_graph, has_fallback = ranker.indexed_graph, settings.popular_fallback
        if has_fallback and ranker.graph.times is not None and indexed_graph.recency is None:
            indexed_graph = indexed_graph._replace(recency=compute_recency(ranker.graph))
        popularity_graph = indexed_graph if has_fallback else None
        return DeliveryPlan(ranker, settings.edits, settings.max_exposure, popularity_graph)


class DeliveryRanker:
    """Ranks the batches of one task. To refill capped lists, it omits the nodes `full_nodes`."""

    def __init__(self, plan: DeliveryPlan, full_nodes: Int32Array | None = None) -> None:
        engine = plan.ranker.create_engine()
        self._engine = engine if full_nodes is None else _create_refill_engine(engine, full_nodes)
        self._with_edits = plan.with_edits and full_nodes is None
        links_per_slot = _CAPPED_LINKS_PER_SLOT if plan.max_exposure else 1
        self._unblocked_link_count = links_per_slot * engine.settings.top_k
        self._popular_nodes = None
        if plan.popularity_graph:
            self._popular_nodes = PopularNodes(plan.popularity_graph.open(), self._engine.masks)

    def rank(
        self,
        inputs: QueryInputBatch,
        slot_counts: Int64Array,
        reserve_count: int = 0,
        fallback_stride: int = 1,
    ) -> AnswerBatch:
        """Return each query's best `slot_counts` nodes, in order of their demoted scores.

        Up to `reserve_count` more follow, of those that the query's walk has reached anyway.
        """
        batch, history = inputs.queries, inputs.history
        reserve_counts = np.full(len(slot_counts), reserve_count)
        link_counts = np.zeros_like(slot_counts)
        if history:
            batch = batch._replace(excluded=merge_rows(batch.excluded, history.blocked))
            reserve_counts += np.minimum(history.count_demoted(), _MAX_EXTRA_NODES)
            link_counts = self._count_required_links(history.blocked.row_lengths)
        lengths = RankingLengths(slot_counts, reserve_counts, link_counts)
        answers = run_query_batch(self._engine, batch, self._with_edits, lengths)
        if self._popular_nodes:
            counts = (slot_counts + reserve_counts) * (slot_counts > 0)
            answers = self._add_fallback(answers, inputs, batch, counts, fallback_stride)
        if history and history.has_demotions:
            length = self._engine.settings.top_k + reserve_count
            answers = answers._replace(rankings=sort_rankings(answers.rankings, inputs, length))
        return answers

    def _count_required_links(self, blocked_counts: Int64Array) -> Int64Array:
        """Return how many links each query must predict for its list to outlast the cooldown.

        A list that runs out of them is extended by a walk, which costs about 40 times as much.
        """
        counts = blocked_counts + self._unblocked_link_count
        rounded_counts = -(-counts // _LINK_COUNT_STEP) * _LINK_COUNT_STEP
        return np.where(blocked_counts > 0, np.minimum(rounded_counts, _MAX_EXTRA_NODES), 0)

    def _add_fallback(
        self,
        answers: AnswerBatch,
        inputs: QueryInputBatch,
        batch: QueryBatch,
        counts: Int64Array,
        stride: int,
    ) -> AnswerBatch:
        """Give `counts` popular nodes to each empty ranking whose source follows no node."""
        assert self._popular_nodes is not None
        diagnostics, hashes = answers.diagnostics, hash_ids(inputs.query_ids).tolist()
        rows = [np.empty(0, np.int32)] * len(counts)
        for i in np.flatnonzero((answers.rankings.row_lengths == 0) & (counts > 0)).tolist():
            followees = self._engine.graph.get_followees(int(batch.sources[i]))
            if len(followees) == 0 and diagnostics["status"][i] not in _INVALID_STATUSES:
                rows[i] = self._popular_nodes.rank(batch, i, int(counts[i]), stride, hashes[i])
                if len(rows[i]):
                    diagnostics["status"][i], diagnostics["preferences_met"][i] = "popular", 1.0
        nodes = RaggedArray.from_rows(rows)
        rankings, _ = answers.rankings.append_entries(
            CsrMatrix(*nodes, np.zeros(len(nodes.values)))
        )
        return answers._replace(rankings=rankings)


def compute_priorities(rankings: CsrMatrix, inputs: QueryInputBatch) -> CsrMatrix:
    """Return `rankings`, which has a row for each query of `inputs`, with demoted scores."""
    history = inputs.history
    return rankings._replace(values=history.compute_priorities(rankings)) if history else rankings


def sort_rankings(rankings: CsrMatrix, inputs: QueryInputBatch, max_length: int) -> CsrMatrix:
    """Return each row's `max_length` best entries by demoted score. Ties keep their order."""
    priorities = compute_priorities(rankings, inputs)
    entries = np.arange(len(rankings.indices), dtype=np.int32)
    offsets, entries, _ = priorities._replace(indices=entries).select_top_k(max_length)
    return CsrMatrix(offsets, rankings.indices[entries], rankings.values[entries])


def _create_refill_engine(engine: QueryEngine, full_nodes: Int32Array) -> QueryEngine:
    """Return an engine that also excludes `full_nodes`, and by default has a low work limit."""
    settings, excluded = engine.settings, engine.masks.excluded
    excluded = excluded.copy() if len(excluded) else create_bitmap(engine.graph.node_count)
    add_members(excluded, full_nodes)
    if settings.tolerance is None and settings.work_limit is None:
        settings = settings.model_copy(update={"work_limit": _REFILL_WORK_LIMIT})
    masks = engine.masks._replace(excluded=excluded)
    return QueryEngine(engine.graph, settings, engine.method, masks)
