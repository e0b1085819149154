"""Users' sets, and kernels that compute their intersections.

An *item* is a member of a set: a followee or, with `--sets followers`, a follower. One set is
marked in a bitmap, and any number of other sets are then scanned against it.
"""

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.bitmap import Bitmap, has_member
from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.prefetch import prefetch, prefetch_range
from kithgraph.arrays.types import Float64Array, Int32Array
from kithgraph.kernels import kernel

_CHUNK_SIZE, _PREFETCH_DISTANCE = 64, 256
"""Items scanned between prefetches, and how far ahead. A burst of prefetches stalls the CPU."""


class UserSets(NamedTuple):
    """The sets of a block of users. Row i of every field belongs to the user `nodes[i]`."""

    nodes: Int32Array
    """Node indices, ascending."""
    items: CsrMatrix
    """Each user's items, including those that `max_popularity` excludes from the counts."""
    sizes: Int32Array
    """The number of counted items in each set."""
    totals: Float64Array
    """The total weight of each set's counted items; empty unless the measure is weighted."""


class ScoringRules(NamedTuple):
    """The parameters for scoring a pair of sets."""

    measure: int
    min_similarity: float
    min_shared: int
    counted_items: Bitmap
    """The items whose popularity is at most `max_popularity`."""


@kernel
def sum_counted_weights(items: CsrMatrix, counted_items: Bitmap) -> Float64Array:
    """Return each row's total weight over `counted_items`. Without weights, each item counts 1."""
    sums = np.zeros(len(items.offsets) - 1)
    for row in range(len(sums)):
        for position in range(items.offsets[row], items.offsets[row + 1]):
            weight = items.values[position] if len(items.values) else 1.0
            sums[row] += weight * has_member(counted_items, items.indices[position])
    return sums


@kernel
def mark_items(bitmap: Bitmap, items: Int32Array, counted_items: Bitmap) -> None:
    """Set the bit in `bitmap` of each of `items` that is in `counted_items`."""
    for item in items:
        bitmap[np.uint32(item >> 5)] |= np.uint32(has_member(counted_items, item) << (item & 31))


@kernel
def unmark_items(bitmap: Bitmap, items: Int32Array) -> None:
    """Reset `bitmap` to zero, given that only bits of `items` are set."""
    if len(items) > len(bitmap) // 16:
        bitmap[:] = 0
        return
    for item in items:
        bitmap[np.uint32(item >> 5)] = 0


@kernel(_nrt=False)
def count_shared_items(bitmap: Bitmap, items: CsrMatrix, rows: Int32Array, i: int) -> int:
    """Return how many items of row `rows[i]` are set in `bitmap`.

    Prefetches ahead within the row, and then the start of row `rows[i + 1]`.
    """
    prefetch(items.offsets, rows[min(i + 4, len(rows) - 1)])
    position, end = np.uint64(items.offsets[rows[i]]), np.uint64(items.offsets[rows[i] + 1])
    next_row, shared_count = rows[min(i + 1, len(rows) - 1)], 0
    while position + np.uint64(_PREFETCH_DISTANCE) < end:
        prefetch_range(
            items.indices,
            np.int64(position) + _PREFETCH_DISTANCE,
            np.int64(position) + _PREFETCH_DISTANCE + _CHUNK_SIZE,
        )
        shared_count += _count_marked(
            bitmap, items.indices[position : position + np.uint64(_CHUNK_SIZE)]
        )
        position += np.uint64(_CHUNK_SIZE)
    start, stop = items.offsets[next_row], items.offsets[next_row + 1]
    prefetch_range(items.indices, start, min(stop, start + _PREFETCH_DISTANCE))
    return shared_count + _count_marked(bitmap, items.indices[position:end])


@kernel(_nrt=False)
def sum_shared_weights(
    bitmap: Bitmap, marked_items: CsrMatrix, marked_row: int, items: CsrMatrix, row: int
) -> float:
    """Return the sum of the smaller weight over the items that `row` shares with `marked_row`.

    `bitmap` must hold the items of `marked_row`.
    """
    total = 0.0
    marked_position = marked_items.offsets[marked_row]
    marked_end = marked_items.offsets[marked_row + 1]
    for position in range(items.offsets[row], items.offsets[row + 1]):
        if has_member(bitmap, items.indices[position]):
            marked_position += np.searchsorted(
                marked_items.indices[marked_position:marked_end], items.indices[position]
            )
            total += min(marked_items.values[marked_position], items.values[position])
    return total


@kernel(inline="always")
def _count_marked(bitmap: Bitmap, items: Int32Array) -> int:
    """Return how many of `items` are set in `bitmap`.

    This is the hot loop. Unsigned 32-bit arithmetic avoids index checks and allows vectorization.
    """
    shared_count = np.uint32(0)
    for i in range(len(items)):
        item = np.uint32(items[i])
        word = bitmap[np.uint32(item >> np.uint32(5))]
        shared_count = np.uint32(
            shared_count + (np.uint32(word >> np.uint32(item & 31)) & np.uint32(1))
        )
    return int(shared_count)
