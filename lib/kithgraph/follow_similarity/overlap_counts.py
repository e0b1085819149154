"""Count each candidate's occurrences in the posting lists of one query user's items."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kithgraph.arrays.bitmap import MISSING_RANK, count_bits, get_rank
from kithgraph.arrays.prefetch import prefetch_range
from kithgraph.arrays.sorted_search import search_sorted
from kithgraph.arrays.types import Int32Array, Int64Array
from kithgraph.follow_similarity.inverted_index import MAX_HUB_COUNT, InvertedIndex
from kithgraph.graphs.adjacency import get_degree
from kithgraph.kernels import kernel

_UNROLL_FACTOR = np.uint64(4)
_PREFETCH_DISTANCE = 3


class PostingCursors(NamedTuple):
    """Read positions in a query user's posting lists, with the hub lists first.

    The unread part of list i is `positions[i]:stops[i]`.
    """

    positions: Int64Array
    stops: Int64Array
    hub_masks: NDArray[np.uint64]
    """The list's bit in `InvertedIndex.hub_bits`, or 0 if it is not a hub list."""
    suffix_lengths: Int64Array
    """Entry i is the total length of the lists from i onward. The last entry is 0."""


class OverlapCounts(NamedTuple):
    """Counters that need no reset: each search counts up from the previous search's maximum."""

    by_rank: NDArray[np.uint32]
    bounds: Int64Array
    """The counter value that represents 0 in this search, and the largest possible value."""
    matched_ranks: Int32Array


def create_overlap_counts(user_count: int) -> OverlapCounts:
    return OverlapCounts(
        np.zeros(user_count, np.uint32), np.zeros(2, np.int64), np.empty(user_count + 1, np.int32)
    )


@kernel(_nrt=False)
def reset_counts(overlaps: OverlapCounts, max_count: int) -> None:
    """Make every count 0, for a search whose counts are at most `max_count`."""
    if overlaps.bounds[1] + max_count >= 2**32:
        overlaps.by_rank[:] = 0
        overlaps.bounds[1] = 0
    overlaps.bounds[0] = overlaps.bounds[1]
    overlaps.bounds[1] += max_count


@kernel
def start_search(
    items: Int32Array, index: InvertedIndex, overlaps: OverlapCounts
) -> PostingCursors:
    """Reset `overlaps` to zero counts, and return cursors on the posting lists of `items`."""
    reset_counts(overlaps, len(items))
    buffer = np.empty((4, MAX_HUB_COUNT + len(items) + 1), np.int64)
    bits = buffer[2].view(np.uint64)
    start, stop = _find_posting_lists(
        items, index, PostingCursors(buffer[0], buffer[1], bits, buffer[3])
    )
    cursors = PostingCursors(
        buffer[0, start:stop], buffer[1, start:stop], bits[start:stop], buffer[3, start : stop + 1]
    )
    _compute_suffix_lengths(cursors)
    return cursors


@kernel(_nrt=False)
def _find_posting_lists(
    items: Int32Array, index: InvertedIndex, cursors: PostingCursors
) -> tuple[int, int]:
    """Fill `cursors` with the posting lists of `items`, and return the range of slots used.

    Hub lists are written just before slot `MAX_HUB_COUNT`, and other lists from that slot onward.
    """
    offsets = index.postings.offsets
    hub_rows = index.hub_rows
    bits = np.uint64(0)
    last = MAX_HUB_COUNT
    min_hub_length = get_degree(index.postings, hub_rows[-1])
    for item in items:
        row = get_rank(index.items, item)
        if row == MISSING_RANK:
            continue
        start, stop, bit = offsets[row], offsets[row + 1], np.uint64(0)
        if stop - start >= min_hub_length:
            for bit_index in range(len(hub_rows)):
                bit |= np.uint64(hub_rows[bit_index] == row) << np.uint64(bit_index)
        cursors.positions[last], cursors.stops[last], cursors.hub_masks[last] = start, stop, 0
        bits, last = bits | bit, last + (bit == 0)
    first = slot = MAX_HUB_COUNT - count_bits(bits)
    while bits:
        bit = bits & ~(bits - np.uint64(1))
        row = hub_rows[count_bits(bit - np.uint64(1))]
        cursors.positions[slot], cursors.stops[slot], cursors.hub_masks[slot] = (
            offsets[row],
            offsets[row + 1],
            bit,
        )
        bits, slot = bits ^ bit, slot + 1
    return first, last


@kernel(_nrt=False)
def count_hub_lists(cursors: PostingCursors) -> int:
    hub_count = 0
    while hub_count < len(cursors.hub_masks) and cursors.hub_masks[hub_count]:
        hub_count += 1
    return hub_count


@kernel(_nrt=False)
def combine_hub_masks(cursors: PostingCursors, list_count: int) -> np.uint64:
    """Return the bitwise OR of the hub masks of the first `list_count` lists."""
    bits = np.uint64(0)
    for i in range(list_count):
        bits |= cursors.hub_masks[i]
    return bits


@kernel(_nrt=False)
def _compute_suffix_lengths(cursors: PostingCursors) -> None:
    """Fill `cursors.suffix_lengths` from the unread length of each list."""
    cursors.suffix_lengths[-1] = 0
    for i in range(len(cursors.positions) - 1, -1, -1):
        cursors.suffix_lengths[i] = (
            cursors.suffix_lengths[i + 1] + cursors.stops[i] - cursors.positions[i]
        )


@kernel(_nrt=False)
def count_and_collect_matches(
    postings: Int32Array,
    cursors: PostingCursors,
    first_list: int,
    rank_range: tuple[int, int],
    min_count: int,
    overlaps: OverlapCounts,
) -> int:
    """Count occurrences of the ranks in `rank_range` in the lists from `first_list` onward.

    Write the ranks whose count reaches `min_count` to `overlaps.matched_ranks`, and return how many
    there are.
    """
    (start, stop), (by_rank, bounds, matched_ranks) = rank_range, overlaps
    zero_value = np.uint32(bounds[0])
    match_value = np.uint32(bounds[0] + min_count)
    match_count = np.uint64(0)
    for i in range(first_list, len(cursors.positions)):
        position, end = _advance_to_rank(postings, cursors, i, start)
        while position < end and postings[position] < stop:
            rank = np.uint32(postings[position])
            counter = np.uint32(max(by_rank[rank], zero_value) + np.uint32(1))
            by_rank[rank], matched_ranks[match_count] = counter, rank
            match_count += np.uint64(counter == match_value)
            position += np.uint64(1)
        cursors.positions[i] = position
    return int(np.int64(match_count))


@kernel(_nrt=False)
def count_overlaps(
    postings: Int32Array,
    cursors: PostingCursors,
    first_list: int,
    rank_range: tuple[int, int],
    overlaps: OverlapCounts,
) -> None:
    """Count occurrences of every rank in `rank_range` in the lists from `first_list` onward.

    Faster per entry than `count_and_collect_matches`, but initializes the whole range.
    """
    (start, stop), by_rank, one = rank_range, overlaps.by_rank, np.uint64(1)
    by_rank[start:stop] = overlaps.bounds[0]
    for i in range(first_list, len(cursors.positions)):
        position, end = _advance_to_rank(postings, cursors, i, start)
        while position + _UNROLL_FACTOR < end and postings[position + _UNROLL_FACTOR] < stop:
            for _ in range(_UNROLL_FACTOR):
                by_rank[np.uint32(postings[position])] += np.uint32(1)
                position += one
        while position < end and postings[position] < stop:
            by_rank[np.uint32(postings[position])] += np.uint32(1)
            position += one
        cursors.positions[i] = position


@kernel(inline="always")
def _advance_to_rank(
    postings: Int32Array, cursors: PostingCursors, i: int, min_rank: int
) -> tuple[np.uint64, np.uint64]:
    """Return the start and end positions of the entries of list `i` from `min_rank` onward.

    Unsigned positions avoid index checks in the callers' loops.
    """
    if i + _PREFETCH_DISTANCE < len(cursors.positions):
        prefetch_range(
            postings,
            cursors.positions[i + _PREFETCH_DISTANCE],
            cursors.positions[i + _PREFETCH_DISTANCE] + 64,
        )
    position, end = np.uint64(cursors.positions[i]), np.uint64(cursors.stops[i])
    if position < end and postings[position] < min_rank:
        position += np.uint64(search_sorted(postings[position:end], min_rank - 1) + 1)
    return position, end


@kernel(inline="always")
def get_overlap_count(overlaps: OverlapCounts, rank: int) -> int:
    """Return the overlap count of `rank`, which the current search must have counted."""
    count: int = overlaps.by_rank[rank] - overlaps.bounds[0]
    return count
