"""Randomized and block Krylov SVDs of the gradient, which is never formed.

They give a solver its first step, the directions in which the rank must grow, and the certificate.
"""

import numpy as np

from kithgraph.arrays.types import FloatArray
from kithgraph.grmc.dual import Clipping
from kithgraph.grmc.low_rank import (
    LowRank,
    Svd,
    find_complement_basis,
    multiply_transposed,
    orthonormalize_columns,
)
from kithgraph.grmc.objective import GrmcObjective

_KRYLOV_WIDTH = 16
_MIN_KRYLOV_STEPS = 5
"""Before σ1 counts as within its limit. In a flat spectrum the estimate is slow to start rising."""
_MAX_KRYLOV_STEPS = 12
_CONVERGENCE_TOLERANCES = np.array([0.02, 0.02, 0.05])


def compute_initial_sketch(objective: GrmcObjective, width: int) -> Svd:
    """Return a randomized SVD of −∇g(0) of rank up to `width`, with one power iteration."""
    zero = objective.create_zero_factors()
    image: FloatArray = _draw_random_matrix(objective, width, seed=0)
    for _ in range(2):
        basis = orthonormalize_columns(objective.apply_gradient(zero, image))
        image = objective.apply_transposed_gradient(zero, basis)
    return Svd.from_projection(-basis, image)


def compute_krylov_svd(
    objective: GrmcObjective,
    point: LowRank,
    basis: FloatArray,
    image: FloatArray,
    clipping: Clipping,
    slack: float,
) -> tuple[float, Svd]:
    """Return σ1(G), and the singular triples of −G outside the columns of `point`.

    G is ∇g at `point`, after `clipping`. `basis` spans those columns and `image` is ∇gᵀ · basis.
    Near the optimum they all have the singular value λ2, on which single-vector methods stall;
    block Krylov handles the whole cluster. It stops once σ1 is known to be within `slack` of λ2, or
    the outside triples have converged.
    """
    point_rank = basis.shape[1]
    image = clipping.apply(image)
    leading = clipping.vectors[:, : _KRYLOV_WIDTH // 4]
    noise = _draw_random_matrix(
        objective, _KRYLOV_WIDTH - leading.shape[1], seed=objective.pass_count
    )
    krylov_block: FloatArray = np.hstack([leading, noise])
    gram = multiply_transposed(image, image)
    previous_estimates = np.zeros(3)
    images: list[FloatArray] = []
    for _ in range(_MAX_KRYLOV_STEPS):
        by_word = objective.apply_gradient(point, clipping.apply(krylov_block))
        new_basis = find_complement_basis(basis, by_word)
        if not new_basis.size:
            break
        krylov_block = clipping.apply(objective.apply_transposed_gradient(point, new_basis))
        basis = np.hstack([basis, new_basis])
        images.append(krylov_block)
        gram_border = np.vstack(
            [multiply_transposed(block, krylov_block) for block in (image, *images)]
        )
        gram = np.block([[gram, gram_border[: len(gram)]], [gram_border.T]])
        complement_values = np.sqrt(np.linalg.eigvalsh(gram[point_rank:, point_rank:]).clip(0))
        total_excess = np.sum((complement_values - objective.lambda2).clip(0))
        estimates = np.array([compute_sigma1(gram), complement_values[-1], total_excess])
        increases = estimates - previous_estimates
        if _has_converged(estimates, increases, objective.lambda2 + slack, len(images)):
            break
        previous_estimates = estimates
    return compute_sigma1(gram), Svd.from_projection(
        -basis[:, point_rank:], np.hstack([image[:, :0], *images]), max_rank=64
    )


def compute_sigma1(gram: FloatArray) -> float:
    """Return the largest singular value of a matrix, from its Gram matrix `gram`."""
    return float(np.sqrt(np.linalg.eigvalsh(gram).max(initial=0)))


def _has_converged(
    estimates: FloatArray, increases: FloatArray, limit: float, step_count: int
) -> bool:
    """Return whether `estimates` have converged above `limit`, or grow too slowly to reach it.

    They are σ1, σ1 outside the point's columns, and the total excess over λ2 there.
    """
    if estimates[:2].max() > limit:
        return bool(np.all(increases <= _CONVERGENCE_TOLERANCES * estimates))
    return step_count >= _MIN_KRYLOV_STEPS and bool(
        np.all(estimates[:2] + 3 * increases[:2] <= limit)
    )


def _draw_random_matrix(objective: GrmcObjective, column_count: int, seed: int) -> FloatArray:
    """Return a users × `column_count` matrix of uniform values in [−0.5, 0.5)."""
    shape = objective.user_count, column_count
    return np.random.default_rng(seed).random(shape, objective.precision) - 0.5
