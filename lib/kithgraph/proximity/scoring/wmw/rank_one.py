"""`rank-one`, `taylor` and `localized`: alternating projected gradient descent on f and g.

    L = λ‖fgᵀ‖² + β(‖f‖² + ‖g‖²) + WMW(x),    x = r + α·Qf,    α = c·gᵀr / (1 − c·gᵀQf)

The three differ only in how they sum Q's series, and in which entries may change. With g ≥ 0,
A + fgᵀ ≥ 0 is a box for either factor while the other is fixed.
"""

from typing import Any, NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.types import Float64Array, Int32Array
from kithgraph.kernels import kernel
from kithgraph.proximity.graph import Query, RankOneEdit
from kithgraph.proximity.scoring.wmw.problem import (
    INITIAL_STEP_SIZE,
    MAX_BACKTRACKS,
    MAX_ITERATIONS,
    MIN_RELATIVE_GAIN,
    WmwProblem,
    compute_wmw_loss,
)
from kithgraph.proximity.scoring.wmw.series import PrunedSeries, apply_series

_BETA_TO_LAMBDA = 0.01
_INITIAL_G_SCALE = 0.3
"""f = g = 0 is stationary, so g starts at this multiple of e_s."""
_LOCAL_TOLERANCE = 1e-4
"""`localized`'s pruning tolerance. It shrinks with a loss width below `_REFERENCE_WIDTH`."""
_REFERENCE_WIDTH = 1e-3
_R_TOLERANCE_RATIO = 0.01
"""r is computed once, and its entries at the labels are far smaller than at the source."""


class _Objective(NamedTuple):
    """The constants of L, and the terms of its last evaluation."""

    query: Query
    labels: Int32Array
    width: float
    penalty: float
    column_slack: float
    series: PrunedSeries
    tolerance: float
    """The pruning tolerance of each product with Q."""
    r: Float64Array
    qf: Float64Array
    visits: Float64Array
    """x, at the labels only."""
    visit_gradient: Float64Array
    """a = ∂WMW/∂x, which is zero except at the labels."""


class _Factor(NamedTuple):
    """f or g and the state of its descent. The arrays have an entry for each subgraph node."""

    support: Int32Array
    """The nodes at which `values` may be nonzero."""
    values: Float64Array
    previous_values: Float64Array
    gradient: Float64Array
    limits: Float64Array
    """The upper bounds of −f, or of g, while the other factor is fixed."""
    entry_counts: Float64Array
    """Scratch space for `limits`."""

    @staticmethod
    def from_values(support: Int32Array, values: Float64Array) -> "_Factor":
        return _Factor(support, values, *np.zeros((4, len(values))))


class _Evaluation(NamedTuple):
    """L at one point, and the scalars of its gradients."""

    loss: float
    alpha: float
    coupling: float
    """c·aᵀQf / (1 − c·gᵀQf)."""
    f_slope: float
    g_slope: float
    """The regularizer's gradient for a factor is its slope times that factor."""


def fit_rank_one_edit(problem: WmwProblem, order: int, is_local: bool) -> RankOneEdit:
    """Minimize L by alternating steps on f and g until both stall, with Q summed to `order`.

    If `is_local`, products with Q are pruned, f is confined to the labels and their followers, and
    g to the source and its followees.
    """
    query, matrix = problem.query, problem.subgraph.matrix
    series = PrunedSeries.from_matrix(matrix, problem.c, order)
    transposed_series = PrunedSeries.from_matrix(matrix.T, problem.c, order)
    labels = np.append(query.positives, query.negatives)
    size = matrix.shape[0]
    if is_local:
        tolerance = _LOCAL_TOLERANCE * min(1.0, problem.width / _REFERENCE_WIDTH)
        f_support = _find_neighbourhood(transposed_series.columns, labels)
        g_support = _find_neighbourhood(series.columns, np.array([query.source], np.int32))
    else:
        tolerance = 0.0
        f_support = g_support = np.arange(size, dtype=np.int32)
    constants = problem.width, problem.penalty, problem.column_slack
    objective = _Objective(query, labels, *constants, series, tolerance, *np.zeros((4, size)))
    apply_series(series, tolerance * _R_TOLERANCE_RATIO, problem.restart_vector, objective.r)
    f = _Factor.from_values(f_support, np.zeros(size))
    g = _Factor.from_values(g_support, _INITIAL_G_SCALE * problem.restart_vector)
    _run_descent(objective, transposed_series, f, g)
    return problem.subgraph.build_edit(f.values, g.values)


def _find_neighbourhood(adjacency: CsrMatrix, nodes: Int32Array) -> Int32Array:
    """Return `nodes` and their neighbours in `adjacency`, ascending."""
    is_member = np.zeros(len(adjacency.offsets) - 1, np.bool_)
    is_member[nodes] = True
    for node in nodes.tolist():
        is_member[adjacency.indices[adjacency.offsets[node] : adjacency.offsets[node + 1]]] = True
    return np.flatnonzero(is_member).astype(np.int32)


@kernel(_nrt=False)
def _run_descent(
    objective: _Objective, transposed_series: PrunedSeries, f: _Factor, g: _Factor
) -> None:
    """Update `f` and `g` in turn, until both stall or `g` is zero."""
    f_step_size = g_step_size = INITIAL_STEP_SIZE
    moves_f: Any = np.bool_(True)  # numba would compile a signature for each literal.
    for _ in range(MAX_ITERATIONS):
        _fill_f_gradient(objective, transposed_series, f, g)
        f_step_size, has_f_stalled = _run_line_search(objective, f, g, moves_f, f_step_size)
        _fill_g_gradient(objective, transposed_series.columns, f, g)
        g_step_size, has_g_stalled = _run_line_search(objective, f, g, not moves_f, g_step_size)
        if (has_f_stalled and has_g_stalled) or _find_max_value(g) == 0:
            break


@kernel(_nrt=False)
def _evaluate_objective(objective: _Objective, f: _Factor, g: _Factor) -> _Evaluation:
    """Return L at `f` and `g`, and update the label terms. `objective.qf` must be current."""
    f_squared = g_squared = g_dot_r = g_dot_qf = 0.0
    for node in f.support:
        f_squared += f.values[node] * f.values[node]
    for node in g.support:
        g_squared += g.values[node] * g.values[node]
        g_dot_r += g.values[node] * objective.r[node]
        g_dot_qf += g.values[node] * objective.qf[node]
    gain = objective.series.c / (1 - objective.series.c * g_dot_qf)
    alpha = gain * g_dot_r
    for node in objective.labels:
        objective.visits[node] = objective.r[node] + alpha * objective.qf[node]
    wmw_loss = compute_wmw_loss(
        objective.query, objective.width, objective.visits, objective.visit_gradient
    )
    coupling = 0.0
    for node in objective.labels:
        coupling += gain * objective.visit_gradient[node] * objective.qf[node]
    regularizer = f_squared * g_squared + _BETA_TO_LAMBDA * (f_squared + g_squared)
    return _Evaluation(
        objective.penalty * regularizer + wmw_loss,
        alpha,
        coupling,
        2 * objective.penalty * (g_squared + _BETA_TO_LAMBDA),
        2 * objective.penalty * (f_squared + _BETA_TO_LAMBDA),
    )


@kernel(_nrt=False)
def _fill_f_gradient(
    objective: _Objective, transposed_series: PrunedSeries, f: _Factor, g: _Factor
) -> None:
    """Write the limits of `f`, and ∂L/∂f without the entries that lead beyond them."""
    _fill_limits(objective.series.columns, g, 1.0, f)
    point = _evaluate_objective(objective, f, g)
    for node in range(len(f.gradient)):
        f.gradient[node] = objective.visit_gradient[node] + point.coupling * g.values[node]
    apply_series(transposed_series, objective.tolerance, f.gradient, f.gradient)
    for node in f.support:
        slope = point.f_slope * f.values[node] + point.alpha * f.gradient[node]
        is_blocked = slope > 0 and f.values[node] <= -f.limits[node]
        f.gradient[node] = 0.0 if is_blocked else slope


@kernel(_nrt=False)
def _fill_g_gradient(objective: _Objective, rows: CsrMatrix, f: _Factor, g: _Factor) -> None:
    """Write the limits of `g`, and ∂L/∂g without the entries that lead beyond them."""
    _fill_limits(rows, f, -1.0, g)
    point = _evaluate_objective(objective, f, g)
    f_sum = 0.0
    for node in f.support:
        f_sum += f.values[node]
    for node in g.support:
        if f_sum > 0:
            g.limits[node] = min(g.limits[node], objective.column_slack / f_sum)
        visits = objective.r[node] + point.alpha * objective.qf[node]
        slope = point.g_slope * g.values[node] + point.coupling * visits
        is_blocked = g.values[node] <= 0 if slope > 0 else g.values[node] >= g.limits[node]
        g.gradient[node] = 0.0 if is_blocked else slope


@kernel(_nrt=False)
def _fill_limits(matrix: CsrMatrix, other: _Factor, sign: float, factor: _Factor) -> None:
    """Set `factor.limits[j]` to the minimum of matrix[i, j] / v[i] over the rows with v[i] > 0.

    v is `sign` × `other.values`, and a missing entry of `matrix` counts as 0.
    """
    for node in factor.support:
        factor.limits[node], factor.entry_counts[node] = np.inf, 0
    row_count = 0
    for row in other.support:
        value = sign * other.values[row]
        if value > 0:
            row_count += 1
            for entry in range(matrix.offsets[row], matrix.offsets[row + 1]):
                node = matrix.indices[entry]
                factor.limits[node] = min(factor.limits[node], matrix.values[entry] / value)
                factor.entry_counts[node] += 1
    for node in factor.support:
        # Rounding must not take a removed edge below zero.
        has_all_rows = factor.entry_counts[node] == row_count
        factor.limits[node] = factor.limits[node] * (1 - 1e-12) if has_all_rows else 0.0


@kernel(_nrt=False)
def _run_line_search(
    objective: _Objective, f: _Factor, g: _Factor, moves_f: bool, step_size: float
) -> tuple[float, bool]:
    """Move f or g against its gradient, backtracking from `step_size` until L falls.

    Returns the next search's step size, and whether the descent has stalled.
    """
    factor = f if moves_f else g
    loss = _evaluate_objective(objective, f, g).loss
    max_slope = 0.0
    for node in factor.support:
        factor.previous_values[node] = factor.values[node]
        max_slope = max(max_slope, abs(factor.gradient[node]))
    if max_slope == 0:
        return step_size, True
    trial_size = step_size
    for _ in range(MAX_BACKTRACKS):
        for node in factor.support:
            step = trial_size * (factor.gradient[node] / max_slope)
            factor.values[node] = factor.previous_values[node] - step
        if moves_f:
            _project_f(f, g, objective.column_slack)
            apply_series(objective.series, objective.tolerance, f.values, objective.qf)
        else:
            for node in g.support:
                g.values[node] = min(max(g.values[node], 0.0), g.limits[node])
        gain = loss - _evaluate_objective(objective, f, g).loss
        if gain > 0:
            return 2 * trial_size, gain < max(MIN_RELATIVE_GAIN, objective.tolerance) * loss
        if gain == 0:
            break
        trial_size /= 3
    for node in factor.support:
        factor.values[node] = factor.previous_values[node]
    if moves_f:
        apply_series(objective.series, objective.tolerance, f.values, objective.qf)
    return step_size, True


@kernel(_nrt=False)
def _project_f(f: _Factor, g: _Factor, column_slack: float) -> None:
    """Clip `f` at its limits, and scale its positive entries to fit `column_slack`."""
    added = removed = 0.0
    for node in f.support:
        f.values[node] = max(f.values[node], -f.limits[node])
        added += max(f.values[node], 0.0)
        removed -= min(f.values[node], 0.0)
    max_added = column_slack / _find_max_value(g) + removed
    if added > max_added:
        for node in f.support:
            f.values[node] = min(f.values[node], f.values[node] * (max_added / added))


@kernel(_nrt=False)
def _find_max_value(factor: _Factor) -> float:
    max_value = 0.0
    for node in factor.support:
        max_value = max(max_value, factor.values[node])
    return max_value
