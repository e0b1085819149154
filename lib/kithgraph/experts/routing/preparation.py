"""Load a model and the inputs of `route`, and build the `BatchRouter` that serves them."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.bitmap import pack_bitmap
from kithgraph.errors import UserError
from kithgraph.experts.features.activity import SiteActivity
from kithgraph.experts.features.embedding_features import UNPROJECTED_EMBEDDINGS, EmbeddingIndex
from kithgraph.experts.filters.constraint_inputs import (
    check_constraint_ids,
    check_constraint_times,
    read_constraints,
)
from kithgraph.experts.filters.eligibility import LaterAnswers
from kithgraph.experts.model import Model
from kithgraph.experts.model_tables import load_model
from kithgraph.experts.routing.batch_router import BatchRouter, DeliveryRules
from kithgraph.experts.routing.explanations import Explainer
from kithgraph.experts.routing.exploration import Explorer
from kithgraph.experts.routing.outlying_times import remove_outlying_times
from kithgraph.experts.routing.topic_matches import TopicMatcher
from kithgraph.experts.routing.users import RoutedUsers, count_routes_per_user, prepare_users
from kithgraph.experts.scoring.reply_model import ReplyModel
from kithgraph.experts.settings import RouteSettings
from kithgraph.experts.sites.questions import get_created_days, read_questions
from kithgraph.runtime.progress import track_stage
from kithgraph.runtime.table import Table
from kithgraph.tables.id_domains import IdDomain

log = logging.getLogger(__name__)

_DEFAULT_TOP_K = 10


class PreparedRouting(NamedTuple):
    """A router, and the validated inputs that it was built from."""

    router: BatchRouter
    users: RoutedUsers
    questions: Table
    tables: dict[str, Table]
    """The constraint tables, by input name."""


def prepare_routing(settings: RouteSettings) -> PreparedRouting:
    """Read and validate the inputs of `settings`, and index the model's history."""
    with track_stage("Loading the model"):
        model = load_model(settings.model)
        if not settings.rerank:
            model = replace(model, quality=None, reranker=None)
    _check_options(model, settings)
    user_domain = IdDomain.from_array("the model", model.user_ids)
    questions = read_questions(
        settings.get_input("questions"), model.vocabulary.is_text, user_domain
    )
    questions = questions.ensure_repeatable()
    tables = read_constraints(settings, questions, user_domain)
    questions, tables = remove_outlying_times(model, questions, tables)
    check_constraint_times(settings, questions, tables)
    if settings.backtest:
        _warn_of_leakage(model, questions)
    with track_stage("Indexing the history"):
        users = prepare_users(model, tables, settings.backtest)
        check_constraint_ids(settings, questions, tables, model.user_ids, users.model.user_ids)
        router = _build_batch_router(users, tables.get("sent"), settings)
    return PreparedRouting(router, users, questions, tables)


def _check_options(model: Model, settings: RouteSettings) -> None:
    """Raise UserError if `settings` has an option that `model` does not support."""
    if (settings.min_probability or settings.assign == "answers") and not model.reply_weights:
        option = "--min-probability" if settings.min_probability else "--assign answers"
        raise UserError(
            f"{option} needs probabilities, and this model has none: it is from an older release, "
            "or has the paper's objective. Fit it again with the routing objective."
        )
    if settings.active_within and model.end_time is None and settings.answers is None:
        raise UserError(
            "--active-within needs the time of each user's last answer, which this model lacks. "
            "Pass dated answers as --answers, or fit it again with created_at."
        )
    if settings.backtest and model.end_time is None:
        raise UserError(
            "--backtest needs the time of the model's last answer, which this model lacks. "
            "Fit it again with created_at."
        )
    if settings.explore and np.isneginf(model.last_answer_times).all():
        raise UserError(
            "--explore needs to know who has never answered, which this model of an older release "
            "does not record. Fit it again."
        )


def _warn_of_leakage(model: Model, questions: Table) -> None:
    """Log a warning if any of `questions` precedes the last answer that `model` was fitted on."""
    end_time = model.end_time
    assert end_time is not None
    if early_count := questions.filter(lambda batch: get_created_days(batch) < end_time).count():
        log.warning(
            "--backtest: %s questions were asked before the model's last answer, so the model has "
            "seen their future. Fit it on the questions and answers from before the first of them.",
            f"{early_count:,}",
        )


def _build_batch_router(
    users: RoutedUsers, sent: Table | None, settings: RouteSettings
) -> BatchRouter:
    """Build the model's indexes, with the new answers, and resolve the options' defaults."""
    model, has_candidates = users.model, settings.candidates is not None
    router = model.build_router()
    reply_models = {}
    if router.history or model.reply_weights:
        activity = (
            router.history.activity
            if router.history
            else SiteActivity.from_site(model.site, model.time_unit_days)
        )
        if len(users.new_answers[0]):
            activity = activity.with_answers(*users.new_answers)
        if router.history:
            router = router._replace(history=router.history._replace(activity=activity))
        for stage_name, weights in model.reply_weights.items():
            reply_models[stage_name] = ReplyModel(weights, router.grmc, activity)
    active_days = settings.active_within or None
    if settings.active_within is None and model.end_time is not None and not has_candidates:
        active_days = model.parameters.active_within_days
    rules = DeliveryRules(
        settings.top_k or (None if has_candidates else _DEFAULT_TOP_K),
        has_candidates and settings.willing,
        settings.min_probability or 0.0,
        active_days,
        settings.max_load,
        settings.assign == "answers",
        settings.words,
        settings.because,
    )
    explainer = Explainer.from_model(model, router.grmc)
    topic_matcher = TopicMatcher(explainer.answered.is_content_word) if explainer.answered else None
    if topic_matcher and model.encoder and router.history:
        # The learned metric would map an off-topic question onto the site's topics.
        index = EmbeddingIndex.from_site(model.site, model.time_unit_days, UNPROJECTED_EMBEDDINGS)
        topic_matcher = topic_matcher.with_embeddings(index)
    later_answers = None
    if settings.backtest:
        later_answers = LaterAnswers.from_answers(*users.new_answers, len(users.ids))
    return BatchRouter(
        model.vocabulary,
        router,
        model.encoder,
        reply_models,
        explainer,
        topic_matcher,
        _build_explorer(users, sent, settings.explore) if settings.explore else None,
        users.ids,
        pack_bitmap(users.excluded),
        users.last_answer_times,
        later_answers,
        rules,
    )


def _build_explorer(users: RoutedUsers, sent: Table | None, fraction: float) -> Explorer | None:
    """Return an explorer of the cold-start users, or warn and return None if there are none."""
    modelled_users = users.model.modelled_users
    cold_users = modelled_users[
        np.isneginf(users.last_answer_times[modelled_users]) & ~users.excluded[modelled_users]
    ]
    explorer = Explorer.from_factors(
        users.model.factors, cold_users, count_routes_per_user(users.model, sent), fraction
    )
    if len(explorer.cold_index.users_by_norm):
        return explorer
    log.warning(
        "--explore has no effect: the model has no users who have never answered and whom its "
        "graph reaches. Fit it with a --similarity that includes such users."
    )
    return None
