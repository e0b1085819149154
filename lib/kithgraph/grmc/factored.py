"""The factored solver: L-BFGS on g(UVᵀ) + λ2/2·(‖U‖² + ‖V‖²).

That has h's minimum once the factors are as wide as the optimal rank. When descent converges at one
rank, the duality gap either ends the run or gives the singular directions to add to the factors.

The gap depends on the gradient in V, which L-BFGS leaves large long after the value has converged.
But with U fixed, each user's Hessian is close to PᵀP. So the factors are rotated to make that
diagonal, and every third step moves V alone, which then almost solves for V exactly.
On a large site that still leaves too much. If w0 > 0 the certificate clips the rest (see `dual`),
so it is also tried once the value has settled.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import FloatArray
from kithgraph.grmc.convergence import ConvergenceMonitor, Solution
from kithgraph.grmc.lbfgs import Lbfgs
from kithgraph.grmc.low_rank import (
    LowRank,
    Svd,
    combine_columns,
    compute_whitening,
    multiply_transposed,
)
from kithgraph.grmc.objective import GradientProducts, GrmcObjective
from kithgraph.grmc.randomized_svd import compute_sigma1
from kithgraph.grmc.sparse_products import compute_dot

_INITIAL_TARGET_GAP = 5e-4
"""The gap at which the first descent stops to check whether the rank is sufficient."""
_SETTLED_DECREASE = 0.05
"""The value has settled when a cycle of steps lowers it by this fraction of the target gap."""
_RESCALE_INTERVAL = 120
_EARLY_RESCALE_STEPS = frozenset({2, 8, 20, 50})
_USER_ONLY_STEP_INTERVAL = 3
_ROUNDING_ERROR_BY_ITEMSIZE = {4: 1e-7, 8: 1e-14}
"""The objective's relative rounding error, by the dtype's size in bytes."""


class _Iterate(NamedTuple):
    """U and V flattened into one vector, with the objective's value and gradient there."""

    vector: FloatArray
    factors: LowRank
    products: GradientProducts
    """With `by_word` and `by_user` emptied, since `gradient` holds them."""
    value: float
    gradient: FloatArray


def solve_factored(monitor: ConvergenceMonitor, start: LowRank, new_directions: Svd) -> Solution:
    """Minimize the objective from `start`, extended by the singular triples `new_directions`."""
    objective, stopping = monitor.objective, monitor.stopping
    target_gap = max(stopping.tolerance / 2, _INITIAL_TARGET_GAP)
    step_count = 0
    if saved := monitor.resume():
        start = LowRank(*saved[:2])
        new_directions = new_directions.truncate(0)
        target_gap, step_count = float(saved[2]), int(saved[3])
    while True:
        start = _append_directions(
            objective, start, new_directions.truncate(stopping.max_rank - start.width)
        )
        del new_directions  # Factor matrices dominate driver memory, so each is freed early.
        start, value, estimated_gap = _minimize_at_fixed_rank(
            monitor, start, target_gap, step_count
        )
        point = start.compute_svd()
        del start
        point = point.select_above(min(1e-3, target_gap) * point.values.max(initial=0))
        if not stopping.certify:
            return monitor.record_solution(point.to_balanced_factors(), value, estimated_gap)
        solution, new_directions = monitor.certify(point)
        is_at_max_rank = new_directions.values.size and solution.factors.width >= stopping.max_rank
        if (
            solution.converged
            or monitor.is_at_iteration_limit
            or (is_at_max_rank and target_gap <= stopping.tolerance)
        ):
            return solution
        if is_at_max_rank or solution.gap < 4 * target_gap or not new_directions.values.size:
            target_gap = min(target_gap, stopping.tolerance) / 2
        start, step_count = solution.factors, 0
        del point, solution


def _append_directions(objective: GrmcObjective, start: LowRank, new_directions: Svd) -> LowRank:
    """Return `start` plus each of `new_directions`, scaled by its own optimal step length."""
    if not new_directions.values.size:
        return start
    unit_directions = LowRank(new_directions.words, new_directions.users)
    curvatures = np.einsum(
        "ij,ij->j",
        objective.compute_hessian_diagonal(unit_directions).users,
        unit_directions.users**2,
        dtype=float,
    )
    return start.add(
        new_directions._replace(values=new_directions.values / curvatures).to_balanced_factors()
    )


def _minimize_at_fixed_rank(
    monitor: ConvergenceMonitor, start: LowRank, target_gap: float, step_count: int
) -> tuple[LowRank, float, float]:
    """Run L-BFGS from `start`. Return the factors, their objective value and the estimated gap.

    Each rescaling clears the L-BFGS history, so a checkpoint there needs only the factors.
    """
    objective = monitor.objective
    can_clip = monitor.stopping.certify and objective.zero_weight > 0
    estimated_gap = np.inf
    lbfgs = Lbfgs()
    while True:
        if _is_rescaling_step(step_count):
            monitor.save(*start, target_gap, step_count)
            lbfgs.clear_history()
            current = _evaluate_iterate(objective, _flatten_factors(start, objective.precision))
            del start
            diagonal = _compute_preconditioner(objective, current.factors)
            recent_values = deque([current.value], maxlen=_USER_ONLY_STEP_INTERVAL + 1)
        step_count += 1
        if step_count % _USER_ONLY_STEP_INTERVAL:
            step = lbfgs.compute_direction(current.gradient, diagonal)
        else:
            step = -current.gradient / diagonal
            step[: current.factors.words.size] = 0
        candidate = _run_line_search(objective, current, step)
        lbfgs.add_pair(step, current.gradient, candidate.gradient)
        decrease = current.value - candidate.value
        current = candidate
        del step, candidate
        monitor.record_iteration(current.factors.width, current.value)
        if decrease <= target_gap * current.value or monitor.is_at_iteration_limit:
            sigma1 = _compute_subspace_sigma1(current, objective.lambda2)
            estimated_gap = monitor.estimate_gap(current.value, current.products, sigma1)
        is_stalled = decrease == 0 and step_count % _USER_ONLY_STEP_INTERVAL
        recent_values.append(current.value)
        is_settled = (
            can_clip
            and step_count % _USER_ONLY_STEP_INTERVAL == 0
            and len(recent_values) == recent_values.maxlen
            and recent_values[0] - current.value <= _SETTLED_DECREASE * target_gap * current.value
        )
        if estimated_gap <= target_gap or is_settled or is_stalled or monitor.is_at_iteration_limit:
            return current.factors, current.value, estimated_gap
        if _is_rescaling_step(step_count):
            start = _rotate_factors(current)
            del current, diagonal


def _is_rescaling_step(step_count: int) -> bool:
    """Return whether the preconditioner is recomputed after `step_count` steps."""
    return step_count in _EARLY_RESCALE_STEPS or step_count % _RESCALE_INTERVAL == 0


def _run_line_search(objective: GrmcObjective, current: _Iterate, step: FloatArray) -> _Iterate:
    """Shrink `step` in place until it gives sufficient decrease, and return the new iterate.

    Return `current` if 20 attempts fail.
    """
    for _ in range(20):
        slope = compute_dot(step, current.gradient)
        candidate = _evaluate_iterate(objective, current.vector + step)
        increase = candidate.value - current.value
        if increase <= 1e-4 * slope + _ROUNDING_ERROR_BY_ITEMSIZE[step.itemsize] * current.value:
            return candidate
        del candidate
        step *= min(max(-slope / (2 * (increase - slope)), 0.1), 0.5)
    return current


def _evaluate_iterate(objective: GrmcObjective, vector: FloatArray) -> _Iterate:
    """Return the objective's value and gradient at the flattened factors `vector`."""
    stacked = vector.reshape(objective.word_count + objective.user_count, -1 if vector.size else 0)
    factors = LowRank(stacked[: objective.word_count], stacked[objective.word_count :])
    products = objective.compute_products(factors, factors)
    gradient = objective.lambda2 * stacked
    gradient[: objective.word_count] += products.by_word
    gradient[objective.word_count :] += products.by_user
    value = products.value + objective.lambda2 / 2 * compute_dot(vector, vector)
    products = products._replace(by_word=np.empty(0), by_user=np.empty(0))
    return _Iterate(vector, factors, products, value, gradient.ravel())


def _rotate_factors(current: _Iterate) -> LowRank:
    """Return balanced factors of the same X for which PᵀP is diagonal."""
    words = current.factors.words
    balanced = current.factors.compute_svd().to_balanced_factors()
    whitener = compute_whitening(words)
    transform = whitener @ whitener.T @ (words.T @ balanced.words)
    _, axes = np.linalg.eigh(transform.T @ current.products.gram @ transform)
    return LowRank(balanced.words @ axes, combine_columns(balanced.users, axes))


def _compute_preconditioner(objective: GrmcObjective, factors: LowRank) -> FloatArray:
    """Return the diagonal of the regularized Hessian at `factors`, as a flat vector."""
    diagonal = _flatten_factors(objective.compute_hessian_diagonal(factors), np.float32)
    diagonal += objective.lambda2
    return diagonal


def _compute_subspace_sigma1(current: _Iterate, lambda2: float) -> float:
    """Return σ1 of the gradient restricted to the factors' columns, without another pass."""
    words, users = current.factors
    whitener = compute_whitening(words)
    by_user = -lambda2 * users
    by_user += current.gradient[words.size :].reshape(users.shape)
    return compute_sigma1(whitener.T @ multiply_transposed(by_user, by_user) @ whitener)


def _flatten_factors(factors: LowRank, dtype: type) -> FloatArray:
    return np.concatenate([factors.words.ravel(), factors.users.ravel()], dtype=dtype)
