"""How many reads approximate search may spend on a user, by the size of the user's set."""

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import Float64Array, Int32Array, Int64Array

SIZE_CLASS_NAMES = ("1-8", "9-32", "33-128", "129+")
_SIZE_CLASS_LIMITS = (8, 32, 128)
_READS_PER_USER, _READS_PER_ITEM, _REFERENCE_K = 500, 180, 20
"""The base budget, for a top k of up to `_REFERENCE_K`."""
_MAX_RARE_POPULARITY = 256


def classify_sizes(sizes: Int32Array) -> Int64Array:
    """Return the index in `SIZE_CLASS_NAMES` of each of the set `sizes`."""
    return np.searchsorted(_SIZE_CLASS_LIMITS, sizes)


class SearchBudgets(NamedTuple):
    """The parameters from which each user's budget follows."""

    k: int
    fixed_budget: int | None
    """The `budget` setting, which replaces the base budget of every user."""
    scales: tuple[float, ...] = (1.0,) * len(SIZE_CLASS_NAMES)
    """Each size class's multiple of the base budget. Infinite if the class is searched exactly."""

    @property
    def max_rare_popularity(self) -> int:
        """The length of the longest posting lists that every search reads in full."""
        if self.fixed_budget is None:
            return _MAX_RARE_POPULARITY
        return min(_MAX_RARE_POPULARITY, self.fixed_budget // 8)

    def compute_reads(self, sizes: Int32Array) -> Float64Array:
        """Return the budget of a user with each of the set `sizes`."""
        base_reads = self.fixed_budget or self._compute_base_reads(sizes)
        return np.asarray(np.take(self.scales, classify_sizes(sizes)) * base_reads)

    def compute_tolerances(self, sizes: Int32Array) -> Float64Array:
        """Return `QueryBlock.tolerances`: 1 at the base budget, and less at a larger one."""
        return np.sqrt(np.minimum(1, self._compute_base_reads(sizes) / self.compute_reads(sizes)))

    def _compute_base_reads(self, sizes: Int32Array) -> Float64Array:
        reads = _READS_PER_USER + _READS_PER_ITEM * sizes.astype(np.float64)
        return reads * max(1, self.k / _REFERENCE_K)
