"""Fit `margin` to a graph: train its link predictors, and choose the walk's depth, c and μ.

The walk's settings are those that best find the held-out edges of a fixed number of users. Every
walk has a fixed budget, so the cost does not grow with the graph.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.sorted_search import is_in_sorted
from kithgraph.arrays.types import Float64Array, Int32Array
from kithgraph.proximity.accumulator import SparseAccumulator
from kithgraph.proximity.candidates.search_inputs import MIN_CANDIDATES
from kithgraph.proximity.graph import SparseVector, WalkGraph, create_removal_edit
from kithgraph.proximity.scoring.holdout import HeldOutEdges, Holdout
from kithgraph.proximity.scoring.link_prediction import (
    MIN_USERS,
    LinkPredictor,
    train_predictor,
)
from kithgraph.proximity.scoring.push import ForwardPush
from kithgraph.proximity.settings import QuerySettings
from kithgraph.ranking.metrics import compute_average_precision
from kithgraph.ranking.significance import is_significant_gain

_RESTART_PROBABILITIES = (0.85, 0.4)
_LOOKALIKE_SHARES = (0.0, 0.03, 0.1, 0.2, 0.35, 0.55, 0.8)
_USER_COUNT = 150
_DEGREE_RANGE = (6, 60)
_WALK_EDGE_BUDGET = 5_000
_RANKING_CUTOFF = 200
_MIN_GAIN, _MIN_RELATIVE_GAIN = 0.005, 0.03
_MIN_STANDARD_ERRORS = 3
"""An unlimited walk costs tens of times as much as one step, so its gain must be significant."""


class Calibration(NamedTuple):
    """The walk's settings, as the manifest records them."""

    restart_probability: float
    lookalike_share: float
    calibration_users: int = 0
    """The number of users whose held-out edges selected the settings; 0 if none were tuned."""
    depth: int | None = None
    """1 if the walk stops after its first step, and None if it has no limit."""


class WalkTrial(NamedTuple):
    """The quality on held-out edges of the unlimited walk at one point of the grid."""

    restart_probability: float
    lookalike_share: float
    average_precision: float
    beats_one_step: bool


class WalkTrials(NamedTuple):
    """The results of the grid search. There are none if the graph has too few users."""

    trials: Sequence[WalkTrial] = ()
    user_count: int = 0


class LinkPredictors(NamedTuple):
    """`margin`'s predictor for each kind of query."""

    without_likes: LinkPredictor
    with_likes: LinkPredictor


UNCALIBRATED = Calibration(restart_probability=0.5, lookalike_share=0.2)
_ONE_STEP = Calibration(restart_probability=0.99, lookalike_share=0.5, depth=1)
"""With so high a restart probability, further steps would hardly change a ranking."""


def train_margin(
    holdout: Holdout, seed: int, expects_likes: bool
) -> tuple[WalkTrials, LinkPredictors]:
    """Train the link predictors, and measure the walk at each point of the grid.

    The predictor for queries with likes is trained only if `expects_likes`.
    """
    without_likes_rng, with_likes_rng, walk_rng = np.random.default_rng(seed).spawn(3)
    without_likes = train_predictor(holdout, False, without_likes_rng)
    with_likes = train_predictor(holdout, True, with_likes_rng) if expects_likes else without_likes
    walk_trials = _run_walk_trials(holdout, without_likes, walk_rng)
    return walk_trials, LinkPredictors(without_likes, with_likes)


def resolve_calibration(walk_trials: WalkTrials, settings: QuerySettings) -> Calibration:
    """Return the walk parameters of `settings`, with those that it omits from `walk_trials`."""
    calibration = select_calibration(
        walk_trials, settings.restart_probability, settings.lookalike_share
    )
    if settings.tolerance or settings.work_limit or settings.top_k > MIN_CANDIDATES:
        return calibration._replace(depth=None)
    return calibration


def select_calibration(
    walk_trials: WalkTrials, restart: float | None = None, mu: float | None = None
) -> Calibration:
    """Return the best walk that has the restart probability `restart` and μ = `mu`, if given.

    A given value is judged by the trials at the nearest point of the grid.
    """
    trials, user_count = walk_trials
    if not trials or (restart is not None and mu is not None):
        mu = UNCALIBRATED.lookalike_share if mu is None else mu
        return Calibration(restart or UNCALIBRATED.restart_probability, mu)

    def get_sort_key(trial: WalkTrial) -> tuple[float, ...]:
        return (
            0 if restart is None else abs(trial.restart_probability - restart),
            0 if mu is None else abs(trial.lookalike_share - mu),
            -trial.average_precision,
            -trial.restart_probability,
            trial.lookalike_share,
        )

    best = min(trials, key=get_sort_key)
    if restart or mu == 0 or best.beats_one_step:
        mu = best.lookalike_share if mu is None else mu
        return Calibration(restart or best.restart_probability, mu, user_count)
    mu = mu or _ONE_STEP.lookalike_share
    return _ONE_STEP._replace(lookalike_share=mu, calibration_users=user_count)


def _run_walk_trials(
    holdout: Holdout, predictor: LinkPredictor, rng: np.random.Generator
) -> WalkTrials:
    """Measure each restart probability and μ by average precision on held-out edges."""
    graph = holdout.graph
    splits = holdout.draw_splits(_USER_COUNT, _DEGREE_RANGE, False, rng)
    users = {held_out.profile.source: held_out for held_out, _ in splits}
    if len(users) < MIN_USERS:
        return WalkTrials()

    accumulator = SparseAccumulator(graph.node_count)
    one_step_scores = []
    walk_scores = []
    for held_out in users.values():
        predicted = predictor.predict(graph, accumulator, held_out.profile)
        one_step_scores.append(_compute_average_precisions(*predicted, held_out.hidden_followees))
        walk_scores.append(
            [
                _evaluate_walks(graph, accumulator, held_out, predicted, 1 - r, _LOOKALIKE_SHARES)
                for r in _RESTART_PROBABILITIES
            ]
        )
    min_gain = max(_MIN_GAIN, _MIN_RELATIVE_GAIN * np.mean(one_step_scores))
    grid = itertools.product(_RESTART_PROBABILITIES, _LOOKALIKE_SHARES)
    trials = []
    for (restart, mu), scores in zip(
        grid, np.reshape(walk_scores, (len(users), -1)).T, strict=True
    ):
        gains = scores - one_step_scores
        is_better = gains.mean() > min_gain and is_significant_gain(gains, _MIN_STANDARD_ERRORS)
        trials.append(WalkTrial(restart, mu, float(scores.mean()), bool(is_better)))
    return WalkTrials(trials, len(users))


def _evaluate_walks(
    graph: WalkGraph,
    accumulator: SparseAccumulator,
    held_out: HeldOutEdges,
    predicted: SparseVector,
    c: float,
    mu_grid: Sequence[float],
) -> Float64Array:
    """Return the average precision on `held_out` of an unlimited walk, for each μ in `mu_grid`.

    Visits are linear in the user's edges, so two walks suffice: one from the followees, and one
    from `predicted`.
    """
    user, followees, *_ = held_out.profile
    edit = create_removal_edit(graph, user)
    unranked_nodes = np.append(followees.nodes, np.int32(user))
    unranked_nodes = np.append(unranked_nodes, graph.get_unwalked_targets(user))
    followee_walk, predicted_walk = (
        _find_top_visited(ForwardPush(graph, accumulator, c, seeds, edit), unranked_nodes)
        for seeds in (followees.normalize(), predicted)
    )
    nodes, followee_visits = SparseVector.sum(followee_walk, predicted_walk.scale(0))
    mu = np.array(mu_grid)[:, None]
    scores = (1 - mu) * followee_visits + mu * SparseVector.sum(
        followee_walk.scale(0), predicted_walk
    ).values
    return _compute_average_precisions(nodes, scores, held_out.hidden_followees)


def _find_top_visited(walk: ForwardPush, unranked_nodes: Int32Array) -> SparseVector:
    """Advance `walk`, and return its `_RANKING_CUTOFF` most visited nodes but `unranked_nodes`."""
    walk.advance(_WALK_EDGE_BUDGET, 4 * _WALK_EDGE_BUDGET, 1e-7)
    unranked_slots = walk.accumulator.assign_slots(unranked_nodes)
    visits, _ = walk.estimate_visits()
    visits[unranked_slots] = 0.0
    return SparseVector(walk.nodes, visits).select_top_k(_RANKING_CUTOFF)


def _compute_average_precisions(
    nodes: Int32Array, scores: Float64Array, relevant_nodes: Int32Array
) -> Float64Array:
    """Return the average precision of ranking `nodes` by each row of `scores`."""
    hits = is_in_sorted(nodes, relevant_nodes)[np.argsort(-scores, kind="stable")][
        ..., :_RANKING_CUTOFF
    ]
    return compute_average_precision(hits, len(relevant_nodes))
