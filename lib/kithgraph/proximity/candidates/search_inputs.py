"""The inputs of a candidate search: the source's profile, and the search budget."""

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.sorted_search import is_in_sorted
from kithgraph.arrays.types import Int32Array
from kithgraph.kernels import kernel
from kithgraph.proximity.candidates.item_neighbours import (
    ITEM_NEIGHBOUR_COUNT,
    ITEM_SCORE_COUNT,
    MAX_VOTING_ITEMS,
)
from kithgraph.proximity.graph import NO_NODES, SparseVector, WalkGraph
from kithgraph.proximity.recency import AgeBins

MIN_CANDIDATES = 100


class SearchBudget(NamedTuple):
    """The work limits of one source's candidate search."""

    is_thorough: bool
    """Whether collaborative filtering runs three rounds, with different followee weights, or
    one."""
    edges_per_pass: int
    """The maximum number of edges that one pass reads."""
    similar_user_count: int
    candidate_count: int
    popular_nodes: Int32Array = np.zeros(0, np.int32)
    """Shortlisted for every source, since sampling often misses them. One is kept only if a
    score connects it to the source."""
    min_candidate_count: int = MIN_CANDIDATES
    """Longer paths are searched until there are this many candidates, or no more can be reached."""


class SourceProfile(NamedTuple):
    """A source's neighbours, passed apart from the graph so that some can be held out."""

    source: int
    """Negative for an account that is not in the graph."""
    followees: SparseVector
    """Includes any liked nodes. The weights are about 1."""
    followers: Int32Array
    liked_follower_fraction: float = 0.5
    """The fraction of the source's newly liked nodes that follow it."""
    held_out: Int32Array = NO_NODES
    """In training, the followees that the graph has and this profile lacks, in ascending order."""


def build_source_profile(
    source: int, followees: SparseVector, followers: Int32Array, liked: Int32Array = NO_NODES
) -> SourceProfile:
    """Return the profile of `source` with `liked` added to `followees`. Inputs are ascending."""
    new_followees = liked[~is_in_sorted(liked, followees.nodes)]
    if len(new_followees) == 0:
        return SourceProfile(source, followees, followers)
    followees = SparseVector.sum(followees, SparseVector.from_nodes(new_followees))
    return SourceProfile(
        source, followees, followers, float(is_in_sorted(new_followees, followers).mean())
    )


@kernel(inline="always")
def count_scores(graph: WalkGraph, budget: SearchBudget) -> int:
    """Return the number of proximity scores that a search of `graph` computes."""
    item_score_count = ITEM_SCORE_COUNT if len(graph.item_neighbours.offsets) else 0
    return (9 if budget.is_thorough else 3) + item_score_count


@kernel(inline="always")
def compute_max_slots(graph: WalkGraph, budget: SearchBudget, known_count: int) -> int:
    """Return the accumulator capacity for a source with `known_count` edges and likes."""
    capacity = 1 + known_count + len(budget.popular_nodes) + len(graph.recency.trending)
    if len(graph.item_neighbours.offsets):
        capacity += min(known_count, MAX_VOTING_ITEMS + 1) * ITEM_NEIGHBOUR_COUNT
    return capacity + (11 if budget.is_thorough else 4) * budget.edges_per_pass


@kernel
def find_edge_ages(
    adjacency: CsrMatrix, ages: AgeBins, source: int, nodes: Int32Array
) -> Int32Array:
    """Return the age bins of the ascending `nodes` in the row `source` of `adjacency`.

    A node that is not in the row, such as a liked one, is in the newest bin.
    """
    bins = np.zeros(len(nodes), np.int32)
    if source < 0:
        return bins
    position, stop = adjacency.offsets[source], adjacency.offsets[source + 1]
    for i, node in enumerate(nodes):
        while position < stop and adjacency.indices[position] < node:
            position += 1
        if position < stop and adjacency.indices[position] == node:
            bins[i] = ages[position]
    return bins
