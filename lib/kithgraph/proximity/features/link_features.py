"""Link prediction features of a source's candidates: degrees, context and proximity scores."""

import numpy as np

from kithgraph.arrays.sorted_search import contains_sorted
from kithgraph.arrays.types import Float32Array, Int32Array
from kithgraph.graphs.adjacency import get_degree
from kithgraph.kernels import kernel
from kithgraph.proximity.accumulator import AccumulatorSlots
from kithgraph.proximity.candidates.search import Shortlist, find_candidates
from kithgraph.proximity.candidates.search_inputs import SearchBudget, SourceProfile, count_scores
from kithgraph.proximity.features.activity_features import (
    count_activity_features,
    fill_activity_features,
)
from kithgraph.proximity.features.item_features import count_item_features, fill_item_features
from kithgraph.proximity.features.node_features import count_node_features, fill_node_features
from kithgraph.proximity.features.path_features import count_path_features, fill_path_features
from kithgraph.proximity.graph import WalkGraph

BIAS, IS_FOLLOWER, _FOLLOWER_AFFINITY, IN_DEGREE, OUT_DEGREE = range(5)
_FIRST_CONTEXT = 5
"""The first of four features that are the same for all of a source's candidates: the number and
mean popularity of its followees, its maximum path score and its maximum votes."""
FIRST_SCORE = 9
"""The first of the proximity scores: two-step paths, then an overlap and votes for each round."""


@kernel(inline="always")
def count_features(graph: WalkGraph, budget: SearchBudget) -> int:
    """Return the number of feature rows that `compute_candidate_features` computes."""
    return (
        FIRST_SCORE
        + count_scores(graph, budget)
        + count_path_features(graph)
        + count_activity_features(graph)
        + count_item_features(graph)
        + count_node_features(graph)
    )


@kernel
def compute_candidate_features(
    graph: WalkGraph, slots: AccumulatorSlots, profile: SourceProfile, budget: SearchBudget
) -> tuple[Int32Array, Float32Array]:
    """Return the candidate nodes for `profile`, and a feature matrix with a column for each."""
    shortlist = find_candidates(graph, slots, profile, budget)
    nodes = np.empty(len(shortlist.candidate_slots), np.int32)
    features = np.empty((count_features(graph, budget), len(nodes)), np.float32)
    are_followers_sampled = len(profile.followers) > budget.edges_per_pass
    _fill_features(graph, slots, profile, shortlist, are_followers_sampled, nodes, features)
    paths_start = FIRST_SCORE + len(shortlist.scores)
    paths_stop = paths_start + count_path_features(graph)
    if paths_stop > paths_start:
        path_rows = features[paths_start:paths_stop]
        fill_path_features(graph, slots, profile, shortlist, nodes, path_rows)
    activity_stop = paths_stop + count_activity_features(graph)
    if activity_stop > paths_stop:
        fill_activity_features(graph, profile.source, nodes, features[paths_stop:activity_stop])
    items_stop = activity_stop + count_item_features(graph)
    if items_stop > activity_stop:
        item_rows = features[activity_stop:items_stop]
        fill_item_features(graph, slots, profile, shortlist, nodes, item_rows)
    if count_node_features(graph):
        node_rows = features[items_stop:]
        fill_node_features(graph, profile.source, profile.followees.nodes, nodes, node_rows)
    for row in range(len(shortlist.scores)):
        shortlist.scores[row][: slots.used_count[0]].fill(0)
    return nodes, features


@kernel(_nrt=False)
def _fill_features(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    profile: SourceProfile,
    shortlist: Shortlist,
    are_followers_sampled: bool,
    nodes: Int32Array,
    features: Float32Array,
) -> None:
    """Fill in `nodes` and a column of `features` for each candidate in `shortlist`."""
    candidate_slots, layout, scores, scales = shortlist
    followees, popularity = profile.followees.nodes, 0.0
    for node in followees:
        popularity += np.log(np.float32(1 + get_degree(graph.into, node))) / len(followees)
    context = (
        np.log(1.0 + len(followees)),
        popularity,
        np.log(scales[0] + 1e-3),
        np.log(scales[2] + 1e-3),
    )
    for i in range(len(candidate_slots)):
        nodes[i] = slots.nodes[candidate_slots[i]]
        features[IS_FOLLOWER, i] = candidate_slots[i] < layout.first_other or (
            are_followers_sampled and contains_sorted(profile.followers, nodes[i])
        )
        features[IN_DEGREE, i] = 1 + get_degree(graph.into, nodes[i])
        features[OUT_DEGREE, i] = 1 + get_degree(graph.out, nodes[i])
    for i in range(len(candidate_slots)):
        features[BIAS, i] = 1
        features[_FOLLOWER_AFFINITY, i] = profile.liked_follower_fraction * features[IS_FOLLOWER, i]
        features[IN_DEGREE, i] = np.log(features[IN_DEGREE, i])
        features[OUT_DEGREE, i] = np.log(features[OUT_DEGREE, i])
    for row, value in enumerate(context):
        features[_FIRST_CONTEXT + row].fill(value)
    for row in range(len(scores)):
        values, scale, feature = scores[row], scales[row], features[FIRST_SCORE + row]
        for i in range(len(candidate_slots)):
            feature[i] = values[np.uint32(candidate_slots[i])]
        for i in range(len(candidate_slots)):
            feature[i] = np.sqrt(feature[i] / scale)
