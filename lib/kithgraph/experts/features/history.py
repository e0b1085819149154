"""The indexes of a site's history that features are computed from, and a batch of new questions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.scipy_sparse import Sparse, normalize_rows
from kithgraph.arrays.types import FloatArray, IntArray
from kithgraph.experts.candidates.question_index import (
    MAX_POSTINGS_PER_WORD,
    QuestionIndex,
    find_first_indexed_question,
    truncate_postings,
)
from kithgraph.experts.features.activity import DECAY_TIMES, ActivityTimeline, SiteActivity
from kithgraph.experts.features.embedding_features import EmbeddingConfig, EmbeddingIndex
from kithgraph.experts.features.encoder import Embeddings
from kithgraph.experts.features.term_weighting import build_term_weights
from kithgraph.experts.features.user_features import UserFeatures, to_hour, to_weekday
from kithgraph.experts.features.word_affinity import WordAffinityIndex
from kithgraph.experts.sites.site import Site
from kithgraph.experts.sites.vocabulary import Vocabulary


class HistoryConfig(NamedTuple):
    """The constants that a reranker's features were trained with."""

    max_postings_per_word: int = MAX_POSTINGS_PER_WORD
    embeddings: EmbeddingConfig = EmbeddingConfig()


class SiteHistory(NamedTuple):
    """All the site data that the reranker's features need."""

    activity: SiteActivity
    user_features: UserFeatures
    question_index: QuestionIndex
    term_weights: Sparse
    word_affinity_index: WordAffinityIndex | None
    """None for precomputed vectors."""
    embedding_index: EmbeddingIndex

    @staticmethod
    def from_site(
        site: Site, vocabulary: Vocabulary, time_unit_days: float, config: HistoryConfig
    ) -> SiteHistory:
        """Build the indexes of `site`."""
        recent = site.slice_from(find_first_indexed_question(site))
        term_weights, is_tag = build_term_weights(recent, vocabulary, time_unit_days)
        stems = normalize_rows(recent.features @ term_weights).T.tocsr()
        user_features = UserFeatures.from_site(site, time_unit_days)
        word_affinity_index = None
        if vocabulary.is_text:
            stems = truncate_postings(stems, config.max_postings_per_word)
            word_affinity_index = WordAffinityIndex.from_site(
                recent, term_weights, user_features.users_by_activity, time_unit_days
            )
        return SiteHistory(
            SiteActivity.from_site(site, time_unit_days),
            user_features,
            QuestionIndex.from_site(recent, stems, is_tag, site.end_time, time_unit_days),
            term_weights,
            word_affinity_index,
            EmbeddingIndex.from_site(site, time_unit_days, config.embeddings),
        )


class QuestionBatch(NamedTuple):
    """The encoded questions of one batch."""

    features: CsrMatrix
    askers: IntArray
    times: FloatArray
    """In days; NaN where unknown."""
    embeddings: Embeddings

    def slice_questions(self, start: int, stop: int) -> QuestionBatch:
        features = self.features.slice_rows(start, stop)
        rows = slice(start, stop)
        return QuestionBatch(features, self.askers[rows], self.times[rows], self.embeddings[rows])


class HistoryIndexes(NamedTuple):
    """The fields of a `SiteHistory` that can be passed to kernels."""

    timeline: ActivityTimeline
    user_features: UserFeatures
    question_index: QuestionIndex


class QuestionTimes(NamedTuple):
    """Each question's creation time, relative to the timeline and in the site's time unit."""

    hours: IntArray
    """−1 where unknown."""
    weekdays: IntArray
    known_answer_counts: IntArray
    """The number of the timeline's answers that precede each question."""
    last_answer_times: FloatArray
    """The time of the last of those answers."""
    log_ages: FloatArray
    """The log age of that answer and the log age of the model, at the question's time."""


def compute_question_times(activity: SiteActivity, days: FloatArray) -> QuestionTimes:
    """Locate the question times `days` in the timeline of `activity`.

    An undated question follows all answers, and no question precedes `activity.end_time`.
    """
    is_dated = ~np.isnan(days)
    answer_times = activity.timeline.times
    days = np.where(is_dated, days, 0)
    end_time = activity.end_time / activity.time_unit_days
    times = np.maximum(
        np.where(is_dated, days / activity.time_unit_days, answer_times[-1]), end_time
    )
    earlier_counts = np.searchsorted(answer_times, np.where(is_dated, times, np.inf))
    known_counts = np.maximum(
        earlier_counts, np.searchsorted(answer_times, end_time, side="right")
    ).clip(1)
    last_times = answer_times[known_counts - 1]
    log_ages = np.log(
        np.stack([times - last_times, times - end_time], axis=1).clip(0, 0.25) + DECAY_TIMES[0]
    )
    return QuestionTimes(
        np.where(is_dated, to_hour(days), -1), to_weekday(days), known_counts, last_times, log_ages
    )
