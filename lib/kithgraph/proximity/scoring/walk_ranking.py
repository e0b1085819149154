"""Rank nodes by a forward push, with an adaptive stopping rule.

A fixed threshold is wasteful for most sources and far too coarse for hubs. So the push is resumed
with a growing edge budget, until the threshold is small relative to the k-th score and the top k
are stable.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import Float64Array, Int32Array
from kithgraph.proximity.graph import NO_NODES, SparseVector
from kithgraph.proximity.scoring.push import MIN_THRESHOLD, ForwardPush
from kithgraph.ranking.filters.masks import ItemMasks

_INITIAL_EDGE_BUDGET = 25_000
"""Every walk reads this many edges unless it converges first, so tiny graphs are solved exactly."""
_MAX_THRESHOLD_RATIO = 0.01
_MAX_DRIFT = 0.0125
_MIN_RETAINED_FRACTION = 0.97
_NEAR_TIE_EDGE_BUDGET = 1_000_000
_MAX_TAIL_RATIO = 0.999
"""An appended node scores at most this times the last node that the first step ranked."""
ROUNDING_ERROR = 1e-12

_VisitFunction = Callable[[], tuple[Float64Array, float]]


class RankingOptions(NamedTuple):
    """One query's node filters and walk limits."""

    top_k: int
    unranked_nodes: Int32Array
    candidates: Int32Array | None
    """Per-query candidates. If set, only these and the candidates in `masks` are ranked."""
    masks: ItemMasks
    known_nodes: Int32Array
    """The part of `unranked_nodes` that is due to neither labels nor filters."""
    has_labels: bool
    depth: int | None
    tolerance: float | None
    work_limit: int
    reserve_count: int = 0
    """How many further nodes to return, of those that the walk reaches while finding the top k."""


class WalkRanking(NamedTuple):
    """A walk's most visited nodes, with scores that are fractions of its total visits."""

    top: SparseVector
    has_converged: bool
    """False if the work limit was reached before the requested accuracy."""
    error_bound: float
    depth: int | None = None


def rank_by_walk(walk: ForwardPush, options: RankingOptions) -> WalkRanking:
    """Return the top nodes of `walk`: after one step if `options.depth` is 1, else converged.

    A one-step ranking that labels or filters leave short is extended by the unlimited walk.
    """
    if options.depth != 1:
        return _rank_by_unlimited_walk(walk, options)
    top = _select_top_nodes(walk, options, walk.get_accumulated_visits)
    first_step = WalkRanking(top, True, walk.compute_error_bound() + ROUNDING_ERROR, depth=1)
    if len(top.nodes) >= options.top_k:
        return first_step
    if options.has_labels or len(top.nodes) < _count_unfiltered(walk, options):
        return _extend_ranking(first_step, walk, options)
    return first_step


def _count_unfiltered(walk: ForwardPush, options: RankingOptions) -> int:
    """Return how many of the nodes reached so far could be ranked if there were no filter."""
    visits, _ = walk.get_accumulated_visits()
    visits[walk.accumulator.find_slots(options.known_nodes)] = 0.0
    return int(np.count_nonzero(visits[walk.nodes >= walk.graph.first_target]))


def _extend_ranking(
    first_step: WalkRanking, walk: ForwardPush, options: RankingOptions
) -> WalkRanking:
    """Append the unlimited walk's best other nodes. Those of `first_step` keep their scores."""
    head = first_step.top
    tail_options = options._replace(
        top_k=options.top_k - len(head.nodes),
        unranked_nodes=np.append(options.unranked_nodes, head.nodes),
    )
    tail, has_converged, error_bound, _ = _rank_by_unlimited_walk(walk, tail_options)
    if len(tail.nodes) == 0:
        return first_step
    if len(head.nodes):
        error_bound = first_step.error_bound
        tail = tail.scale(min(1.0, _MAX_TAIL_RATIO * head.values[-1] / tail.values[0]))
    top = SparseVector(np.append(head.nodes, tail.nodes), np.append(head.values, tail.values))
    return WalkRanking(top, has_converged, error_bound)


def _rank_by_unlimited_walk(walk: ForwardPush, options: RankingOptions) -> WalkRanking:
    """Push `walk` to `options.tolerance`, or else until stable, and return its top nodes."""
    max_edges = walk.edges_read + options.work_limit
    if options.tolerance is None:
        has_converged = _push_until_stable(walk, options, max_edges)
    else:
        has_converged = walk.advance(
            max_edges + 1, max_edges, max(options.tolerance, MIN_THRESHOLD)
        )
    return WalkRanking(
        _select_top_nodes(walk, options, walk.estimate_visits),
        has_converged,
        walk.compute_error_bound() + ROUNDING_ERROR,
    )


def round_scores(scores: Float64Array) -> Float64Array:
    """Round `scores` to 40 significant bits, so that summation order does not break ties."""
    split = scores * (2.0**13 + 1)
    return split - (split - scores)


class _RankingSnapshot(NamedTuple):
    """The scores by slot at one point in a walk, and the top k slots."""

    scores: Float64Array
    top: SparseVector
    total_visits: float


def _push_until_stable(walk: ForwardPush, options: RankingOptions, max_edges: int) -> bool:
    """Advance `walk` until its top k are stable. Return False if `max_edges` is reached first."""
    previous = None
    target_edges = walk.edges_read + _INITIAL_EDGE_BUDGET
    while walk.advance(target_edges, max_edges):
        if walk.threshold <= MIN_THRESHOLD:
            return True
        scores, total_visits = _compute_slot_scores(walk, options, walk.estimate_visits)
        by_slot = SparseVector(np.arange(len(scores), dtype=np.int32), scores)
        current = _RankingSnapshot(scores, by_slot.select_top_k(options.top_k), total_visits)
        if (
            previous
            and _is_threshold_small(walk, current, options.top_k)
            and _is_stable(previous, current, walk.edges_read)
        ):
            return True
        previous = current
        target_edges = walk.edges_read * 3 // 2
    return False


def _is_threshold_small(walk: ForwardPush, current: _RankingSnapshot, top_k: int) -> bool:
    """Return whether the push threshold is too small for an unpushed hub to hide a top-k node."""
    scores = current.top.values
    if len(scores) < top_k and walk.has_frontier():
        return False
    return bool(
        walk.threshold <= _MAX_THRESHOLD_RATIO * scores.min(initial=1.0) * current.total_visits
    )


def _is_stable(previous: _RankingSnapshot, current: _RankingSnapshot, edges_read: int) -> bool:
    """Return whether the top k kept their score ratios since `previous`, and their membership.

    Membership is not required once `edges_read` reaches `_NEAR_TIE_EDGE_BUDGET`.
    """
    slots, scores = current.top
    if len(slots) == 0:
        return True
    previous_scores = np.where(
        slots < len(previous.scores), previous.scores.take(slots, mode="clip"), 0
    )
    drift = np.abs(previous_scores / scores - np.median(previous_scores / scores)).mean()
    retained_fraction = np.mean(previous_scores >= previous.top.values.min(initial=1.0))
    return bool(
        drift <= _MAX_DRIFT
        and (retained_fraction >= _MIN_RETAINED_FRACTION or edges_read >= _NEAR_TIE_EDGE_BUDGET)
    )


def _select_top_nodes(
    walk: ForwardPush, options: RankingOptions, get_visits: _VisitFunction
) -> SparseVector:
    """Return the top k rankable nodes of `walk` by rounded score, and then the reserve."""
    scores, _ = _compute_slot_scores(walk, options, get_visits)
    count = options.top_k + options.reserve_count
    return SparseVector(walk.nodes, round_scores(scores)).select_top_k(count)


def _compute_slot_scores(
    walk: ForwardPush, options: RankingOptions, get_visits: _VisitFunction
) -> tuple[Float64Array, float]:
    """Return each slot's normalized visits (0 if it is not rankable), and the total visits."""
    masks = options.masks
    has_candidates = options.candidates is not None
    unranked_slots = walk.accumulator.find_slots(options.unranked_nodes)
    candidate_slots = walk.accumulator.find_slots(
        NO_NODES if options.candidates is None else options.candidates
    )
    visits, total_visits = get_visits()
    visits[unranked_slots] = 0.0
    if has_candidates or masks.has_rules or walk.graph.first_target:
        is_ranked = masks.flag_eligible(walk.nodes, walk.graph.target_range)
        is_ranked &= not has_candidates or len(masks.candidates) > 0
        is_ranked[candidate_slots] = True
        visits *= is_ranked
    visits /= total_visits
    return visits, total_visits
