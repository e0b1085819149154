"""What approximate search adds to an index shard, for the items whose posting lists are long.

An item is *frequent* if it is in more sets than a threshold, and otherwise *rare*. Frequent items
have *labels* from 0, by ascending popularity. A user's *signature* is a 64-bit Bloom filter of its
labels. Each entry of a frequent item's posting list has a copy of its user's signature, so a scan
rejects most users without a cache miss.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kithgraph.arrays.bitmap import MISSING_RANK, RankedBitmap, build_ranked_bitmap, get_rank
from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.ragged import RaggedArray, compute_offsets
from kithgraph.arrays.types import Int32Array, Int64Array, to_read_only
from kithgraph.follow_similarity.inverted_index import InvertedIndex
from kithgraph.kernels import kernel

SIGNATURE_BITS = 64
RANKS_PER_SIZE_SAMPLE = 256
RARE_LABEL = np.iinfo(np.int32).max


class FrequentItems(NamedTuple):
    """The frequent items of the whole graph."""

    members: RankedBitmap
    labels: Int32Array
    """Indexed by an item's rank in `members`."""
    items: Int32Array
    """Node indices by label. `popularities` is also indexed by label."""
    popularities: Int64Array


class SignatureIndex(NamedTuple):
    """The frequent items of the users of one `InvertedIndex`."""

    labels: CsrMatrix
    """Each user's labels, by rank."""
    user_signatures: NDArray[np.uint64]
    posting_starts: Int64Array
    """By label, the start of the item's list in `InvertedIndex.postings`."""
    entry_offsets: Int64Array
    """By label, the range of `entry_signatures` that is parallel to that list."""
    entry_signatures: NDArray[np.uint64]
    sampled_sizes: Int32Array
    """The set size at every `RANKS_PER_SIZE_SAMPLE`-th rank: a lower bound that stays in cache."""


def label_frequent_items(items: Int32Array, popularities: Int64Array) -> FrequentItems:
    """Assign labels to the ascending `items`, whose numbers of sets are `popularities`."""
    order = np.argsort(popularities, kind="stable")
    labels = np.argsort(order).astype(np.int32)
    return FrequentItems(build_ranked_bitmap(items), labels, items[order], popularities[order])


def build_signature_index(index: InvertedIndex, frequent: FrequentItems) -> SignatureIndex:
    """Return the signatures and labels of the users of `index`."""
    rows = _get_ranks(to_read_only(index.items), frequent.items)
    starts = index.postings.offsets[rows]
    lengths = np.where(rows == MISSING_RANK, 0, index.postings.offsets[rows + 1] - starts)
    lists = RaggedArray(compute_offsets(lengths), np.empty(lengths.sum(), np.int32))
    offsets, labels, signatures = _transpose_lists(
        index.postings.indices, starts, lists, len(index.users)
    )
    return SignatureIndex(
        CsrMatrix(offsets, labels, np.empty(0)),
        signatures,
        starts,
        lists.offsets,
        signatures[lists.values],
        index.sizes[::RANKS_PER_SIZE_SAMPLE].copy(),
    )


def split_sets(
    items: CsrMatrix, frequent: FrequentItems
) -> tuple[Int64Array, RaggedArray, RaggedArray]:
    """Return an order of the non-empty rows of `items`, and in it their rare items and labels.

    Rows are ordered by their first label, so that consecutive searches read the same memory.
    """
    labels = np.append(frequent.labels, np.int32(RARE_LABEL))[
        _get_ranks(frequent.members, items.indices)
    ]
    order = np.argsort(np.minimum.reduceat(labels, items.offsets[:-1]), kind="stable")
    return order, *_partition_rows(items, labels, order)


@kernel(inline="always")
def get_signature_bit(label: int) -> np.uint64:
    """Return the bit of `label`. The most popular items have distinct bits."""
    return np.uint64(1) << np.uint64(label & (SIGNATURE_BITS - 1))


@kernel
def _get_ranks(bitmap: RankedBitmap, values: Int32Array) -> Int32Array:
    """Return `get_rank(bitmap, value)` for each of `values`."""
    ranks = np.empty(len(values), np.int32)
    for i, value in enumerate(values):
        ranks[i] = get_rank(bitmap, value)
    return ranks


@kernel
def _transpose_lists(
    postings: Int32Array, starts: Int64Array, lists: RaggedArray, user_count: int
) -> tuple[Int64Array, Int32Array, NDArray[np.uint64]]:
    """Fill `lists` from `postings` at `starts`. Return each rank's offset, labels and signature."""
    offsets, signatures = np.zeros(user_count + 2, np.int64), np.zeros(user_count, np.uint64)
    for label, start in enumerate(starts):
        for entry in range(lists.offsets[label], lists.offsets[label + 1]):
            rank = lists.values[entry] = postings[start + entry - lists.offsets[label]]
            offsets[rank + 2] += 1
            signatures[rank] |= get_signature_bit(label)
    for rank in range(user_count):
        offsets[rank + 2] += offsets[rank + 1]
    labels = np.empty(len(lists.values), np.int32)
    for label in range(len(starts)):
        for rank in lists.values[lists.offsets[label] : lists.offsets[label + 1]]:
            labels[offsets[rank + 1]] = label
            offsets[rank + 1] += 1
    return offsets[:-1], labels, signatures


@kernel
def _partition_rows(
    items: CsrMatrix, labels: Int32Array, order: Int64Array
) -> tuple[RaggedArray, RaggedArray]:
    """Return the rare items and the sorted `labels` of the rows `order` of `items`."""
    rare = RaggedArray(np.zeros(len(order) + 1, np.int64), np.empty(len(labels), np.int32))
    frequent = RaggedArray(np.zeros(len(order) + 1, np.int64), np.empty(len(labels), np.int32))
    rare_count, label_count = 0, 0
    for i, row in enumerate(order):
        for position in range(items.offsets[row], items.offsets[row + 1]):
            rare.values[rare_count] = items.indices[position]
            frequent.values[label_count] = labels[position]
            rare_count += labels[position] == RARE_LABEL
            label_count += labels[position] != RARE_LABEL
        rare.offsets[i + 1], frequent.offsets[i + 1] = rare_count, label_count
        if label_count - frequent.offsets[i] > 1:
            frequent.values[frequent.offsets[i] : label_count].sort()
    return (
        RaggedArray(rare.offsets, rare.values[:rare_count]),
        RaggedArray(frequent.offsets, frequent.values[:label_count]),
    )
