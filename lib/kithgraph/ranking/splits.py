"""Splits by time. Events are numbered in chronological order, so an index stands for a time."""

from collections.abc import Sequence

import numpy as np

from kithgraph.arrays.types import IntArray


def find_cutoff(events: IntArray, train_fraction: float) -> int:
    """Return the first of the ascending `events` after the earliest `train_fraction` of them."""
    return int(events[int(len(events) * train_fraction)])


def split_into_periods(
    events: IntArray, train_fractions: Sequence[float], event_count: int
) -> list[IntArray]:
    """Return the indices from each distinct cutoff of `events` to the next, or to `event_count`."""
    cutoffs = np.unique([find_cutoff(events, fraction) for fraction in train_fractions])
    return np.split(np.arange(event_count), cutoffs)[1:]


def select_spaced_events(events: IntArray, max_count: int) -> IntArray:
    """Return at most `max_count` of `events`, evenly spaced and starting with the first."""
    count = min(max_count, len(events))
    return np.asarray(events[np.arange(count) * len(events) // count])
