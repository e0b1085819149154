"""The evaluation protocols: their train/test splits, candidates and metrics.

- routing: train on the first 90% of the answered questions, and rank all users who have answered
  before the cutoff. The target is the unique top-voted answerer; a new user counts as a miss.
- rolling: as routing, but rank all users who have answered before each question.
- paper: train on the first half of the questions with several answerers, and rank each later
  question's actual answerers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kithgraph.arrays.types import FloatArray, IntArray
from kithgraph.experts.fitting.holdout import Holdout
from kithgraph.experts.sites.site import MISSING_INDEX, Answers, Site
from kithgraph.ranking.metrics import (
    TARGET_METRICS,
    TiedRanks,
    compute_ndcg,
    compute_target_metrics,
)
from kithgraph.ranking.splits import find_cutoff, select_spaced_events

UserScorer = Callable[[Holdout], FloatArray]
"""Maps a batch of questions to scores, with a row per question and a column per user."""
QuestionMetrics = dict[str, FloatArray]
"""Maps each metric name to its value for each question."""

ROLLING = "rolling"
HEAD_WORDS = ("what", "who", "why", "when", "where", "which", "how")
CATEGORIES = (*HEAD_WORDS, "general")
"""The paper's eight question categories."""
_SCORES_PER_BATCH = 4_000_000
_MAX_CALIBRATION_QUESTIONS = 3000
_TRAINING_FRACTIONS = {"routing": 0.9, "paper": 0.5}


class TrainTestSplit(NamedTuple):
    """A protocol's training cutoff and test questions."""

    protocol: str
    cutoff: int
    """The index of the first question that is excluded from training."""
    questions: IntArray
    """The indices of the test questions."""

    @staticmethod
    def from_site(site: Site, protocol: str, max_questions: int) -> TrainTestSplit | None:
        """Return the split for `protocol`, or None if its training or test set would be empty."""
        answers = _select_protocol_answers(site, protocol)
        min_other_answers = int(protocol == "paper")
        answers = answers.select_rows(answers.count_other_answers() >= min_other_answers)
        questions = np.unique(answers.question)
        if len(questions) < 2:
            return None
        cutoff = find_cutoff(questions, _TRAINING_FRACTIONS[protocol])
        test_questions = answers.question[answers.is_best() & (answers.question >= cutoff)]
        if not len(test_questions) or not len(site.slice_before(cutoff).find_answered_questions()):
            return None
        return TrainTestSplit(
            protocol,
            cutoff,
            Holdout.from_questions(site, answers, test_questions, max_questions).questions,
        )

    def evaluate(self, site: Site, scorer: UserScorer) -> QuestionMetrics:
        """Return the metrics of `scorer` for each test question."""
        first_answer_times = np.full(site.user_count, np.inf)
        if self.protocol == ROLLING:
            np.minimum.at(first_answer_times, site.answers.user, site.answers.time)
        first_answer_times[site.slice_before(self.cutoff).answers.user] = -np.inf

        def evaluate_batch(holdout: Holdout) -> QuestionMetrics:
            if self.protocol == "paper":
                return _evaluate_answerer_ranking(holdout, scorer(holdout))
            is_known = first_answer_times < site.asked_at[holdout.questions, None]
            return _evaluate_full_ranking(holdout, np.where(is_known, scorer(holdout), np.nan))

        batch_metrics = [evaluate_batch(holdout) for holdout in self.iter_test_batches(site)]
        return {
            name: np.concatenate([batch[name] for batch in batch_metrics])
            for name in TARGET_METRICS
        }

    def sample_later_questions(self, site: Site) -> IntArray:
        """Return evenly spaced questions from the cutoff onwards, whether answered or not."""
        return select_spaced_events(
            np.arange(self.cutoff, site.question_count), _MAX_CALIBRATION_QUESTIONS
        )

    def iter_test_batches(self, site: Site) -> Iterator[Holdout]:
        """Yield the test questions in batches whose score matrices fit in memory."""
        answers = _select_protocol_answers(site, self.protocol)
        answers = answers.select_rows(np.isin(answers.question, self.questions))
        batch_size = max(1, _SCORES_PER_BATCH // site.user_count)
        for start in range(0, len(self.questions), batch_size):
            yield Holdout.from_questions(site, answers, self.questions[start : start + batch_size])


def categorize_titles(titles: pa.Array) -> NDArray[np.str_]:
    """Return each title's first word if it is in `HEAD_WORDS`, otherwise "general"."""
    heads = pc.extract_regex(pc.utf8_lower(titles), rf"^\W*(?P<head>{'|'.join(HEAD_WORDS)})\b")
    return np.array(pc.struct_field(heads, "head").fill_null("general").to_pylist(), str)


def _select_protocol_answers(site: Site, protocol: str) -> Answers:
    """Return the answers that `protocol` evaluates. Routing excludes self-answers."""
    return site.answers if protocol == "paper" else site.select_non_self_answers()


def _evaluate_full_ranking(holdout: Holdout, scores: FloatArray) -> QuestionMetrics:
    """Return the metrics of ranking all users but the asker. A NaN in `scores` excludes a user."""
    rows, askers = np.arange(len(scores)), holdout.batch.askers
    scores[rows[askers != MISSING_INDEX], askers[askers != MISSING_INDEX]] = np.nan
    target_scores = scores[rows, holdout.answers.user[holdout.answers.is_best()]]
    ranks = TiedRanks.from_rows(scores, target_scores)
    ranked_counts = np.sum(~np.isnan(scores), axis=1)
    question_metrics = compute_target_metrics(ranks, ranked_counts, ranks.compute_discounts())
    return {
        metric: values * ~np.isnan(target_scores) for metric, values in question_metrics.items()
    }


def _evaluate_answerer_ranking(holdout: Holdout, scores: FloatArray) -> QuestionMetrics:
    """Return the metrics of ranking only each question's actual answerers by `scores`."""
    answers = holdout.answers
    answer_scores, is_best = scores[answers.question, answers.user], answers.is_best()
    ranks = TiedRanks.from_lists(answers.question, answer_scores)
    return compute_target_metrics(
        TiedRanks(ranks.higher_count[is_best], ranks.tie_count[is_best]),
        np.bincount(answers.question),
        compute_ndcg(answers.question, answer_scores, answers.score.clip(0, 100)),
    )
