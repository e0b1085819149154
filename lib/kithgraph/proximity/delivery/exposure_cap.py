"""`--max-exposure`: allocate nodes from deeper rankings, and rank again where those run out."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.pair_keys import merge_rows
from kithgraph.arrays.ragged import RaggedArray
from kithgraph.arrays.types import BoolArray, Int64Array
from kithgraph.graphs.hashing import hash_ids
from kithgraph.proximity.batch import AnswerBatch
from kithgraph.proximity.delivery.ranker import (
    DeliveryPlan,
    DeliveryRanker,
    RankedBatch,
    compute_priorities,
    sort_rankings,
)
from kithgraph.proximity.queries import QueryInputBatch
from kithgraph.ranking.filters.exposure import Allocation, Preferences
from kithgraph.runtime.blocks import Blocks
from kithgraph.runtime.sharing import persist

_MAX_PASSES = 8
_MAX_REFILL_RESERVE = 500
_FALLBACK_STRIDE_GROWTH = 4


class _PendingBatch(NamedTuple):
    """A batch of queries between two passes."""

    inputs: QueryInputBatch
    accepted: AnswerBatch
    """The nodes that the earlier passes allocated."""
    proposed: AnswerBatch
    """The nodes that the next pass allocates from. A finished query has none."""
    preferences: Preferences
    uncapped_lengths: Int64Array


def get_reserve_count(top_k: int) -> int:
    """Return how many nodes beyond `top_k` a query ranks, to replace those that become full."""
    return top_k + 10


def cap_exposure(
    batches: Blocks[RankedBatch], plan: DeliveryPlan, max_exposure: int, query_count: int
) -> Blocks[RankedBatch]:
    """Cut the rankings in `batches` to the top k, with no node in more than `max_exposure`."""
    top_k = plan.ranker.settings.top_k
    allocation = Allocation.create(max_exposure, query_count * top_k)
    pending = persist(batches.map(lambda batch: _start_batch(batch, top_k)))
    for pass_count in range(1, _MAX_PASSES + 1):
        allocation = allocation.allocate(persist(pending.map(lambda batch: batch.preferences)))
        allocated = pending.map_partitions(functools.partial(_apply_allocation, allocation, top_k))
        if pass_count == _MAX_PASSES:
            break
        pending = persist(
            allocated.map_partitions(
                functools.partial(_refill_batches, plan, allocation, pass_count)
            )
        )
        if not any(pending.map(lambda batch: len(batch.proposed.rankings.indices)).collect()):
            return pending.map(_finish_batch)
    return allocated.map(lambda pair: _finish_batch(pair[0]))


def _start_batch(batch: RankedBatch, top_k: int) -> _PendingBatch:
    """Return `batch` with all its ranked nodes proposed, and none accepted."""
    inputs, answers = batch
    query_count = len(inputs.query_ids)
    preferences = Preferences(
        compute_priorities(answers.rankings, inputs),
        np.full(query_count, top_k),
        hash_ids(inputs.query_ids),
    )
    accepted = answers._replace(rankings=CsrMatrix.create_empty(query_count))
    uncapped_lengths = np.minimum(answers.rankings.row_lengths, top_k)
    return _PendingBatch(
        inputs, accepted, answers._replace(edits=()), preferences, uncapped_lengths
    )


def _apply_allocation(
    allocation: Allocation, top_k: int, batches: Iterator[_PendingBatch]
) -> Iterator[tuple[_PendingBatch, Int64Array]]:
    """Yield each batch with its allocated nodes accepted, and each query's slots to refill."""
    cutoffs = allocation.read_cutoffs()
    for batch in batches:
        entries, _ = cutoffs.replay(batch.preferences, allocation.rounds)
        proposed = batch.proposed.rankings
        is_accepted = np.zeros(len(proposed.indices), bool)
        is_accepted[entries] = True
        additions = proposed.filter_entries(is_accepted)
        rankings, _ = batch.accepted.rankings.append_entries(additions)
        if len(batch.accepted.rankings.indices) and len(additions.indices):
            rankings = sort_rankings(rankings, batch.inputs, top_k)
        diagnostics = _merge_diagnostics(batch.accepted, batch.proposed, additions.row_lengths > 0)
        accepted = batch.accepted._replace(rankings=rankings, diagnostics=diagnostics)
        has_rejections = additions.row_lengths < proposed.row_lengths
        yield batch._replace(accepted=accepted), (top_k - rankings.row_lengths) * has_rejections


def _merge_diagnostics(
    accepted: AnswerBatch, proposed: AnswerBatch, has_additions: BoolArray
) -> dict[str, np.ndarray]:
    """Return the diagnostics of `accepted`, updated for the queries that gain nodes."""
    merged = {name: values.copy() for name, values in accepted.diagnostics.items()}
    rows = np.flatnonzero(has_additions)
    refill = {name: values[rows] for name, values in proposed.diagnostics.items()}
    merged["status"][rows[refill["status"] == "popular"]] = "popular"
    merged["depth"][rows[refill["depth"] != 1]] = np.nan
    for name in "error_bound", "edges_read":
        merged[name][rows] = np.maximum(merged[name][rows], refill[name])
    return merged


def _refill_batches(
    plan: DeliveryPlan,
    allocation: Allocation,
    pass_count: int,
    allocated_batches: Iterator[tuple[_PendingBatch, Int64Array]],
) -> Iterator[_PendingBatch]:
    """Yield each batch with new proposals for its free slots, from the nodes that are not full."""
    ranker = DeliveryRanker(plan, allocation.read_cutoffs().full_items)
    first_reserve_count = get_reserve_count(plan.ranker.settings.top_k)
    reserve_count = max(
        first_reserve_count, min(first_reserve_count << pass_count, _MAX_REFILL_RESERVE)
    )
    for batch, slot_counts in allocated_batches:
        queries, accepted = batch.inputs.queries, batch.accepted.rankings
        retained = accepted.filter_entries(np.repeat(slot_counts > 0, accepted.row_lengths))
        excluded = merge_rows(queries.excluded, RaggedArray(retained.offsets, retained.indices))
        inputs = batch.inputs._replace(queries=queries._replace(excluded=excluded))
        proposed = ranker.rank(
            inputs, slot_counts, reserve_count, _FALLBACK_STRIDE_GROWTH**pass_count
        )
        preferences = batch.preferences._replace(
            lists=compute_priorities(proposed.rankings, inputs), slot_counts=slot_counts
        )
        yield batch._replace(proposed=proposed, preferences=preferences)


def _finish_batch(batch: _PendingBatch) -> RankedBatch:
    """Return the accepted nodes, with the status `capped` for each list that the cap shortened."""
    answers = batch.accepted
    is_shortened = answers.rankings.row_lengths < batch.uncapped_lengths
    statuses = np.where(is_shortened, "capped", answers.diagnostics["status"])
    return RankedBatch(
        batch.inputs, answers._replace(diagnostics=answers.diagnostics | {"status": statuses})
    )
