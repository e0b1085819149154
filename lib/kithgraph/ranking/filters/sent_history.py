"""Earlier suggestions, which a cooldown first blocks and which then rank lower if repeated.

A history has many rows for each query. They are therefore moved as lists: one for each run of
consecutive rows that have the same key and age.
"""

import datetime
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.pair_keys import split_pair_keys
from kithgraph.arrays.ragged import RaggedArray
from kithgraph.arrays.types import Float64Array, Int32Array, Int64Array
from kithgraph.tables.dates import TIMESTAMP_TYPE

DEMOTION_FACTOR = 0.5
"""Each day on which a pair was sent, after the first, multiplies its priority by this."""
LIST_FIELDS = pa.field("age", pa.int16()), pa.field("items", pa.large_list(pa.int32()))
"""The age is 0 within the cooldown, and otherwise 1 plus the UTC days before the run's day."""
_AGE_BITS = 15
_MAX_AGE = (1 << _AGE_BITS) - 1
_DAY_MICROSECONDS = 86_400_000_000


class Cooldown(NamedTuple):
    """The run's time, and the period before it in which a sent pair is blocked."""

    as_of: datetime.datetime
    days: float

    def select_earlier_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the rows of `batch` from before the run: not those of a retry or a later run."""
        is_earlier = pc.less(batch["created_at"], pa.scalar(self.as_of, TIMESTAMP_TYPE))
        return batch if is_earlier.true_count == len(batch) else batch.filter(is_earlier)

    def compute_ages(self, times: pa.Array) -> np.ndarray:
        """Return the value of the column `age` for each of `times`, which precede the run."""
        now = pa.scalar(self.as_of, TIMESTAMP_TYPE).value
        microseconds = times.cast(pa.int64()).to_numpy()
        ages = 1 + now // _DAY_MICROSECONDS - microseconds // _DAY_MICROSECONDS
        is_expired = now - microseconds >= self.days * _DAY_MICROSECONDS
        return np.asarray(np.minimum(ages, _MAX_AGE) * is_expired, np.int16)


def group_into_lists(
    rows: pa.RecordBatch, items: Int32Array, key_columns: Sequence[str], cooldown: Cooldown
) -> pa.RecordBatch:
    """Return `key_columns` and `LIST_FIELDS` for each run of `rows` with equal keys and times."""
    run_ends = [pc.run_end_encode(rows[name]).run_ends for name in (*key_columns, "created_at")]
    boundaries = np.sort(np.concatenate([[0], *run_ends]))
    offsets = boundaries[_find_run_starts(boundaries)]
    first_rows = rows.select([*key_columns, "created_at"]).take(offsets[:-1])
    ages = pa.array(cooldown.compute_ages(first_rows["created_at"]))
    lists = first_rows.select(key_columns).append_column(LIST_FIELDS[0], ages)
    return lists.append_column(LIST_FIELDS[1], pa.LargeListArray.from_arrays(offsets, items))


class SentHistory(NamedTuple):
    """What was sent to each query of a batch. The items of a row are distinct and ascending."""

    blocked: RaggedArray
    """The items that were sent within the cooldown."""
    sent_counts: CsrMatrix
    """For each other item, the number of days on which it was sent."""

    @staticmethod
    def from_lists(lists: pa.Table, query_indices: Int64Array, query_count: int) -> "SentHistory":
        """Merge `lists`, whose rows belong to `query_indices`. `query_count` is at most 2¹⁶."""
        item_lists = lists["items"].combine_chunks()
        row_keys = query_indices << (32 + _AGE_BITS) | lists["age"].to_numpy()
        keys = np.repeat(row_keys, item_lists.value_lengths())
        keys |= item_lists.flatten().to_numpy().astype(np.int64) << _AGE_BITS
        keys.sort()
        keys = keys[_find_run_starts(keys)]
        starts = _find_run_starts(keys >> _AGE_BITS)
        counts = np.diff(starts, append=len(keys))
        newest_keys = keys[starts]
        is_blocked = (newest_keys & _MAX_AGE) == 0
        pairs = newest_keys >> _AGE_BITS
        return SentHistory(
            split_pair_keys(pairs[is_blocked], query_count),
            CsrMatrix(*split_pair_keys(pairs[~is_blocked], query_count), counts[~is_blocked]),
        )

    @property
    def has_demotions(self) -> bool:
        return bool(self.sent_counts.values.max(initial=0) > 1)

    def count_demoted(self) -> Int64Array:
        """Return the number of demoted items of each query."""
        return self.sent_counts.filter_entries(self.sent_counts.values > 1).row_lengths

    def get_sent_counts(self, lists: CsrMatrix) -> Int32Array:
        """Return the number of days on which each entry of `lists`, a row per query, was sent."""
        if len(self.sent_counts.indices) == 0:
            return np.zeros(len(lists.indices), np.int32)
        sent_keys, keys = self.sent_counts.entry_keys, lists.entry_keys
        indices = sent_keys.searchsorted(keys).clip(max=len(sent_keys) - 1)
        return np.asarray(self.sent_counts.values[indices] * (sent_keys[indices] == keys), np.int32)

    def compute_priorities(self, lists: CsrMatrix) -> Float64Array:
        """Return the demoted score of each entry of `lists`. A score of 0 becomes negative."""
        scores = np.asarray(lists.values, np.float64)
        if not self.has_demotions:
            return scores
        factors: Float64Array = DEMOTION_FACTOR ** (self.get_sent_counts(lists).clip(1) - 1)
        priorities: Float64Array = np.where(scores > 0, scores * factors, factors - 1)
        return priorities


def _find_run_starts(sorted_keys: Int64Array) -> Int64Array:
    """Return the index of the first occurrence of each of the non-negative `sorted_keys`."""
    return np.flatnonzero(np.diff(sorted_keys, prepend=-1))
