"""Time decay of edges, and each node's recent activity.

An edge's age is the fraction of the graph's edges that are newer, so no unit of time is needed.
Its weight at time scale τ is exp(−age / τ).
"""

import numpy as np
from numpy.typing import NDArray

from kithgraph.arrays.types import Float32Array, Float64Array, Int32Array, Int64Array
from kithgraph.kernels import kernel

AgeBins = NDArray[np.uint8]

_TIME_SCALES = (0.04, 0.25)
SHORT_DECAY, LONG_DECAY, _AGE = range(3)
"""Columns of the decay table, which has one for each of `_TIME_SCALES` and then the age."""

_STATISTIC_COUNT = len(_TIME_SCALES) + 1
ACTIVITY_WIDTH = 2 * _STATISTIC_COUNT
"""For incoming and then outgoing edges, the logarithms of the decayed degree at each time scale
and of the oldest edge's age."""
RECENT_IN_DEGREE = SHORT_DECAY
"""The activity column that ranks trending nodes."""
_MIN_DEGREE, _MIN_OLDEST_AGE = 0.05, 0.02
"""Added before taking logarithms."""
NO_ACTIVITY = np.log(2 * [*len(_TIME_SCALES) * [_MIN_DEGREE], _MIN_OLDEST_AGE])
"""The activity of a node without edges."""


def build_decay_table(bin_fractions: Float64Array) -> Float32Array:
    """Return a row for each age bin, given the fraction of the edges that each bin holds."""
    ages = bin_fractions.cumsum() - bin_fractions
    columns = [np.exp(-ages / scale) for scale in _TIME_SCALES]
    return np.stack([*columns, ages], axis=1).astype(np.float32)


def compute_activity(
    nodes: Int32Array,
    out_offsets: Int64Array,
    into_offsets: Int64Array,
    out_ages: AgeBins,
    into_ages: AgeBins,
    decays: Float32Array,
) -> Float32Array:
    """Return `ACTIVITY_WIDTH` statistics for each of `nodes`."""
    incoming = _summarize_rows(nodes, into_offsets, into_ages, decays)
    outgoing = _summarize_rows(nodes, out_offsets, out_ages, decays)
    return np.log(np.hstack([incoming, outgoing]))


@kernel
def _summarize_rows(
    rows: Int32Array, offsets: Int64Array, ages: AgeBins, decays: Float32Array
) -> Float32Array:
    """Return the decayed degrees and the oldest age of each of an adjacency's `rows`."""
    statistics = np.full((len(rows), _STATISTIC_COUNT), _MIN_DEGREE, np.float32)
    for i, row in enumerate(rows):
        oldest_age = 0.0
        for age_bin in ages[offsets[row] : offsets[row + 1]]:
            for scale in range(_AGE):
                statistics[i, scale] += decays[age_bin, scale]
            oldest_age = max(oldest_age, decays[age_bin, _AGE])
        statistics[i, _AGE] = oldest_age + _MIN_OLDEST_AGE
    return statistics
