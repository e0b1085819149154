"""The gradient of GRMC's smooth term g, computed one block of questions at a time.

With P = QᵀU, the residuals R = I_Ω ∘ (PVᵀ − Y) and M = λ1·L + w0·I,

    g(UVᵀ) = ‖R‖² + ⟨PᵀP, VᵀMV⟩        ∇g = 2Q(R + P(MV)ᵀ).

Every term is a sum over questions, so a block is a subset of the questions with their ratings. It
indexes its own words and users from 0, and returns only those rows:

    questions 4 and 5     words = [2, 7, 9]     users = [3, 8]
    features  [1 . 1]     ratings [5 .]
              [. 1 1]             [1 2]
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.scipy_sparse import Sparse, compact_columns
from kithgraph.arrays.types import FloatArray, IntArray
from kithgraph.grmc.low_rank import LowRank
from kithgraph.grmc.sparse_products import (
    add_product,
    add_transposed_product,
    compute_dot,
    compute_product,
    sample_product,
)

_QUESTIONS_PER_CHUNK = 1024
"""Small enough that a chunk's rows of P stay in the CPU cache."""


class RatingBlock(NamedTuple):
    """The rows of Qᵀ and of Y for a subset of the questions."""

    words: IntArray
    features: CsrMatrix
    users: IntArray
    ratings: CsrMatrix

    @staticmethod
    def from_sparse(features: Sparse, ratings: Sparse, precision: type) -> RatingBlock:
        """Build a block that keeps only the word and user columns with entries."""
        return RatingBlock(
            *compact_columns(features, precision), *compact_columns(ratings, precision)
        )

    def iter_row_chunks(self) -> Iterator[tuple[int, int]]:
        """Yield (start, stop) ranges of `_QUESTIONS_PER_CHUNK` questions."""
        question_count = len(self.features.offsets) - 1
        return (
            (start, start + _QUESTIONS_PER_CHUNK)
            for start in range(0, question_count, _QUESTIONS_PER_CHUNK)
        )


class GradientRequest(NamedTuple):
    """A point at which to evaluate g, and the thin matrices by which to multiply ∇g."""

    point: LowRank
    multipliers: LowRank
    """Multiply ∇g by `multipliers.users`, and ∇gᵀ by `multipliers.words`. Either may have no
    columns."""
    coupling: FloatArray
    """(MV)ᵀ · multipliers.users."""


class BlockSums(NamedTuple):
    """One block's terms of g and of its gradient products, with T = Qᵀ · multipliers.words."""

    words: IntArray
    users: IntArray
    by_word: FloatArray
    """Q(R · multipliers.users + P · coupling)."""
    by_user: FloatArray
    """RᵀT."""
    gram: FloatArray
    """PᵀP."""
    cross: FloatArray
    """PᵀT."""
    squared_error: float
    dual_term: float
    """−⟨R, Y⟩."""
    latent_gram: FloatArray
    """The Gram matrix of R · multipliers.users + P · coupling; zero if they are the point's own."""


def compute_block_gradient(block: RatingBlock, request: GradientRequest) -> BlockSums:
    """Return the terms of g and of its gradient products that `block` contributes."""
    is_multiplier_point = request.multipliers is request.point
    errors = np.empty_like(block.ratings.values)
    point = _gather_block_rows(block, request.point)
    multipliers = point if is_multiplier_point else _gather_block_rows(block, request.multipliers)
    by_word = np.zeros((len(block.words), multipliers.users.shape[1]), errors.dtype)
    by_user = np.zeros((len(block.users), multipliers.words.shape[1]), errors.dtype)
    gram = np.zeros((point.width, point.width))
    cross = np.zeros((point.width, multipliers.width))
    latent_gram = np.zeros((by_word.shape[1],) * 2)
    for start, stop in block.iter_row_chunks():
        features = block.features.slice_rows(start, stop)
        ratings = block.ratings.slice_rows(start, stop)
        latent = compute_product(features, point.words)
        gram += latent.T @ latent
        sample_product(ratings, latent, point.users, errors)
        entries = slice(ratings.offsets[0], ratings.offsets[-1])
        errors[entries] -= ratings.values[entries]
        residuals = ratings._replace(values=errors)
        if by_word.size:
            latent_gradient = latent @ request.coupling.astype(errors.dtype)
            add_product(residuals, multipliers.users, latent_gradient)
            add_transposed_product(features, latent_gradient, by_word)
            if not is_multiplier_point:
                latent_gram += latent_gradient.T @ latent_gradient
        if is_multiplier_point:
            add_transposed_product(residuals, latent, by_user)
        elif multipliers.width:
            projected = compute_product(features, multipliers.words)
            cross += latent.T @ projected
            add_transposed_product(residuals, projected, by_user)
    return BlockSums(
        block.words,
        block.users,
        by_word,
        by_user,
        gram,
        gram if is_multiplier_point else cross,
        compute_dot(errors, errors),
        -compute_dot(errors, block.ratings.values),
        latent_gram,
    )


def compute_block_curvature(block: RatingBlock, point: LowRank, coupling: FloatArray) -> BlockSums:
    """Return the block's term of half the Hessian's diagonal. `coupling` is VᵀMV's diagonal."""
    point = _gather_block_rows(block, point)
    squares = block.features._replace(values=block.features.values**2)
    observed = block.ratings._replace(values=np.ones_like(block.ratings.values))
    by_word = np.zeros_like(point.words)
    by_user = np.zeros_like(point.users)
    user_squares = point.users**2
    gram_diagonal = np.zeros(point.width)
    for start, stop in block.iter_row_chunks():
        latent_squares = compute_product(block.features.slice_rows(start, stop), point.words) ** 2
        gram_diagonal += latent_squares.sum(axis=0)
        answered = observed.slice_rows(start, stop)
        weights = compute_product(answered, user_squares) + coupling.astype(by_word.dtype)
        add_transposed_product(squares.slice_rows(start, stop), weights, by_word)
        add_transposed_product(answered, latent_squares, by_user)
    return BlockSums(
        block.words,
        block.users,
        by_word,
        by_user,
        gram_diagonal,
        gram_diagonal,
        0.0,
        0.0,
        np.zeros(0),
    )


def _gather_block_rows(block: RatingBlock, factors: LowRank) -> LowRank:
    """Return the rows of `factors` for the block's words and users, in the block's dtype."""
    block_factors = LowRank(factors.words.take(block.words, 0), factors.users.take(block.users, 0))
    return block_factors.astype(block.ratings.values.dtype)
