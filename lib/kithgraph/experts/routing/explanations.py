"""Explain each suggestion by the user's distinctive words and their related past questions.

Of the n questions that a user answered, k have a word whose site-wide fraction s predicts ns.
Under the word's gamma-Poisson model, the lift is (1 + αk)/(1 + αns). A stop word of any language
has α near 0, since all users answer it at the same rate, and so it has no lift.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.ragged import compute_offsets
from kithgraph.arrays.scipy_sparse import Sparse, from_scipy, normalize_rows
from kithgraph.arrays.top_k import TopKHeap, clear_heap, create_heap, push_entry, sort_heap
from kithgraph.arrays.types import BoolArray, FloatArray, IntArray, to_read_only
from kithgraph.experts.candidates.retrieval import GrmcIndex
from kithgraph.experts.features.term_weighting import WordStatistics
from kithgraph.experts.model import Model
from kithgraph.experts.sites.id_indices import find_id_indices
from kithgraph.experts.sites.stop_words import flag_content_words
from kithgraph.grmc.sparse_products import compute_dot
from kithgraph.kernels import kernel

_COMMON_WORD_FRACTION, _MIN_LOG_LIFT = 0.05, 0.7
"""A word in this fraction of the answers needs this log lift; a rarer one proportionally less."""
_RARE_WORD_FRACTION, _RARE_WORD_ALPHA = 0.01, 0.3
"""Below this fraction the estimate of α is noisy, so α is raised towards `_RARE_WORD_ALPHA`."""
_STOP_WORD_FRACTION, _SMALL_SITE_QUESTION_COUNT = 0.5, 100
"""Except on a small site, `because` ignores words in at least this fraction of the answers."""
_MIN_SHARED_QUESTIONS = 2
"""A word is shown only if at least this many of the user's questions have it."""
_MAX_POSTINGS_PER_WORD = 16
"""For each word, `because` considers only this many of a user's latest questions."""

NO_WORD, SHARED_WORD, DISTINCTIVE_WORD = range(3)
"""The word evidence for a pair: whether one of the question's content words occurs in the user's
questions, and whether one qualifies for the column `words`."""


class Explanations(NamedTuple):
    """For each (question, user) pair: the output columns, and its word evidence."""

    words: pa.Array
    because: pa.Array
    word_evidence: IntArray


class AnsweredQuestions(NamedTuple):
    """The questions that each user has answered, and their words."""

    by_user: CsrMatrix
    """Each user's questions, oldest first."""
    words: CsrMatrix
    """Each question's TF-IDF vector."""
    query_weights: FloatArray
    """The factors that convert a new question's vector to TF-IDF; 0 for an ignored word."""
    statistics: WordStatistics
    is_content_word: BoolArray
    """False for stop words, numbers, hashes and the constant feature."""


class Explainer(NamedTuple):
    """Computes the output columns `words` and `because`."""

    words: pa.Array
    word_count: int
    """The number of `words`, excluding the constant feature."""
    grmc: GrmcIndex
    answered: AnsweredQuestions | None
    """None for a model without `word_statistics`."""
    question_ids: pa.Array | None
    is_text: bool

    @staticmethod
    def from_model(model: Model, grmc: GrmcIndex) -> Explainer:
        vocabulary, site, statistics = model.vocabulary, model.site, model.word_statistics
        word_count = len(vocabulary.words) - vocabulary.is_normalized
        explainer = Explainer(vocabulary.words, word_count, grmc, None, None, vocabulary.is_text)
        if statistics is None:
            return explainer
        features = site.features
        weights = 1.0 * (np.arange(len(vocabulary.words)) < word_count)
        if not vocabulary.is_normalized:
            weights -= vocabulary.is_text * np.log(statistics.answer_share + 1e-6)
            features = normalize_rows(Sparse(features.multiply(weights)))
        if vocabulary.is_text and site.question_count > _SMALL_SITE_QUESTION_COUNT:
            weights *= statistics.answer_share < _STOP_WORD_FRACTION
        is_content_word = np.arange(len(weights)) < word_count
        if vocabulary.is_text:
            is_common = statistics.answer_share >= _COMMON_WORD_FRACTION
            is_content_word &= ~is_common | (statistics.dispersion > 0)
            is_content_word &= flag_content_words(vocabulary.words)
        answers = site.select_non_self_answers()
        answers = answers.select_rows(np.diff(features.indptr)[answers.question] > 0)
        entries = np.ones(len(answers.user)), (answers.user, answers.question)
        by_user = Sparse(entries, (site.user_count, site.question_count))
        answered = AnsweredQuestions(
            from_scipy(by_user).to_read_only(),
            from_scipy(features).to_read_only(),
            to_read_only(weights),
            WordStatistics(*map(to_read_only, statistics)),
            to_read_only(is_content_word),
        )
        return explainer._replace(answered=answered, question_ids=site.question_ids)

    def get_because_type(self, question_id_type: pa.DataType) -> pa.DataType:
        """Return the Arrow type of `because`: a list of past question ids."""
        return pa.list_(question_id_type if self.question_ids is None else self.question_ids.type)

    def explain(
        self,
        ids: pa.Array,
        questions: CsrMatrix,
        lists: CsrMatrix,
        max_words: int,
        max_related: int,
    ) -> Explanations:
        """Return up to `max_words` words and `max_related` past question ids for each entry."""
        word_indices = np.full((len(lists.indices), max_words), -1, np.int32)
        related = pa.nulls(len(lists.indices), self.get_because_type(ids.type))
        word_evidence = np.full(len(lists.indices), NO_WORD, np.int8)
        uses_lift = self.answered is not None and self.is_text
        if max_words and not uses_lift:
            _select_top_score_terms(self.grmc, questions, lists, self.word_count, word_indices)
        if self.answered is not None and self.question_ids is not None:
            related_indices = np.full((len(lists.indices), max_related), -1, np.int32)
            # A single query has no id, and must not pay for a hash table of the past ids.
            past_ids = self.question_ids[:0] if ids.null_count == len(ids) else self.question_ids
            entries = _RouteEntries(
                np.argsort(lists.indices, kind="stable"),
                lists.indices,
                lists.entry_rows,
                find_id_indices(past_ids, ids),
                word_evidence,
            )
            lift_words = (
                word_indices if uses_lift else np.empty((len(related_indices), 0), np.int32)
            )
            heaps = create_heap(max(1, lift_words.shape[1])), create_heap(max_related)
            postings = _UserPostings.allocate(self.answered, questions)
            _fill_explanations(
                self.answered, questions, entries, postings, heaps, lift_words, related_indices
            )
            related = _take_lists(self.question_ids, related_indices)
        return Explanations(_take_lists(self.words, word_indices), related, word_evidence)


def _take_lists(values: pa.Array, index_rows: IntArray) -> pa.Array:
    """Return a list of `values` for each of `index_rows`, skipping the index −1."""
    is_used = index_rows >= 0
    offsets = compute_offsets(is_used.sum(axis=1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values.take(index_rows[is_used]))


class _RouteEntries(NamedTuple):
    """The (question, user) pairs to explain."""

    user_order: IntArray
    """The entry indices, sorted by user."""
    users: IntArray
    questions: IntArray
    history_indices: IntArray
    """For each question: its index among the past questions, if it is one of them."""
    word_evidence: IntArray
    """An output, with a value for each entry."""


class _UserPostings(NamedTuple):
    """An inverted index of one user's questions, as linked lists with the latest question first."""

    is_indexed: BoolArray
    indexed_words: IntArray
    """The words of the routed questions, as flags and as a list. No other word has postings."""
    counts: IntArray
    heads: IntArray
    """For each word: its posting count (`counts`) and its first posting (`heads`)."""
    links: IntArray
    questions: IntArray
    values: FloatArray
    sums: FloatArray
    touched: IntArray
    """The positions in use in `sums`, which holds inner products and is zero between entries."""

    @staticmethod
    def allocate(answered: AnsweredQuestions, questions: CsrMatrix) -> _UserPostings:
        """Return an empty index of the words of `questions`, for any user of `answered`."""
        word_count = len(answered.query_weights)
        capacity = len(answered.words.indices) + 1
        is_indexed = np.zeros(word_count, bool)
        is_indexed[questions.indices] = True
        return _UserPostings(
            is_indexed=is_indexed,
            indexed_words=np.flatnonzero(is_indexed),
            counts=np.zeros(word_count, np.int32),
            heads=np.empty(word_count, np.int32),
            links=np.empty(capacity, np.int32),
            questions=np.empty(capacity, np.int32),
            values=np.empty(capacity, np.float32),
            sums=np.zeros(len(answered.words.offsets)),
            touched=np.empty(capacity, np.int32),
        )


@kernel(_nrt=False)
def _fill_explanations(
    answered: AnsweredQuestions,
    questions: CsrMatrix,
    entries: _RouteEntries,
    postings: _UserPostings,
    heaps: tuple[TopKHeap, TopKHeap],
    words: IntArray,
    because: IntArray,
) -> None:
    """Write each entry's evidence, `words` and `because`, indexing each user's questions once."""
    by_user, sums, touched = answered.by_user, postings.sums, postings.touched
    word_heap, question_heap = heaps
    user, user_questions = -1, by_user.indices[:0]
    for entry in entries.user_order:
        if entries.users[entry] != user:
            user, previous_questions = entries.users[entry], user_questions
            user_questions = by_user.indices[by_user.offsets[user] : by_user.offsets[user + 1]]
            _rebuild_postings(answered.words, previous_questions, user_questions, postings)
        question = entries.questions[entry]
        entries.word_evidence[entry] = _push_distinctive_words(
            answered, postings.counts, len(user_questions), questions, question, word_heap
        )
        if words.shape[1]:
            _copy_sorted_ids(word_heap, words[entry])
        if because.shape[1]:
            touched_count = _accumulate_similarities(
                answered, postings, questions, question, sums, touched
            )
            clear_heap(question_heap, 1e-12)
            for position in touched[:touched_count]:
                if user_questions[position] != entries.history_indices[question]:
                    push_entry(question_heap, user_questions[position], sums[position])
                sums[position] = 0
            _copy_sorted_ids(question_heap, because[entry])


@kernel(_nrt=False)
def _rebuild_postings(
    words: CsrMatrix,
    previous_questions: IntArray,
    user_questions: IntArray,
    postings: _UserPostings,
) -> None:
    """Replace the postings of `previous_questions` by those of `user_questions`."""
    if len(postings.indexed_words) < len(previous_questions):
        for word in postings.indexed_words:
            postings.counts[word] = 0
    else:
        for question in previous_questions:
            for entry in range(words.offsets[question], words.offsets[question + 1]):
                postings.counts[words.indices[entry]] = 0
    size = 0
    for position, question in enumerate(user_questions):
        for entry in range(words.offsets[question], words.offsets[question + 1]):
            word = words.indices[entry]
            if not postings.is_indexed[word]:
                continue
            postings.links[size], postings.heads[word] = postings.heads[word], size
            postings.questions[size], postings.values[size] = position, words.values[entry]
            postings.counts[word] += 1
            size += 1


@kernel(_nrt=False)
def _push_distinctive_words(
    answered: AnsweredQuestions,
    counts: IntArray,
    answer_count: int,
    questions: CsrMatrix,
    question: int,
    heap: TopKHeap,
) -> int:
    """Refill `heap` with the words of `question` whose lift suffices, by log(lift)·log(1/s).

    `counts` has the number of the user's questions with each word. Return the word evidence.
    """
    statistics, evidence = answered.statistics, NO_WORD
    clear_heap(heap, 1e-12)
    for entry in range(questions.offsets[question], questions.offsets[question + 1]):
        word = questions.indices[entry]
        if not (counts[word] and answered.is_content_word[word]):
            continue
        evidence = max(evidence, SHARED_WORD)
        fraction = statistics.answer_share[word]
        if counts[word] >= _MIN_SHARED_QUESTIONS and counts[word] > answer_count * fraction > 0:
            alpha = max(
                statistics.dispersion[word],
                _RARE_WORD_ALPHA / (1 + (fraction / _RARE_WORD_FRACTION) ** 2),
            )
            log_lift = np.log((1 + alpha * counts[word]) / (1 + alpha * answer_count * fraction))
            score = -log_lift * np.log(fraction)
            if log_lift > _MIN_LOG_LIFT * min(1, fraction / _COMMON_WORD_FRACTION):
                push_entry(heap, word, score)
                evidence = DISTINCTIVE_WORD
    return evidence


@kernel(_nrt=False)
def _accumulate_similarities(
    answered: AnsweredQuestions,
    postings: _UserPostings,
    questions: CsrMatrix,
    question: int,
    sums: FloatArray,
    touched: IntArray,
) -> int:
    """Add the inner products of `question` with a user's questions to `sums`.

    Return the number of positions that were written to `touched`.
    """
    touched_count = 0
    for entry in range(questions.offsets[question], questions.offsets[question + 1]):
        word = questions.indices[entry]
        value, posting = (
            questions.values[entry] * answered.query_weights[word],
            postings.heads[word],
        )
        for _ in range(min(postings.counts[word], _MAX_POSTINGS_PER_WORD) if value else 0):
            touched[touched_count] = position = postings.questions[posting]
            touched_count += sums[position] == 0
            sums[position] += value * postings.values[posting]
            posting = postings.links[posting]
    return touched_count


@kernel
def _select_top_score_terms(
    grmc: GrmcIndex, questions: CsrMatrix, lists: CsrMatrix, word_count: int, out: IntArray
) -> None:
    """Write to `out` the words with the largest terms q_w·x_w in each entry's GRMC score.

    This explains suggestions for models that have no word lifts.
    """
    heap = create_heap(out.shape[1])
    for question in range(len(lists.offsets) - 1):
        for entry in range(lists.offsets[question], lists.offsets[question + 1]):
            user_factors = grmc.user_factors[lists.indices[entry]]
            clear_heap(heap, 1e-12)
            for term in range(questions.offsets[question], questions.offsets[question + 1]):
                word = questions.indices[term]
                if word < word_count:
                    push_entry(
                        heap,
                        word,
                        questions.values[term] * compute_dot(grmc.word_factors[word], user_factors),
                    )
            _copy_sorted_ids(heap, out[entry])


@kernel(_nrt=False)
def _copy_sorted_ids(heap: TopKHeap, out: IntArray) -> None:
    """Sort `heap` and write its ids to `out`, highest score first."""
    for rank in range(sort_heap(heap)):
        out[rank] = heap.ids[rank]
