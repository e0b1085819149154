"""Proximity scores of the nodes near a source, by accumulator slot.

Score 0 counts two-step paths. Each round of user-based collaborative filtering adds two scores: a
user's overlap with the source, and the votes of the most similar users for their followees.
"""

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.approximate_top_k import MIN_MAX_SCORE, find_approximate_top_k
from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.sampling import sample_evenly
from kithgraph.arrays.sorted_search import contains_sorted
from kithgraph.arrays.types import Float32Array, Float64Array, Int32Array
from kithgraph.graphs.adjacency import get_degree
from kithgraph.kernels import kernel
from kithgraph.proximity.accumulator import AccumulatorSlots, assign_slot
from kithgraph.proximity.candidates.item_neighbours import (
    ITEM_SCORE_COUNT,
    MAX_VOTING_ITEMS,
    add_item_neighbours,
)
from kithgraph.proximity.candidates.row_sampling import add_rows, recompute_row_sums, sample_rows
from kithgraph.proximity.candidates.search_inputs import (
    SearchBudget,
    SourceProfile,
    count_scores,
    find_edge_ages,
)
from kithgraph.proximity.graph import SparseVector, WalkGraph
from kithgraph.proximity.recency import LONG_DECAY

# NumPy integers, since numba compiles a callee again for each literal argument.
PATHS, FIRST_OVERLAP, FIRST_VOTES = np.int64(0), np.int64(1), np.int64(2)
_FOLLOWERS_FOLLOWEES, _VOTERS_FOLLOWERS = np.int64(7), np.int64(8)
"""Two more scores of a thorough search, after its three rounds."""
_INCOMING_SCORES = (1, 3, 5, _VOTERS_FOLLOWERS)
"""The indices of the scores that sum rows of followers. The others sum rows of followees."""

_MIN_DECAY = 0.2
"""Added to each edge's decay, so that old edges still find candidates."""


class SlotLayout(NamedTuple):
    """The first slot of each group of nodes, after the source and its unwalked targets."""

    first_followee: int
    first_follower: int
    """The first follower that is not a followee. Every slot from here on is a possible
    candidate."""
    first_other: int


class _PassOutputs(NamedTuple):
    """The output of the passes over edges, with an entry for each score."""

    scores: Float32Array
    sampled_rows: list[SparseVector]


@kernel
def compute_proximity_scores(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    profile: SourceProfile,
    layout: SlotLayout,
    budget: SearchBudget,
) -> tuple[Float32Array, list[SparseVector]]:
    """Compute the proximity scores of the nodes near the source of `profile`, within `budget`.

    Returns a (score, slot) matrix, and for each score the weighted rows that it sums, which are
    empty if the score is exact.
    """
    followees = profile.followees.nodes
    strengths = _compute_decayed_strengths(graph, profile)
    scores = slots.scores[: count_scores(graph, budget)]
    sampled_rows = [SparseVector(np.empty(0, np.int32), np.empty(0))] * len(scores)
    outputs = _PassOutputs(scores, sampled_rows)
    for round_index in range(3 if budget.is_thorough else 1):
        weights = np.empty(len(followees))
        if round_index == 0:  # Inverse popularity: a rare followee is more informative.
            for i, node in enumerate(followees):
                weights[i] = strengths[i] / np.sqrt(1 + get_degree(graph.into, node))
        elif round_index == 1:
            weights = strengths.copy()
        else:  # As in boosting, upweight the followees that had few votes in the previous round.
            votes = scores[2 * round_index, layout.first_followee : layout.first_follower]
            floor = 0.3 * votes.sum() / max(1, len(votes)) + 1e-9
            for i in range(len(followees)):
                weights[i] = strengths[i] * floor / (votes[i] + floor)
        _run_collaborative_round(
            graph, slots, profile, layout, budget, round_index, weights, outputs
        )

    if graph.first_target == 0:
        weights = np.empty(len(followees))
        for i, node in enumerate(followees):
            weights[i] = strengths[i] / np.sqrt(5 + get_degree(graph.out, node))
        _run_pass(
            graph, slots, outputs, PATHS, SparseVector(followees, weights), budget.edges_per_pass
        )
    if graph.first_target == 0 and budget.is_thorough:
        sampled_followers = sample_evenly(profile.followers, budget.edges_per_pass // 8)
        followers = SparseVector(sampled_followers, np.empty(len(sampled_followers)))
        for i, node in enumerate(followers.nodes):
            followers.values[i] = 1 / np.sqrt(5 + get_degree(graph.out, node))
        _run_pass(
            graph, slots, outputs, _FOLLOWERS_FOLLOWEES, followers, budget.edges_per_pass // 2
        )
    if len(graph.item_neighbours.offsets):
        items = sample_rows(SparseVector(followees, strengths), MAX_VOTING_ITEMS)
        add_item_neighbours(graph, slots, items, profile.held_out, scores[-ITEM_SCORE_COUNT:])
    _search_longer_paths(graph, slots, layout, budget, scores[PATHS])
    return scores, sampled_rows


@kernel
def _compute_decayed_strengths(graph: WalkGraph, profile: SourceProfile) -> Float64Array:
    """Return the strengths of the source's edges, lowered for old edges if `graph` is dated."""
    followees, strengths = profile.followees
    if len(graph.recency.decays) == 0:
        return strengths
    decayed = strengths.copy()
    age_bins = find_edge_ages(graph.out, graph.recency.out_ages, profile.source, followees)
    for i, age_bin in enumerate(age_bins):
        decayed[i] *= _MIN_DECAY + graph.recency.decays[age_bin, LONG_DECAY]
    return decayed


@kernel
def recompute_shortlist_scores(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    profile: SourceProfile,
    shortlist: Int32Array,
    sampled_rows: list[SparseVector],
    scores: Float32Array,
    scales: Float32Array,
) -> None:
    """Recompute the sampled `scores`, and their `scales`, from complete rows for `shortlist`."""
    for score_index, rows in enumerate(sampled_rows):
        if len(rows.nodes) == 0:
            continue
        values = scores[score_index]
        recompute_row_sums(slots, values, _get_adjacency(graph, score_index), rows, shortlist)
        if score_index == FIRST_OVERLAP and graph.first_target == 0:
            follower_overlap = 1 / np.sqrt(1 + len(profile.followers))
            for slot in shortlist:
                values[slot] += follower_overlap * contains_sorted(
                    profile.followers, slots.nodes[slot]
                )
        scales[score_index] = MIN_MAX_SCORE
        for slot in shortlist:
            scales[score_index] = max(scales[score_index], values[slot])


@kernel(inline="always")
def _get_adjacency(graph: WalkGraph, score_index: int | np.int64) -> CsrMatrix:
    """Return the in-edges or out-edges of `graph`, whichever the score at `score_index` sums."""
    return graph.into if score_index in _INCOMING_SCORES else graph.out


@kernel
def _run_pass(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    outputs: _PassOutputs,
    score_index: int | np.int64,
    rows: SparseVector,
    edge_budget: int,
) -> None:
    """Add `rows` to one score, and record them for rescoring if `edge_budget` omitted any edge."""
    if add_rows(
        slots, outputs.scores[score_index], _get_adjacency(graph, score_index), rows, edge_budget
    ):
        outputs.sampled_rows[score_index] = rows


@kernel
def _run_collaborative_round(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    profile: SourceProfile,
    layout: SlotLayout,
    budget: SearchBudget,
    round_index: int,
    weights: Float64Array,
    outputs: _PassOutputs,
) -> None:
    """Write one round's two scores to `outputs`: overlap with the source, and similar users' votes.

    `weights` has the weight of each followee of the source in the overlap.
    """
    overlap_index, votes_index = 1 + 2 * round_index, 2 + 2 * round_index
    overlap = outputs.scores[overlap_index]
    followees = SparseVector(profile.followees.nodes, weights)
    _run_pass(graph, slots, outputs, overlap_index, followees, budget.edges_per_pass)
    if graph.first_target == 0 and round_index < 2:  # Each node has an implicit self-loop.
        for i, weight in enumerate(weights):
            overlap[layout.first_followee + i] += weight
        for node in sample_evenly(
            profile.followers, budget.edges_per_pass if round_index == 0 else 0
        ):
            overlap[assign_slot(slots, node)] += 1 / np.sqrt(1 + len(profile.followers))
    overlap[: layout.first_followee].fill(0)

    squared_cosine = np.empty(slots.used_count[0], np.float32)
    _fill_out_degrees(graph, slots, squared_cosine)
    for slot in range(len(squared_cosine)):
        smoothed_degree = squared_cosine[slot] + np.float32(5)
        squared_cosine[slot] = (
            overlap[slot]
            * overlap[slot]
            / (smoothed_degree if round_index < 2 else smoothed_degree * smoothed_degree)
        )
    voter_count = budget.similar_user_count * (1 if round_index == 0 else 3)
    similar_slots = find_approximate_top_k(squared_cosine, voter_count)
    voters = SparseVector(np.empty(len(similar_slots), np.int32), np.empty(len(similar_slots)))
    for i, slot in enumerate(similar_slots):
        voters.nodes[i], voters.values[i] = slots.nodes[slot], squared_cosine[slot]
        if round_index < 2:
            voters.values[i] /= np.sqrt(1 + get_degree(graph.out, voters.nodes[i]))
    _run_pass(
        graph,
        slots,
        outputs,
        votes_index,
        voters,
        budget.edges_per_pass * (2 if round_index == 1 else 1),
    )
    if round_index == 1:
        _run_pass(graph, slots, outputs, _VOTERS_FOLLOWERS, voters, budget.edges_per_pass // 2)


@kernel(_nrt=False)
def _fill_out_degrees(graph: WalkGraph, slots: AccumulatorSlots, degrees: Float32Array) -> None:
    """Write the out-degree of each slot's node to `degrees`."""
    for slot in range(len(degrees)):
        degrees[slot] = get_degree(graph.out, slots.nodes[slot])


@kernel
def _search_longer_paths(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    layout: SlotLayout,
    budget: SearchBudget,
    paths: Float32Array,
) -> None:
    """Extend a sparse neighbourhood breadth first, to `budget.min_candidate_count` candidates.

    Each level adds a smaller score to `paths` than the one before.
    """
    start, candidate_count, score = layout.first_followee, 0, 1e-3
    while start < slots.used_count[0] < layout.first_other + budget.edges_per_pass:
        end = slots.used_count[0]
        for slot in range(max(start, layout.first_follower), end):
            candidate_count += slots.nodes[slot] >= graph.first_target
        if candidate_count >= budget.min_candidate_count:
            return
        frontier = SparseVector(slots.nodes[start:end], np.full(end - start, score))
        add_rows(slots, paths, graph.out, frontier, budget.edges_per_pass)
        start, score = end, max(score / 10, 1e-9)
