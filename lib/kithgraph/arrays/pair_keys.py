"""Ragged arrays of non-negative values as sortable keys: `row << 32 | value`."""

import numpy as np

from kithgraph.arrays.ragged import RaggedArray
from kithgraph.arrays.types import Int64Array


def split_pair_keys(sorted_keys: Int64Array, row_count: int) -> RaggedArray:
    """Return the `row_count` rows that `sorted_keys` encode."""
    offsets = sorted_keys.searchsorted(np.arange(row_count + 1) << 32)
    return RaggedArray(offsets, sorted_keys.astype(np.int32))


def merge_rows(first: RaggedArray, second: RaggedArray) -> RaggedArray:
    """Return each row of `first` together with the same row of `second`, ascending."""
    keys = np.concatenate([rows.entry_rows << 32 | rows.values for rows in (first, second)])
    keys.sort(kind="stable")  # This merges sorted runs in linear time.
    return split_pair_keys(keys, len(first.offsets) - 1)
