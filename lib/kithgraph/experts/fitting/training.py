"""Train a model on a prepared site: tuning, reranker, calibration and the final GRMC fit."""

from __future__ import annotations

import functools
import itertools
import logging
import math
from typing import Any, NamedTuple

import numpy as np

from kithgraph.arrays.types import FloatArray
from kithgraph.errors import UserError
from kithgraph.experts.features.term_weighting import WordStatistics
from kithgraph.experts.fitting.backtest import (
    MAX_HOLDOUT_QUESTIONS,
    Backtest,
    find_backtest_periods,
    run_backtests,
)
from kithgraph.experts.fitting.calibration import fit_reply_weights, iter_grmc_samples
from kithgraph.experts.fitting.design_matrix import Hyperparameters
from kithgraph.experts.fitting.encoder_selection import QuestionEmbedder
from kithgraph.experts.fitting.grmc_training import GrmcFit
from kithgraph.experts.fitting.preparation import PreparedSite
from kithgraph.experts.fitting.reranker_training import (
    PeriodData,
    train_reranker,
)
from kithgraph.experts.fitting.tuning import MIN_TUNING_QUESTIONS, tune_hyperparameters
from kithgraph.experts.model import GRMC, SECOND_STAGE, Model, Reranker
from kithgraph.experts.settings import FitSettings
from kithgraph.experts.sites.quality import estimate_user_quality, sum_margins_by_user
from kithgraph.experts.sites.site import Site
from kithgraph.ranking.significance import is_significant_gain
from kithgraph.ranking.splits import find_cutoff
from kithgraph.runtime.blas import limit_blas_threads
from kithgraph.runtime.iteration import DriverBlocks
from kithgraph.runtime.progress import track_stage

log = logging.getLogger(__name__)

_PAPER_LAMBDA1 = 1e-4
_RERANKER_TRAINING_QUESTIONS = 12_000
_MIN_RERANKER_QUESTIONS = 30


class FitOutcome(NamedTuple):
    """A model, with its hyperparameters, GRMC fit and manifest facts."""

    model: Model
    params: Hyperparameters
    grmc_fit: GrmcFit
    facts: dict[str, Any]


def train_model(
    prepared: PreparedSite, settings: FitSettings, previous_model: Model | None = None
) -> FitOutcome:
    """Tune hyperparameters, train the reranker and the calibration, and fit the full site.

    `previous_model`, if given, is the solver's warm start, and its embeddings are reused.
    """
    recent = prepared.recent
    vocabulary = prepared.vocabulary
    trainer = prepared.trainer
    embedder = _select_embedder(prepared, settings, previous_model)
    params = _choose_hyperparameters(prepared, settings)
    backtest_outcome = _BacktestOutcome(recent, {})
    time_unit_days = recent.compute_time_unit()
    if _should_train_reranker(recent, settings):
        with track_stage("Training the second stage"):
            backtest_outcome = _train_and_select_reranker(prepared, embedder, params, settings)
    elif settings.objective == "routing":
        with track_stage("Calibrating"):
            backtest_outcome = _calibrate_without_reranker(prepared, params)
    warm_start = None
    # Factors that were fitted on only a sample of the site are a poor warm start.
    if backtest_outcome.latest_fit and recent.question_count == prepared.question_count:
        warm_start = trainer.build_warm_start(backtest_outcome.latest_fit)
    if previous_model:
        warm_start = previous_model.build_warm_start(
            vocabulary.words, recent.user_ids.take(trainer.modelled_users)
        )
    with track_stage("Solving"):
        grmc_fit = trainer.fit(params, warm_start)
    if trainer.checkpoints:
        trainer.checkpoints.clear()

    last_answer_times, totals = zip(*trainer.site.shards.apply(_summarize_users), strict=True)
    ranks_by_quality = settings.objective == "routing" and settings.rerank is not False
    model = Model(
        vocabulary,
        recent.user_ids,
        grmc_fit.expand_factors(recent.user_count),
        trainer.modelled_users,
        prepared.has_fixed_users,
        backtest_outcome.site,
        time_unit_days,
        functools.reduce(np.maximum, last_answer_times),
        WordStatistics.from_site(recent, time_unit_days),
        estimate_user_quality(functools.reduce(np.add, totals)) if ranks_by_quality else None,
        backtest_outcome.reranker,
        backtest_outcome.reply_weights,
    )
    facts = _build_fit_facts(prepared, params, grmc_fit)
    if backtest_outcome.validation:
        facts["validation"] = backtest_outcome.validation
    facts["second_stage"] = bool(model.reranker and model.reranker.routing_mlp)
    return FitOutcome(model, params, grmc_fit, facts)


def _summarize_users(shard: Site) -> tuple[FloatArray, FloatArray]:
    """Return each user's last answer time and vote margin totals within `shard`."""
    return shard.find_last_answer_times(), sum_margins_by_user(shard.answers, shard.user_count)


class _BacktestOutcome(NamedTuple):
    """The model components trained on backtests, and the site history that they need."""

    site: Site
    reply_weights: dict[str, FloatArray]
    reranker: Reranker | None = None
    validation: dict[str, float] | None = None
    latest_fit: GrmcFit | None = None


@limit_blas_threads()
def _calibrate_without_reranker(
    prepared: PreparedSite, params: Hyperparameters
) -> _BacktestOutcome:
    """Run backtests, and fit the reply weights for GRMC's ranking only."""
    site = prepared.recent
    backtests = _run_recent_backtests(prepared, params, MAX_HOLDOUT_QUESTIONS)
    return _BacktestOutcome(site, {GRMC: _calibrate_grmc(backtests, site.compute_time_unit())})


@limit_blas_threads()
def _train_and_select_reranker(
    prepared: PreparedSite,
    embedder: QuestionEmbedder | None,
    params: Hyperparameters,
    settings: FitSettings,
) -> _BacktestOutcome:
    """Train the reranker, and keep the components that validation or `settings` select."""
    site = prepared.recent
    backtests = _run_recent_backtests(prepared, params, _RERANKER_TRAINING_QUESTIONS)
    time_unit_days = site.compute_time_unit()
    period_data = DriverBlocks(backtests).apply(
        lambda backtest: PeriodData.from_backtest(backtest, prepared.vocabulary, time_unit_days)
    )
    reply_weights = {GRMC: _calibrate_grmc(backtests, time_unit_days)}
    reranker_fit = train_reranker(site, period_data, embedder)
    encoder = embedder.encoder if embedder and reranker_fit.embedded_site else None
    validation = {name: float(dcg.mean()) for name, dcg in reranker_fit.dcgs.items()}
    dcg_losses = (
        reranker_fit.dcgs["grmc"] - reranker_fit.dcgs["encoder" if encoder else "second_stage"]
    )
    reranker = Reranker(None, reranker_fit.quality_mlp, None)
    # Only the reranker can use fresh activity, so only a significant loss rejects it.
    if (
        settings.rerank
        or (encoder and settings.encoder)
        or not is_significant_gain(dcg_losses, min_z_score=2)
    ):
        reranker = Reranker(reranker_fit.routing_mlp, reranker_fit.quality_mlp, encoder)
        site = reranker_fit.embedded_site or site
        reply_weights[SECOND_STAGE] = reranker_fit.reply_weights
    return _BacktestOutcome(site, reply_weights, reranker, validation, backtests[-1].grmc_fit)


def _run_recent_backtests(
    prepared: PreparedSite, params: Hyperparameters, min_question_count: int
) -> list[Backtest]:
    """Return backtests for the fewest recent periods that cover `min_question_count` questions.

    At least two periods are used, if the site has two.
    """
    site = prepared.recent
    periods = find_backtest_periods(prepared.recent)
    while sum(map(len, periods[1:])) >= min_question_count and len(periods) > 2:
        del periods[0]
    graph = prepared.validation_graph
    return list(run_backtests(site, periods, prepared.vocabulary, params, prepared.trainer, graph))


def _calibrate_grmc(backtests: list[Backtest], time_unit_days: float) -> FloatArray:
    """Return the reply model's weights for GRMC's ranking, fitted on `backtests`."""
    samples = DriverBlocks(backtests).apply(
        lambda backtest: list(iter_grmc_samples(backtest, time_unit_days))
    )
    return fit_reply_weights(itertools.chain.from_iterable(samples))


def _select_embedder(
    prepared: PreparedSite, settings: FitSettings, previous_model: Model | None
) -> QuestionEmbedder | None:
    """Return the embedder for the reranker, or None. Raise UserError if --encoder is unusable."""
    site, encoder_texts = prepared.recent, prepared.encoder_texts
    if settings.encoder == "none":
        return None
    if _should_train_reranker(site, settings) and encoder_texts is not None:
        previous_encoder = previous_model.encoder if previous_model else None
        return QuestionEmbedder.from_site(site, encoder_texts, settings.encoder, previous_encoder)
    if settings.encoder:
        raise UserError(
            "An encoder reads text for the second stage. This fit has no second stage, or has "
            "ready features in place of text. Leave out --encoder."
        )
    return None


def _choose_hyperparameters(prepared: PreparedSite, settings: FitSettings) -> Hyperparameters:
    """Return the objective's defaults with the overrides in `settings`, tuned if possible."""
    site = prepared.recent
    has_graph = prepared.trainer.laplacian is not None
    if settings.objective == "paper":
        params = Hyperparameters("paper", _PAPER_LAMBDA1, settings.lambda2, zero_weight=0.0)
    else:
        memory_days = prepared.statistics.median_age / 2 if site.is_dated else math.inf
        params = Hyperparameters(lambda2=settings.lambda2, memory_days=memory_days)
    if not has_graph or settings.lambda1 is not None:
        params = params._replace(lambda1=(settings.lambda1 or 0.0) * has_graph)
    if (
        settings.objective == "paper"
        or not settings.tune
        or len(site.find_answered_questions()) < MIN_TUNING_QUESTIONS
    ):
        return params
    is_tunable = {
        "memory_days": site.is_dated,
        "shrinkage": settings.lambda2 is None,
        "lambda1": settings.lambda1 is None and prepared.validation_graph is not None,
    }
    with track_stage("Choosing settings"):
        return tune_hyperparameters(
            prepared, params, [name for name, tunable in is_tunable.items() if tunable]
        )


def _should_train_reranker(site: Site, settings: FitSettings) -> bool:
    """Return whether `settings` and `site` allow a reranker. Raise if --rerank cannot be met."""
    if settings.objective == "paper" or settings.rerank is False:
        return False
    answered = site.find_answered_questions()
    is_possible = site.is_dated and len(answered) >= _MIN_RERANKER_QUESTIONS
    is_possible = (
        is_possible
        and len(site.slice_before(find_cutoff(answered, 0.5)).find_answered_questions()) > 0
    )
    if settings.rerank and not is_possible:
        raise UserError(
            f"The second stage needs created_at, and {_MIN_RERANKER_QUESTIONS} questions that were "
            "answered over a period of time. Leave out --rerank."
        )
    return is_possible


def _build_fit_facts(
    prepared: PreparedSite, params: Hyperparameters, grmc_fit: GrmcFit
) -> dict[str, Any]:
    """Return the manifest's facts, and log a warning if the fit is unconverged or has rank 0."""
    solution, statistics = grmc_fit.solution, prepared.statistics
    if not solution.converged:
        log.warning(
            "The fit did not converge: after %d iterations, at rank %d, its gap is %.2g. "
            "Raise --max-iterations, --max-rank or --lambda2.",
            solution.history[-1].iteration,
            solution.factors.width,
            solution.gap,
        )
    elif not solution.factors.width:
        log.warning("Every GRMC score is 0. Lower --lambda2, or check the answers' scores.")
    return {
        "objective": params.objective,
        "questions": prepared.question_count,
        "answers": statistics.answer_count
        - (params.objective == "routing") * statistics.self_answer_count,
        "users": len(grmc_fit.modelled_users),
        "words": len(prepared.vocabulary.words),
        "lambda1": params.lambda1,
        "lambda2": grmc_fit.lambda2,
        "memory_days": _to_finite_or_none(params.memory_days),
        "rank": solution.factors.width,
        "objective_value": solution.objective,
        "gap": _to_finite_or_none(solution.gap),
        "converged": solution.converged,
        "iterations": solution.history[-1].iteration,
        "passes": solution.history[-1].passes,
    }


def _to_finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
