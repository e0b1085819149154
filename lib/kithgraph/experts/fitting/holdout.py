"""Validation sets: a site's later questions, with their actual answerers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.scipy_sparse import from_scipy
from kithgraph.arrays.types import FloatArray, IntArray
from kithgraph.experts.features.history import QuestionBatch
from kithgraph.experts.sites.site import Answers, Site
from kithgraph.ranking.metrics import compute_dcg
from kithgraph.ranking.splits import select_spaced_events

_OTHER_ANSWER_GAIN = 0.4


class Holdout(NamedTuple):
    """Held-out questions, and their answers."""

    questions: IntArray
    """The questions' indices in the site."""
    batch: QuestionBatch
    answers: Answers
    """Their `question` column holds positions in `questions`."""

    @staticmethod
    def from_questions(
        site: Site, answers: Answers, questions: IntArray, max_count: int | None = None
    ) -> Holdout:
        """Hold out `questions`, or an evenly spaced sample of `max_count` of them."""
        questions = select_spaced_events(questions, max_count or len(questions))
        answers = answers.select_rows(np.isin(answers.question, questions))
        times = site.asked_at[questions] if site.is_dated else np.full(len(questions), np.nan)
        features = from_scipy(site.features[questions])
        batch = QuestionBatch(features, site.askers[questions], times, site.embeddings[questions])
        local_questions = np.searchsorted(questions, answers.question)
        return Holdout(questions, batch, answers._replace(question=local_questions))

    def list_answerers(self) -> CsrMatrix:
        """Return a row for each question with the users who answered it."""
        return CsrMatrix.from_pairs(self.answers.question, self.answers.user, len(self.questions))

    def compute_gains(self, candidates: CsrMatrix) -> FloatArray:
        """Return each candidate's relevance: 1 if best answerer, 0.4 if another, otherwise 0."""
        answer_keys = self.answers.question.astype(np.int64) << 32 | self.answers.user
        candidate_keys = candidates.entry_keys
        positions = np.searchsorted(answer_keys, candidate_keys).clip(max=len(answer_keys) - 1)
        answer_gains = np.where(self.answers.is_best(), 1, _OTHER_ANSWER_GAIN)
        return np.asarray(
            answer_gains[positions] * (answer_keys[positions] == candidate_keys), np.float32
        )

    def compute_dcg(self, ranked: CsrMatrix) -> FloatArray:
        """Return each question's DCG under `ranked`. It varies less than a reciprocal rank."""
        gains = self.compute_gains(ranked)
        return compute_dcg(ranked.entry_rows, ranked.entry_ranks, gains, len(self.questions))
