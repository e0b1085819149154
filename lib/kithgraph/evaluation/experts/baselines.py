"""Baselines: counts, votes, profile × activity, and the paper's two link analyses."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kithgraph.arrays.scipy_sparse import Sparse, normalize_rows
from kithgraph.arrays.types import FloatArray
from kithgraph.evaluation.experts.protocols import ROLLING, TrainTestSplit, UserScorer
from kithgraph.experts.fitting.holdout import Holdout
from kithgraph.experts.sites.site import MISSING_INDEX, Site
from kithgraph.graph_algorithms.in_memory import compute_pagerank

_DECAY_GRID = [2.0**power for power in range(-7, 3)]
"""The decay times tried for profile × activity, as multiples of the site's median age."""
_TUNING_QUESTIONS = {"routing": 3000, ROLLING: 1000}
_RESTART_PROBABILITY = 0.15


def build_constant_scorer(scores: FloatArray) -> UserScorer:
    """Return a scorer that gives the same user `scores` for every question."""
    return lambda holdout: np.broadcast_to(scores, (len(holdout.questions), len(scores)))


def count_answers(training_site: Site) -> FloatArray:
    """Return each user's number of answers."""
    return np.bincount(training_site.answers.user, minlength=training_site.user_count).astype(float)


def compute_mean_votes(training_site: Site) -> FloatArray:
    """Return each user's mean answer score, or 0 for a user with no answers."""
    totals = np.bincount(
        training_site.answers.user, training_site.answers.score, training_site.user_count
    )
    return np.asarray(totals / count_answers(training_site).clip(1))


def compute_authority_rank(training_site: Site) -> FloatArray:
    """Return each user's number of best answers."""
    return np.bincount(
        training_site.answers.user, training_site.answers.is_best(), training_site.user_count
    )


def compute_experts_rank(training_site: Site, relevance: FloatArray | None = None) -> FloatArray:
    """Return PageRank on asker-to-answerer links, each weighted by its question's `relevance`."""
    answers = training_site.select_non_self_answers()
    askers = training_site.askers[answers.question]
    weights = np.ones(len(askers)) if relevance is None else relevance[answers.question]
    # Each question with no known asker gets its own placeholder asker node.
    askers = np.where(askers == MISSING_INDEX, training_site.user_count + answers.question, askers)
    node_count = training_site.user_count + training_site.question_count * bool(
        askers.max() >= training_site.user_count
    )
    links = Sparse((weights, (askers, answers.user)), shape=(node_count, node_count))
    restart = np.ones(node_count) if relevance is None else links.sum(axis=1) + links.sum(axis=0)
    return compute_pagerank(links, restart, _RESTART_PROBABILITY, iterations=100)[
        : training_site.user_count
    ]


def compute_fresh_activity(site: Site, holdout: Holdout, decay: float) -> FloatArray:
    """Return each user's answer count before each question, with the decay time `decay`."""
    answers, times = site.select_non_self_answers(), holdout.batch.times
    next_rows = np.searchsorted(times, answers.time, side="right")
    is_known = next_rows < len(times)
    answers, next_rows = answers.select_rows(is_known), next_rows[is_known]
    activity = np.zeros((len(times), site.user_count))
    np.add.at(
        activity, (next_rows, answers.user), np.exp((answers.time - times[next_rows]) / decay)
    )
    for row, elapsed in enumerate(np.diff(times), 1):
        activity[row] += activity[row - 1] * np.exp(-elapsed / decay)
    return activity


def build_profile_activity_scorer(site: Site, training_site: Site, decay: float) -> UserScorer:
    """Return a scorer for (cosine to the user's TF-IDF profile + 0.02)·√activity.

    Activity decays exponentially with time constant `decay`, and the profile 4 times more slowly.
    """
    answers = training_site.select_non_self_answers()
    ages = (training_site.end_time - answers.time) / decay
    activity = np.bincount(answers.user, np.exp(-ages), training_site.user_count)
    score_profiles = _build_profile_scorer(site, training_site, decay)
    return lambda holdout: score_profiles(holdout) * np.sqrt(activity)


def build_fresh_profile_activity_scorer(
    site: Site, training_site: Site, decay: float, activity_decay: float
) -> UserScorer:
    """Return profile × activity, where activity counts all answers before each question."""
    score_profiles = _build_profile_scorer(site, training_site, decay)
    return lambda holdout: (
        score_profiles(holdout) * np.sqrt(compute_fresh_activity(site, holdout, activity_decay))
    )


def _build_profile_scorer(site: Site, training_site: Site, decay: float) -> UserScorer:
    """Return a scorer for the cosine to each user's profile, plus 0.02."""
    answers = training_site.select_non_self_answers()
    ages = (training_site.end_time - answers.time) / decay
    entries = np.exp(-ages / 4), (answers.user, answers.question)
    profiles = normalize_rows(
        Sparse(entries, (training_site.user_count, training_site.question_count))
        @ training_site.features[:, :-1]
    )
    by_word = profiles.T.tocsr()
    return lambda holdout: (site.features[holdout.questions][:, :-1] @ by_word).toarray() + 0.02


def tune_decay(training_site: Site) -> float:
    """Return the decay time of profile × activity, in days."""
    return _search_decay(training_site, "routing", build_profile_activity_scorer)


def tune_fresh_decay(training_site: Site, decay: float) -> float:
    """Return the decay time of fresh activity, in days, given the frozen baseline's `decay`."""
    return _search_decay(
        training_site,
        ROLLING,
        lambda site, tuning_site, activity_decay: build_fresh_profile_activity_scorer(
            site, tuning_site, decay, activity_decay
        ),
    )


def _search_decay(
    training_site: Site, protocol: str, build_scorer: Callable[[Site, Site, float], UserScorer]
) -> float:
    """Return the decay time with the best MRR on the last 10% of the training questions."""
    unit = training_site.compute_time_unit()
    split = TrainTestSplit.from_site(training_site, "routing", _TUNING_QUESTIONS[protocol])
    if split is None or not training_site.is_dated:
        return unit
    tuning_split = split._replace(protocol=protocol)
    tuning_site = training_site.slice_before(split.cutoff)

    def compute_mrr(decay: float) -> float:
        scorer = build_scorer(training_site, tuning_site, decay)
        return float(tuning_split.evaluate(training_site, scorer)["MRR"].mean())

    return max((unit * decay for decay in _DECAY_GRID), key=compute_mrr)
