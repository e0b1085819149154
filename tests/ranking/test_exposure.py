import numpy as np
import pytest

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.ragged import RaggedArray
from kithgraph.ranking.filters.exposure import Allocation, Preferences
from kithgraph.runtime.tasks import parallelize


def allocate_by_rounds(lists, priorities, slot_counts, capacities):
    """Return each query's accepted items, and decrement `capacities`."""
    accepted = [[] for _ in lists]
    while requests := [
        (priorities[query][item], query, item)
        for query, items in enumerate(lists)
        for item in [i for i in items if capacities[i] and i not in accepted[query]][
            : slot_counts[query] - len(accepted[query])
        ]
    ]:
        for _, query, item in sorted(requests, reverse=True):
            if capacities[item]:
                capacities[item] -= 1
                accepted[query].append(item)
    return accepted


@pytest.mark.parametrize(("max_load", "partition_count"), [(1, 1), (4, 3), (9, 2), (100, 1)])
def test_allocation_matches_a_sequential_reference(max_load, partition_count, monkeypatch):
    monkeypatch.setattr("kithgraph.runtime.sizing.get_task_count", lambda *_: partition_count)
    rng = np.random.default_rng(max_load)
    allocation, capacities = Allocation.create(max_load, 1), [max_load] * 90
    for _ in range(2):  # The second call gets the capacity that the first left.
        priorities = rng.random((40, 90)) * rng.random(90) ** 4
        lists = [np.argsort(-row)[: rng.integers(30)] for row in priorities]
        slot_counts = rng.integers(6, size=40)
        items = RaggedArray.from_rows(lists)
        matrix = CsrMatrix(*items, priorities[items.entry_rows, items.values])
        blocks = [
            Preferences(matrix.take_rows(rows), slot_counts[rows], rows.astype(np.uint64))
            for rows in np.array_split(np.arange(40), partition_count)
        ]
        allocation = allocation.allocate(parallelize(blocks))

        cutoffs = allocation.read_cutoffs()
        preferences = Preferences(matrix, slot_counts, np.arange(40, dtype=np.uint64))
        entries, _ = cutoffs.replay(preferences, allocation.rounds)
        expected = allocate_by_rounds(lists, priorities, slot_counts, capacities)
        assert sorted(
            zip(matrix.entry_rows[entries], matrix.indices[entries], strict=True)
        ) == sorted((query, item) for query, row in enumerate(expected) for item in row)
        assert cutoffs.full_items.tolist() == [i for i, left in enumerate(capacities) if not left]
