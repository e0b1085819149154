"""Train the reranker on the candidates of the backtests."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import FloatArray, IntArray
from kithgraph.experts.features.embedding_features import (
    AFFINITY_FEATURES,
    UNPROJECTED_EMBEDDINGS,
    EmbeddingConfig,
    EmbeddingIndex,
    find_first_embedded_question,
)
from kithgraph.experts.features.history import HistoryConfig, SiteHistory
from kithgraph.experts.features.pair_features import (
    EMBEDDING_COLUMNS,
    FEATURE_NAMES,
    ROUTING_ONLY_COLUMNS,
)
from kithgraph.experts.fitting.backtest import MAX_HOLDOUT_QUESTIONS, Backtest
from kithgraph.experts.fitting.calibration import ReplySample, fit_reply_weights
from kithgraph.experts.fitting.encoder_selection import QuestionEmbedder
from kithgraph.experts.fitting.holdout import Holdout
from kithgraph.experts.scoring.router import TwoStageRouter, compute_relative_scores
from kithgraph.experts.sites.site import Site
from kithgraph.experts.sites.vocabulary import Vocabulary
from kithgraph.ranking.ensemble_training import (
    MlpConfig,
    TrainingGroups,
    concatenate_groups,
    train_ensemble,
)
from kithgraph.ranking.mlp import Mlp
from kithgraph.ranking.significance import is_significant_gain
from kithgraph.runtime.iteration import DriverBlocks

_ROUTING_PRIOR = {"profile": 1.0, "activity_3": 0.5, "activity_2": 0.3, "waking": 0.5}
_ROUTING_PRIOR |= {"grmc": 0.5, "grmc_share": 1.0}
_PRIOR_BLEND_WEIGHT, _PRIOR_HALVING_GROUP_COUNT = 0.5, 1000
"""The prior is also added to the trained MLP, with a weight that decays as training data grows."""
_TOP_K = 50
_TRIAL_TEXTS, _TRIAL_QUESTIONS = 2000, 1000
_QUALITY_PRIOR = {"quality": 2.0, "grmc_share": 0.1}
_ROUTING_CONFIG = MlpConfig()
_QUALITY_CONFIG = MlpConfig(unit_count=0, l2=100, member_count=1)


class CandidateSample(NamedTuple):
    """The candidates of held-out questions, with the reranker's features."""

    holdout: Holdout
    replies: ReplySample
    features: FloatArray
    reference_users: IntArray

    def select_top_by_mlp(self, mlp: Mlp) -> ReplySample:
        """Return the top candidates by the scores of `mlp`, as `route` would rank them."""
        candidates = self.replies.candidates
        askers = self.holdout.batch.askers
        scored = compute_relative_scores(
            candidates, mlp.score(self.features), askers, self.reference_users
        )
        return self.replies.select_top_by_scores(scored.values)

    def to_training_groups(self) -> TrainingGroups:
        candidates = self.replies.candidates
        return TrainingGroups.from_lists(
            candidates, self.features, self.holdout.compute_gains(candidates)
        )

    def compute_dcg(self, mlp: Mlp) -> FloatArray:
        """Return each question's DCG when `mlp` ranks its candidates."""
        scored = self.replies.candidates._replace(values=mlp.score(self.features))
        return self.holdout.compute_dcg(scored.select_top_k(_TOP_K))

    def compute_log_likelihoods(self, mlp: Mlp) -> FloatArray:
        """Return each question's gain-weighted log-probability of its answerers under `mlp`."""
        candidates = self.replies.candidates
        weighted = self.holdout.compute_gains(candidates) * np.log(self._compute_softmax(mlp))
        return np.bincount(candidates.entry_rows, weighted)

    def compute_residuals(self, mlp: Mlp) -> FloatArray:
        """Return each candidate's gain minus its expected gain under the softmax of `mlp`."""
        candidates = self.replies.candidates
        gains = self.holdout.compute_gains(candidates)
        gain_sums = np.bincount(candidates.entry_rows, gains)[candidates.entry_rows]
        return np.asarray(gains - gain_sums * self._compute_softmax(mlp))

    def _compute_softmax(self, mlp: Mlp) -> FloatArray:
        """Return each candidate's probability within its list."""
        odds, questions = np.exp(mlp.score(self.features)), self.replies.candidates.entry_rows
        return np.asarray(odds / np.bincount(questions, odds)[questions])


class PeriodData(NamedTuple):
    """The reranker's training data from one backtest."""

    cutoff: int
    """The index of the period's first question."""
    samples: list[CandidateSample]
    """One with frozen activity, then one with up-to-date activity."""
    quality_groups: TrainingGroups
    grmc_dcg: FloatArray

    @staticmethod
    def from_backtest(
        backtest: Backtest, vocabulary: Vocabulary, time_unit_days: float
    ) -> PeriodData:
        """Retrieve candidates and compute their features for each holdout of `backtest`."""
        grmc = backtest.grmc_fit.build_index(backtest.site.user_count)
        history = SiteHistory.from_site(
            backtest.training_site, vocabulary, time_unit_days, HistoryConfig()
        )
        samples = []
        for holdout, activity in backtest.iter_holdouts(history.activity):
            router = TwoStageRouter(grmc, history=history._replace(activity=activity))
            candidates, features = router.generate_candidates(holdout.batch, 0)
            replies = ReplySample.from_holdout(grmc, activity, holdout, candidates)
            samples.append(CandidateSample(holdout, replies, features, router.reference_users))
        holdout = samples[0].holdout
        return PeriodData(
            int(backtest.questions[0]),
            samples,
            _build_quality_groups(
                backtest.site, TwoStageRouter(grmc, history=history), backtest.questions
            ),
            holdout.compute_dcg(TwoStageRouter(grmc).select_top_users(holdout.batch, _TOP_K)),
        )

    def add_affinities(self, embedded_site: Site, time_unit_days: float) -> None:
        """Fill the embedding columns of each sample's features in place, from `embedded_site`."""
        index = EmbeddingIndex.from_site(
            embedded_site.slice_before(self.cutoff), time_unit_days, EmbeddingConfig()
        )
        for holdout, replies, features, _ in self.samples:
            question_embeddings = embedded_site.embeddings[holdout.questions]
            index.compute_features(
                question_embeddings, replies.candidates, features[:, EMBEDDING_COLUMNS]
            )


class RerankerFit(NamedTuple):
    """The trained MLPs, and their validation scores."""

    routing_mlp: Mlp
    quality_mlp: Mlp
    reply_weights: FloatArray
    """The calibration of `routing_mlp`."""
    dcgs: dict[str, FloatArray]
    """For each ranking method trained on the earlier periods, the DCG of each question of the
    last."""
    embedded_site: Site | None
    """The site with its embeddings, if `routing_mlp` uses them."""


def train_reranker(
    site: Site, periods: list[PeriodData], embedder: QuestionEmbedder | None
) -> RerankerFit:
    """Validate on the last of `periods`, then train and calibrate the MLPs on all of them."""
    *training_periods, validation_period = periods
    trial_config = _ROUTING_CONFIG._replace(member_count=1)
    validation_sample = validation_period.samples[0]
    embedded_site = None
    baseline_mlp = _train_routing_mlp(training_periods, trial_config, False)
    dcgs = {
        "grmc": validation_period.grmc_dcg,
        "second_stage": validation_sample.compute_dcg(baseline_mlp),
    }
    if embedder and (
        not embedder.requires_gain
        or _has_embedding_signal(embedder, site, validation_period, baseline_mlp)
    ):
        embedded_site = embedder.embed_questions(site, _select_questions_to_embed(site, periods))
        DriverBlocks(periods).apply(
            functools.partial(
                PeriodData.add_affinities,
                embedded_site=embedded_site,
                time_unit_days=site.compute_time_unit(),
            )
        )
        encoder_mlp = _train_routing_mlp(training_periods, trial_config, True)
        dcgs["encoder"] = validation_sample.compute_dcg(encoder_mlp)
        gains = validation_sample.compute_log_likelihoods(encoder_mlp)
        gains -= validation_sample.compute_log_likelihoods(baseline_mlp)
        if embedder.requires_gain and not is_significant_gain(gains, min_z_score=2):
            embedded_site = None
    routing_mlp = _train_routing_mlp(periods, _ROUTING_CONFIG, embedded_site is not None)
    quality_groups = concatenate_groups([period.quality_groups for period in periods])
    samples = [sample for period in periods for sample in period.samples]
    reply_weights = fit_reply_weights(
        DriverBlocks(samples).apply(lambda sample: sample.select_top_by_mlp(routing_mlp))
    )
    quality_mlp = train_ensemble(
        quality_groups, _build_prior_vector(_QUALITY_PRIOR), _QUALITY_CONFIG
    )
    return RerankerFit(routing_mlp, quality_mlp, reply_weights, dcgs, embedded_site)


def _has_embedding_signal(
    embedder: QuestionEmbedder, site: Site, period: PeriodData, mlp: Mlp
) -> bool:
    """Return whether embedding affinities correlate with the residuals of `mlp`.

    This is a score test on a small sample, which avoids encoding the full site.
    """
    sample = period.samples[0]
    first_question = max(0, period.cutoff - _TRIAL_TEXTS)
    questions = sample.holdout.questions[:_TRIAL_QUESTIONS]
    candidates = sample.replies.candidates
    embedded_site = embedder.embed_questions(
        site, np.append(np.arange(first_question, period.cutoff), questions)
    )
    index = EmbeddingIndex.from_site(
        embedded_site.slice_before(period.cutoff).slice_from(first_question),
        site.compute_time_unit(),
        UNPROJECTED_EMBEDDINGS,
    )
    affinities = np.zeros((len(candidates.indices), len(AFFINITY_FEATURES)), np.float32)
    index.compute_features(embedded_site.embeddings[questions], candidates, affinities)
    slopes = np.bincount(
        candidates.entry_rows, sample.compute_residuals(mlp) * affinities.mean(axis=1)
    )
    return is_significant_gain(slopes[: len(questions)], min_z_score=2)


def _select_questions_to_embed(site: Site, periods: list[PeriodData]) -> IntArray:
    """Return the questions that need embeddings: those held out, and those in any index."""
    ends = [*(period.cutoff for period in periods), site.question_count]
    indexed_questions = [np.arange(find_first_embedded_question(end), end) for end in ends]
    held_out = [period.samples[0].holdout.questions for period in periods]
    return np.unique(np.concatenate(indexed_questions + held_out))


def _train_routing_mlp(periods: list[PeriodData], config: MlpConfig, with_embeddings: bool) -> Mlp:
    """Train the routing ensemble on the candidates of `periods`, and blend in the prior."""
    samples = [sample for period in periods for sample in period.samples]
    groups = concatenate_groups(DriverBlocks(samples).apply(CandidateSample.to_training_groups))
    groups.features[:, EMBEDDING_COLUMNS] *= with_embeddings
    prior = _build_prior_vector(_ROUTING_PRIOR)
    prior_weight = _PRIOR_BLEND_WEIGHT / (1 + len(groups.offsets) / _PRIOR_HALVING_GROUP_COUNT)
    mlp = train_ensemble(groups, prior, config)
    return mlp._replace(direct=mlp.direct + prior_weight * prior)


def _build_quality_groups(
    site: Site, router: TwoStageRouter, questions: IntArray
) -> TrainingGroups:
    """Return training groups that label the best answerer of each multi-answer question."""
    multi_answer_questions = np.intersect1d(
        questions, site.answers.question[site.answers.count_other_answers() > 0]
    )
    holdout = Holdout.from_questions(
        site, site.answers, multi_answer_questions, MAX_HOLDOUT_QUESTIONS
    )
    candidates = holdout.list_answerers()
    gains = holdout.answers.is_best().astype(np.float32)
    features = router.compute_features(holdout.batch, candidates)
    features[:, ROUTING_ONLY_COLUMNS] = 0
    return TrainingGroups.from_lists(candidates, features, gains)


def _build_prior_vector(weights: dict[str, float]) -> FloatArray:
    """Return `weights` as a vector in the order of `FEATURE_NAMES`, with 0 for absent names."""
    return np.array([weights.get(name, 0.0) for name in FEATURE_NAMES])
