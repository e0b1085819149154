"""Standard errors, and the paired test that model selection uses."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kithgraph.arrays.types import Float64Array, FloatArray

_Z_95_PERCENT = 1.959964


class Estimate(NamedTuple):
    """A mean and its standard error."""

    mean: float
    standard_error: float


def estimate_mean(samples: ArrayLike, ddof: int = 1) -> Estimate:
    """Return the mean of `samples` and its standard error, which is 0 for a single sample."""
    values = np.asarray(samples, dtype=np.float64)
    deviation = float(values.std(ddof=ddof)) if len(values) > 1 else 0.0
    return Estimate(float(values.mean()), deviation / math.sqrt(len(values)))


def estimate_proportion(success_count: float, trial_count: float) -> Estimate:
    """Return `success_count / trial_count` and its binomial standard error."""
    proportion = float(success_count / trial_count)
    return Estimate(proportion, math.sqrt(proportion * (1 - proportion) / trial_count))


def compute_wilson_interval(
    success_counts: ArrayLike, trial_counts: ArrayLike
) -> tuple[Float64Array, Float64Array]:
    """Return the bounds of each proportion's 95% interval, which has a width even at 0 and 1."""
    successes, trials = np.asarray(success_counts, float), np.asarray(trial_counts, float)
    z = _Z_95_PERCENT
    centre = (successes + z**2 / 2) / (trials + z**2)
    radius = z * np.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return np.maximum(centre - radius, 0), np.minimum(centre + radius, 1)


def is_significant_gain(differences: FloatArray, min_z_score: float) -> bool:
    """Return whether the mean of paired `differences` exceeds `min_z_score` standard errors."""
    if len(differences) == 0:
        return False
    mean, standard_error = estimate_mean(differences, ddof=0)
    return mean > min_z_score * standard_error
