"""Top-k neighbour heaps for a block of users, which persist across the shards of the index.

A neighbour is one key, `user << 32 | shared count`, so ties go to the smaller node index.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kithgraph.arrays.top_k import TopKHeap, push_entry, sort_heap
from kithgraph.arrays.types import BoolArray, Float64Array, Int32Array, Int64Array
from kithgraph.follow_similarity.inverted_index import InvertedIndex
from kithgraph.follow_similarity.measures import compute_similarity
from kithgraph.kernels import kernel

BYTES_PER_HEAP_SLOT = 16
EMPTY_KEY = np.iinfo(np.int64).max


class NeighbourHeaps(NamedTuple):
    """One `TopKHeap` per row."""

    keys: NDArray[np.int64]
    weights: Float64Array
    read_counts: Int64Array
    """The cost of each row's search so far, in reads. Only approximate search counts it."""


class QueryUser(NamedTuple):
    """A user whose neighbours are being searched for, with its set size and result heap."""

    user: int
    size: int
    measure: int
    min_shared: int
    heap: TopKHeap


class NeighbourRows(NamedTuple):
    """Rows of a top-k table, with node indices as `src` and `dst`."""

    src: Int32Array
    dst: Int32Array
    weight: Float64Array
    rank: Int32Array
    shared: Int32Array
    exact: BoolArray
    read_count: int
    """The sum of `NeighbourHeaps.read_counts` for the users of these rows."""


def create_heaps(user_count: int, k: int, min_weight: float) -> NeighbourHeaps:
    """Return `user_count` empty heaps of capacity `k` that accept weights from `min_weight`."""
    shape = user_count, k
    return NeighbourHeaps(
        np.full(shape, EMPTY_KEY), np.full(shape, min_weight), np.zeros(user_count, np.int64)
    )


def extract_neighbour_rows(
    users: Int32Array, heaps: NeighbourHeaps, is_exact: BoolArray
) -> NeighbourRows:
    """Return each user's neighbours, best first. Sorts `heaps` in place, which invalidates them."""
    counts = _sort_heaps(heaps)
    ranks = np.arange(1, heaps.keys.shape[1] + 1, dtype=np.int32)
    is_filled = ranks <= counts[:, None]
    keys = heaps.keys[is_filled]
    return NeighbourRows(
        users.repeat(counts),
        (keys >> 32).astype(np.int32),
        heaps.weights[is_filled],
        np.broadcast_to(ranks, is_filled.shape)[is_filled],
        keys.astype(np.int32),
        is_exact.repeat(counts),
        int(heaps.read_counts.sum()),
    )


@kernel(inline="always")
def get_heap(heaps: NeighbourHeaps, row: int) -> TopKHeap:
    return TopKHeap(heaps.keys[row], heaps.weights[row])


@kernel(inline="always")
def push_candidate(query_user: QueryUser, user: int, shared_count: int, weight: float) -> bool:
    """Push `user` onto the heap of `query_user`, unless it is that user or is not similar enough.

    Return whether it is a candidate whose `weight` exceeds the heap's lowest.
    """
    min_weight = query_user.heap.scores[0]
    if weight < min_weight or shared_count < query_user.min_shared or user == query_user.user:
        return False
    push_entry(query_user.heap, np.int64(user) << 32 | shared_count, weight)  # type: ignore[arg-type]
    return bool(weight > min_weight)


@kernel(inline="always")
def push_candidate_by_rank(
    query_user: QueryUser, index: InvertedIndex, rank: int, shared_count: int
) -> bool:
    """Score the user at `rank` of `index`, and return the result of `push_candidate`."""
    weight = compute_similarity(
        query_user.measure, shared_count, query_user.size, index.sizes[rank]
    )
    return push_candidate(query_user, index.users[rank], shared_count, weight)


@kernel
def _sort_heaps(heaps: NeighbourHeaps) -> Int64Array:
    """Sort every heap in place, and return the number of entries in each."""
    entry_counts = np.empty(len(heaps.keys), np.int64)
    for row in range(len(entry_counts)):
        entry_counts[row] = sort_heap(get_heap(heaps, row))
    return entry_counts
