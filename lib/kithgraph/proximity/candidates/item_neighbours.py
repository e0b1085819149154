"""Item-based collaborative filtering: a user's items vote for their precomputed nearest items."""

import numpy as np

from kithgraph.arrays.prefetch import prefetch, prefetch_range
from kithgraph.arrays.sorted_search import contains_sorted
from kithgraph.arrays.types import Float32Array, Int32Array
from kithgraph.graphs.adjacency import get_degree
from kithgraph.kernels import kernel
from kithgraph.proximity.accumulator import AccumulatorSlots, assign_slot
from kithgraph.proximity.graph import SparseVector, WalkGraph

ITEM_NEIGHBOUR_COUNT = 50
MAX_VOTING_ITEMS = 200
ITEM_SCORE_COUNT = 5
"""The cosines' sum, sum of squares, maximum and count, and then `NORMALIZED_SCORE`."""
COSINE_SCORE = -ITEM_SCORE_COUNT
NORMALIZED_SCORE = -1
"""The sum of the cosines, each divided by the square root of its voting item's total."""
MIN_TOTAL_COSINE = 0.1
_MIN_COSINE = 1e-9
_COSINES_PER_CACHE_LINE = 8


@kernel(_nrt=False)
def add_item_neighbours(
    graph: WalkGraph,
    slots: AccumulatorSlots,
    items: SparseVector,
    held_out: Int32Array,
    scores: Float32Array,
) -> None:
    """Add the neighbours of `items` to the `ITEM_SCORE_COUNT` rows of `scores`, by slot.

    The stored cosines count the user's edges to the ascending `held_out` items, so those are
    corrected. Otherwise the training labels would leak into the scores.
    """
    offsets, indices, cosines = graph.item_neighbours
    for i, item in enumerate(items.nodes):
        prefetch_neighbours(graph, items.nodes, i + 1)
        weight = items.values[i]
        normalized_weight = weight / np.sqrt(_compute_total_cosine(graph, item))
        for position in range(offsets[item], offsets[item + 1]):
            neighbour, cosine = indices[position], cosines[position]
            if len(held_out) and contains_sorted(held_out, neighbour):
                cosine = remove_shared_user(graph, item, neighbour, cosine)
                if cosine == 0:
                    continue
            slot = np.uint64(assign_slot(slots, neighbour))
            scores[0, slot] += weight * cosine
            scores[1, slot] += weight * cosine * cosine
            scores[2, slot] = max(scores[2, slot], weight * cosine)
            scores[3, slot] += weight
            scores[4, slot] += normalized_weight * cosine


@kernel(_nrt=False, forceinline=True)
def prefetch_neighbours(graph: WalkGraph, items: Int32Array, index: int) -> None:
    """Prefetch the stored neighbours of `items[index]`, if `index` is in range."""
    if index < len(items):
        offsets, indices, cosines = graph.item_neighbours
        start, stop = offsets[items[index]], offsets[items[index] + 1]
        prefetch_range(indices, start, stop)
        for position in range(start, stop, _COSINES_PER_CACHE_LINE):
            prefetch(cosines, position)


@kernel(_nrt=False)
def remove_shared_user(graph: WalkGraph, item: int, neighbour: int, cosine: float) -> float:
    """Return the stored `cosine` after a user of both items has lost the edge to `neighbour`.

    The result is 0 if `neighbour` would no longer be among the stored neighbours of `item`.
    """
    shared_count = count_shared_users(graph, item, neighbour, cosine) - 1
    neighbour_degree = max(1, get_degree(graph.into, neighbour) - 1)
    corrected = shared_count / np.sqrt(get_degree(graph.into, item) * neighbour_degree)
    return float(corrected) if corrected >= find_cosine_cutoff(graph, item) else 0.0


@kernel(_nrt=False, fastmath=True)
def _compute_total_cosine(graph: WalkGraph, item: int) -> float:
    """Return `MIN_TOTAL_COSINE` plus the cosines of `item` to its stored neighbours."""
    offsets, _, cosines = graph.item_neighbours
    total = MIN_TOTAL_COSINE
    for position in range(np.uint64(offsets[item]), np.uint64(offsets[item + 1])):
        total += cosines[position]
    return total


@kernel(_nrt=False)
def find_cosine_cutoff(graph: WalkGraph, item: int) -> float:
    """Return the cosine that another item needs to be among the stored neighbours of `item`."""
    offsets, _, cosines = graph.item_neighbours
    if offsets[item + 1] - offsets[item] < ITEM_NEIGHBOUR_COUNT:
        return _MIN_COSINE
    cutoff = 1.0
    for cosine in cosines[offsets[item] : offsets[item + 1]]:
        cutoff = min(cutoff, cosine)
    return cutoff


@kernel(inline="always")
def count_shared_users(graph: WalkGraph, item: int, neighbour: int, cosine: float) -> float:
    """Return the number of users of both `item` and `neighbour`, given their `cosine`."""
    degree_product = get_degree(graph.into, item) * get_degree(graph.into, neighbour)
    return float(np.rint(cosine * np.sqrt(degree_product)))
