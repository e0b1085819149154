"""Features from sentence embeddings: how often a user answers questions similar to the new one.

With c a recent question's cosine to the new one, K = exp(sharpness·c), scaled so that its mean over
all answers is 1. A user's affinity is the log of the mean K over their answers, shrunk towards 1.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.scipy_sparse import Sparse, from_scipy
from kithgraph.arrays.types import FloatArray, IntArray, to_read_only
from kithgraph.experts.features.encoder import EMBEDDING_NORM, Embeddings
from kithgraph.experts.features.metric_learning import Projection, fit_projection
from kithgraph.experts.sites.site import MISSING_INDEX, Site
from kithgraph.kernels import kernel

AFFINITY_FEATURES = ("affinity_4", "affinity_8", "affinity_16", "asking_affinity_8")
"""The features' names, with their sharpness. The last is over the questions that a user asked."""
_MAX_INDEXED_QUESTIONS = 20_000
_PRIOR_COUNT = 2.0
_QUESTION_BATCH_SIZE = 64


class EmbeddingConfig(NamedTuple):
    """The constants of an `EmbeddingIndex`."""

    max_question_count: int | None = None
    """If None, `_MAX_INDEXED_QUESTIONS`."""
    decay_time: float = 2.0
    """In the site's time unit."""
    learns_metric: bool = True


UNPROJECTED_EMBEDDINGS = EmbeddingConfig(10_000, decay_time=1.0, learns_metric=False)


class EmbeddingIndex(NamedTuple):
    """Recent questions' embeddings, and who answered and asked them."""

    embeddings: FloatArray
    projection: Projection | None
    """The map that was applied to `embeddings`, and applies to queries too."""
    answered: CsrMatrix
    """For each user, the recent questions that they answered, with time-decayed weights."""
    asked: CsrMatrix
    question_weights: FloatArray
    """Each question's fraction of the total weight in `answered`."""

    @staticmethod
    def from_site(site: Site, time_unit_days: float, config: EmbeddingConfig) -> EmbeddingIndex:
        recent = site.slice_from(
            find_first_embedded_question(site.question_count, config.max_question_count)
        )

        def build_matrix(users: IntArray, questions: IntArray, days: FloatArray) -> Sparse:
            weights = np.exp((days - site.end_time) / (config.decay_time * time_unit_days))
            return Sparse((weights, (users, questions)), (site.user_count, recent.question_count))

        answers = recent.select_non_self_answers()
        answered = build_matrix(answers.user, answers.question, answers.time)
        with_asker = np.flatnonzero(recent.askers != MISSING_INDEX)
        asked = build_matrix(
            recent.askers[with_asker],
            with_asker,
            recent.asked_at[with_asker].clip(max=site.end_time),
        )
        embeddings, projection = recent.embeddings, None
        if config.learns_metric and embeddings.size:
            projection = fit_projection(embeddings, answered)
            embeddings = projection.apply(embeddings)
        return EmbeddingIndex(
            to_read_only(embeddings, np.float32),
            projection,
            from_scipy(answered).to_read_only(),
            from_scipy(asked).to_read_only(),
            to_read_only(answered.sum(axis=0) / (answered.sum() or 1)),
        )

    def compute_features(self, embeddings: Embeddings, lists: CsrMatrix, out: FloatArray) -> None:
        """Write the `AFFINITY_FEATURES` of each entry of `lists` to a row of `out`."""
        if self.projection:
            embeddings = self.projection.apply(embeddings)
        for start in range(0, len(embeddings), _QUESTION_BATCH_SIZE):
            queries = embeddings[start : start + _QUESTION_BATCH_SIZE].astype(np.float32)
            similarities = queries @ self.embeddings.T
            similarities *= np.float32(4 / EMBEDDING_NORM**2)
            np.exp(similarities, out=similarities)
            batch_lists = lists._replace(offsets=lists.offsets[start:])
            _compute_affinities(
                self.answered, self.asked, self.question_weights, similarities, batch_lists, out
            )


def find_first_embedded_question(question_count: int, max_count: int | None = None) -> int:
    """Return the index of the oldest question whose embedding is compared with new questions."""
    return max(0, question_count - (max_count or _MAX_INDEXED_QUESTIONS))


@kernel(fastmath=True)
def _compute_affinities(
    answered: CsrMatrix,
    asked: CsrMatrix,
    question_weights: FloatArray,
    similarities: FloatArray,
    lists: CsrMatrix,
    out: FloatArray,
) -> None:
    """Write each entry's affinities to `out`. `similarities` holds K, and is squared in place."""
    for row in range(len(similarities)):
        row_values = similarities[row]
        for column in range(3):
            site_mean = 1e-300
            for question in range(len(row_values)):
                site_mean += question_weights[question] * row_values[question]
            for entry in range(lists.offsets[row], lists.offsets[row + 1]):
                user = lists.indices[entry]
                out[entry, column] = _compute_affinity(answered, user, row_values, site_mean)
                if column == 1:
                    out[entry, 3] = _compute_affinity(asked, user, row_values, site_mean)
            for question in range(len(row_values)):
                row_values[question] *= row_values[question]


@kernel(inline="always")
def _compute_affinity(
    questions_by_user: CsrMatrix, user: int, similarities: FloatArray, site_mean: float
) -> float:
    """Return the log of the shrunk mean of `similarities`/`site_mean` over the user's questions."""
    offsets, questions, weights = questions_by_user
    total, weight_sum = 0.0, 0.0
    for entry in range(offsets[user], offsets[user + 1]):
        total += weights[entry] * similarities[np.uint32(questions[entry])]
        weight_sum += weights[entry]
    return float(np.log((total / site_mean + _PRIOR_COUNT) / (weight_sum + _PRIOR_COUNT)))
