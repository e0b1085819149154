import numpy as np
import pytest

from kithgraph.ranking.splits import find_cutoff, select_spaced_events, split_into_periods


@pytest.mark.parametrize("percent", [50, 90])
def test_cutoff_follows_the_largest_prefix_within_the_train_fraction(percent):
    for count in range(1, 200):
        events = np.arange(count) * 3 + 1
        train_count = max(size for size in range(count) if 100 * size <= percent * count)
        assert (events < find_cutoff(events, percent / 100)).sum() == train_count


def test_periods_cover_all_indices_from_the_first_cutoff_and_are_not_empty():
    periods = split_into_periods(np.array([0, 2, 3, 6]), (0.5, 0.6, 0.9), event_count=8)
    assert [period.tolist() for period in periods] == [[3, 4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("max_count", "expected"), [(1, [10]), (3, [10, 12, 14]), (9, range(10, 17))]
)
def test_sample_is_evenly_spaced_without_repeats(max_count, expected):
    assert select_spaced_events(np.arange(10, 17), max_count).tolist() == list(expected)
