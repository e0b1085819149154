"""One shard of the inverted index for top-k search: the candidates in one range of set sizes.

Users are *ranked* by `compute_rank_keys`, and each item's posting list holds its users by ascending
rank. So a *band* of similar set sizes is one range of ranks, and one contiguous slice of every
posting list. A *hub* is an item with one of the longest posting lists.

    sets       7: {a, b}    8: {a}    9: {b}
    ranks      8, 9, 7
    postings   a: [0, 2]    b: [1, 2]
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kithgraph.arrays.bitmap import Bitmap, RankedBitmap, build_ranked_bitmap, has_member
from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.ragged import compute_offsets
from kithgraph.arrays.sorted_search import mark_run_starts
from kithgraph.arrays.top_k import find_top_k
from kithgraph.arrays.types import Float64Array, Int32Array, Int64Array
from kithgraph.follow_similarity.sets import UserSets
from kithgraph.graphs.sorting import EdgeBlock, pack_edge_keys, sort_edge_block
from kithgraph.kernels import kernel

MAX_HUB_COUNT = 64
_HASH_MULTIPLIER = np.uint32(0x9E3779B1)
"""Fibonacci hashing. The multiplier is odd, so no two users share a key."""
_SIZE_RATIO = 2
_INITIAL_BAND_WIDTHS = (1 << 10, 1 << 15)


class InvertedIndex(NamedTuple):
    """For each item, the ranks of the users whose sets contain it."""

    postings: CsrMatrix
    items: RankedBitmap
    """The indexed items. An item's rank in this bitmap is its row in `postings`."""
    hub_rows: Int32Array
    """The rows of the longest posting lists, longest first."""
    users: Int32Array
    """Node indices by rank. `sizes`, `totals` and `hub_bits` are also indexed by rank."""
    sizes: Int32Array
    totals: Float64Array
    hub_bits: NDArray[np.uint64]
    """Bit h is set if the user is in the posting list `hub_rows[h]`."""
    band_offsets: Int64Array
    """Band b covers the ranks `band_offsets[b]:band_offsets[b + 1]`."""
    band_min_users: Int32Array
    """The smallest node index in each band."""
    band_fractions: Float64Array
    """The expected fraction of a posting list's entries in each band."""


def compute_rank_keys(
    sizes: Int64Array | Int32Array, users: Int64Array | Int32Array, has_budget: bool
) -> Int64Array:
    """Return keys that order `users` by set size, then by id or, if `has_budget`, by its hash.

    Id order lets an exact search prune ties. A budget is spent on the first ranks, where id order
    would favour small ids.
    """
    if not has_budget:
        return pack_edge_keys(sizes, users)
    return pack_edge_keys(sizes, users.astype(np.uint32) * _HASH_MULTIPLIER)


def build_inverted_index(blocks: list[UserSets], has_budget: bool) -> InvertedIndex:
    """Return the index of the sets in `blocks`, which must be non-empty sets. Empties `blocks`."""
    users, sizes, totals = (
        np.concatenate([getattr(sets, field) for sets in blocks])
        for field in ("nodes", "sizes", "totals")
    )
    order = np.argsort(compute_rank_keys(sizes, users, has_budget))
    ranks = np.empty_like(users)
    ranks[order] = np.arange(len(users))
    keys, weights, _ = sort_edge_block(_build_posting_keys(blocks, ranks))
    posting_ranks = keys.astype(np.int32)
    keys >>= 32
    items = keys.astype(np.int32)
    del keys  # The peak memory of this function limits the size of a shard.
    offsets = np.flatnonzero(np.append(mark_run_starts(items), True))
    items = items[offsets[:-1]]
    postings = CsrMatrix(offsets, posting_ranks, weights)
    users, sizes = users[order], sizes[order]
    hub_rows = find_top_k(postings.row_lengths, MAX_HUB_COUNT).astype(np.int32)
    hub_bits, band_offsets = np.zeros(len(users), np.uint64), _compute_band_offsets(sizes)
    for bit_index, hub_row in enumerate(hub_rows):
        hub_bits[posting_ranks[postings.offsets[hub_row] : postings.offsets[hub_row + 1]]] |= (
            np.uint64(1 << bit_index)
        )
    return InvertedIndex(
        postings,
        build_ranked_bitmap(items),
        hub_rows,
        users,
        sizes,
        totals[order] if len(totals) else totals,
        hub_bits,
        band_offsets,
        np.minimum.reduceat(users, band_offsets[:-1]),
        _compute_band_fractions(sizes, band_offsets),
    )


def select_subsets(sets: UserSets, rows: Int64Array, item_filter: Bitmap) -> UserSets:
    """Return `rows` of `sets`, restricted to the items in `item_filter`.

    Rows that become empty are dropped. `sizes` and `totals` keep their original values.
    """
    lengths, items, weights = _filter_items(sets.items, rows, item_filter)
    rows, totals = rows[lengths > 0], sets.totals
    adjacency = CsrMatrix(compute_offsets(lengths[lengths > 0]), items, weights)
    return UserSets(
        sets.nodes[rows], adjacency, sets.sizes[rows], totals[rows] if len(totals) else totals
    )


def _build_posting_keys(blocks: list[UserSets], ranks: Int32Array) -> EdgeBlock:
    """Return the key `item << 32 | rank` and the weight of every set member. Empties `blocks`."""
    weights = np.concatenate([sets.items.values for sets in blocks])
    keys = np.empty(sum(len(sets.items.indices) for sets in blocks), np.int64)
    unfilled_keys = keys
    while blocks:
        offsets, items, _ = blocks.pop(0).items
        block_ranks, ranks = np.split(ranks, [len(offsets) - 1])
        unfilled_keys[: len(items)] = pack_edge_keys(
            items, np.repeat(block_ranks, np.diff(offsets))
        )
        unfilled_keys = unfilled_keys[len(items) :]
    return EdgeBlock(keys, weights)


def _compute_band_fractions(sizes: Int32Array, band_offsets: Int64Array) -> Float64Array:
    """Return each band's fraction of the sum of `sizes`."""
    return np.asarray(np.add.reduceat(sizes, band_offsets[:-1], dtype=np.int64) / sizes.sum())


def _compute_band_offsets(sizes: Int32Array) -> Int64Array:
    """Return the boundaries that split the ascending `sizes` into bands of similar size.

    A size class with many users starts with short bands, which raise the pruning threshold for the
    remainder of the class.
    """
    size_classes = np.floor(np.log(sizes) / np.log(_SIZE_RATIO))
    starts = np.flatnonzero(np.diff(size_classes, prepend=-1))
    stops = np.append(starts[1:], len(sizes))
    initial_band_starts = [
        (starts + width)[starts + 4 * width < stops] for width in _INITIAL_BAND_WIDTHS
    ]
    return np.sort(np.concatenate([starts, *initial_band_starts, [len(sizes)]]))


@kernel
def _filter_items(
    items: CsrMatrix, rows: Int64Array, item_filter: Bitmap
) -> tuple[Int64Array, Int32Array, Float64Array]:
    """Return the row lengths, items and weights of `rows`, restricted to `item_filter`."""
    capacity = 0
    for row in rows:  # The array expression would take longer to compile than the whole kernel.
        capacity += items.offsets[row + 1] - items.offsets[row]
    lengths, indices = np.empty(len(rows), np.int64), np.empty(capacity, np.int32)
    weights, count = np.empty(capacity if len(items.values) else 0), 0
    for i, row in enumerate(rows):
        row_start = count
        for position in range(items.offsets[row], items.offsets[row + 1]):
            indices[count] = items.indices[position]
            if len(weights):
                weights[count] = items.values[position]
            count += has_member(item_filter, items.indices[position])
        lengths[i] = count - row_start
    return lengths, indices[:count], weights[:count]
