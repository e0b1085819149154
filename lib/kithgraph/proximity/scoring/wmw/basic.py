"""`basic`: gradient descent on all n² entries of the edit Δ, with L = λ‖Δ‖² + WMW.

The loss's gradient is c·(Qᵀa)·xᵀ, with x the visits and a its gradient by them. So wherever Δ ≥ 0
is stationary it is the positive part of −Qᵀa times xᵀ: rank one, like the other methods' edits.
"""

import numpy as np
from scipy.linalg import lu_factor, lu_solve

from kithgraph.arrays.types import Float64Array
from kithgraph.proximity.graph import NO_EDIT, RankOneEdit
from kithgraph.proximity.scoring.wmw.problem import (
    INITIAL_STEP_SIZE,
    MAX_BACKTRACKS,
    MAX_ITERATIONS,
    MIN_RELATIVE_GAIN,
    WmwProblem,
    compute_wmw_loss,
)


def compute_loss_and_gradient(
    problem: WmwProblem, change: Float64Array
) -> tuple[float, Float64Array]:
    """Return the loss L of `problem` and its gradient ∂L/∂Δ, at Δ = `change`."""
    system = lu_factor(np.eye(len(change)) - problem.c * (change + problem.subgraph.matrix))
    visits = lu_solve(system, problem.restart_vector)
    visit_gradient = np.zeros(len(visits))
    loss = compute_wmw_loss(problem.query, problem.width, visits, visit_gradient)
    gradient = problem.c * np.outer(lu_solve(system, visit_gradient, trans=1), visits)
    return loss + problem.penalty * np.sum(change**2), gradient + 2 * problem.penalty * change


def fit_basic_edit(problem: WmwProblem) -> RankOneEdit:
    """Minimize the loss over a dense Δ, then factor Δ into f and g by its row and column sums."""
    change = np.zeros(problem.subgraph.matrix.shape)
    loss, gradient = compute_loss_and_gradient(problem, change)
    step_size = INITIAL_STEP_SIZE
    for _ in range(MAX_ITERATIONS):
        gradient[(change == 0) & (gradient > 0)] = 0
        if not gradient.any():
            break
        direction = gradient / np.abs(gradient).max()
        for _ in range(MAX_BACKTRACKS):
            trial = _project_change(change - step_size * direction, problem.column_slack)
            trial_loss, gradient = compute_loss_and_gradient(problem, trial)
            if trial_loss < loss:
                change = trial
                break
            step_size /= 3
        if loss - trial_loss < MIN_RELATIVE_GAIN * loss:
            break
        loss, step_size = trial_loss, 2 * step_size
    if not change.any():
        return NO_EDIT
    return problem.subgraph.build_edit(change.sum(1), change.sum(0) / change.sum())


def _project_change(change: Float64Array, column_slack: float) -> Float64Array:
    """Clip `change` at 0, and scale each column to sum to at most `column_slack`."""
    added = np.maximum(change, 0)
    projected: Float64Array = added / np.maximum(1, added.sum(0) / column_slack)
    return projected
