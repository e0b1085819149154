"""Run one protocol on one site: train every method before the cutoff, and test it after."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kithgraph.arrays.types import FloatArray
from kithgraph.evaluation.experts import baselines
from kithgraph.evaluation.experts.protocols import QuestionMetrics, TrainTestSplit, UserScorer
from kithgraph.experts.fitting.encoder_selection import QuestionEmbedder
from kithgraph.experts.fitting.holdout import Holdout
from kithgraph.experts.fitting.preparation import PreparedSite, encode_corpus, prepare_site
from kithgraph.experts.fitting.training import FitOutcome, train_model
from kithgraph.experts.fitting.user_graph import GraphLoader
from kithgraph.experts.model import Model
from kithgraph.experts.scoring.router import TwoStageRouter
from kithgraph.experts.settings import FitSettings
from kithgraph.experts.sites.corpus import Corpus, ShardedCorpus
from kithgraph.experts.sites.site import Site
from kithgraph.runtime.progress import track_stage

DEFAULT_METHOD, FRESH_ACTIVITY_METHOD = "kithgraph", "kithgraph, fresh activity"
GRMC_METHOD, EQUATION_7_METHOD = "GRMC, routing objective", "GRMC, equation 7"
KITHGRAPH_METHODS = (DEFAULT_METHOD, FRESH_ACTIVITY_METHOD, GRMC_METHOD, EQUATION_7_METHOD)
PROFILE_METHOD = "profile × activity"
_ROUTING_TOP_K = 100


@dataclass(frozen=True)
class BacktestModel:
    """A model fitted before the cutoff, and the full site in its vocabulary and user indices."""

    prepared: PreparedSite
    trained: FitOutcome
    site: Site
    training_site: Site

    @staticmethod
    def from_split(
        corpus: Corpus,
        split: TrainTestSplit,
        graph: GraphLoader,
        settings: FitSettings,
        previous_model: Model | None = None,
    ) -> BacktestModel:
        """Fit a model on the part of `corpus` before `split.cutoff`, from `previous_model`."""
        training_titles = corpus.encoder_texts and corpus.encoder_texts[: split.cutoff]
        training_corpus = corpus._replace(
            site=corpus.site.slice_before(split.cutoff), encoder_texts=training_titles
        )
        prepared = prepare_site(ShardedCorpus.from_corpus(training_corpus), graph, None, settings)
        site = encode_corpus(corpus, prepared.vocabulary, prepared.recent.user_ids)
        trained = train_model(prepared, settings, previous_model)
        if trained.model.encoder:
            embedder = QuestionEmbedder(
                trained.model.encoder, corpus.encoder_texts, requires_gain=False
            )
            site = embedder.embed_questions(site, split.questions)
            if split.protocol == "routing":
                site = embedder.embed_questions(site, split.sample_later_questions(site))
        return BacktestModel(prepared, trained, site, site.slice_before(split.cutoff))

    def build_fresh_router(self) -> TwoStageRouter:
        """Return the model's router, with the later answers as activity if it has a reranker."""
        router, answers = self.trained.model.build_router(), self.site.answers
        if router.history is None:
            return router
        activity = router.history.activity.with_answers(answers.user, answers.time)
        return router._replace(history=router.history._replace(activity=activity))


@dataclass(frozen=True)
class Experiment:
    """The models of one protocol, and every method's metrics."""

    split: TrainTestSplit
    routing: BacktestModel
    paper: BacktestModel
    decay_days: float
    """The tuned decay time of profile × activity, in days."""
    method_metrics: dict[str, QuestionMetrics]

    @property
    def best_baseline(self) -> str:
        """The name of the baseline with the highest mean MRR."""
        baseline_methods = [
            method for method in self.method_metrics if method not in KITHGRAPH_METHODS
        ]
        return max(baseline_methods, key=lambda method: self.method_metrics[method]["MRR"].mean())


def run_experiment(
    corpus: Corpus, split: TrainTestSplit, graph: GraphLoader, settings: FitSettings
) -> Experiment:
    """Train the models and baselines before the cutoff of `split`, and evaluate all of them."""
    from kithgraph.evaluation.experts.topic_baselines import build_topic_scorers

    if split.protocol == "paper":  # Explicit candidates are ranked without the encoder.
        settings = settings.model_copy(update={"encoder": "none"})
    routing = BacktestModel.from_split(corpus, split, graph, settings)
    paper_settings = settings.model_copy(
        update={"objective": "paper", "rerank": None, "encoder": "none"}
    )
    paper = BacktestModel.from_split(corpus, split, graph, paper_settings)
    site, training_site = routing.site, routing.training_site
    with track_stage("Fitting the baselines"):
        decay_days = baselines.tune_decay(training_site)
        methods = build_model_scorers(routing, split) | {
            PROFILE_METHOD: baselines.build_profile_activity_scorer(
                site, training_site, decay_days
            ),
            "answer count": baselines.build_constant_scorer(baselines.count_answers(training_site)),
            "mean vote": baselines.build_constant_scorer(
                baselines.compute_mean_votes(training_site)
            ),
            "random": baselines.build_constant_scorer(np.zeros(site.user_count)),
            "AuthorityRank": baselines.build_constant_scorer(
                baselines.compute_authority_rank(training_site)
            ),
            "ExpertsRank": baselines.build_constant_scorer(
                baselines.compute_experts_rank(training_site)
            ),
            **build_topic_scorers(site, training_site, split.questions),
        }
    with track_stage("Ranking the later questions"):
        method_metrics = {name: split.evaluate(site, scorer) for name, scorer in methods.items()}
        method_metrics[EQUATION_7_METHOD] = split.evaluate(
            paper.site, build_grmc_scorer(paper.trained.model.build_router())
        )
    return Experiment(split, routing, paper, decay_days, method_metrics)


def build_model_scorers(backtest: BacktestModel, split: TrainTestSplit) -> dict[str, UserScorer]:
    """Return, by method name, the scorers for the variants of the model in `backtest`."""
    router = backtest.trained.model.build_router()
    build_scorer = _build_candidate_scorer if split.protocol == "paper" else build_routing_scorer
    methods = {DEFAULT_METHOD: build_scorer(router), GRMC_METHOD: build_grmc_scorer(router)}
    if split.protocol == "routing" and router.routing_mlp:
        methods[FRESH_ACTIVITY_METHOD] = build_scorer(backtest.build_fresh_router())
    return methods


def build_grmc_scorer(router: TwoStageRouter) -> UserScorer:
    """Return a scorer that uses only the GRMC factors of `router`, without reranking."""
    grmc = router.grmc
    return lambda holdout: grmc.project_questions(holdout.batch.features) @ grmc.user_factors.T


def build_routing_scorer(router: TwoStageRouter) -> UserScorer:
    """Return a scorer that ranks the suggestions of `route` first, then other users by GRMC."""

    def score_users(holdout: Holdout) -> FloatArray:
        score_matrix = build_grmc_scorer(router)(holdout)
        top = router.select_top_users(holdout.batch, _ROUTING_TOP_K)
        if router.routing_mlp:
            score_matrix[top.entry_rows, top.indices] = (
                score_matrix.max() + _ROUTING_TOP_K - top.entry_ranks
            )
        return score_matrix

    return score_users


def _build_candidate_scorer(router: TwoStageRouter) -> UserScorer:
    """Return a scorer with the scores of `route` when the actual answerers are the candidates."""

    def score_answerers(holdout: Holdout) -> FloatArray:
        lists = router.score(holdout.batch, holdout.list_answerers(), willing=True)
        score_matrix = np.zeros((len(holdout.questions), len(router.grmc.user_factors)))
        score_matrix[lists.entry_rows, lists.indices] = lists.values
        return score_matrix

    return score_answerers
