"""A sparse accumulator: scratch memory that grows with the nodes touched, not with the graph.

Nodes get slots in the order in which they are touched, so every per-node array is a dense prefix
that can be scanned quickly. After touching 7, 2 and 7 again, `nodes[:2]` is [7, 2].
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kithgraph.arrays.types import Float32Array, Float64Array, Int32Array, Int64Array
from kithgraph.kernels import kernel
from kithgraph.proximity.graph import SparseVector

INITIAL_CAPACITY = 1 << 19
_MAX_SCORE_COUNT = 14
_SCORE_PADDING = 80
"""Keeps the rows of scores from being a power of two apart, and so in the same cache sets."""


class AccumulatorSlots(NamedTuple):
    """The accumulator's arrays. Beyond `used_count`, every mass and degree is zero."""

    table: Int32Array
    """1 + a node's slot, located by node index if `is_direct`, and otherwise by linear probing."""
    is_direct: bool
    used_count: Int64Array
    """A one-element array with the number of slots in use."""
    nodes: Int32Array
    residual: Float64Array
    estimate: Float64Array
    out_degree: Int32Array
    in_degree: Int32Array
    """Both degrees are cached on first use; most nodes need them once or never."""
    scores: Float32Array
    """A row for each proximity score of a candidate search, which zeroes it after use."""


class SparseAccumulator:
    """The owner of slot arrays that grow on demand and serve one computation at a time."""

    def __init__(self, node_count: int) -> None:
        self._node_count = node_count
        self.slots = self._allocate(INITIAL_CAPACITY)

    def __len__(self) -> int:
        return int(self.slots.used_count[0])

    def clear(self) -> None:
        """Remove all nodes, keeping the allocated capacity."""
        clear_slots(self.slots)

    def reserve(self, extra_count: int) -> None:
        """Ensure capacity for `extra_count` more nodes. Existing nodes keep their slots."""
        old_slots = self.slots
        used_count = len(self)
        if old_slots.is_direct or used_count + extra_count <= len(old_slots.residual):
            return
        self.slots = self._allocate(1 << (used_count + extra_count).bit_length())
        self.add(SparseVector(old_slots.nodes[:used_count], old_slots.residual[:used_count]))
        self.slots.estimate[:used_count] = old_slots.estimate[:used_count]

    def add(self, vector: SparseVector) -> NDArray[np.int64]:
        """Add `vector` to the residual, and return the slots of its nodes."""
        self.reserve(len(vector.nodes))
        indices = np.empty(len(vector.nodes), np.int64)
        _add_to_residual(self.slots, vector, indices)
        return indices

    def assign_slots(self, nodes: Int32Array) -> NDArray[np.int64]:
        """Return the slots of `nodes`, creating those that do not exist."""
        return self.add(SparseVector(nodes, np.zeros(len(nodes))))

    def find_slots(self, nodes: Int32Array) -> Int64Array:
        """Return the slots of those `nodes` that have one, without creating any."""
        indices = np.empty(len(nodes), np.int64)
        _find_slots(self.slots, nodes, indices)
        return indices[indices >= 0]

    def _allocate(self, capacity: int) -> AccumulatorSlots:
        """Return empty slots for `capacity` nodes; directly indexed if that is half the graph."""
        is_direct = 2 * capacity >= self._node_count
        size = self._node_count if is_direct else capacity
        return AccumulatorSlots(
            table=np.zeros(size if is_direct else 2 * size, np.int32),
            is_direct=is_direct,
            used_count=np.zeros(1, np.int64),
            nodes=np.zeros(size + 1, np.int32),  # add_to_nodes writes one past the end.
            residual=np.zeros(size),
            estimate=np.zeros(size),
            out_degree=np.zeros(size, np.int32),
            in_degree=np.zeros(size, np.int32),
            scores=np.zeros((_MAX_SCORE_COUNT, size + _SCORE_PADDING), np.float32),
        )


@kernel(inline="always")
def _find_table_position(slots: AccumulatorSlots, node: int) -> int:
    """Return the position in `slots.table` that holds `node`, or where it would be inserted."""
    if slots.is_direct:
        return node
    mask = len(slots.table) - 1
    position = (np.int64(node) * 0x1E3779B97F4A7C15 >> 31) & mask
    while slots.table[position] and slots.nodes[slots.table[position] - 1] != node:
        position = (position + 1) & mask
    return int(position)


@kernel(_nrt=False, forceinline=True)
def assign_slot(slots: AccumulatorSlots, node: int) -> int:
    """Return the slot of `node`, creating it if needed. The caller must reserve capacity."""
    position = np.uint64(_find_table_position(slots, node))
    if slots.table[position] == 0:
        slots.nodes[slots.used_count[0]] = node
        slots.used_count[0] += 1
        slots.table[position] = slots.used_count[0]
    return int(slots.table[position] - 1)


@kernel(_nrt=False, forceinline=True)
def find_slot(slots: AccumulatorSlots, node: int) -> int:
    """Return a node's slot, or −1 if it has none."""
    return int(slots.table[np.uint64(_find_table_position(slots, node))] - 1)


@kernel(_nrt=False, forceinline=True)
def add_to_nodes(
    slots: AccumulatorSlots, totals: NDArray[Any], nodes: Int32Array, amount: float
) -> None:
    """Add `amount` to `totals` at the slot of each of `nodes`, creating slots as needed.

    The direct path is branch-free, because whether a node is new is unpredictable.
    """
    if not slots.is_direct:
        for node in nodes:
            totals[assign_slot(slots, node)] += amount
        return
    used_count = slots.used_count[0]
    for node in nodes:
        entry = slots.table[np.uint64(node)]
        is_new = np.int64(entry == 0)
        slots.nodes[np.uint64(used_count)] = node
        used_count += is_new
        entry += used_count & -is_new
        slots.table[np.uint64(node)] = entry
        totals[np.uint64(entry - 1)] += amount
    slots.used_count[0] = used_count


@kernel(_nrt=False)
def clear_slots(slots: AccumulatorSlots) -> None:
    """Remove all nodes from `slots`, and zero their masses and degrees."""
    for slot in range(slots.used_count[0] - 1, -1, -1):  # Reverse order keeps probe chains intact.
        slots.table[_find_table_position(slots, slots.nodes[slot])] = 0
    for slot in range(slots.used_count[0]):
        slots.residual[slot] = slots.estimate[slot] = 0.0
        slots.out_degree[slot] = slots.in_degree[slot] = 0
    slots.used_count[0] = 0


@kernel(_nrt=False)
def _add_to_residual(
    slots: AccumulatorSlots, vector: SparseVector, indices: NDArray[np.int64]
) -> None:
    """Add `vector` to `slots.residual`, and write the slot of each node to `indices`."""
    for i in range(len(indices)):
        indices[i] = assign_slot(slots, vector.nodes[i])
        slots.residual[indices[i]] += vector.values[i]


@kernel(_nrt=False)
def _find_slots(slots: AccumulatorSlots, nodes: Int32Array, indices: Int64Array) -> None:
    """Write the slot of each of `nodes` to `indices`, or −1 if it has none."""
    for i in range(len(nodes)):
        indices[i] = find_slot(slots, nodes[i])
