"""Sums over adjacency rows: sampled within an edge budget, then exact for a shortlist.

Rows are sorted by id, so a prefix would favour small ids. A long row is sampled by a cyclic window
instead, which includes every edge with the same probability. A window's offset depends only on the
row's rank among those summed, so that changes elsewhere in the graph do not move it.
"""

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.prefetch import prefetch
from kithgraph.arrays.sampling import compute_phase
from kithgraph.arrays.types import Float32Array, Float64Array, Int32Array
from kithgraph.graphs.adjacency import get_degree, get_neighbours
from kithgraph.kernels import kernel
from kithgraph.proximity.accumulator import AccumulatorSlots, add_to_nodes, assign_slot, find_slot
from kithgraph.proximity.graph import SparseVector

_PREFETCHED_ROWS = 3
_MIN_ROW_SAMPLE = 8
_WEIGHTS_PER_DRAW = 32
"""Weights that are scanned for each edge drawn from a long weighted row."""
_MAX_WEIGHTS_IN_MEAN = 1_024
_MAX_RESCORED_ROWS = 500
_DUMMY_SLOT_COUNT = 16
EDGES_PER_SEARCH = 8
"""Approximately how many edges can be scanned in the time of one binary search."""


@kernel
def add_rows(
    slots: AccumulatorSlots,
    totals: Float32Array,
    adjacency: CsrMatrix,
    rows: SparseVector,
    edge_budget: int,
) -> bool:
    """Add each row's value, times its edge strengths, to its neighbours' `totals` by slot.

    At most `edge_budget` edges are added: all of each short row, and an equal sample of each long
    row. If those samples would be tiny, the rows are sampled too. Returns whether any edge was
    omitted.
    """
    row_limit, is_sampled = compute_row_limit(adjacency, rows.nodes, edge_budget), False
    if row_limit < _MIN_ROW_SAMPLE:
        rows, is_sampled = sample_rows(rows, max(1, edge_budget // _MIN_ROW_SAMPLE)), True
        row_limit = compute_row_limit(adjacency, rows.nodes, edge_budget)
    return _add_row_windows(slots, totals, adjacency, rows, row_limit) or is_sampled


@kernel(_nrt=False)
def compute_row_limit(adjacency: CsrMatrix, rows: Int32Array, edge_budget: int) -> int:
    """Return a row length, at least 1, at which the truncated `rows` fit in `edge_budget`."""
    row_limit = max(1, edge_budget // max(1, len(rows)))
    for _ in range(3):
        remaining_budget, long_row_count = edge_budget, 0
        for row in rows:
            length = get_degree(adjacency, row)
            remaining_budget -= length if length <= row_limit else 0
            long_row_count += length > row_limit
        row_limit = max(row_limit, remaining_budget // max(1, long_row_count))
    return row_limit


@kernel
def sample_rows(rows: SparseVector, max_count: int) -> SparseVector:
    """Draw about `max_count` rows in proportion to their values, and keep sums unbiased."""
    if len(rows.nodes) <= max_count:
        return rows
    step = rows.values.sum() / max_count
    nodes, values = np.empty(len(rows.nodes), np.int32), np.empty(len(rows.nodes))
    distance, count = step * compute_phase(len(nodes)), 0
    for i, value in enumerate(rows.values):
        distance -= value
        if distance < 0:
            nodes[count], values[count] = rows.nodes[i], max(value, step)
            distance %= step
            count += 1
    return SparseVector(nodes[:count], values[:count])


@kernel(_nrt=False)
def _add_row_windows(
    slots: AccumulatorSlots,
    totals: Float32Array,
    adjacency: CsrMatrix,
    rows: SparseVector,
    row_limit: int,
) -> bool:
    """Add up to `row_limit` edges of each row to `totals`, and return whether any was longer."""
    is_sampled = False
    for i, row in enumerate(rows.nodes):
        if i + _PREFETCHED_ROWS < len(rows.nodes):
            prefetch(adjacency.indices, adjacency.offsets[rows.nodes[i + _PREFETCHED_ROWS]])
        start, stop = adjacency.offsets[row], adjacency.offsets[row + 1]
        targets, weights = adjacency.indices[start:stop], adjacency.values[start:stop]
        value, is_long = rows.values[i], len(targets) > row_limit
        window_start = int(compute_phase(len(rows.nodes) + i) * len(targets)) if is_long else 0
        is_sampled |= is_long
        if len(weights) == 0:
            wrapped_count = max(0, window_start + row_limit - len(targets)) if is_long else 0
            add_to_nodes(slots, totals, targets[window_start : window_start + row_limit], value)
            add_to_nodes(slots, totals, targets[:wrapped_count], value)
        elif is_long:
            _add_weighted_sample(slots, totals, targets, weights, value, window_start, row_limit)
        else:
            scale = value / _compute_mean_sqrt(weights)
            for j, target in enumerate(targets):
                totals[assign_slot(slots, target)] += scale * np.sqrt(weights[j])
    return is_sampled


@kernel(_nrt=False)
def _add_weighted_sample(
    slots: AccumulatorSlots,
    totals: Float32Array,
    targets: Int32Array,
    weights: Float64Array,
    value: float,
    window_start: int,
    draw_count: int,
) -> None:
    """Add `value` to `totals` for each of `draw_count` targets, sampled in proportion to √weight.

    The sample is drawn from the cyclic window of `targets` that begins at `window_start`.
    """
    length = len(targets)
    stop = window_start + min(length, _WEIGHTS_PER_DRAW * draw_count)
    total = _sum_square_roots(weights[window_start:stop]) + _sum_square_roots(
        weights[: max(0, stop - length)]
    )
    step = total / draw_count
    distance = step * compute_phase(window_start)
    for position in range(window_start, stop):
        index = position if position < length else position - length
        distance -= np.sqrt(weights[index])
        while distance < 0 and draw_count > 0:
            totals[assign_slot(slots, targets[index])] += value
            distance += step
            draw_count -= 1


class _ShortlistSearch(NamedTuple):
    """A shortlist's slots and nodes, and each node's position in the last row searched."""

    slots: Int32Array
    nodes: Int32Array
    positions: Int32Array


@kernel
def recompute_row_sums(
    slots: AccumulatorSlots,
    totals: Float32Array,
    adjacency: CsrMatrix,
    rows: SparseVector,
    shortlist: Int32Array,
) -> None:
    """Replace `totals` at the slots in `shortlist` by the sums over complete `rows`.

    The cost is bounded: a hub's row is binary-searched, and rows beyond `_MAX_RESCORED_ROWS` are
    sampled.
    """
    sums = np.zeros(slots.used_count[0] + _DUMMY_SLOT_COUNT, np.float32)
    search = _ShortlistSearch(shortlist, np.empty_like(shortlist), np.empty_like(shortlist))
    for i, slot in enumerate(shortlist):
        search.nodes[i] = slots.nodes[slot]
    _sum_complete_rows(slots, sums, adjacency, sample_rows(rows, _MAX_RESCORED_ROWS), search)
    for slot in shortlist:
        totals[slot] = sums[slot]


@kernel(_nrt=False)
def _sum_complete_rows(
    slots: AccumulatorSlots,
    sums: Float32Array,
    adjacency: CsrMatrix,
    rows: SparseVector,
    search: _ShortlistSearch,
) -> None:
    """Add the unsampled `rows` to `sums`, at least at the slots of `search`, creating no slot."""
    for i, row in enumerate(rows.nodes):
        targets = get_neighbours(adjacency, row)
        weights = adjacency.values[adjacency.offsets[row] : adjacency.offsets[row + 1]]
        scale = rows.values[i] / _compute_mean_sqrt(weights)
        if len(targets) > EDGES_PER_SEARCH * len(search.nodes):
            search_row(targets, search.nodes, search.positions)
            for j, position in enumerate(search.positions):
                strength = np.sqrt(weights[position]) if len(weights) else 1.0
                is_match = targets[np.uint32(position)] == search.nodes[j]
                sums[np.uint32(search.slots[j])] += scale * strength * is_match
        elif len(weights):
            for j, target in enumerate(targets):
                slot = find_slot(slots, target)
                if slot >= 0:
                    sums[slot] += scale * np.sqrt(weights[j])
        else:
            _add_to_existing_slots(slots, sums, targets, np.float32(scale))


@kernel(_nrt=False)
def search_row(targets: Int32Array, nodes: Int32Array, positions: Int32Array) -> None:
    """Binary-search `targets` for all `nodes`, and write the results to `positions`.

    The searches advance level by level, so that their memory loads overlap.
    """
    positions.fill(0)
    length = len(targets)
    while length > 1:
        half = np.int32(length // 2)
        for j in range(len(nodes)):
            positions[j] += half * (targets[np.uint32(positions[j] + half)] <= nodes[j])
        length -= length // 2


@kernel(_nrt=False, forceinline=True)
def _add_to_existing_slots(
    slots: AccumulatorSlots, sums: Float32Array, targets: Int32Array, amount: np.float32
) -> None:
    """Add `amount` to `sums` for each target. One with no slot uses a dummy, to avoid a branch."""
    first_dummy = len(sums) - _DUMMY_SLOT_COUNT
    for j in range(len(targets)):
        slot = find_slot(slots, targets[j])
        slot += (slot >> 63) & (first_dummy + 1 + (j & (_DUMMY_SLOT_COUNT - 1)))
        sums[np.uint64(slot)] += amount


@kernel
def compute_edge_strengths(adjacency: CsrMatrix, row: int) -> Float64Array:
    """Return √weight of each edge in `row`, scaled to mean 1; empty if `row` is negative."""
    strengths = np.ones(get_degree(adjacency, row) if row >= 0 else 0)
    if len(adjacency.values) and len(strengths):
        weights = adjacency.values[adjacency.offsets[row] : adjacency.offsets[row + 1]]
        mean = _sum_square_roots(weights) / len(weights) or 1.0
        for i, weight in enumerate(weights):
            strengths[i] = np.sqrt(weight) / mean
    return strengths


@kernel(_nrt=False)
def _compute_mean_sqrt(weights: Float64Array) -> float:
    """Return the mean of √weight, from evenly spaced weights in a long row; 1 without weights."""
    sample = weights[:: 1 + len(weights) // _MAX_WEIGHTS_IN_MEAN]
    total = _sum_square_roots(sample)
    return total / len(sample) if total > 0 else 1.0


@kernel(_nrt=False)
def _sum_square_roots(weights: Float64Array) -> float:
    total = 0.0
    for weight in weights:
        total += np.sqrt(weight)
    return total
