"""QUINT's methods and their baselines, as functions that score every node for a query."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.scipy_sparse import from_scipy
from kithgraph.arrays.types import Float64Array
from kithgraph.evaluation.quint import supervised_walks
from kithgraph.evaluation.quint.dense_walk import EDGE_BUDGET, MIN_RESIDUAL, solve_dense_walk
from kithgraph.evaluation.quint.protocols import LabelledQuery, NodeScorer
from kithgraph.proximity.accumulator import SparseAccumulator
from kithgraph.proximity.candidates.search_inputs import SourceProfile
from kithgraph.proximity.engine import FittedMethod, QueryEngine, fit_method
from kithgraph.proximity.graph import (
    NO_EDIT,
    NO_RECENCY,
    Query,
    RankOneEdit,
    SparseVector,
    WalkGraph,
    create_replacement_edit,
)
from kithgraph.proximity.matrices import (
    Matrix,
    build_weight_matrix,
    normalize_rows,
    sum_neumann_series,
)
from kithgraph.proximity.scoring.baselines import Baseline, build_baselines
from kithgraph.proximity.scoring.holdout import Holdout
from kithgraph.proximity.scoring.push import ForwardPush
from kithgraph.proximity.scoring.walk_ranking import round_scores
from kithgraph.proximity.settings import Method, QuerySettings
from kithgraph.ranking.filters.masks import ItemMasks
from kithgraph.runtime.iteration import DriverBlocks

DEFAULT_DAMPING = 0.5
"""The damping factor (1 − restart probability) of the untuned random-walk baselines."""
_DAMPING_GRID = (0.1, 0.3, 0.5, 0.7, 0.85)
_KATZ_DECAY_GRID = (0.0005, 0.005, 0.05)
_KATZ_ORDER = 4
_PROSIN_NEIGHBOURS = 5
_MAX_DENSE_WALK_EDGES = 250_000
"""On a larger graph, a forward push of `EDGE_BUDGET` edges is faster than a dense walk."""


class TunedSettings(NamedTuple):
    """Hyperparameters chosen without access to the test users' hidden edges."""

    methods: dict[Method, FittedMethod]
    damping: float
    katz_decay: float
    edge_model: Float64Array | None
    """None where the graph is too large for supervised walks."""
    uses_times: bool = False
    """Whether `methods` were fitted with recency. The baselines use it wherever a graph has it."""


class ScorerFactory:
    """Tunes and builds the scorers of QUINT's methods and the baselines on one graph."""

    def __init__(self, graph: WalkGraph, holdout: Holdout | None = None) -> None:
        self.graph = graph
        self._accumulator = SparseAccumulator(graph.node_count)
        self._uses_times = holdout is not None and holdout.graph.has_recency
        self._fit_method = functools.cache(
            lambda method, seed, expects_likes: fit_method(
                graph, _build_query_settings(method, seed), expects_likes, holdout
            )
        )

    def tune(
        self,
        methods: Sequence[Method],
        cases: Sequence[LabelledQuery],
        seed: int,
        expects_likes: bool,
    ) -> TunedSettings:
        """Calibrate `methods` as `quint` would, and tune the baselines on validation `cases`."""

        def sum_average_precisions(scorer: NodeScorer) -> float:
            return sum(case.compute_metrics(self.graph, scorer(case.query))[0] for case in cases)

        def fit_methods() -> dict[Method, FittedMethod]:
            return {method: self._fit_method(method, seed, expects_likes) for method in methods}

        def tune_damping() -> float:
            return max(
                _DAMPING_GRID,
                key=lambda c: sum_average_precisions(functools.partial(self.score_rwr, c=c)),
            )

        def tune_katz_decay() -> float:
            return max(
                _KATZ_DECAY_GRID,
                key=lambda d: sum_average_precisions(functools.partial(self._score_katz, decay=d)),
            )

        def fit_edge_model() -> Float64Array | None:
            if not (cases and supervised_walks.is_small_enough(self.graph)):
                return None
            return supervised_walks.fit_edge_model(self.graph, cases, DEFAULT_DAMPING)

        # Only `tune_damping` uses the accumulator, so the steps can run at once.
        steps: list[Callable[[], Any]] = [
            fit_methods,
            fit_edge_model,
            tune_damping,
            tune_katz_decay,
        ]
        fitted_methods, edge_model, damping, katz_decay = DriverBlocks(steps).apply(
            lambda step: step()
        )
        return TunedSettings(fitted_methods, damping, katz_decay, edge_model, self._uses_times)

    def build_scorers(
        self, tuning: TunedSettings, ranks_followees: bool = False
    ) -> dict[str, NodeScorer]:
        """Return the scorers by name: QUINT's methods first, then the baselines."""
        scorers: dict[str, NodeScorer] = {
            method: self.build_quint_scorer(method, tuning) for method in tuning.methods
        }
        scorers |= {
            "rwr": self.score_rwr,
            "rwr-tuned": functools.partial(self.score_rwr, c=tuning.damping),
            "add-positives": lambda query: self._score_edited_walk(
                query, self._build_positive_edit(query), DEFAULT_DAMPING
            ),
            "prosin": self._score_prosin,
            "katz": functools.partial(self._score_katz, decay=tuning.katz_decay),
        }
        for name, baseline in build_baselines(self.graph, self.graph.node_count).items():
            scorers[name] = functools.partial(self._score_baseline, baseline=baseline)
        if ranks_followees:
            scorers["follower-cosine"] = self._score_follower_cosine
        if tuning.edge_model is not None:
            reweighted = supervised_walks.reweight_graph(self.graph, tuning.edge_model)
            scorers["supervised-walks"] = ScorerFactory(reweighted).score_rwr
        return scorers

    def build_quint_scorer(self, method: Method, tuning: TunedSettings) -> NodeScorer:
        """Return a scorer that learns an edit with `method`, and walks the edited graph."""
        fitted = tuning.methods[method]
        graph = self.graph if tuning.uses_times else self.graph._replace(recency=NO_RECENCY)
        learn = QueryEngine(graph, _build_query_settings(method), fitted, ItemMasks()).edit_learner
        c = 1 - fitted.calibration.restart_probability
        return lambda query: self._score_edited_walk(query, learn(query, 1.0), c)

    def score_rwr(self, query: Query, c: float = DEFAULT_DAMPING) -> Float64Array:
        """Return random-walk-with-restart scores with damping `c`, ignoring feedback."""
        return self._score_edited_walk(query, NO_EDIT, c)

    def _score_edited_walk(self, query: Query, edit: RankOneEdit, c: float) -> Float64Array:
        if self.graph.edge_count <= _MAX_DENSE_WALK_EDGES:
            dampings = np.full(self.graph.node_count, c)
            return round_scores(solve_dense_walk(self._transitions, dampings, query.source, edit))
        walk = ForwardPush.from_source(self.graph, self._accumulator, c, query.source, edit)
        walk.advance(EDGE_BUDGET, 100 * EDGE_BUDGET, MIN_RESIDUAL)
        scores = np.zeros(self.graph.node_count)
        scores[walk.nodes] = round_scores(walk.estimate_visits()[0])
        return scores

    def _build_positive_edit(self, query: Query) -> RankOneEdit:
        """Return the edit that adds an edge from the source of `query` to each positive."""
        column = self.graph.get_transition_column(query.source)
        weights = SparseVector.sum(
            column.scale(len(column.nodes)), SparseVector.from_nodes(query.positives)
        )
        return create_replacement_edit(self.graph, query.source, weights)

    def _score_prosin(self, query: Query) -> Float64Array:
        """Return ProSIN scores: add edges to the positives, and absorb mass near each negative."""
        retention = np.ones(self.graph.node_count)
        for negative in query.negatives.tolist():
            walk = ForwardPush(
                self.graph, self._accumulator, DEFAULT_DAMPING, SparseVector.from_nodes([negative])
            )
            walk.advance(EDGE_BUDGET // 100, EDGE_BUDGET, MIN_RESIDUAL)
            nearest = SparseVector(walk.nodes, walk.estimate_visits()[0]).select_top_k(
                _PROSIN_NEIGHBOURS
            )
            retention[nearest.nodes] *= 1 - nearest.values / nearest.values[0]
        edit = self._build_positive_edit(query)
        return round_scores(
            solve_dense_walk(self._transitions, DEFAULT_DAMPING * retention, query.source, edit)
        )

    def _score_baseline(self, query: Query, baseline: Baseline) -> Float64Array:
        """Return the scores of `baseline` from the source's edges, ignoring feedback."""
        followees = SparseVector.from_nodes(self.graph.get_followees(query.source))
        profile = SourceProfile(query.source, followees, self.graph.get_followers(query.source))
        nodes, values = baseline(profile)
        scores = np.zeros(self.graph.node_count)
        scores[nodes] = round_scores(values)
        return scores

    def _score_follower_cosine(self, query: Query) -> Float64Array:
        """Score the source's followees by summed cosine of follower sets to the positives."""
        followees, scores = self.graph.get_followees(query.source), np.zeros(self.graph.node_count)
        followee_followers, positive_followers = (
            build_weight_matrix(self.graph.transpose(), nodes).sign()
            for nodes in (followees, query.positives)
        )
        sizes = np.outer(followee_followers.sum(1), positive_followers.sum(1))
        shared = (followee_followers @ positive_followers.T).toarray()
        scores[followees] = (shared / np.sqrt(np.maximum(1, sizes))).sum(1)
        return round_scores(scores)

    def _score_katz(self, query: Query, decay: float) -> Float64Array:
        start = np.eye(1, self.graph.node_count, query.source).ravel()
        return round_scores(
            sum_neumann_series(self._transposed_adjacency, decay, _KATZ_ORDER, start)
        )

    @functools.cached_property
    def _transposed_adjacency(self) -> Matrix:
        return build_weight_matrix(self.graph).sign().T.tocsr()

    @functools.cached_property
    def _transitions(self) -> CsrMatrix:
        return from_scipy(normalize_rows(build_weight_matrix(self.graph)))


def _build_query_settings(method: Method, seed: int = 0) -> QuerySettings:
    options = {"seed": seed} if method == "margin" else {}
    return QuerySettings.from_options({"graph": None, "method": method, **options})
