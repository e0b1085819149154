"""Features of a bipartite graph that sum over each candidate's own nearest items.

An item whose neighbours are all close gets high scores from any of them. Its total cosine to its
neighbours measures that density. The other sums are a second step of item-based filtering.
"""

import numpy as np

from kithgraph.arrays.sorted_search import contains_sorted
from kithgraph.arrays.types import Float32Array, Int32Array
from kithgraph.graphs.adjacency import get_degree
from kithgraph.kernels import kernel
from kithgraph.proximity.accumulator import AccumulatorSlots, find_slot
from kithgraph.proximity.candidates.item_neighbours import (
    COSINE_SCORE,
    MIN_TOTAL_COSINE,
    NORMALIZED_SCORE,
    count_shared_users,
    find_cosine_cutoff,
    prefetch_neighbours,
)
from kithgraph.proximity.candidates.proximity_scores import FIRST_VOTES
from kithgraph.proximity.candidates.search import Shortlist
from kithgraph.proximity.candidates.search_inputs import SourceProfile
from kithgraph.proximity.features.scaling import scale_logarithmically
from kithgraph.proximity.graph import WalkGraph

_CHANNEL_COUNT = 4
_MIN_COHESION = 0.3
"""Added to an item's summed cosine to the source's other items, which is a divisor."""


@kernel(inline="always")
def count_item_features(graph: WalkGraph) -> int:
    """Return the number of rows that `fill_item_features` writes for `graph`."""
    return _CHANNEL_COUNT + 2 if len(graph.item_neighbours.offsets) else 0


@kernel
def fill_item_features(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    profile: SourceProfile,
    shortlist: Shortlist,
    nodes: Int32Array,
    features: Float32Array,
) -> None:
    """Write a column of `features` for each of the candidates `nodes`.

    The rows are the sums of `_weight_items`' channels, the item score divided by the root of the
    candidate's total cosine, and the logarithm of that total.
    """
    weights = np.zeros((1 + slots.used_count[0], _CHANNEL_COUNT), np.float32)
    _weight_items(graph, slots, shortlist, weights[1:])
    _sum_neighbours(graph, slots, profile, nodes, weights, features)
    for column, slot in enumerate(shortlist.candidate_slots):
        total = features[-1, column]
        features[-2, column] = shortlist.scores[NORMALIZED_SCORE, slot] / np.sqrt(total)
        features[-1, column] = np.log(total)
    scale_logarithmically(features[:-1])


@kernel(_nrt=False)
def _weight_items(
    graph: WalkGraph, slots: AccumulatorSlots, shortlist: Shortlist, weights: Float32Array
) -> None:
    """Write the `weights` of each slot.

    The source's items count equally, by rarity, and by how unlike its other items they are. Any
    other item has its squared retrieval score.
    """
    _, layout, scores, scales = shortlist
    for slot in range(layout.first_followee, layout.first_follower):
        weights[slot, 0] = 1
        weights[slot, 1] = 1 / np.sqrt(1 + get_degree(graph.into, slots.nodes[slot]))
        weights[slot, 2] = 1 / (_MIN_COHESION + scores[COSINE_SCORE, slot])
    votes, cosines = scores[FIRST_VOTES], scores[COSINE_SCORE]
    vote_factor = np.float32(1) / scales[FIRST_VOTES]
    cosine_factor = np.float32(1) / scales[COSINE_SCORE]
    for slot in range(layout.first_follower, len(weights)):
        score = min(votes[slot] * vote_factor + cosines[slot] * cosine_factor, np.float32(2))
        weights[slot, 3] = score * score


@kernel(_nrt=False, fastmath=True)
def _sum_neighbours(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    profile: SourceProfile,
    nodes: Int32Array,
    weights: Float32Array,
    features: Float32Array,
) -> None:
    """Sum cosine × `weights` over the neighbours of each of `nodes`, and the cosines in row −1.

    Row 0 of `weights` is for the items without a slot, and row 1 + s for slot s.
    """
    offsets, indices, cosines = graph.item_neighbours
    for column, node in enumerate(nodes):
        prefetch_neighbours(graph, nodes, column + 2)
        is_held_out = len(profile.held_out) > 0 and contains_sorted(profile.held_out, node)
        cutoff = _find_cutoff_without_user(graph, node) if is_held_out else 0.0
        total = MIN_TOTAL_COSINE
        by_count = by_rarity = by_novelty = by_score = np.float32(0)
        for position in range(np.uint64(offsets[node]), np.uint64(offsets[node + 1])):
            neighbour, cosine = indices[position], cosines[position]
            if is_held_out:
                cosine = _remove_user(graph, profile, node, neighbour, cosine)
                if cosine < cutoff:  # It would be replaced by a neighbour near the cutoff.
                    total += cutoff
                    continue
            total += cosine
            row = np.uint32(1 + find_slot(slots, neighbour))
            by_count += np.float32(cosine) * weights[row, 0]
            by_rarity += np.float32(cosine) * weights[row, 1]
            by_novelty += np.float32(cosine) * weights[row, 2]
            by_score += np.float32(cosine) * weights[row, 3]
        features[0, column], features[1, column] = by_count, by_rarity
        features[2, column], features[3, column] = by_novelty, by_score
        features[-1, column] = total


@kernel(_nrt=False)
def _find_cutoff_without_user(graph: WalkGraph, item: int) -> float:
    """Return the cosine that a neighbour of `item` would need if `item` had one user fewer."""
    degree = get_degree(graph.into, item)
    return float(find_cosine_cutoff(graph, item) * np.sqrt(degree / max(1, degree - 1)) - 1e-12)


@kernel(_nrt=False)
def _remove_user(
    graph: WalkGraph, profile: SourceProfile, item: int, neighbour: int, cosine: float
) -> float:
    """Return the `cosine` of the held-out `item` and `neighbour` without the held-out edges."""
    is_held_out = contains_sorted(profile.held_out, neighbour)
    shared_count = count_shared_users(graph, item, neighbour, cosine)
    shared_count -= is_held_out or contains_sorted(profile.followees.nodes, neighbour)
    item_degree = max(1, get_degree(graph.into, item) - 1)
    neighbour_degree = max(1, get_degree(graph.into, neighbour) - is_held_out)
    return float(shared_count / np.sqrt(item_degree * neighbour_degree))
