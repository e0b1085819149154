"""The rolling protocol: the routing protocol's test questions, with refits and fresh answers.

Every method is refitted at the same cutoffs, and knows who has answered before each question.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import FloatArray
from kithgraph.evaluation.experts import baselines
from kithgraph.evaluation.experts.experiment import (
    DEFAULT_METHOD,
    PROFILE_METHOD,
    BacktestModel,
    Experiment,
    build_routing_scorer,
)
from kithgraph.evaluation.experts.protocols import ROLLING, QuestionMetrics, TrainTestSplit
from kithgraph.experts.model import Model
from kithgraph.ranking.metrics import TARGET_METRICS
from kithgraph.ranking.splits import select_spaced_events

RefitFunction = Callable[[TrainTestSplit, Model], BacktestModel]
"""Fits a model before a split's cutoff, given the previous model as the warm start."""


class RollingPeriod(NamedTuple):
    """The test questions between two refits, and the model that serves them."""

    split: TrainTestSplit
    backtest: BacktestModel

    def evaluate_methods(self, decays: tuple[float, float]) -> dict[str, QuestionMetrics]:
        """Return each method's metrics. `decays` are the two decay times of profile × activity."""
        site, training_site = self.backtest.site, self.backtest.training_site
        scorers = {
            DEFAULT_METHOD: build_routing_scorer(self.backtest.build_fresh_router()),
            PROFILE_METHOD: baselines.build_fresh_profile_activity_scorer(
                site, training_site, *decays
            ),
            "answer count": lambda holdout: baselines.compute_fresh_activity(site, holdout, np.inf),
        }
        return {method: self.split.evaluate(site, scorer) for method, scorer in scorers.items()}


def run_rolling_experiment(
    frozen: Experiment, refit_count: int, refit: RefitFunction
) -> Experiment:
    """Evaluate the test questions of `frozen` again, with `refit_count` evenly spaced refits."""
    split = frozen.split._replace(protocol=ROLLING)
    cutoffs = select_spaced_events(split.questions, refit_count + 1)[1:]
    first_questions, *later_questions = np.split(
        split.questions, np.searchsorted(split.questions, cutoffs)
    )
    period = RollingPeriod(split._replace(questions=first_questions), frozen.routing)
    decay = frozen.decay_days
    decays = decay, baselines.tune_fresh_decay(frozen.routing.training_site, decay)
    results = [period.evaluate_methods(decays)]
    for questions in later_questions:
        later_split = TrainTestSplit(ROLLING, int(questions[0]), questions)
        period = RollingPeriod(later_split, refit(later_split, period.backtest.trained.model))
        results.append(period.evaluate_methods(decays))

    def concatenate_periods(method: str, metric: str) -> FloatArray:
        return np.concatenate([result[method][metric] for result in results])

    method_metrics = {
        method: {metric: concatenate_periods(method, metric) for metric in TARGET_METRICS}
        for method in results[0]
    }
    return Experiment(split, frozen.routing, frozen.paper, frozen.decay_days, method_metrics)
