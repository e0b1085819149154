"""Run a batch of queries. At depth 1, those without feedback share one compiled loop.

That loop returns what `QueryEngine.run_query` would, without building an edit or starting a walk:
after one step, a node's score is its predicted probability times a constant.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kithgraph.arrays.bitmap import has_member
from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.ragged import RaggedArray, compute_offsets
from kithgraph.arrays.top_k import clear_heap, create_heap, push_entry, sort_heap
from kithgraph.arrays.types import BoolArray, Float64Array, Int32Array, Int64Array
from kithgraph.graphs.adjacency import get_degree, get_neighbours
from kithgraph.kernels import kernel
from kithgraph.proximity.accumulator import AccumulatorSlots
from kithgraph.proximity.candidates.row_sampling import compute_edge_strengths
from kithgraph.proximity.candidates.search_inputs import SourceProfile, compute_max_slots
from kithgraph.proximity.engine import QueryAnswer, QueryEngine, QueryStatus
from kithgraph.proximity.features.link_features import compute_candidate_features
from kithgraph.proximity.graph import RankOneEdit, SparseVector, WalkGraph
from kithgraph.proximity.scoring.link_prediction import LinkPredictor
from kithgraph.proximity.scoring.walk_ranking import ROUNDING_ERROR, round_scores
from kithgraph.ranking.filters.masks import ItemMasks, is_excluded
from kithgraph.ranking.mlp import predict_probabilities


class QueryBatch(NamedTuple):
    """Unvalidated queries, by node index. A node that is not in the graph is negative."""

    sources: Int32Array
    error_statuses: Sequence[QueryStatus | None]
    """For each query, the status that marks its input rows as invalid, or None."""
    positives: RaggedArray
    negatives: RaggedArray
    excluded: RaggedArray
    candidates: RaggedArray | None
    """None if the job has no per-query candidates."""


class AnswerBatch(NamedTuple):
    """The results of some queries, in columnar form."""

    rankings: CsrMatrix
    """Each query's nodes and scores, best first."""
    diagnostics: dict[str, NDArray[Any]]
    """One column for each name in `DIAGNOSTIC_TYPES`. NaN stands for None."""
    edits: Sequence[RankOneEdit] = ()


DIAGNOSTIC_TYPES = {
    "status": object,
    "error_bound": np.float64,
    "preferences_met": np.float64,
    "edges_read": np.int64,
    "depth": np.float64,
}


class RankingLengths(NamedTuple):
    """How many nodes each query of a batch ranks."""

    top_ks: Int64Array
    """A query with 0 is skipped."""
    reserve_counts: Int64Array
    """How many further nodes to rank, if the walk reaches them anyway."""
    link_counts: Int64Array
    """The minimum number of links to predict. Each distinct value costs one kernel call."""


def run_query_batch(
    engine: QueryEngine, batch: QueryBatch, with_edits: bool, lengths: RankingLengths
) -> AnswerBatch:
    """Return the results of `batch`, with a row for each query."""
    is_one_step = _flag_one_step_queries(engine, batch) & (not with_edits)
    groups = []
    for link_count in np.unique(lengths.link_counts).tolist():
        group_engine = engine.widen_search(link_count)
        is_remaining = (lengths.link_counts == link_count) & (lengths.top_ks > 0)
        if len(indices := np.flatnonzero(is_one_step & is_remaining)):
            indices, answers = _run_one_step_queries(group_engine, batch, indices, lengths)
            is_remaining[indices] = False
            groups.append((indices, answers))
        if len(indices := np.flatnonzero(is_remaining)):
            answers = _run_queries_individually(group_engine, batch, indices, with_edits, lengths)
            groups.append((indices, answers))
    return _merge_groups(groups, len(batch.sources))


def _flag_one_step_queries(engine: QueryEngine, batch: QueryBatch) -> BoolArray:
    """Return whether the compiled loop applies to each query of `batch`."""
    calibration, predictors = engine.method
    is_supported = predictors is not None and calibration.depth == 1
    if not is_supported or engine.settings.keep_neighbours or batch.candidates is not None:
        return np.zeros(len(batch.sources), bool)
    is_valid = np.array([error_status is None for error_status in batch.error_statuses])
    label_counts = batch.positives.row_lengths + batch.negatives.row_lengths
    return np.asarray(is_valid & (batch.sources >= 0) & (label_counts == 0))


def _merge_groups(groups: list[tuple[Int64Array, AnswerBatch]], query_count: int) -> AnswerBatch:
    """Return a row for each query, from pairs of query indices and their answers."""
    diagnostics = {name: np.zeros(query_count, dtype) for name, dtype in DIAGNOSTIC_TYPES.items()}
    matrices, rows = [CsrMatrix.create_empty(1)], np.zeros(query_count, np.int64)
    row_count = 1  # Row 0 is the empty ranking of the skipped queries.
    for indices, answers in groups:
        for name, values in answers.diagnostics.items():
            diagnostics[name][indices] = values
        matrices.append(answers.rankings)
        rows[indices] = row_count + np.arange(len(indices))
        row_count += len(indices)
    edits = [edit for _, answers in groups for edit in answers.edits]
    edits = [edits[row - 1] for row in rows.tolist()] if edits else []
    return AnswerBatch(CsrMatrix.concatenate_rows(matrices).take_rows(rows), diagnostics, edits)


def _run_queries_individually(
    engine: QueryEngine,
    batch: QueryBatch,
    query_indices: Int64Array,
    with_edits: bool,
    lengths: RankingLengths,
) -> AnswerBatch:
    """Run the queries of `batch` at `query_indices` through `engine`, one at a time."""

    def run_query(i: int) -> QueryAnswer:
        if error_status := batch.error_statuses[i]:
            return QueryAnswer(error_status)
        answer = engine.run_query(
            int(batch.sources[i]),
            batch.positives.get_row(i),
            batch.negatives.get_row(i),
            batch.excluded.get_row(i),
            None if batch.candidates is None else batch.candidates.get_row(i),
            int(lengths.top_ks[i]),
            int(lengths.reserve_counts[i]),
        )
        return answer if with_edits else QueryAnswer(*answer[:-1])

    answers = [run_query(i) for i in query_indices.tolist()]
    nodes = RaggedArray.from_rows([answer.top.nodes for answer in answers])
    return AnswerBatch(
        CsrMatrix(*nodes, np.concatenate([answer.top.values for answer in answers])),
        {
            name: np.array([getattr(answer, name) for answer in answers], dtype)
            for name, dtype in DIAGNOSTIC_TYPES.items()
        },
        [answer.edit for answer in answers] if with_edits else (),
    )


def _run_one_step_queries(
    engine: QueryEngine,
    batch: QueryBatch,
    query_indices: Int64Array,
    lengths: RankingLengths,
) -> tuple[Int64Array, AnswerBatch]:
    """Rank the feedback-free queries at `query_indices` by link prediction in one kernel call.

    Return the indices of the answered queries too. A query whose ranking a filter shortened is
    omitted, because it needs a deeper walk.
    """
    graph, (calibration, predictors) = engine.graph, engine.method
    assert predictors is not None
    # Sources that follow the same hub read many of the same rows, which then stay in the cache.
    hubs = _find_most_followed_followees(graph, batch.sources[query_indices])
    query_indices = query_indices[np.argsort(hubs, kind="stable")]
    predictor, top_ks = predictors.without_likes, lengths.top_ks[query_indices]
    max_counts = top_ks + lengths.reserve_counts[query_indices]
    degrees = graph.get_out_degrees(batch.sources[query_indices])
    engine.accumulator.clear()
    known_count = int(graph.count_known_targets(batch.sources[query_indices]).max())
    engine.accumulator.reserve(compute_max_slots(graph, predictor.budget, known_count))
    nodes, probabilities, ranked_counts, candidate_counts = _predict_top_k(
        graph,
        engine.accumulator.slots,
        predictor,
        engine.masks,
        batch.excluded,
        batch.sources,
        query_indices,
        int(max_counts.max()),
    )
    ranked_counts = np.minimum(ranked_counts, max_counts)
    is_complete = ranked_counts >= np.minimum(candidate_counts, top_ks)
    is_ranked = (np.arange(nodes.shape[1]) < ranked_counts[:, None]) & is_complete[:, None]
    c = 1 - calibration.restart_probability
    complete_count = int(is_complete.sum())
    scales = c / (1 + c) * np.where(degrees > 0, calibration.lookalike_share, 1)
    scores = round_scores((probabilities * scales[:, None])[is_ranked])
    return query_indices[is_complete], AnswerBatch(
        CsrMatrix(compute_offsets(ranked_counts[is_complete]), nodes[is_ranked], scores),
        {
            "status": np.full(complete_count, "ok", object),
            "error_bound": (c**2 * (degrees + candidate_counts > 0) + ROUNDING_ERROR)[is_complete],
            "preferences_met": np.ones(complete_count),
            "edges_read": (degrees + (degrees + candidate_counts) * (candidate_counts > 0))[
                is_complete
            ],
            "depth": np.ones(complete_count, np.int32),
        },
    )


@kernel
def _find_most_followed_followees(graph: WalkGraph, sources: Int32Array) -> Int32Array:
    """Return the followee of highest in-degree of each of `sources`, or the source if none."""
    hubs = np.empty(len(sources), np.int32)
    for i, source in enumerate(sources):
        hubs[i], max_degree = source, 0
        for followee in get_neighbours(graph.out, source):
            if get_degree(graph.into, followee) > max_degree:
                hubs[i], max_degree = followee, get_degree(graph.into, followee)
    return hubs


@kernel
def _predict_top_k(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    predictor: LinkPredictor,
    masks: ItemMasks,
    excluded: RaggedArray,
    sources: Int32Array,
    query_indices: Int64Array,
    top_k: int,
) -> tuple[Int32Array, Float64Array, Int64Array, Int64Array]:
    """Predict the `top_k` allowed nodes for the source of each query in `query_indices`.

    Returns, with a row per query: the nodes, their probabilities, the number of ranked nodes, and
    the number of candidates before filtering.
    """
    nodes, probabilities = (
        np.empty((len(query_indices), top_k), np.int32),
        np.empty((len(query_indices), top_k)),
    )
    ranked_counts, candidate_counts = (
        np.empty(len(query_indices), np.int64),
        np.empty(len(query_indices), np.int64),
    )
    heap = create_heap(top_k)
    for row, query_index in enumerate(query_indices):
        source = sources[query_index] + 0  # Widen to int64, to share Python's specializations.
        followees = SparseVector(
            get_neighbours(graph.out, source).copy(), compute_edge_strengths(graph.out, source)
        )
        followers = get_neighbours(graph.into, source).copy()
        profile = SourceProfile(source, followees, followers, 0.5, followers[:0])
        candidates, features = compute_candidate_features(graph, slots, profile, predictor.budget)
        query_exclusions = excluded.values[
            excluded.offsets[query_index] : excluded.offsets[query_index + 1]
        ]
        clear_heap(heap, 0.0)
        for i, probability in enumerate(predict_probabilities(predictor.model, features)):
            node = candidates[i]
            can_enter_heap = probability >= heap.scores[0] and has_member(masks.candidates, node)
            if can_enter_heap and not is_excluded(masks.excluded, query_exclusions, node):
                push_entry(heap, node, probability)
        ranked_counts[row], candidate_counts[row] = sort_heap(heap), len(candidates)
        for rank in range(top_k):
            nodes[row, rank], probabilities[row, rank] = heap.ids[rank], heap.scores[rank]
    return nodes, probabilities, ranked_counts, candidate_counts
