"""Translate between users' ids and node indices.

Indices are assigned in ascending id order (strings by their UTF-8 bytes), so both sort alike. Each
shard holds one range of the ids, and an open-addressing hash table from id to index.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from kithgraph.arrays.prefetch import prefetch
from kithgraph.arrays.ragged import compute_offsets
from kithgraph.arrays.types import Int32Array, Int64Array
from kithgraph.graphs.hashing import Hashes, StringBuffers, hash_ids, to_string_buffers
from kithgraph.kernels import kernel
from kithgraph.runtime.blocks import Blocks
from kithgraph.runtime.shared_directory import SharedDirectory
from kithgraph.runtime.tasks import parallelize_range
from kithgraph.tables.id_domains import IdDomain
from kithgraph.tables.ids import as_id_type

MISSING_INDEX = -1
_PREFETCH_DISTANCE = 8


def concatenate_ids(chunks: list[pa.Array]) -> pa.Array:
    """Concatenate `chunks` into one array, which may hold more than 2 GiB of text."""
    ids = pa.chunked_array(chunks)
    return (ids if pa.types.is_integer(ids.type) else ids.cast(pa.large_string())).combine_chunks()


def build_id_arrays(sorted_ids: pa.Array) -> dict[str, NDArray[Any]]:
    """Return the arrays of an `IdIndex` by name. `sorted_ids` must be distinct and ascending."""
    slots = {"id-slots": _build_hash_table(hash_ids(sorted_ids))}
    if pa.types.is_integer(sorted_ids.type):
        return slots | {"id-values": sorted_ids.to_numpy()}
    offsets, text = to_string_buffers(sorted_ids)
    return slots | {"id-offsets": offsets, "id-text": text[: offsets[-1]]}


class IdIndex:
    """A two-way map between ids and indices, over arrays that are usually memory-mapped."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._slots = arrays["id-slots"]
        if "id-values" in arrays:
            self.type = pa.int64()
            self._values = pa.array(arrays["id-values"])
        else:
            self.type = pa.string()
            offsets, text = pa.py_buffer(arrays["id-offsets"]), pa.py_buffer(arrays["id-text"])
            count = len(arrays["id-offsets"]) - 1
            self._values = pa.LargeStringArray.from_buffers(count, offsets, text)

    def __len__(self) -> int:
        return len(self._values)

    def take(self, indices: ArrayLike) -> pa.Array:
        """Return the id at each of `indices`."""
        return self._values.take(indices).cast(self.type)

    def lookup_indices(self, ids: pa.Array | pa.ChunkedArray) -> Int32Array:
        """Return the index of each of `ids`, or `MISSING_INDEX` for a null or unknown id."""
        ids = _to_id_array(ids, self.type)
        if ids.null_count:
            indices = np.full(len(ids), MISSING_INDEX, np.int32)
            indices[np.asarray(pc.is_valid(ids))] = self.lookup_indices(ids.drop_null())
            return indices
        if self.type == pa.int64():
            return _lookup_integers(
                self._slots, self._values.to_numpy(), ids.to_numpy(), hash_ids(ids)
            )
        return _lookup_strings(
            self._slots, to_string_buffers(self._values), to_string_buffers(ids), hash_ids(ids)
        )


class IdShard(NamedTuple):
    """One stored `IdIndex`: its smallest id, its length, and the file name of each array."""

    first: int | str
    length: int
    files: dict[str, str]


@dataclass(frozen=True)
class ShardedIds:
    """A sharded `IdIndex`, mapped one shard at a time. Small enough for a task's closure."""

    directory: SharedDirectory
    type: pa.DataType
    shards: list[IdShard]
    start: int = 0
    """The node index of the first id."""
    _open_shards: dict[int, IdIndex] | None = None

    def __len__(self) -> int:
        return int(self._shard_starts[-1] - self.start)

    def with_shard_cache(self) -> ShardedIds:
        """Return a copy that keeps each shard mapped after first use, for many small lookups."""
        return replace(self, _open_shards={})

    def take(self, indices: ArrayLike) -> pa.Array:
        """Return the id of each of the node `indices`."""
        indices = np.asarray(indices, np.int64)
        if len(self.shards) == 1:
            return self._open_shard(0).take(indices - self.start)
        groups = list(group_row_indices(_find_integer_ranges(self._shard_starts[1:-1], indices)))
        shard_ids = [
            self._open_shard(i).take(indices[rows] - self._shard_starts[i]) for i, rows in groups
        ]
        inverse_order, start = np.empty(len(indices), np.int64), 0
        for _, rows in groups:
            inverse_order[rows] = np.arange(start, start + len(rows))
            start += len(rows)
        return pa.concat_arrays(shard_ids or [pa.array([], self.type)]).take(inverse_order)

    def lookup_indices(self, ids: pa.Array | pa.ChunkedArray) -> Int32Array:
        """Return the node index of each of `ids`, or `MISSING_INDEX` if null or unknown."""
        ids = _to_id_array(ids, self.type)
        indices = np.full(len(ids), MISSING_INDEX, np.int32)
        for i, rows in (
            group_row_indices(find_id_ranges(self._shard_boundaries, ids)) if self.shards else []
        ):
            shard_indices = self._open_shard(i).lookup_indices(ids.take(rows))
            indices[rows] = np.where(
                shard_indices == MISSING_INDEX,
                MISSING_INDEX,
                shard_indices + int(self._shard_starts[i]),
            )
        return indices

    def read_shard(self, index: int) -> pa.Array:
        """Return all the ids of one shard."""
        return self._open_shard(index).take(np.arange(self.shards[index].length))

    def to_domain(self) -> IdDomain:
        """Return these ids as the domain of the columns that refer to them."""
        unmapped = replace(self, _open_shards=None)

        def read_ids() -> Blocks[pa.Array]:
            return parallelize_range(len(self.shards), 1).flat_map(iter).map(unmapped.read_shard)

        return IdDomain("the graph's `src` or `dst`", self.type, read_ids)

    @cached_property
    def _shard_starts(self) -> Int64Array:
        """The first node index of each shard, followed by the end of the last shard."""
        return self.start + compute_offsets(
            np.array([shard.length for shard in self.shards], np.int64)
        )

    @cached_property
    def _shard_boundaries(self) -> pa.Array:
        """The smallest id of each shard after the first."""
        return pa.array([shard.first for shard in self.shards[1:]], self.type)

    def _open_shard(self, shard_index: int) -> IdIndex:
        open_shards = {} if self._open_shards is None else self._open_shards
        if shard_index not in open_shards:
            files = self.shards[shard_index].files
            open_shards[shard_index] = IdIndex(
                {name: self.directory.load_array(file) for name, file in files.items()}
            )
        return open_shards[shard_index]


def find_id_ranges(boundaries: pa.Array, ids: pa.Array) -> Int32Array:
    """Return, for each of `ids`, the number of ascending `boundaries` that are at most that id.

    The result for a null id is unspecified.
    """
    if not len(boundaries):
        return np.zeros(len(ids), np.int32)
    if pa.types.is_integer(ids.type):
        values = (ids.fill_null(0) if ids.null_count else ids).to_numpy()
        return _find_integer_ranges(boundaries.to_numpy(), values)
    return _find_string_ranges(to_string_buffers(boundaries), to_string_buffers(ids))


def group_row_indices(groups: NDArray[np.integer]) -> Iterator[tuple[int, Int64Array]]:
    """Yield each distinct value of the small integers `groups`, with its ascending row indices."""
    group_count = int(groups.max(initial=0)) + 1
    order, offsets = _sort_by_group(groups.astype(np.int32, copy=False), group_count)
    for group in np.flatnonzero(np.diff(offsets)).tolist():
        yield group, order[offsets[group] : offsets[group + 1]]


def _to_id_array(ids: pa.Array | pa.ChunkedArray, id_type: pa.DataType) -> pa.Array:
    """Convert `ids` to one contiguous array of `id_type`."""
    ids = as_id_type(ids, id_type)
    return ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids


@kernel
def _sort_by_group(groups: Int32Array, group_count: int) -> tuple[Int64Array, Int64Array]:
    """Return the stable counting-sort order of `groups`, and each group's offset in that order."""
    offsets = np.zeros(group_count + 2, np.int64)
    for group in groups:
        offsets[group + 2] += 1
    for group in range(1, len(offsets)):
        offsets[group] += offsets[group - 1]
    order = np.empty(len(groups), np.int64)
    for i, group in enumerate(groups):
        order[offsets[group + 1]] = i
        offsets[group + 1] += 1
    return order, offsets[:-1]


@kernel
def _find_integer_ranges(boundaries: Int64Array, ids: Int64Array) -> Int32Array:
    """Implement `find_id_ranges` for integers, by branchless binary search on batches of `ids`."""
    ranges = np.zeros(len(ids), np.int32)
    for start in range(0, len(ids), 1024):
        batch_ids, batch_ranges, size = (
            ids[start : start + 1024],
            ranges[start : start + 1024],
            len(boundaries) + 1,
        )
        while size > 1:
            half = size // 2
            for i in range(len(batch_ids)):
                batch_ranges[i] += half * (
                    boundaries[np.uint32(batch_ranges[i] + half - 1)] <= batch_ids[i]
                )
            size -= half
    return ranges


@kernel
def _find_string_ranges(boundaries: StringBuffers, ids: StringBuffers) -> Int32Array:
    """Implement `find_id_ranges` for strings, by binary search."""
    ranges = np.zeros(len(ids.offsets) - 1, np.int32)
    for i in range(len(ranges)):
        size = len(boundaries.offsets)
        while size > 1:
            half = size // 2
            ranges[i] += half * (_compare_strings(boundaries, ranges[i] + half - 1, ids, i) <= 0)
            size -= half
    return ranges


@kernel
def _build_hash_table(id_hashes: Hashes) -> Int32Array:
    """Return the slots of a linear-probing table of indices into `id_hashes`, at most half full."""
    size = 2
    while size < 2 * len(id_hashes):
        size *= 2
    slots = np.full(size, MISSING_INDEX, np.int32)
    for index in range(len(id_hashes)):
        slot = np.int64(id_hashes[index]) & (size - 1)
        while slots[slot] != MISSING_INDEX:
            slot = (slot + 1) & (size - 1)
        slots[slot] = index
    return slots


@kernel
def _lookup_integers(
    slots: Int32Array, stored_ids: Int64Array, query_ids: Int64Array, id_hashes: Hashes
) -> Int32Array:
    """Return the index in `stored_ids` of each of `query_ids`, or `MISSING_INDEX`.

    `slots` is the hash table of `stored_ids`, and `id_hashes` has the hashes of `query_ids`.
    """
    mask = len(slots) - 1
    indices = np.empty(len(query_ids), np.int32)
    probed_ids = np.empty(len(query_ids), np.int64)
    # Two loops with no branches let the processor wait for many cache misses at once.
    for i in range(len(query_ids)):
        indices[i] = slots[np.int64(id_hashes[i]) & mask]
    for i in range(len(query_ids)):
        probed_ids[i] = stored_ids[max(indices[i], 0)]
    for i in range(len(query_ids)):
        if probed_ids[i] != query_ids[i]:
            slot = np.int64(id_hashes[i]) & mask
            while slots[slot] != MISSING_INDEX and stored_ids[slots[slot]] != query_ids[i]:
                slot = (slot + 1) & mask
            indices[i] = slots[slot]
    return indices


@kernel
def _lookup_strings(
    slots: Int32Array, stored_ids: StringBuffers, query_ids: StringBuffers, id_hashes: Hashes
) -> Int32Array:
    """Return the index in `stored_ids` of each of `query_ids`, as `_lookup_integers` does."""
    mask = len(slots) - 1
    indices = np.empty(len(id_hashes), np.int32)
    for i in range(len(indices)):
        indices[i] = slots[np.int64(id_hashes[i]) & mask]
    for i in range(len(indices)):
        if i + 2 * _PREFETCH_DISTANCE < len(indices):
            prefetch(stored_ids.offsets, indices[i + 2 * _PREFETCH_DISTANCE])
            prefetch(stored_ids.text, stored_ids.offsets[max(indices[i + _PREFETCH_DISTANCE], 0)])
        if (
            indices[i] == MISSING_INDEX
            or _compare_strings(stored_ids, indices[i], query_ids, i) == 0
        ):
            continue
        slot = np.int64(id_hashes[i]) & mask
        while (
            slots[slot] != MISSING_INDEX
            and _compare_strings(stored_ids, slots[slot], query_ids, i) != 0
        ):
            slot = (slot + 1) & mask
        indices[i] = slots[slot]
    return indices


@kernel(_nrt=False)
def _compare_strings(left: StringBuffers, i: int, right: StringBuffers, j: int) -> int:
    """Compare `left[i]` with `right[j]` bytewise: negative if less, 0 if equal, else positive."""
    left_start, right_start = left.offsets[i], right.offsets[j]
    left_length, right_length = left.offsets[i + 1] - left_start, right.offsets[j + 1] - right_start
    for k in range(min(left_length, right_length)):
        if left.text[left_start + k] != right.text[right_start + k]:
            return int(np.int64(left.text[left_start + k]) - np.int64(right.text[right_start + k]))
    return int(left_length - right_length)
