"""Allocate items to queries across tasks, when an item may be in only so many lists.

In each round, every query requests its next items that are not full, one for each free slot. Each
item accepts its requests of highest priority, up to its remaining capacity. Ties are broken by a
hash of the query and the item, so the result is independent of the partitioning.

The only state is each item's load and, once it is full, its cutoff: the last request that it
accepted. A task replays its queries' rounds from the cutoffs. Unlike in `capacity`, no task sees
all queries.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kithgraph.arrays.bitmap import MISSING_RANK, RankedBitmap, build_ranked_bitmap, get_rank
from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.ragged import compute_entry_ranks, compute_offsets
from kithgraph.arrays.types import Int32Array, Int64Array, to_read_only
from kithgraph.graphs.grouping import get_rows_per_task
from kithgraph.graphs.hashing import Hashes, mix_bits
from kithgraph.graphs.ids import group_row_indices
from kithgraph.kernels import kernel
from kithgraph.runtime import sizing
from kithgraph.runtime.blocks import Blocks
from kithgraph.runtime.shared_scratch import get_shared_scratch
from kithgraph.runtime.sharing import Broadcast, broadcast

_MAX_ROUNDS = 32
"""Each round is a shuffle. If all queries prefer the same items, it fills only one list's worth."""
_RECORD = np.dtype([("priority", "f8"), ("tie_key", "u8"), ("item", "i4"), ("round", "i4")])
_Records = NDArray[np.void]
"""Requests or cutoffs, of type `_RECORD`. A higher priority wins, and then a higher tie key."""


class Preferences(NamedTuple):
    """Some queries' items in order of preference. The values of `lists` are their priorities."""

    lists: CsrMatrix
    slot_counts: Int64Array
    query_hashes: Hashes


class _ItemPartition(NamedTuple):
    """The state of the items whose index has one remainder modulo the partition count."""

    items: Int32Array = np.empty(0, np.int32)
    """The items that were requested, ascending."""
    loads: Int64Array = np.empty(0, np.int64)
    cutoffs: _Records = np.empty(0, _RECORD)


class Cutoffs(NamedTuple):
    """The cutoff of every full item, ascending by item."""

    records: _Records
    bitmap: RankedBitmap
    first_round: int
    """The round from which the current preferences compete."""

    @property
    def full_items(self) -> Int32Array:
        return np.ascontiguousarray(self.records["item"])

    def replay(self, preferences: Preferences, rounds: range) -> tuple[Int64Array, _Records]:
        """Return the entries of `preferences` accepted in `rounds`, and their requests.

        A round that has no cutoffs yet accepts all its requests.
        """
        lists, slot_counts, query_hashes = preferences
        capacity = np.minimum(slot_counts, lists.row_lengths).sum()
        entries, requests = np.empty(capacity, np.int64), np.empty(capacity, _RECORD)
        read_only = Preferences(
            lists.to_read_only(), to_read_only(slot_counts), to_read_only(query_hashes)
        )
        count = _replay_rounds(self, read_only, rounds.start, rounds.stop, entries, requests)
        return entries[:count], requests[:count]


class Allocation(NamedTuple):
    """A handle on the items' state, small enough for a task's closure."""

    max_load: int
    partitions: Sequence[Broadcast[_ItemPartition]]
    rounds: range = range(0)
    """The rounds of the latest call to `allocate`."""

    @staticmethod
    def create(max_load: int, slot_count: int) -> "Allocation":
        """Return an empty allocation, partitioned for queries that have `slot_count` slots."""
        partition_count = sizing.get_task_count(slot_count, get_rows_per_task())
        return Allocation(max_load, [broadcast(_ItemPartition())] * partition_count)

    def allocate(self, preferences: Blocks[Preferences]) -> "Allocation":
        """Return the state after serving `preferences` from the remaining capacity."""
        allocation = self._replace(rounds=range(self.rounds.stop, self.rounds.stop))
        for _ in range(_MAX_ROUNDS):
            allocation, has_rejections = allocation._run_round(preferences)
            if not has_rejections:
                break
        return allocation

    def read_cutoffs(self) -> Cutoffs:
        """Return the cutoffs of all partitions. Call it in a task."""
        records = np.concatenate([handle.open().cutoffs for handle in self.partitions])
        items = np.ascontiguousarray(records["item"])
        return Cutoffs(records[np.argsort(items)], build_ranked_bitmap(items), self.rounds.start)

    def _run_round(self, preferences: Blocks[Preferences]) -> tuple["Allocation", bool]:
        """Return the state after one more round, and whether it rejected a request."""
        directory, partition_count = get_shared_scratch(), len(self.partitions)
        rounds = range(self.rounds.start, self.rounds.stop + 1)

        def send_requests(blocks: Iterator[Preferences]) -> Iterator[tuple[int, _Records]]:
            cutoffs = self.read_cutoffs()
            parts = [cutoffs.replay(block, rounds[-1:])[1] for block in blocks]
            # One request beyond the cap tells the item's task that it rejects some.
            requests = _limit_requests(
                np.concatenate([cutoffs.records[:0], *parts]), self.max_load + 1
            )
            for partition, indices in group_row_indices(requests["item"] % partition_count):
                yield partition, requests.take(indices)

        def update_partition(
            messages: Iterator[_Records],
        ) -> Iterator[tuple[int, Broadcast[_ItemPartition], bool]]:
            if parts := list(messages):
                requests = np.concatenate(parts)
                index = int(requests["item"][0] % partition_count)
                state = self.partitions[index].open()
                state, has_rejections = _accept_requests(state, requests, self.max_load)
                yield index, Broadcast(directory, directory.save_value(state)), has_rejections

        shuffled = preferences.map_partitions(send_requests).shuffle(partition_count)
        updates = shuffled.map_partitions(update_partition).collect()
        shuffled.release()
        partitions = list(self.partitions)
        for index, handle, _ in updates:
            partitions[index] = handle
        allocation = self._replace(partitions=partitions, rounds=rounds)
        return allocation, any(has_rejections for _, _, has_rejections in updates)


def _sort_requests(requests: _Records) -> _Records:
    """Return `requests` by ascending item, and within an item from the best to the worst."""
    return requests.take(
        np.lexsort((~requests["tie_key"], -requests["priority"], requests["item"]))
    )


def _limit_requests(requests: _Records, max_count: int) -> _Records:
    """Return the best `max_count` of each item's `requests`."""
    items, counts = np.unique(requests["item"], return_counts=True)
    is_contested = np.isin(requests["item"], items[counts > max_count])
    contested = _sort_requests(requests.compress(is_contested))
    ranks = compute_entry_ranks(compute_offsets(counts[counts > max_count]))
    return np.append(requests.compress(~is_contested), contested.compress(ranks < max_count))


def _accept_requests(
    state: _ItemPartition, requests: _Records, max_load: int
) -> tuple[_ItemPartition, bool]:
    """Return `state` after one round's `requests`, and whether any of them was rejected."""
    requested_items, counts = np.unique(requests["item"], return_counts=True)
    items = np.sort(np.append(state.items, requested_items[~np.isin(requested_items, state.items)]))
    loads = np.zeros(len(items), np.int64)
    loads[items.searchsorted(state.items)] = state.loads
    indices = items.searchsorted(requested_items)
    capacities = max_load - loads[indices]
    loads[indices] += np.minimum(counts, capacities)

    is_full = counts >= capacities
    contested = _sort_requests(
        requests.compress(np.isin(requests["item"], requested_items[is_full]))
    )
    cutoffs = contested[compute_offsets(counts[is_full])[:-1] + capacities[is_full] - 1]
    has_rejections = bool((counts > capacities).any())
    return _ItemPartition(items, loads, np.append(state.cutoffs, cutoffs)), has_rejections


@kernel
def _replay_rounds(
    cutoffs: Cutoffs,
    preferences: Preferences,
    start_round: int,
    stop_round: int,
    entries: Int64Array,
    requests: _Records,
) -> int:
    """Write the entries accepted from `start_round` on, and their requests. Return the count."""
    lists, count = preferences.lists, 0
    for query in range(len(preferences.slot_counts)):
        entry, stop = lists.offsets[query], lists.offsets[query + 1]
        free_slots = preferences.slot_counts[query]
        for round_index in range(cutoffs.first_round, stop_round):
            request_count = free_slots
            while request_count and entry < stop:
                item, priority = lists.indices[entry], lists.values[entry]
                tie_key = mix_bits(preferences.query_hashes[query] + np.uint64(item))
                is_requested = is_accepted = True
                rank = get_rank(cutoffs.bitmap, item)
                if rank != MISSING_RANK:
                    cutoff = cutoffs.records[rank]
                    is_requested = round_index <= cutoff.round
                    is_accepted = round_index < cutoff.round
                    if round_index == cutoff.round:
                        is_tied = priority == cutoff.priority
                        is_accepted = (
                            tie_key >= cutoff.tie_key if is_tied else priority > cutoff.priority
                        )
                if is_accepted and round_index >= start_round:
                    request = requests[count]
                    request.item, request.round = item, round_index
                    request.priority, request.tie_key = priority, tie_key
                    entries[count] = entry
                    count += 1
                free_slots -= is_accepted
                request_count -= is_requested
                entry += 1
            if free_slots == 0 or entry == stop:
                break
    return count
