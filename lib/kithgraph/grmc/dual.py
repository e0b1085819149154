"""Dual points of GRMC, each of which gives a lower bound on the optimum.

With the notation of `gradient`, any residuals R and any S are a dual point if the matrix
G = 2Q(R + S·M^½) has σ1(G) ≤ λ2, and the optimum is then at least −2⟨R, Y⟩ − ‖R‖² − ‖S‖².

S = PVᵀM^½ gives G = ∇g, which is feasible once R and S are scaled by λ2/σ1(∇g). But frequent words
make ∇g so sensitive that σ1 can be twice λ2 where the objective is within 0.01% of its optimum, and
that scaling then loses a quarter of the bound. So S first absorbs the excess, along only the few
right singular vectors W that have one:

    S·M^½ = Z − R − Z·WΔWᵀ,    G = ∇g·(I − WΔWᵀ),    where Z = R + P(MV)ᵀ and Δ = 1 − λ2/σ.
"""

import math
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import FloatArray
from kithgraph.grmc.low_rank import (
    LowRank,
    combine_columns,
    compute_eigenpairs,
    multiply_transposed,
)
from kithgraph.grmc.objective import GradientProducts, GrmcObjective


class Clipping(NamedTuple):
    """The matrix I − WΔWᵀ, which clips singular values of ∇g at λ2."""

    vectors: FloatArray
    """W, with a row for each user, by descending singular value."""
    fractions: FloatArray
    """The diagonal of Δ."""
    value_increase: float
    """An upper bound on the increase of ‖S‖²."""

    def apply(self, users: FloatArray) -> FloatArray:
        """Return (I − WΔWᵀ) · `users`."""
        weights = self.fractions[:, None] * multiply_transposed(self.vectors, users)
        return users - combine_columns(self.vectors, weights)


def compute_dual_bound(products: GradientProducts, sigma1: float, lambda2: float) -> float:
    """Return the bound of the dual point with ‖R‖² + ‖S‖² = `products.value`, once scaled."""
    if products.value == 0:
        return 0.0
    scale = max(
        0.0, min(products.dual_term / products.value, lambda2 / sigma1 if sigma1 else math.inf)
    )
    return 2 * scale * products.dual_term - scale**2 * products.value


def compute_clipping(objective: GrmcObjective, factors: LowRank, cluster: FloatArray) -> Clipping:
    """Return the clipping of ∇g at `factors` within the orthonormal user vectors `cluster`."""
    multipliers = objective.create_zero_factors()._replace(users=cluster)
    products = objective.compute_products(factors, multipliers)
    squares, axes = compute_eigenpairs(multiply_transposed(products.by_word, products.by_word))
    vectors = combine_columns(cluster, axes)
    if not objective.zero_weight:  # M may be singular, so that S can absorb nothing.
        return Clipping(vectors, np.zeros(len(squares)), 0.0)
    fractions = (1 - objective.lambda2 / np.sqrt(squares)).clip(0)
    # ‖S‖² changes by −⟨X, ∇g·WΔWᵀ⟩ + ‖Z·WΔWᵀM^−½‖², and M ⪰ w0·I.
    word_overlaps = multiply_transposed(factors.words, products.by_word) @ axes
    alignments = np.sum(word_overlaps * multiply_transposed(factors.users, vectors), axis=0)
    squared_norms = np.diag(axes.T @ products.latent_gram @ axes)
    increase = -fractions @ alignments + fractions**2 @ squared_norms / objective.zero_weight
    return Clipping(vectors, fractions, float(increase))
