"""The exact top-k kernel: search one index shard for the nearest neighbours of a block of users.

A search visits the bands by ascending set size. The current k-th best weight determines how many
items a user in the next band must share, which prunes in three ways:

- a band whose sets are too small or too large to share that many items is not read;
- only users whose count reaches that minimum are scored;
- if n shared items are required, up to n − 1 hub lists can be skipped, since any match must also
  occur in another list. `InvertedIndex.hub_bits` then completes its count.

A band that is still dense after pruning goes to `scan_band`. Weighted search cannot prune.
"""

import numpy as np

from kithgraph.arrays.bitmap import MISSING_RANK, count_bits, get_rank
from kithgraph.arrays.prefetch import prefetch
from kithgraph.arrays.types import Int64Array
from kithgraph.follow_similarity.dense_scan import scan_band
from kithgraph.follow_similarity.inverted_index import InvertedIndex
from kithgraph.follow_similarity.measures import (
    compute_max_similarity,
    compute_min_shared_count,
    compute_similarity,
    compute_weighted_jaccard,
)
from kithgraph.follow_similarity.neighbour_heaps import (
    NeighbourHeaps,
    QueryUser,
    get_heap,
    push_candidate,
    push_candidate_by_rank,
)
from kithgraph.follow_similarity.overlap_counts import (
    OverlapCounts,
    PostingCursors,
    combine_hub_masks,
    count_and_collect_matches,
    count_hub_lists,
    get_overlap_count,
    start_search,
)
from kithgraph.follow_similarity.sets import ScoringRules, UserSets
from kithgraph.graphs.adjacency import get_neighbours
from kithgraph.kernels import kernel

_DENSE_READS_PER_USER = 1 / 32
"""The reads per user of a band above which a dense scan is faster than pruning."""
_PREFETCH_DISTANCE = 12


@kernel
def search_shard(
    rules: ScoringRules,
    sets: UserSets,
    order: Int64Array,
    heaps: NeighbourHeaps,
    index: InvertedIndex,
    overlaps: OverlapCounts,
) -> None:
    """Update `heaps` with each user's best candidates in `index`.

    Rows are processed in `order`. Sets of equal size read the same bands, which then stay in the
    CPU cache.
    """
    for row in order:
        size, heap = sets.sizes[row], get_heap(heaps, row)
        nearest_size = min(max(size, index.sizes[0]), index.sizes[-1])
        if compute_max_similarity(rules.measure, size, nearest_size) < heap.scores[0]:
            continue
        query_user = QueryUser(sets.nodes[row], size, rules.measure, rules.min_shared, heap)
        cursors = start_search(get_neighbours(sets.items, row), index, overlaps)
        _search_bands(query_user, index, cursors, overlaps)


@kernel
def search_shard_by_weight(
    rules: ScoringRules, sets: UserSets, heaps: NeighbourHeaps, index: InvertedIndex
) -> None:
    """Update `heaps` with each user's best candidates in `index` by weighted Jaccard similarity.

    Reads every posting list in full, and accumulates the smaller weight of each shared item.
    """
    shared_weights, shared_counts = np.zeros(len(index.users)), np.zeros(len(index.users), np.int32)
    matched_ranks, (offsets, postings, weights) = (
        np.empty(len(index.users) + 1, np.int32),
        index.postings,
    )
    for row, user in enumerate(sets.nodes):
        heap, match_count = get_heap(heaps, row), 0
        query_user = QueryUser(user, sets.sizes[row], rules.measure, rules.min_shared, heap)
        for position in range(sets.items.offsets[row], sets.items.offsets[row + 1]):
            item_row = get_rank(index.items, sets.items.indices[position])
            weight = sets.items.values[position]
            for entry in range(
                offsets[item_row], offsets[item_row + 1] if item_row != MISSING_RANK else 0
            ):
                rank = matched_ranks[match_count] = postings[entry]
                match_count += shared_counts[rank] == 0
                shared_counts[rank] += 1
                shared_weights[rank] += min(weight, weights[entry])
        for rank in matched_ranks[:match_count]:
            score = compute_weighted_jaccard(
                shared_weights[rank], sets.totals[row], index.totals[rank]
            )
            push_candidate(query_user, index.users[rank], shared_counts[rank], score)
            shared_weights[rank], shared_counts[rank] = 0, 0


@kernel(_nrt=False)
def _search_bands(
    query_user: QueryUser, index: InvertedIndex, cursors: PostingCursors, overlaps: OverlapCounts
) -> None:
    """Search the bands of `index` for neighbours of `query_user`."""
    _, size, measure, _, heap = query_user
    hub_count = count_hub_lists(cursors)
    for band in range(len(index.band_min_users)):
        start = index.band_offsets[band]
        stop = index.band_offsets[band + 1]
        min_size, max_size, threshold = index.sizes[start], index.sizes[stop - 1], heap.scores[0]
        if min_size >= size and compute_max_similarity(measure, size, min_size) < threshold:
            break
        if index.band_min_users[band] >= heap.ids[0] >> 32:  # No user here wins a tie.
            threshold = np.nextafter(threshold, 2.0)
        min_shared = max(
            query_user.min_shared, compute_min_shared_count(measure, threshold, size, min_size)
        )
        if min_shared > min(len(cursors.positions), max_size):
            continue
        skip_count = min(min_shared - 1, hub_count)
        read_count = cursors.suffix_lengths[skip_count] * index.band_fractions[band]
        if read_count > _DENSE_READS_PER_USER * (stop - start):
            scan_band(query_user, index, band, min_shared, cursors, overlaps)
        else:
            _search_band_with_pruning(
                query_user, index, band, min_shared, skip_count, cursors, overlaps
            )


@kernel(_nrt=False)
def _search_band_with_pruning(
    query_user: QueryUser,
    index: InvertedIndex,
    band: int,
    min_shared: int,
    skip_count: int,
    cursors: PostingCursors,
    overlaps: OverlapCounts,
) -> None:
    """Push the users in `band` with `min_shared` shared items, skipping `skip_count` hub lists."""
    min_count, bits = min_shared - skip_count, combine_hub_masks(cursors, skip_count)
    rank_range = index.band_offsets[band], index.band_offsets[band + 1]
    match_count = count_and_collect_matches(
        index.postings.indices, cursors, skip_count, rank_range, min_count, overlaps
    )
    min_size = index.sizes[rank_range[0]]
    for i in range(match_count):
        rank = overlaps.matched_ranks[i]
        shared_count = get_overlap_count(overlaps, rank)
        if bits:
            prefetch(
                index.hub_bits, overlaps.matched_ranks[min(i + _PREFETCH_DISTANCE, match_count - 1)]
            )
            shared_count += count_bits(index.hub_bits[rank] & bits)
        if shared_count < min_shared:
            continue
        if (
            compute_similarity(query_user.measure, shared_count, query_user.size, min_size)
            >= query_user.heap.scores[0]
        ):
            push_candidate_by_rank(query_user, index, rank, shared_count)
