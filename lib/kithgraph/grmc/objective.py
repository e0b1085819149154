"""The objective h(X) = g(X) + λ2‖X‖*, evaluated by summing over the rating blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.partitioned import PartitionedData
from kithgraph.arrays.types import FloatArray
from kithgraph.grmc.gradient import (
    BlockSums,
    GradientRequest,
    RatingBlock,
    compute_block_curvature,
    compute_block_gradient,
)
from kithgraph.grmc.laplacian import LaplacianOperator
from kithgraph.grmc.low_rank import LowRank, combine_columns, iter_row_slices, multiply_transposed
from kithgraph.grmc.sparse_products import add_rows


class GradientProducts(NamedTuple):
    """The value of g at a point, and its gradient there times a pair of thin matrices."""

    value: float
    dual_term: float
    """−⟨R, Y⟩, from which the dual bound follows."""
    by_word: FloatArray
    """∇g · multipliers.users."""
    by_user: FloatArray
    """∇gᵀ · multipliers.words."""
    gram: FloatArray
    """PᵀP."""
    latent_gram: FloatArray = np.zeros((0, 0))
    """The Gram matrix of Z · multipliers.users, where ∇g = 2QZ; zero for the point's own."""


@dataclass
class GrmcObjective:
    """Equation 7, with `zero_weight` (w0) pulling every score weakly to zero."""

    ratings: PartitionedData[RatingBlock]
    word_count: int
    user_count: int
    laplacian: LaplacianOperator | None = None
    lambda1: float = 0.0
    lambda2: float = 0.0
    zero_weight: float = 0.0
    precision: type = np.float64
    """The dtype of the rating blocks, of the factors sent to them, and of the products returned."""
    pass_count: int = 0
    """How many times the ratings have been read."""
    _last_coupled: tuple[FloatArray, FloatArray] | None = None

    def create_zero_factors(self) -> LowRank:
        return LowRank.create_zero(self.word_count, self.user_count).astype(self.precision)

    def compute_products(self, point: LowRank, multipliers: LowRank) -> GradientProducts:
        """Return g at `point` and the products of its gradient with `multipliers`, in one pass."""
        return self.compute_products_batch([(point, multipliers)])[0]

    def compute_products_batch(
        self, requests: list[tuple[LowRank, LowRank]]
    ) -> list[GradientProducts]:
        """Run `compute_products` for each (point, multipliers) of `requests`, all in one pass."""
        coupled = [self._apply_coupling(point.users) for point, _ in requests]
        block_requests = [
            GradientRequest(
                point,
                multipliers,
                multiply_transposed(coupled_users, multipliers.users, self.precision),
            )
            for (point, multipliers), coupled_users in zip(requests, coupled, strict=True)
        ]
        totals = self._sum_over_blocks(
            lambda block: [compute_block_gradient(block, request) for request in block_requests]
        )
        return list(map(_finalize_products, block_requests, coupled, totals))

    def apply_gradient(self, point: LowRank, users: FloatArray) -> FloatArray:
        """Return ∇g(point) · users."""
        return self.compute_products(
            point, self.create_zero_factors()._replace(users=users)
        ).by_word

    def apply_transposed_gradient(self, point: LowRank, words: FloatArray) -> FloatArray:
        """Return ∇g(point)ᵀ · words."""
        return self.compute_products(
            point, self.create_zero_factors()._replace(words=words)
        ).by_user

    def compute_hessian_diagonal(self, point: LowRank) -> LowRank:
        """Return the diagonal of the Hessian of g(UVᵀ) at `point`, in U and in V."""
        coupling = np.einsum(
            "ij,ij->j", point.users, self._apply_coupling(point.users), dtype=float
        )
        (total,) = self._sum_over_blocks(
            lambda block: [compute_block_curvature(block, point, coupling)]
        )
        diagonal: FloatArray = np.full(self.user_count, self.zero_weight, self.precision)
        if self.laplacian:
            diagonal += self.lambda1 * self.laplacian.diagonal
        return LowRank(
            2 * total.by_word,
            2 * (total.by_user + np.outer(diagonal, total.gram.astype(self.precision))),
        )

    def _apply_coupling(self, users: FloatArray) -> FloatArray:
        """Return (λ1·L + w0·I) · users. The last result is cached for a certificate's passes."""
        if self._last_coupled and self._last_coupled[0] is users:
            return self._last_coupled[1]
        self._last_coupled = None
        coupled = self.zero_weight * users
        if self.laplacian and self.lambda1 and users.size:
            self.laplacian.add_product(self.lambda1, users, coupled)
        self._last_coupled = users, coupled
        return coupled

    def _sum_over_blocks(
        self, function: Callable[[RatingBlock], list[BlockSums]]
    ) -> list[BlockSums]:
        """Apply `function` to every rating block, in one pass, and sum the results."""
        self.pass_count += 1
        results = _pop_results(list(self.ratings.apply(function)))
        return functools.reduce(
            lambda totals, block_results: list(map(_add_block_sums, totals, block_results)),
            results,
            [self._expand_block_sums(block_sums) for block_sums in next(results)],
        )

    def _expand_block_sums(self, block_sums: BlockSums) -> BlockSums:
        """Return `block_sums` with a row for every word and user, zero outside the block."""
        by_word: FloatArray = np.zeros(
            (self.word_count, block_sums.by_word.shape[1]), self.precision
        )
        by_user: FloatArray = np.zeros(
            (self.user_count, block_sums.by_user.shape[1]), self.precision
        )
        by_word[block_sums.words], by_user[block_sums.users] = (
            block_sums.by_word,
            block_sums.by_user,
        )
        return block_sums._replace(by_word=by_word, by_user=by_user)


def _pop_results(results: list[list[BlockSums]]) -> Iterator[list[BlockSums]]:
    """Yield and remove each result, so a memory-mapped one is freed before the next is read."""
    while results:
        yield results.pop(0)


def _add_block_sums(total: BlockSums, block_sums: BlockSums) -> BlockSums:
    """Add `block_sums` to `total`, whose `by_word` and `by_user` are updated in place."""
    add_rows(block_sums.words, block_sums.by_word, total.by_word)
    add_rows(block_sums.users, block_sums.by_user, total.by_user)
    return total._replace(
        gram=total.gram + block_sums.gram,
        cross=total.cross + block_sums.cross,
        squared_error=total.squared_error + block_sums.squared_error,
        dual_term=total.dual_term + block_sums.dual_term,
        latent_gram=total.latent_gram + block_sums.latent_gram,
    )


def _finalize_products(
    request: GradientRequest, coupled: FloatArray, total: BlockSums
) -> GradientProducts:
    """Add the coupling term to the summed blocks, and return g and its gradient products."""
    is_multiplier_point = request.multipliers is request.point
    coupling = (
        request.coupling
        if is_multiplier_point
        else multiply_transposed(coupled, request.point.users)
    )
    by_word, by_user = total.by_word, total.by_user
    for rows in iter_row_slices(len(by_user)):
        by_user[rows] += combine_columns(coupled[rows], total.cross)
    by_user *= 2
    by_word *= 2
    value = total.squared_error + float(np.vdot(total.gram, coupling))
    return GradientProducts(value, total.dual_term, by_word, by_user, total.gram, total.latent_gram)
