"""Solve a walk for every node, by Gauss-Seidel sweeps over the whole graph.

An edge costs several times less than in a forward push, which finds each node's slot. So this is
the faster way to score all nodes of a small graph.
"""

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.types import Float64Array
from kithgraph.kernels import kernel
from kithgraph.proximity.graph import RankOneEdit, SparseVector

MIN_RESIDUAL = 1e-15
EDGE_BUDGET = 1_000_000
"""A walk reads at least this many edges unless it converges. That far exceeds a top 20's need,
since the metrics use the full ranking."""
_MAX_SWEEP_MASS = 1e-6
"""Sweeps continue beyond `EDGE_BUDGET` until one moves less than this mass."""


def solve_dense_walk(
    transitions: CsrMatrix, dampings: Float64Array, source: int, edit: RankOneEdit
) -> Float64Array:
    """Return x = e_source + (A + fgᵀ)·diag(`dampings`)·x, where `transitions` is Aᵀ."""
    residual, visits, g = np.zeros((3, len(dampings)))
    residual[source] = 1
    g[edit.g.nodes] = edit.g.values
    _run_sweeps(transitions, dampings, edit.f, g, residual, visits)
    return np.maximum(visits + residual, 0)


@kernel(_nrt=False)
def _run_sweeps(
    transitions: CsrMatrix,
    dampings: Float64Array,
    f: SparseVector,
    g: Float64Array,
    residual: Float64Array,
    visits: Float64Array,
) -> None:
    """Move each node's `residual` to its `visits` and on to its successors, until it is small."""
    offsets, targets, probabilities = transitions
    edges_read, sweep_mass = 0, 1.0
    while sweep_mass > (_MAX_SWEEP_MASS if edges_read >= EDGE_BUDGET else 0.0):
        sweep_mass = edit_mass = 0.0
        for node in range(len(visits)):
            mass = residual[node]
            if abs(mass) <= MIN_RESIDUAL:
                continue
            residual[node] = 0.0
            visits[node] += mass
            sweep_mass += abs(mass)
            mass *= dampings[node]
            edit_mass += g[node] * mass
            edges_read += offsets[node + 1] - offsets[node]
            for edge in range(np.uint64(offsets[node]), np.uint64(offsets[node + 1])):
                residual[np.uint32(targets[edge])] += mass * probabilities[edge]
        for i in range(len(f.nodes)):
            residual[f.nodes[i]] += edit_mass * f.values[i]
