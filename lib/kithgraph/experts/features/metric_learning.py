"""Supervised metric learning: a linear map under which a user's questions are close together.

This is regularized linear discriminant analysis, with answerers as the classes. It stretches the
directions of an embedding that predict who answers, such as the country, and drops the others.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import linalg

from kithgraph.arrays.scipy_sparse import Sparse
from kithgraph.arrays.types import FloatArray
from kithgraph.experts.features.encoder import EMBEDDING_NORM, Embeddings

_MAX_DIMENSIONS = 128
_PRIOR_ANSWER_COUNT = 3.0
_SELF_SCATTER_DISCOUNT = 0.5
"""An answer's outer product with itself is in its author's scatter even if authors are random."""
_EIGENVALUE_EXPONENT = 0.35
_MAX_WEIGHT = 2**20


class Projection(NamedTuple):
    """An affine map of embeddings. It holds integers, so float64 products are exact."""

    mean: FloatArray
    weights: FloatArray
    """Input dimensions × output dimensions."""

    def apply(self, embeddings: Embeddings) -> Embeddings:
        """Return the images of `embeddings`, with the norm `EMBEDDING_NORM`. Zeros stay zeros."""
        images = (embeddings - self.mean) @ self.weights
        norms = np.linalg.norm(images, axis=1).clip(1)
        scales = EMBEDDING_NORM * embeddings.any(axis=1) / norms
        return np.asarray(np.rint(images * scales[:, None]), np.int16)


def fit_projection(embeddings: Embeddings, answered: Sparse) -> Projection:
    """Return the projection that best separates the rows of `answered` (users × questions)."""
    answered = answered[answered.sum(axis=1) > 0].astype(np.float32)
    question_weights = answered.sum(axis=0)
    question_fractions = question_weights / (question_weights.sum() or 1)
    mean = np.rint(question_fractions @ embeddings)
    centred = embeddings - mean

    def compute_scatter(rows: FloatArray, weights: FloatArray) -> FloatArray:
        scaled_rows = rows * np.sqrt(weights)[:, None]
        return np.asarray(scaled_rows.T @ scaled_rows, np.float64)

    user_weights = 1 / (answered.sum(axis=1) + _PRIOR_ANSWER_COUNT)
    self_scatter = compute_scatter(centred, user_weights @ answered.power(2))
    between_users = compute_scatter(answered @ centred, user_weights)
    covariance = compute_scatter(centred, question_fractions)
    ridge = (covariance.diagonal().mean() + 1) * np.eye(len(covariance))
    eigenvalues, directions = linalg.eigh(
        between_users - _SELF_SCATTER_DISCOUNT * self_scatter, covariance + ridge
    )
    weights = (directions * eigenvalues.clip(0) ** _EIGENVALUE_EXPONENT)[:, -_MAX_DIMENSIONS:]
    integer_weights = np.rint(weights * (_MAX_WEIGHT / (np.abs(weights).max() or 1)))
    return Projection(mean.astype(np.float64), integer_weights)
