"""Sums over the paths from a source to each candidate, under several weightings at once.

Every node that the candidate search reached has a weight in each of `_CHANNEL_COUNT` channels, such
as its similarity to the source. A feature sums one channel over a candidate's followers. A dated
graph has each sum again, decayed by the age of the edge into the candidate.
"""

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.prefetch import prefetch
from kithgraph.arrays.types import Float32Array, Int32Array
from kithgraph.graphs.adjacency import get_degree, get_neighbours
from kithgraph.kernels import kernel
from kithgraph.proximity.accumulator import AccumulatorSlots, find_slot
from kithgraph.proximity.candidates.proximity_scores import FIRST_OVERLAP, PATHS
from kithgraph.proximity.candidates.row_sampling import EDGES_PER_SEARCH, sample_rows, search_row
from kithgraph.proximity.candidates.search import Shortlist
from kithgraph.proximity.candidates.search_inputs import SourceProfile, find_edge_ages
from kithgraph.proximity.features.scaling import scale_logarithmically
from kithgraph.proximity.graph import SparseVector, WalkGraph
from kithgraph.proximity.recency import LONG_DECAY, SHORT_DECAY

_CHANNEL_COUNT = 8
_BIPARTITE_CHANNEL_COUNT = 6
_DEGREE_SMOOTHING = 5
_SEARCHED_NODE_COUNT = 256
_MAX_SCANNED_FOLLOWERS = EDGES_PER_SEARCH * _SEARCHED_NODE_COUNT
"""A candidate with more followers is a hub. Its row is binary-searched for a sample of nodes."""
_PREFETCHED_ROWS = 2


class _Matches(NamedTuple):
    """The followers of one candidate that have a slot."""

    slots: Int32Array
    positions: Int32Array
    """Each one's position in the candidate's row."""
    factors: Float32Array
    """The inverse of each one's sampling probability."""


@kernel(inline="always")
def count_path_features(graph: WalkGraph) -> int:
    """Return the number of rows that `fill_path_features` writes for `graph`."""
    is_dated = len(graph.recency.decays) > 0
    if graph.first_target:
        return (1 + is_dated) * _BIPARTITE_CHANNEL_COUNT
    return 2 * is_dated * _CHANNEL_COUNT


@kernel
def fill_path_features(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    profile: SourceProfile,
    shortlist: Shortlist,
    nodes: Int32Array,
    features: Float32Array,
) -> None:
    """Write each channel's scaled sums for the candidates `nodes` to `features`."""
    weights = np.empty((slots.used_count[0], _CHANNEL_COUNT), np.float32)
    _weight_by_similarity(graph, slots, shortlist.scores, weights)
    if graph.first_target == 0:
        _weight_first_edges(graph, slots, profile, weights)
    matches = _Matches(
        np.empty(_MAX_SCANNED_FOLLOWERS + 1, np.int32),
        np.empty(_MAX_SCANNED_FOLLOWERS + 1, np.int32),
        np.ones(_MAX_SCANNED_FOLLOWERS + 1, np.float32),
    )
    sums = np.zeros((len(nodes), 2 * _CHANNEL_COUNT), np.float32)
    if _sum_short_rows(graph, slots, nodes, weights, matches, sums):
        _sum_hub_rows(graph, slots, nodes, weights, sums)
    channel_count = _BIPARTITE_CHANNEL_COUNT if graph.first_target else _CHANNEL_COUNT
    for row in range(len(features)):
        channel = row // channel_count * _CHANNEL_COUNT + row % channel_count
        for column in range(len(nodes)):
            features[row, column] = sums[column, channel]
    scale_logarithmically(features)


@kernel(_nrt=False)
def _weight_by_similarity(
    graph: WalkGraph, slots: AccumulatorSlots, scores: Float32Array, weights: Float32Array
) -> None:
    """Write each slot's channels that depend on its proximity `scores`, and zero the others."""
    for slot in range(len(weights)):
        for channel in range(_CHANNEL_COUNT):
            weights[slot, channel] = 0
        overlap, paths = scores[FIRST_OVERLAP, slot], scores[PATHS, slot]
        if overlap == 0 and graph.first_target:
            continue
        degree = np.float32(_DEGREE_SMOOTHING + get_degree(graph.out, slots.nodes[slot]))
        inverse_degree = np.float32(1) / degree
        squared_cosine = overlap * overlap * inverse_degree
        weights[slot, 0] = squared_cosine
        weights[slot, 1] = squared_cosine * squared_cosine
        weights[slot, 2] = overlap * inverse_degree
        if graph.first_target:
            weights[slot, 3] = np.sqrt(squared_cosine)
            weights[slot, 4] = squared_cosine * inverse_degree
            weights[slot, 5] = 1
        else:
            weights[slot, 3] = paths * paths * np.sqrt(inverse_degree)


@kernel
def _weight_first_edges(
    graph: WalkGraph, slots: AccumulatorSlots, profile: SourceProfile, weights: Float32Array
) -> None:
    """Write the channels of the source's followees and followers, from the ages of those edges."""
    source, followees, followers = profile.source, profile.followees.nodes, profile.followers
    recency = graph.recency
    if source >= 0:  # Slot 0: paths back through the source say nothing about a candidate.
        weights[0].fill(0)
    for i, age_bin in enumerate(find_edge_ages(graph.out, recency.out_ages, source, followees)):
        slot = find_slot(slots, followees[i])
        inverse_degree = 1 / (_DEGREE_SMOOTHING + get_degree(graph.out, followees[i]))
        weights[slot, 4] = inverse_degree
        weights[slot, 5] = np.sqrt(inverse_degree) * recency.decays[age_bin, SHORT_DECAY]
        weights[slot, 6] = np.sqrt(inverse_degree) * recency.decays[age_bin, LONG_DECAY]
    for i, age_bin in enumerate(find_edge_ages(graph.into, recency.into_ages, source, followers)):
        slot = find_slot(slots, followers[i])
        if slot >= 0:
            inverse_degree = 1 / (_DEGREE_SMOOTHING + get_degree(graph.out, followers[i]))
            weights[slot, 7] = np.sqrt(inverse_degree) * recency.decays[age_bin, LONG_DECAY]


@kernel(_nrt=False)
def _sum_short_rows(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    nodes: Int32Array,
    weights: Float32Array,
    matches: _Matches,
    sums: Float32Array,
) -> bool:
    """Fill the row of `sums` of each of `nodes` but the hubs. Return whether there is a hub."""
    has_hub = False
    for column, node in enumerate(nodes):
        if column + _PREFETCHED_ROWS < len(nodes):
            prefetch(graph.into.indices, graph.into.offsets[nodes[column + _PREFETCHED_ROWS]])
        followers = get_neighbours(graph.into, node)
        if len(followers) > _MAX_SCANNED_FOLLOWERS:
            has_hub = True
            continue
        count = np.uint32(0)
        for position in range(len(followers)):  # Branchless, since matches are unpredictable.
            slot = find_slot(slots, followers[position])
            matches.slots[count], matches.positions[count] = slot, position
            count += np.uint32(slot >= 0)
        _add_matches(graph, node, weights, matches, np.int64(count), sums[column])
    return has_hub


@kernel
def _sum_hub_rows(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    nodes: Int32Array,
    weights: Float32Array,
    sums: Float32Array,
) -> None:
    """Fill the row of `sums` of each hub among `nodes` with an unbiased estimate."""
    sampled_slots, factors = _sample_by_importance(weights)
    sampled_nodes, positions = np.empty_like(sampled_slots), np.empty_like(sampled_slots)
    for i, slot in enumerate(sampled_slots):
        sampled_nodes[i] = slots.nodes[slot]
    matches = _Matches(sampled_slots, positions, np.empty(len(factors), np.float32))
    for column, node in enumerate(nodes):
        followers = get_neighbours(graph.into, node)
        if len(followers) > _MAX_SCANNED_FOLLOWERS:
            search_row(followers, sampled_nodes, positions)
            for i, position in enumerate(positions):
                matches.factors[i] = factors[i] * (followers[position] == sampled_nodes[i])
            _add_matches(graph, node, weights, matches, np.int64(len(factors)), sums[column])


@kernel
def _sample_by_importance(weights: Float32Array) -> SparseVector:
    """Return about `_SEARCHED_NODE_COUNT` slots, with the inverses of their probabilities.

    A slot's probability is in proportion to its summed fractions of each channel's total weight.
    """
    totals = np.full(_CHANNEL_COUNT, 1e-300)
    for slot in range(len(weights)):
        for channel in range(_CHANNEL_COUNT):
            totals[channel] += weights[slot, channel]
    importances = SparseVector(np.empty(len(weights), np.int32), np.full(len(weights), 1e-12))
    for slot in range(len(weights)):
        importances.nodes[slot] = slot
        for channel in range(_CHANNEL_COUNT):
            importances.values[slot] += weights[slot, channel] / totals[channel]
    sample = sample_rows(importances, _SEARCHED_NODE_COUNT)
    for i, slot in enumerate(sample.nodes):
        sample.values[i] /= importances.values[slot]
    return sample


@kernel(_nrt=False, forceinline=True)
def _add_matches(
    graph: WalkGraph,
    node: int,
    weights: Float32Array,
    matches: _Matches,
    count: int | np.int64,
    sums: Float32Array,
) -> None:
    """Add the `weights` of the first `count` matches among the followers of `node` to `sums`."""
    ages, decays = graph.recency.into_ages, graph.recency.decays
    for i in range(count):
        slot, factor = np.uint32(matches.slots[i]), matches.factors[i]
        for channel in range(_CHANNEL_COUNT):
            sums[channel] += factor * weights[slot, channel]
    row_start = graph.into.offsets[node]
    for i in range(count if len(ages) else 0):
        slot, age_bin = np.uint32(matches.slots[i]), ages[row_start + matches.positions[i]]
        factor = matches.factors[i] * decays[age_bin, LONG_DECAY]
        for channel in range(_CHANNEL_COUNT):
            sums[_CHANNEL_COUNT + channel] += factor * weights[slot, channel]
