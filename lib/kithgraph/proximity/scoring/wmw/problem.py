"""The Wilcoxon-Mann-Whitney (WMW) ranking loss on a subgraph, and the limits of its descent."""

import math
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import Float64Array
from kithgraph.kernels import kernel
from kithgraph.proximity.graph import Query
from kithgraph.proximity.scoring.wmw.subgraph import Subgraph

MAX_ITERATIONS = 20
MAX_BACKTRACKS = 12
INITIAL_STEP_SIZE = 0.1
"""The largest change of an entry in the first step that a line search tries."""
MIN_RELATIVE_GAIN = 1e-5
"""A descent has stalled when a step lowers the loss by less than this fraction."""


class WmwProblem(NamedTuple):
    """One query's soft formulation. The nodes of `query` are indices into the subgraph."""

    subgraph: Subgraph
    query: Query
    c: float
    width: float
    """b, in the WMW loss 1 / (1 + exp(−d / b)) of a negative that leads a positive by d."""
    penalty: float
    """The regularization weight λ on the edit's squared norm."""

    @property
    def restart_vector(self) -> Float64Array:
        """The restart vector e_s."""
        return np.eye(1, len(self.subgraph.nodes), self.query.source).ravel()

    @property
    def column_slack(self) -> float:
        """The maximum increase of a column sum of A that keeps c times the sum safely below 1."""
        return 0.9 * (1 - self.c) / self.c


@kernel(_nrt=False)
def compute_wmw_loss(
    query: Query, width: float, visits: Float64Array, gradient: Float64Array
) -> float:
    """Return the loss over all label pairs, and write the labels' entries of its `gradient`."""
    total = 0.0
    for negative in query.negatives:
        gradient[negative] = 0.0
    for positive in query.positives:
        gradient[positive] = 0.0
        for negative in query.negatives:
            loss = 1 / (1 + math.exp((visits[positive] - visits[negative]) / width))
            slope = loss * (1 - loss) / width
            gradient[negative] += slope
            gradient[positive] -= slope
            total += loss
    return total
