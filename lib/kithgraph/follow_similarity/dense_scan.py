"""Score every user of a band, which is faster than pruning when most of them share an item.

Hub posting lists are not read, since `InvertedIndex.hub_bits` gives those counts. A vectorized loop
finds each chunk's maximum count, and only chunks that reach the threshold are scored user by user.
"""

import numpy as np

from kithgraph.arrays.bitmap import count_bits
from kithgraph.follow_similarity.inverted_index import InvertedIndex
from kithgraph.follow_similarity.measures import compute_min_shared_count
from kithgraph.follow_similarity.neighbour_heaps import QueryUser, push_candidate_by_rank
from kithgraph.follow_similarity.overlap_counts import (
    OverlapCounts,
    PostingCursors,
    combine_hub_masks,
    count_hub_lists,
    count_overlaps,
    get_overlap_count,
)
from kithgraph.kernels import kernel

_CHUNK_SIZE = 128


@kernel(_nrt=False)
def scan_band(
    query_user: QueryUser,
    index: InvertedIndex,
    band: int,
    min_shared: int,
    cursors: PostingCursors,
    overlaps: OverlapCounts,
) -> None:
    """Push onto the heap of `query_user` the users in `band` with `min_shared` shared items or
    more.
    """
    start = index.band_offsets[band]
    stop = index.band_offsets[band + 1]
    hub_count = count_hub_lists(cursors)
    hub_bits = combine_hub_masks(cursors, hub_count)
    count_overlaps(index.postings.indices, cursors, hub_count, (start, stop), overlaps)
    for chunk_start in range(start, stop, _CHUNK_SIZE):
        chunk_stop, threshold = min(chunk_start + _CHUNK_SIZE, stop), query_user.heap.scores[0]
        min_shared = max(
            min_shared,
            compute_min_shared_count(
                query_user.measure, threshold, query_user.size, index.sizes[chunk_start]
            ),
        )
        if (
            _compute_max_shared_count(index, hub_bits, overlaps, chunk_start, chunk_stop)
            < min_shared
        ):
            continue
        for rank in range(chunk_start, chunk_stop):
            shared_count = get_overlap_count(overlaps, rank) + count_bits(
                index.hub_bits[rank] & hub_bits
            )
            if shared_count >= min_shared:
                push_candidate_by_rank(query_user, index, rank, shared_count)


@kernel(_nrt=False)
def _compute_max_shared_count(
    index: InvertedIndex,
    hub_bits: np.uint64,
    overlaps: OverlapCounts,
    chunk_start: int,
    chunk_stop: int,
) -> int:
    """Return the largest shared count, hubs included, among ranks `chunk_start:chunk_stop`."""
    counts = overlaps.by_rank[chunk_start:chunk_stop]
    candidate_bits = index.hub_bits[chunk_start:chunk_stop]
    max_count = 0
    for i in range(len(counts)):
        max_count = max(max_count, counts[i] + count_bits(candidate_bits[i] & hub_bits))
    return int(max_count - overlaps.bounds[0])
