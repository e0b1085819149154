"""The approximate top-k kernel: search one index shard for the neighbours of a block of users.

An overlap is the sum of two parts, over the rare items and the frequent ones (`frequent_items.py`).

1. The rare items' posting lists are read in full, which counts the first part exactly. The users in
   them are *verified*, most similar first: their labels are compared with the query user's.
2. Users who share only frequent items are in those items' lists, which are scanned rarest first and
   smallest set first. Each list has a quota of reads, and each neighbour found adds to it.

A user is verified only if its signature suggests that it can beat the k-th weight. A search with
an unlimited budget skips only the users that provably cannot, so it is exact.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kithgraph.arrays.bitmap import MISSING_RANK, count_bits, get_rank
from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.prefetch import prefetch
from kithgraph.arrays.ragged import RaggedArray, compute_offsets
from kithgraph.arrays.types import Float32Array, Float64Array, Int32Array, Int64Array
from kithgraph.follow_similarity.frequent_items import (
    RANKS_PER_SIZE_SAMPLE,
    SIGNATURE_BITS,
    FrequentItems,
    SignatureIndex,
    get_signature_bit,
    split_sets,
)
from kithgraph.follow_similarity.inverted_index import InvertedIndex
from kithgraph.follow_similarity.measures import (
    compute_max_similarity,
    compute_min_shared_count,
    compute_similarity,
)
from kithgraph.follow_similarity.neighbour_heaps import (
    EMPTY_KEY,
    NeighbourHeaps,
    QueryUser,
    get_heap,
    push_candidate_by_rank,
)
from kithgraph.follow_similarity.overlap_counts import (
    OverlapCounts,
    create_overlap_counts,
    reset_counts,
)
from kithgraph.follow_similarity.search_budgets import SearchBudgets
from kithgraph.follow_similarity.sets import ScoringRules, UserSets
from kithgraph.kernels import kernel

_BATCH_SIZE = 24
"""The users verified together, so that their cache misses overlap."""
_MAX_CHUNK_SIZE = 512
_BIN_COUNT = 32
_FLOAT32_ONE_BITS = 0x3F800000
_READS_PER_VERIFICATION, _READS_PER_RARE_ENTRY = 40, 4
"""The cost of their cache misses, in reads of one list entry or label."""
_MIN_QUOTA = 32
_QUOTA_RATIO = 0.7
"""A list's quota over that of the previous, rarer list. The quotas sum to the budget."""
_BONUS_BUDGETS = 3
"""The budgets that a list's quota gains for each k neighbours found in it."""
_RARE_VERIFICATION_BUDGETS = 2
"""The budgets that verifying the users of the rare lists may take, in each shard."""
_MIN_RARE_FRACTION = 0.35
"""A user is verified if rare items give it this much of their expected part of the k-th weight."""
_NOISE_PER_ROOT_BIT = 0.05
"""Scales `_QuerySignature.noise` by the square root of the query's number of bits."""
_MAX_SELECTIVE_LABELS = 16
"""With more labels, signatures reject few users, so an exact search costs more than its reads."""
_PREFETCH_DISTANCE = 4
_CLEAR_BIT_WEIGHTS = SIGNATURE_BITS / np.arange(SIGNATURE_BITS + 1.0)[::-1].clip(0.01)
"""By a signature's number of set bits, 1 / the probability that an absent item's bit is clear."""


class QueryBlock(NamedTuple):
    """The query users of one task, with the state that their searches keep between shards."""

    users: Int32Array
    sizes: Int32Array
    rare_items: RaggedArray
    labels: RaggedArray
    budgets: Float64Array
    """Each user's reads beyond the rare items' lists. Infinite for an exact search."""
    tolerances: Float64Array
    """From 0 to about 1: how far a search trusts its estimates. 0 for an exact search."""
    reads_used: Float32Array
    """Parallel to `labels.values`: the reads charged to each list's quota."""


class Workspace(NamedTuple):
    """Buffers for searching one shard."""

    overlaps: OverlapCounts
    bins: NDArray[np.uint8]
    bin_offsets: Int64Array
    sorted_ranks: Int32Array
    is_query_label: NDArray[np.uint8]


class _QuerySignature(NamedTuple):
    """A query user's signature, and the terms of `_estimate_max_shared_labels`."""

    bits: np.uint64
    label_count: int
    labels_per_bit: float
    noise: float
    """The number of bits by which a neighbour's signature may match less than expected."""


def build_query_block(
    sets: UserSets, frequent: FrequentItems, budgets: SearchBudgets
) -> QueryBlock:
    """Return the queries of the non-empty `sets`. One whose lists fit its budget is exact."""
    order, rare_items, labels = split_sets(sets.items, frequent)
    sizes = sets.sizes[order]
    reads = budgets.compute_reads(sizes)
    list_lengths = np.diff(compute_offsets(frequent.popularities[labels.values])[labels.offsets])
    is_exact = list_lengths * np.ceil(labels.row_lengths / _MAX_SELECTIVE_LABELS) <= reads
    return QueryBlock(
        sets.nodes[order],
        sizes,
        rare_items,
        labels,
        np.where(is_exact, np.inf, reads),
        np.where(is_exact, 0, budgets.compute_tolerances(sizes)),
        np.zeros(len(labels.values), np.float32),
    )


def create_workspace(user_count: int, label_count: int) -> Workspace:
    """Return the buffers for a shard of `user_count` users."""
    return Workspace(
        create_overlap_counts(user_count),
        np.empty(user_count + 1, np.uint8),
        np.empty(_BIN_COUNT + 1, np.int64),
        np.empty(user_count + 1, np.int32),
        np.zeros(label_count, np.uint8),
    )


@kernel(_nrt=False)
def search_shard_approximately(
    rules: ScoringRules,
    queries: QueryBlock,
    heaps: NeighbourHeaps,
    index: InvertedIndex,
    signatures: SignatureIndex,
    workspace: Workspace,
) -> None:
    """Update `heaps` with the best candidates in `index` that each of `queries` finds."""
    for row, user in enumerate(queries.users):
        size, tolerance = queries.sizes[row], queries.tolerances[row]
        prefetch(heaps.weights, (row + _PREFETCH_DISTANCE) * heaps.weights.shape[1])
        query_user = QueryUser(user, size, rules.measure, rules.min_shared, get_heap(heaps, row))
        nearest_size = min(max(size, index.sizes[0]), index.sizes[-1])
        if compute_max_similarity(rules.measure, size, nearest_size) < query_user.heap.scores[0]:
            continue
        start, stop = queries.labels.offsets[row], queries.labels.offsets[row + 1]
        labels, bits = queries.labels.values[start:stop], np.uint64(0)
        for label in labels:
            workspace.is_query_label[label] = 1
            bits |= get_signature_bit(label)
        bit_count = max(1, count_bits(bits))
        # Infinite if `tolerance` is 0, which leaves only the bound that a signature proves.
        noise = 0.5 + _NOISE_PER_ROOT_BIT * math.sqrt(bit_count) / tolerance
        signature = _QuerySignature(bits, len(labels), len(labels) / bit_count, noise)
        reset_counts(workspace.overlaps, size + 1)
        heaps.read_counts[row] += _search_rare_lists(
            query_user, signature, queries, row, index, signatures, workspace
        )
        heaps.read_counts[row] += _search_frequent_lists(
            query_user, signature, queries, row, index, signatures, workspace
        )
        for label in labels:
            workspace.is_query_label[label] = 0


@kernel(inline="always")
def _search_rare_lists(
    query_user: QueryUser,
    signature: _QuerySignature,
    queries: QueryBlock,
    row: int,
    index: InvertedIndex,
    signatures: SignatureIndex,
    workspace: Workspace,
) -> int:
    """Count the users who share rare items with `query_user`, and verify the promising ones.

    Return the cost in reads.
    """
    _, size, measure, _, _ = query_user
    overlaps, tolerance = workspace.overlaps, queries.tolerances[row]
    min_fraction = _MIN_RARE_FRACTION * tolerance * (1 - signature.label_count / size)
    if not signature.label_count:
        min_fraction = 1.0
    threshold = _get_threshold(query_user, tolerance)
    min_count = max(
        _compute_required_count(query_user, threshold, index.sizes[0]) - signature.label_count,
        compute_min_shared_count(measure, min_fraction * threshold, size, index.sizes[0]),
    )
    if min_count > size - signature.label_count:
        return 0
    match_count, entry_count = _count_rare_items(
        queries.rare_items, row, index, min_count, overlaps
    )
    ranks, is_sorted = overlaps.matched_ranks[:match_count], match_count > _BATCH_SIZE
    if is_sorted:
        _sort_by_similarity(query_user, ranks, signatures.sampled_sizes, workspace)
        ranks = workspace.sorted_ranks
    max_reads, read_count, position = _RARE_VERIFICATION_BUDGETS * queries.budgets[row], 0, 0
    while position < match_count and read_count < max_reads:
        threshold, batch_size = _get_threshold(query_user, tolerance), 0
        if is_sorted:
            match_count = workspace.bin_offsets[_get_bin(min_fraction * threshold)]
        while position < match_count and batch_size < _BATCH_SIZE:
            rank, position = ranks[position], position + 1
            count = overlaps.by_rank[rank] - overlaps.bounds[0]
            min_size = signatures.sampled_sizes[rank // RANKS_PER_SIZE_SAMPLE]
            if (_bound_similarity(query_user, count, min_size) >= min_fraction * threshold) & (
                _bound_similarity(query_user, count + signature.label_count, min_size) >= threshold
            ):
                prefetch(signatures.user_signatures, rank)
                ranks[batch_size], batch_size = rank, batch_size + 1
        verified_count = 0
        for rank in ranks[:batch_size]:
            count = overlaps.by_rank[rank] - overlaps.bounds[0]
            count += _estimate_max_shared_labels(signature, signatures.user_signatures[rank])
            min_size = signatures.sampled_sizes[rank // RANKS_PER_SIZE_SAMPLE]
            ranks[verified_count] = rank
            is_similar = _bound_similarity(query_user, count, min_size) >= threshold
            verified_count += is_similar & (count >= query_user.min_shared)
        reads, _ = _verify_users(
            query_user, signature, ranks[:verified_count], index, signatures.labels, workspace
        )
        read_count += reads
    return read_count + _READS_PER_RARE_ENTRY * entry_count


@kernel(inline="always")
def _search_frequent_lists(
    query_user: QueryUser,
    signature: _QuerySignature,
    queries: QueryBlock,
    row: int,
    index: InvertedIndex,
    signatures: SignatureIndex,
    workspace: Workspace,
) -> int:
    """Scan the lists of the frequent items of `query_user`, and verify the promising users.

    Return the cost in reads.
    """
    budget, tolerance = queries.budgets[row], queries.tolerances[row]
    first, stop = queries.labels.offsets[row], queries.labels.offsets[row + 1]
    ranks, quota = workspace.sorted_ranks, budget * (1 - _QUOTA_RATIO) / _QUOTA_RATIO
    read_count = 0
    for slot in range(first, stop):
        quota *= _QUOTA_RATIO
        reads_left = max(quota, _MIN_QUOTA) - queries.reads_used[slot]
        if reads_left <= 0:
            continue
        # A user who is in no earlier list shares at most this many items.
        max_shared, label = stop - slot, queries.labels.values[slot]
        threshold = _get_threshold(query_user, tolerance)
        min_shared = _compute_required_count(query_user, threshold, index.sizes[0])
        if min_shared > max_shared:
            break
        entries = signatures.entry_signatures[
            signatures.entry_offsets[label] : signatures.entry_offsets[label + 1]
        ]
        postings = index.postings.indices[signatures.posting_starts[label] :][: len(entries)]
        position, chunk_size = 0, _BATCH_SIZE
        if min_shared > index.sizes[0]:  # Skip the sets that are too small.
            sample = np.searchsorted(signatures.sampled_sizes, min_shared) - 1
            position = int(np.searchsorted(postings, sample * RANKS_PER_SIZE_SAMPLE))
        while position < len(postings) and reads_left > 0:
            min_size = signatures.sampled_sizes[postings[position] // RANKS_PER_SIZE_SAMPLE]
            threshold = _get_threshold(query_user, tolerance)
            min_shared = _compute_required_count(query_user, threshold, min_size)
            if min_shared > max_shared:
                break
            chunk = slice(position, position + chunk_size)
            reads, match_count = _scan_entries(
                signature, entries[chunk], postings[chunk], min_shared, ranks
            )
            position, push_count = position + reads, 0
            if match_count:
                verification_reads, push_count = _verify_users(
                    query_user, signature, ranks[:match_count], index, signatures.labels, workspace
                )
                reads += verification_reads
            read_count += reads
            if tolerance:
                net_reads = reads - push_count * _BONUS_BUDGETS * budget / len(query_user.heap.ids)
                reads_left -= net_reads
                queries.reads_used[slot] += net_reads
            chunk_size = min(2 * chunk_size, _MAX_CHUNK_SIZE)
    return read_count


@kernel(_nrt=False)
def _scan_entries(
    signature: _QuerySignature,
    entries: NDArray[np.uint64],
    postings: Int32Array,
    min_shared: int,
    ranks: Int32Array,
) -> tuple[int, int]:
    """Write to `ranks` the `postings` whose signature in `entries` may share `min_shared` labels.

    Stop at a full batch. Return the number of entries read, and of ranks written.
    """
    max_clear_count, match_count = signature.label_count - min_shared, 0
    for i in range(len(entries)):
        if count_bits(signature.bits & ~entries[i]) <= max_clear_count:
            ranks[match_count] = postings[i]
            match_count += _estimate_max_shared_labels(signature, entries[i]) >= min_shared
            if match_count == _BATCH_SIZE:
                return i + 1, match_count
    return len(entries), match_count


@kernel(_nrt=False)
def _count_rare_items(
    rare_items: RaggedArray, row: int, index: InvertedIndex, min_count: int, overlaps: OverlapCounts
) -> tuple[int, int]:
    """Count each rank's occurrences in the posting lists of the items of `row`.

    Write the ranks whose count reaches `min_count` to `overlaps.matched_ranks`. Return how many
    there are, and the number of entries read. The accesses that find a list are prefetched.
    """
    (offsets, postings, _), (by_rank, bounds, matched_ranks) = index.postings, overlaps
    items, last = rare_items.values, len(rare_items.values) - 1
    zero_value, match_value = np.uint32(bounds[0]), np.uint32(bounds[0] + min_count)
    match_count, entry_count = np.uint64(0), 0
    for i in range(rare_items.offsets[row], rare_items.offsets[row + 1]):
        prefetch(index.items, items[min(i + 3 * _PREFETCH_DISTANCE, last)] >> 5)
        prefetch(offsets, get_rank(index.items, items[min(i + 2 * _PREFETCH_DISTANCE, last)]))
        start = offsets[max(0, get_rank(index.items, items[min(i + _PREFETCH_DISTANCE, last)]))]
        prefetch(postings, start)
        item_row = get_rank(index.items, items[i])
        if item_row == MISSING_RANK:
            continue
        entry_count += offsets[item_row + 1] - offsets[item_row]
        for position in range(np.uint64(offsets[item_row]), np.uint64(offsets[item_row + 1])):
            rank = np.uint32(postings[position])
            counter = np.uint32(max(by_rank[rank], zero_value) + np.uint32(1))
            by_rank[rank], matched_ranks[match_count] = counter, rank
            match_count += np.uint64(counter == match_value)
    return int(np.int64(match_count)), entry_count


@kernel(_nrt=False)
def _sort_by_similarity(
    query_user: QueryUser, ranks: Int32Array, sampled_sizes: Int32Array, workspace: Workspace
) -> None:
    """Bin-sort `ranks` into `workspace.sorted_ranks`, by descending similarity over rare items.

    Leaves the end of each bin in `workspace.bin_offsets`.
    """
    overlaps, bins, bin_offsets, sorted_ranks, _ = workspace
    bin_offsets[:] = 0
    for i, rank in enumerate(ranks):
        count = overlaps.by_rank[np.uint32(rank)] - overlaps.bounds[0]
        min_size = sampled_sizes[np.uint32(rank) // np.uint32(RANKS_PER_SIZE_SAMPLE)]
        bins[i] = _get_bin(_bound_similarity(query_user, count, min_size))
        bin_offsets[bins[i] + 1] += 1
    for bin_index in range(_BIN_COUNT):
        bin_offsets[bin_index + 1] += bin_offsets[bin_index]
    for i, rank in enumerate(ranks):
        sorted_ranks[np.uint64(bin_offsets[bins[i]])] = rank
        bin_offsets[bins[i]] += 1


@kernel(_nrt=False)
def _verify_users(
    query_user: QueryUser,
    signature: _QuerySignature,
    ranks: Int32Array,
    index: InvertedIndex,
    labels: CsrMatrix,
    workspace: Workspace,
) -> tuple[int, int]:
    """Score and push those of `ranks` that this search has not verified yet.

    Return the cost in reads, and the number of users that entered the heap.
    """
    by_rank, bounds, _ = workspace.overlaps
    for rank in ranks:
        prefetch(by_rank, rank)
        prefetch(index.sizes, rank)
        prefetch(index.users, rank)
        if signature.label_count:
            prefetch(labels.indices, labels.offsets[rank])
    reads, push_count = 0, 0
    for rank in ranks:
        if by_rank[rank] == bounds[1]:
            continue
        shared_count = max(0, by_rank[rank] - bounds[0])
        by_rank[rank] = bounds[1]
        if signature.label_count:
            start, stop = labels.offsets[rank], labels.offsets[rank + 1]
            for position in range(np.uint64(start), np.uint64(stop)):
                shared_count += workspace.is_query_label[np.uint32(labels.indices[position])]
            reads += _READS_PER_VERIFICATION + stop - start
        push_count += push_candidate_by_rank(query_user, index, rank, shared_count)
    return reads, push_count


@kernel(inline="always")
def _estimate_max_shared_labels(signature: _QuerySignature, other_bits: np.uint64) -> int:
    """Return the most labels that a user whose signature is `other_bits` plausibly shares.

    Each query bit that is clear in `other_bits` proves one label absent. The denser `other_bits`
    is, the more other absent labels are expected to hide behind its set bits.
    """
    clear_count = count_bits(signature.bits & ~other_bits)
    absent_bits = (clear_count - signature.noise) * _CLEAR_BIT_WEIGHTS[count_bits(other_bits)]
    absent_count = int(max(0.0, absent_bits) * signature.labels_per_bit)
    return max(0, signature.label_count - max(clear_count, absent_count))


@kernel(inline="always")
def _get_bin(similarity: float) -> int:
    """Return a bin from the leading bits of `similarity`: four for each power of two below 1."""
    distance = _FLOAT32_ONE_BITS - int(np.float32(similarity).view(np.int32))
    return min(distance >> 21, _BIN_COUNT - 1)


@kernel(inline="always")
def _bound_similarity(query_user: QueryUser, shared_count: int, min_size: int) -> float:
    """Return the highest similarity of a set of `min_size` or more that shares `shared_count`."""
    other_size = max(min_size, shared_count)
    return compute_similarity(query_user.measure, shared_count, query_user.size, other_size)


@kernel(inline="always")
def _compute_required_count(query_user: QueryUser, threshold: float, min_size: int) -> int:
    """Return how many items a set of `min_size` or more must share to reach `threshold`."""
    count = compute_min_shared_count(query_user.measure, threshold, query_user.size, min_size)
    return max(count, query_user.min_shared)


@kernel(inline="always")
def _get_threshold(query_user: QueryUser, tolerance: float) -> float:
    """Return the weight worth searching for. Only an exact search looks for ties with the k-th."""
    skips_ties = tolerance > 0 and query_user.heap.ids[0] != EMPTY_KEY
    return float(query_user.heap.scores[0] * (1 + 1e-12 * skips_ties))
