"""The reranker's features, for each pair of a question and a candidate.

A stored MLP has a weight for each of `FEATURE_NAMES`, so their meaning is part of the format.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.scipy_sparse import from_scipy, normalize_rows, to_scipy
from kithgraph.arrays.types import FloatArray, IntArray
from kithgraph.experts.candidates import question_index as columns
from kithgraph.experts.candidates.expansion import (
    MAX_ADDED_CANDIDATES,
    CandidateBuffers,
    CandidateSources,
    expand_candidates,
)
from kithgraph.experts.candidates.question_index import SimilaritySums, accumulate_user_similarities
from kithgraph.experts.features.activity import DECAY_TIMES, ActivityTimeline, count_up_to
from kithgraph.experts.features.embedding_features import AFFINITY_FEATURES
from kithgraph.experts.features.history import (
    HistoryIndexes,
    QuestionBatch,
    QuestionTimes,
    SiteHistory,
    compute_question_times,
)
from kithgraph.experts.features.user_features import USER_STATISTICS, UserFeatures
from kithgraph.experts.filters.eligibility import Eligibility
from kithgraph.experts.sites.site import MISSING_INDEX
from kithgraph.kernels import kernel

_ACTIVITY_FEATURES = (
    "answers",
    "idleness",
    "tenure",
    *(f"activity_{i}" for i in range(len(DECAY_TIMES))),
)
_TOPIC_FEATURES = (
    "profile",
    "mean_similarity",
    "similarity",
    "recent_similarity",
    "close_similarity",
    "closest_similarity",
    "largest_similarity",
    "tags",
    "mean_tags",
    "recent_tags",
    "topic_margin",
)
_INTERACTION_FEATURES = ("hour", "waking", "weekday", "helped_asker", "helped_by_asker", "is_asker")
_CONTEXT_FEATURES = ("activity_age", "model_age", "familiarity")
_FRESH_FEATURES = ("fresh_activity_0", "fresh_activity_1", "fresh_activity_2")
"""Short-term activity, scaled towards 0 as the newest known answer ages."""
FEATURE_NAMES = (
    "grmc",
    "grmc_share",
    *_ACTIVITY_FEATURES,
    *_TOPIC_FEATURES,
    *_INTERACTION_FEATURES,
    *_CONTEXT_FEATURES,
    *USER_STATISTICS,
    *_FRESH_FEATURES,
    "word_affinity",
    *AFFINITY_FEATURES,
)
EMBEDDING_COLUMNS = slice(-len(AFFINITY_FEATURES), None)
"""The columns that need a sentence encoder."""
ROUTING_ONLY_COLUMNS = slice(FEATURE_NAMES.index(_FRESH_FEATURES[0]), None)
"""The columns that predict who answers, but are not used to predict answer quality."""
_ACTIVITY_START, _TOPIC_START, _INTERACTION_START, _CONTEXT_START, _STATISTICS_START = (
    FEATURE_NAMES.index(group[0])
    for group in (
        _ACTIVITY_FEATURES,
        _TOPIC_FEATURES,
        _INTERACTION_FEATURES,
        _CONTEXT_FEATURES,
        USER_STATISTICS,
    )
)


class FeatureRows(NamedTuple):
    """Candidate lists, and their features."""

    lists: CsrMatrix
    features: FloatArray
    """A row for each entry of the lists."""


class _ActivityCache(NamedTuple):
    """Each user's activity features, valid while the last known answer's time equals `as_of`."""

    as_of: FloatArray
    features: FloatArray


def compute_pair_features(
    history: SiteHistory,
    batch: QuestionBatch,
    lists: CsrMatrix,
    eligibility: Eligibility | None,
    reference_users: IntArray,
) -> FeatureRows:
    """Return `lists` with their features, except the first two, which `set_grmc_features` writes.

    With `eligibility`, each list is first expanded by more eligible users and `reference_users`.
    """
    capacity = (
        len(lists.indices) + (eligibility is not None) * len(batch.askers) * MAX_ADDED_CANDIDATES
    )
    out = FeatureRows(
        CsrMatrix(np.zeros_like(lists.offsets), np.empty(capacity, np.int32), np.zeros(capacity)),
        np.zeros((capacity, len(FEATURE_NAMES)), np.float32),
    )
    buffers = CandidateBuffers.allocate(
        history.question_index, reference_users, is_expanding=eligibility is not None
    )
    eligibility = eligibility or Eligibility.from_askers(0, batch.askers)
    weights = history.term_weights
    times = compute_question_times(history.activity, batch.times)
    stems = from_scipy(normalize_rows(to_scipy(batch.features, weights.shape[0]) @ weights))
    timeline = history.activity.timeline
    user_count = len(history.user_features.activity)
    cache = _ActivityCache(
        np.full(user_count, np.finfo(float).min),
        np.empty((user_count, len(_ACTIVITY_FEATURES)), np.float32),
    )
    indexes = HistoryIndexes(timeline, history.user_features, history.question_index)
    _fill_pair_features(indexes, stems, eligibility, times, lists, buffers, cache, out)
    if batch.embeddings.size:
        history.embedding_index.compute_features(
            batch.embeddings, out.lists, out.features[:, EMBEDDING_COLUMNS]
        )
    offsets, listed_users, scores = out.lists
    entry_count = offsets[-1]
    rows = FeatureRows(
        CsrMatrix(offsets, listed_users[:entry_count], scores[:entry_count]),
        out.features[:entry_count],
    )
    _set_fresh_features(rows, times)
    if history.word_affinity_index:
        affinities = history.word_affinity_index.compute_feature(stems, rows.lists)
        rows.features[:, FEATURE_NAMES.index("word_affinity")] = affinities
    return rows


def _set_fresh_features(rows: FeatureRows, times: QuestionTimes) -> None:
    """Write the `_FRESH_FEATURES`, from the activity features of `rows`."""
    freshness = np.repeat(DECAY_TIMES[0] / np.exp(times.log_ages[:, 0]), rows.lists.row_lengths)
    for name in _FRESH_FEATURES:
        activity = rows.features[:, FEATURE_NAMES.index(name.removeprefix("fresh_"))]
        rows.features[:, FEATURE_NAMES.index(name)] = np.sqrt(freshness) * (activity + 2)


def set_grmc_features(rows: FeatureRows, score_fractions: FloatArray) -> None:
    """Write the two GRMC features. `score_fractions` are relative to each question's maximum."""
    rows.features[:, 0] = np.arcsinh(50 * score_fractions)
    rows.features[:, 1] = score_fractions.clip(-1, 1)


@kernel(_nrt=False)
def _fill_pair_features(
    history: HistoryIndexes,
    stems: CsrMatrix,
    eligibility: Eligibility,
    times: QuestionTimes,
    lists: CsrMatrix,
    buffers: CandidateBuffers,
    cache: _ActivityCache,
    out: FeatureRows,
) -> None:
    """Write each question's candidates and their non-GRMC, non-embedding features to `out`."""
    listed_users, sums, totals = (
        out.lists.indices,
        buffers.similarity_sums,
        buffers.similarity_sums.totals,
    )
    statistics = history.user_features.statistics
    sources = CandidateSources(
        history.user_features.activity,
        history.user_features.users_by_activity,
        history.question_index.profile_norms,
        history.timeline.authors,
    )
    for question, asker in enumerate(eligibility.askers):
        entries = slice(stems.offsets[question], stems.offsets[question + 1])
        match_count = accumulate_user_similarities(
            history.question_index, stems.indices[entries], stems.values[entries], sums
        )
        start = stop = out.lists.offsets[question]
        for entry in range(lists.offsets[question], lists.offsets[question + 1]):
            listed_users[stop] = lists.indices[entry]
            stop += 1
        if len(buffers.is_listed):
            known_count = times.known_answer_counts[question]
            stop = start + expand_candidates(
                sources,
                buffers,
                eligibility,
                question,
                match_count,
                known_count,
                listed_users[start:],
                stop - start,
            )
        out.lists.offsets[question + 1] = stop

        users, features = listed_users[start:stop], out.features[start:stop]
        _sum_user_columns(sums, match_count)
        _fill_activity_features(
            history.timeline,
            users,
            times.last_answer_times[question],
            cache,
            features[:, _ACTIVITY_START:],
        )
        _fill_topic_features(
            history.question_index.profile_norms,
            sums.by_user,
            totals,
            users,
            features[:, _TOPIC_START:],
        )
        hour, weekday = times.hours[question], times.weekdays[question]
        _fill_interaction_features(
            history.user_features, users, asker, hour, weekday, features[:, _INTERACTION_START:]
        )
        familiarity = np.log(totals[columns.FOURTHS] / totals[columns.SQUARES])
        for row, user in enumerate(users):
            features[row, _CONTEXT_START] = times.log_ages[question, 0]
            features[row, _CONTEXT_START + 1] = times.log_ages[question, 1]
            features[row, _CONTEXT_START + 2] = familiarity
            for statistic in range(statistics.shape[1]):
                features[row, _STATISTICS_START + statistic] = statistics[user, statistic]
        for user in sums.users[:match_count]:
            for column in range(columns.LARGEST + 1):
                sums.by_user[user, column] = 0


@kernel(fastmath=True, _nrt=False)
def _sum_user_columns(sums: SimilaritySums, match_count: int) -> None:
    """Set `sums.totals` to the column sums of `sums.by_user` over the matched users."""
    totals = sums.totals
    totals[:] = 1e-9
    for user in sums.users[:match_count]:
        for column in range(columns.LARGEST + 1):
            totals[column] += sums.by_user[user, column]


@kernel(fastmath=True, _nrt=False)
def _fill_activity_features(
    timeline: ActivityTimeline, users: IntArray, now: float, cache: _ActivityCache, out: FloatArray
) -> None:
    """Write the `_ACTIVITY_FEATURES` of `users` at time `now` to `out`, through `cache`."""
    for row, user in enumerate(users):
        if cache.as_of[user] != now:
            cache.as_of[user] = now
            _compute_user_activity(timeline, user, now, cache.features[user])
        for column in range(cache.features.shape[1]):
            out[row, column] = cache.features[user, column]


@kernel(fastmath=True, _nrt=False)
def _compute_user_activity(
    timeline: ActivityTimeline, user: int, now: float, out: FloatArray
) -> None:
    """Write the `_ACTIVITY_FEATURES` of `user` at time `now` to `out`."""
    first = timeline.offsets[user]
    answer_count = count_up_to(timeline.user_times, first, timeline.offsets[user + 1], now)
    last = first + answer_count - 1
    idle_time = now - timeline.user_times[last] if answer_count else 2.0
    out[0] = np.log(answer_count + 0.5)
    out[1] = np.log(idle_time + DECAY_TIMES[0])
    out[2] = np.log((now - timeline.user_times[first] if answer_count else 0.0) + DECAY_TIMES[1])
    for decay in range(len(DECAY_TIMES)):
        activity = timeline.user_activity[last, decay] if answer_count else 0.0
        out[3 + decay] = np.log(activity * np.exp(-idle_time / DECAY_TIMES[decay]) + 0.1)


@kernel(fastmath=True, _nrt=False)
def _fill_topic_features(
    profile_norms: FloatArray,
    sums: FloatArray,
    totals: FloatArray,
    users: IntArray,
    out: FloatArray,
) -> None:
    """Write the `_TOPIC_FEATURES` of `users` to `out`, normalized to compare across questions."""
    for row, user in enumerate(users):
        weight_sum, l2_norm = profile_norms[user, 0], profile_norms[user, 1]
        out[row, 0] = np.log(sums[user, columns.SUM] / (l2_norm + 1e-9) + 0.02)
        out[row, 1] = np.log(sums[user, columns.SUM] / (weight_sum + 1) + 0.003)
        out[row, 2] = np.log(sums[user, columns.SUM] / totals[columns.SUM] + 3e-4)
        out[row, 3] = np.log(sums[user, columns.RECENT] / totals[columns.RECENT] + 3e-4)
        out[row, 4] = np.log(sums[user, columns.SQUARES] / totals[columns.SQUARES] + 3e-4)
        out[row, 5] = np.log(sums[user, columns.FOURTHS] / totals[columns.FOURTHS] + 3e-4)
        out[row, 6] = sums[user, columns.LARGEST]
        out[row, 7] = np.log(sums[user, columns.TAGS] / totals[columns.TAGS] + 3e-4)
        out[row, 8] = np.log(sums[user, columns.TAGS] / (weight_sum + 1) + 0.003)
        out[row, 9] = np.log(sums[user, columns.RECENT_TAGS] / totals[columns.RECENT_TAGS] + 3e-4)
        out[row, 10] = sums[user, columns.MARGIN] / (sums[user, columns.SUM] + 0.5)


@kernel(_nrt=False)
def _fill_interaction_features(
    user_features: UserFeatures,
    users: IntArray,
    asker: int,
    hour: int,
    weekday: int,
    out: FloatArray,
) -> None:
    """Write the `_INTERACTION_FEATURES` to `out`: time-of-day lifts and history with `asker`."""
    for row, user in enumerate(users):
        if hour >= 0:
            out[row, 0] = user_features.question_hour_lifts[user, hour]
            out[row, 1] = user_features.answer_hour_lifts[user, hour]
            out[row, 2] = user_features.weekday_lifts[user, weekday]
        if asker != MISSING_INDEX:
            out[row, 3] = np.log1p(_count_answers_to_asker(user_features, asker, user))
            out[row, 4] = np.log1p(_count_answers_to_asker(user_features, user, asker))
            out[row, 5] = user == asker


@kernel(_nrt=False)
def _count_answers_to_asker(user_features: UserFeatures, asker: int, answerer: int) -> int:
    """Return how many answers `answerer` has given to the questions of `asker`."""
    start, stop = user_features.answerer_offsets[asker], user_features.answerer_offsets[asker + 1]
    inclusive_count = count_up_to(user_features.answerers, start, stop, answerer)
    return inclusive_count - count_up_to(user_features.answerers, start, stop, answerer - 1)
