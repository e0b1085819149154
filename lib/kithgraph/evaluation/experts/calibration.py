"""Calibration by rank: the predicted and the observed reply rate of the test period's routes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kithgraph.evaluation.experts.experiment import (
    DEFAULT_METHOD,
    FRESH_ACTIVITY_METHOD,
    Experiment,
)
from kithgraph.evaluation.output import Metric
from kithgraph.experts.features.activity import SiteActivity
from kithgraph.experts.fitting.holdout import Holdout
from kithgraph.experts.model import GRMC, SECOND_STAGE
from kithgraph.experts.scoring.reply_model import ReplyModel
from kithgraph.ranking.significance import estimate_mean

RANK_PROTOCOL_PREFIX = "routing/rank "
PREDICTED_RATE, OBSERVED_RATE = "predicted reply rate", "reply rate"
_RANK_COUNT = 5


def iter_calibration_metrics(experiment: Experiment) -> Iterator[Metric]:
    """Yield the reply rates at each rank, with frozen and with fresh activity."""
    backtest = experiment.routing
    site, model = backtest.site, backtest.trained.model
    holdout = Holdout.from_questions(
        site, site.select_non_self_answers(), experiment.split.sample_later_questions(site)
    )
    activity = SiteActivity.from_site(model.site, model.time_unit_days)
    variants = {DEFAULT_METHOD: (model.build_router(), activity)}
    if site.is_dated:
        fresh_activity = activity.with_answers(site.answers.user, site.answers.time)
        variants[FRESH_ACTIVITY_METHOD] = backtest.build_fresh_router(), fresh_activity
    for method, (router, activity) in variants.items():
        weights = model.reply_weights[SECOND_STAGE if router.routing_mlp else GRMC]
        routes = router.select_top_users(holdout.batch, _RANK_COUNT)
        reply_model = ReplyModel(weights, router.grmc, activity)
        predicted = reply_model.predict_probabilities(holdout.batch, routes)
        replied = (holdout.compute_gains(routes) > 0).astype(float)
        rates = {
            PREDICTED_RATE: predicted,
            OBSERVED_RATE: replied,
            "calibration error": predicted - replied,
        }
        for rank in np.unique(routes.entry_ranks):
            for name, values in rates.items():
                estimate = estimate_mean(values[routes.entry_ranks == rank])
                yield Metric(f"{RANK_PROTOCOL_PREFIX}{rank + 1}", method, name, *estimate)
