"""Scale a score to [0, 1] within one source's candidates, so that one model serves all sources."""

import numpy as np

from kithgraph.arrays.approximate_top_k import compute_max_score
from kithgraph.arrays.types import Float32Array
from kithgraph.kernels import kernel

_DOUBLINGS = 5
"""The scale is logarithmic over this many halvings of the maximum, and linear below them."""
_MANTISSA_BITS = 23
_BITS_OF_ONE = 127 << _MANTISSA_BITS
_CURVATURE = 0.3466
"""log₂(1 + m) ≈ m + `_CURVATURE`·m·(1 − m) on [0, 1], to within 0.008."""


@kernel(_nrt=False)
def scale_logarithmically(scores: Float32Array) -> None:
    """Replace each x in `scores` by log₂(1 + 31·x / the maximum of its row) / 5.

    The logarithm is read from the float's bits, which vectorizes, unlike `np.log2`.
    """
    for row in range(len(scores)):
        values = scores[row]
        factor = np.float32((2**_DOUBLINGS - 1) / compute_max_score(values))
        for i in range(len(values)):
            bits = np.float32(np.float32(1) + factor * values[i]).view(np.int32)
            linear_log = np.float32(np.int32(bits - _BITS_OF_ONE)) * np.float32(0.5**_MANTISSA_BITS)
            mantissa = linear_log - np.floor(linear_log)
            correction = np.float32(_CURVATURE) * mantissa * (np.float32(1) - mantissa)
            values[i] = (linear_log + correction) * np.float32(1 / _DOUBLINGS)
