"""Run one query: learn its edit, then rank by personalized PageRank on the edited graph."""

import copy
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from kithgraph.arrays.types import Int32Array
from kithgraph.errors import UserError
from kithgraph.proximity.accumulator import SparseAccumulator
from kithgraph.proximity.graph import (
    EMPTY_VECTOR,
    NO_EDIT,
    NO_NODES,
    Query,
    RankOneEdit,
    SparseVector,
    WalkGraph,
    create_replacement_edit,
)
from kithgraph.proximity.scoring.calibration import (
    UNCALIBRATED,
    Calibration,
    LinkPredictors,
    resolve_calibration,
    train_margin,
)
from kithgraph.proximity.scoring.holdout import Holdout, RandomHoldout
from kithgraph.proximity.scoring.link_prediction import LinkPredictor
from kithgraph.proximity.scoring.margin import MarginLearner
from kithgraph.proximity.scoring.push import ForwardPush
from kithgraph.proximity.scoring.user_sample import UserSample
from kithgraph.proximity.scoring.walk_ranking import RankingOptions, rank_by_walk, round_scores
from kithgraph.proximity.settings import (
    DEFAULT_WORK_LIMIT,
    MAX_LABELS,
    WORK_LIMIT_WITH_TOLERANCE,
    QuerySettings,
)
from kithgraph.ranking.filters.masks import ItemMasks

QueryStatus = Literal[
    "ok",
    "work_limit",
    "preferences_unmet",
    "new_source",
    "unknown_label",
    "conflicting_labels",
    "unreadable_label",
    "unknown_source",
    "conflicting_sources",
    "too_many_labels",
    "no_candidates",
]

MAX_BASIC_NODES = 2_500
MAX_GLOBAL_METHOD_EDGES = 20_000_000
_HARD_STRENGTHS = (1.0, 10.0, 1e2, 1e3, 1e4, 1e6)


class QueryAnswer(NamedTuple):
    """One query's result. The defaults are those of a query that could not be answered."""

    status: QueryStatus
    top: SparseVector = EMPTY_VECTOR
    error_bound: float = 1.0
    """The maximum difference between a score and that of the converged walk on the edited graph."""
    preferences_met: float | None = None
    """The fraction of (positive, negative) pairs in which the positive scores higher."""
    edges_read: int = 0
    depth: int | None = None
    edit: RankOneEdit = NO_EDIT


class FittedMethod(NamedTuple):
    """The graph-specific parameters of a method, fitted once before any query runs."""

    calibration: Calibration
    predictors: LinkPredictors | None = None
    """None for every method except `margin`."""


def fit_method(
    graph: WalkGraph,
    settings: QuerySettings,
    expects_likes: bool = True,
    holdout: Holdout | None = None,
) -> FittedMethod:
    """Fit `settings.method` to `graph`, choosing the walk parameters that `settings` omits.

    `margin` trains on `holdout`: by default, random edges of users sampled by node index. Raises
    `UserError` if `graph` exceeds the method's size limit.
    """
    if settings.method == "margin":
        holdout = holdout or RandomHoldout(graph, UserSample.from_indices(graph))
        walk_trials, predictors = train_margin(holdout, settings.seed, expects_likes)
        return FittedMethod(resolve_calibration(walk_trials, settings), predictors)
    if size_error := get_size_error(graph, settings.method):
        raise UserError(
            f"{size_error}\nUse --method localized or margin, which have no size limit."
        )
    restart_probability = settings.restart_probability or UNCALIBRATED.restart_probability
    return FittedMethod(Calibration(restart_probability, lookalike_share=0.0))


def get_size_error(graph: WalkGraph, method: str) -> str | None:
    """Return an error message if `graph` exceeds the size limit of `method`, or else None."""
    if method == "basic" and graph.node_count > MAX_BASIC_NODES:
        return (
            f"basic takes up to {MAX_BASIC_NODES:,} nodes, and the graph has {graph.node_count:,}."
        )
    if method in ("rank-one", "taylor") and graph.edge_count > MAX_GLOBAL_METHOD_EDGES:
        limit_text = f"{method} takes up to {MAX_GLOBAL_METHOD_EDGES:,} edges"
        return f"{limit_text}, and the graph has {graph.edge_count:,}."
    return None


class QueryEngine:
    """Runs queries sequentially on one graph. No query affects the next one's result."""

    def __init__(
        self, graph: WalkGraph, settings: QuerySettings, method: FittedMethod, masks: ItemMasks
    ) -> None:
        self.graph, self.settings, self.method, self.masks = graph, settings, method, masks
        self.accumulator = SparseAccumulator(graph.node_count)
        self._c = 1 - method.calibration.restart_probability
        self._eligible_count = masks.count_eligible(graph.target_range)
        self._work_limit = settings.work_limit or (
            WORK_LIMIT_WITH_TOLERANCE if settings.tolerance else DEFAULT_WORK_LIMIT
        )

    def clone(self) -> "QueryEngine":
        """Return an engine with its own scratch memory, which another thread can use."""
        return QueryEngine(self.graph, self.settings, self.method, self.masks)

    def widen_search(self, link_count: int) -> "QueryEngine":
        """Return an engine that predicts at least `link_count` links, with this one's memory."""
        if self.method.predictors is None or self.method.calibration.depth != 1:
            return self
        predictors = []
        for budget, model in self.method.predictors:
            wider_budget = budget._replace(
                candidate_count=max(budget.candidate_count, link_count + len(budget.popular_nodes)),
                min_candidate_count=max(budget.min_candidate_count, link_count),
            )
            predictors.append(LinkPredictor(wider_budget, model))
        engine = copy.copy(self)
        engine.method = self.method._replace(predictors=LinkPredictors(*predictors))
        vars(engine).pop("edit_learner", None)
        return engine

    def run_query(
        self,
        source: int,
        positives: Int32Array,
        negatives: Int32Array,
        excluded: Int32Array = NO_NODES,
        candidates: Int32Array | None = None,
        top_k: int | None = None,
        reserve_count: int = 0,
    ) -> QueryAnswer:
        """Validate one query's labels, learn its edit, and return its ranking and status.

        Labels may repeat, and an unknown node is negative. `candidates` are ranked in addition to
        the global candidates, and `excluded` nodes are never ranked. `top_k` replaces the setting.
        Up to `reserve_count` more nodes are ranked, if the walk reaches them anyway.
        """
        liked, disliked = set(positives.tolist()), set(negatives.tolist())
        labelled = liked | disliked
        if len(labelled) > MAX_LABELS:
            return QueryAnswer("too_many_labels")
        unknown = {node for node in labelled if node < 0}
        conflicting = (liked & disliked | disliked & {source}) - unknown
        ignored = unknown | conflicting | {source}
        query = Query(
            source, _to_sorted_array(liked - ignored), _to_sorted_array(disliked - ignored)
        )
        if source < 0 and (len(query.positives) == 0 or self.settings.method == "rwr"):
            return QueryAnswer("unknown_source")
        labels = _to_sorted_array(labelled - unknown - {source})
        if candidates is not None and len(candidates) + len(self.masks.candidates) == 0:
            return QueryAnswer("no_candidates")
        options = self._build_ranking_options(
            source, labels, excluded, candidates, top_k or self.settings.top_k
        )
        answer = self._solve_query(query, options._replace(reserve_count=reserve_count))
        if source < 0:
            return answer._replace(status="new_source")
        if conflicting or unknown:
            return answer._replace(status="conflicting_labels" if conflicting else "unknown_label")
        return answer

    @functools.cached_property
    def edit_learner(self) -> Callable[[Query, float], RankOneEdit]:
        """The function from (query, strength) to an edit. The soft formulation has strength 1."""
        calibration, predictors = self.method
        if predictors:
            return MarginLearner(self.graph, self.accumulator, calibration, predictors)
        if self.settings.method == "rwr":
            return lambda query, strength: NO_EDIT
        from kithgraph.proximity.scoring.wmw.learner import WmwLearner  # SciPy is slow to import.

        wmw_learner = WmwLearner(self.graph, self.accumulator, self.settings, self._c)
        return lambda query, strength: (
            wmw_learner(query, strength)
            if query.source >= 0
            else create_replacement_edit(
                self.graph, query.source, SparseVector.from_nodes(query.positives)
            )
        )

    def _solve_query(self, query: Query, options: RankingOptions) -> QueryAnswer:
        """Rank a valid `query`. With `hard`, raise the strength until all preferences are met."""
        if not self.settings.hard:
            return self._rank_with_strength(query, options, 1.0)
        attempts = []
        for strength in _HARD_STRENGTHS:
            attempts.append(self._rank_with_strength(query, options, strength))
            if attempts[-1].preferences_met == 1:
                return attempts[-1]
        best_attempt = max(attempts, key=lambda attempt: attempt.preferences_met or 0)
        return best_attempt._replace(status="preferences_unmet")

    def _rank_with_strength(
        self, query: Query, options: RankingOptions, strength: float
    ) -> QueryAnswer:
        """Learn the edit for `query` at `strength`, and rank by a walk on the edited graph."""
        edit = self.edit_learner(query, strength)
        walk = ForwardPush.from_source(self.graph, self.accumulator, self._c, query.source, edit)
        top, has_converged, error_bound, depth = rank_by_walk(walk, options)
        status: QueryStatus = "ok" if has_converged else "work_limit"
        satisfied_fraction = _compute_preferences_met(walk, query)
        return QueryAnswer(
            status, top, error_bound, satisfied_fraction, walk.edges_read, depth, edit
        )

    def _build_ranking_options(
        self,
        source: int,
        labels: Int32Array,
        excluded: Int32Array,
        candidates: Int32Array | None,
        top_k: int,
    ) -> RankingOptions:
        """Return the node filters and walk limits for one query from `source`."""
        settings, masks = self.settings, self.masks
        known_nodes = np.append(
            self.graph.get_unwalked_targets(source),
            _to_sorted_array({source} if source >= 0 else set()),
        )
        if not settings.keep_neighbours:
            known_nodes = np.append(known_nodes, self.graph.get_followees(source))
        unranked_nodes = np.concatenate([known_nodes, labels, excluded])
        # Cap top_k at the number of rankable nodes, or the walk would keep searching for more.
        target_range = self.graph.target_range
        available_count = 0
        if candidates is None or len(masks.candidates):
            is_eligible = masks.flag_eligible(np.unique(unranked_nodes), target_range)
            available_count = self._eligible_count - is_eligible.sum()
        if candidates is not None:
            candidates = np.setdiff1d(candidates[~masks.flag_excluded(candidates)], unranked_nodes)
            is_global_candidate = masks.flag_eligible(candidates, target_range) & bool(
                len(masks.candidates)
            )
            available_count += (~is_global_candidate).sum()
        return RankingOptions(
            top_k=int(min(top_k, available_count)),
            unranked_nodes=unranked_nodes,
            candidates=candidates,
            masks=masks,
            known_nodes=known_nodes,
            has_labels=len(labels) > 0,
            depth=self.method.calibration.depth,
            tolerance=settings.tolerance,
            work_limit=self._work_limit,
        )


def _to_sorted_array(nodes: set[int]) -> Int32Array:
    return np.array(sorted(nodes), np.int32)


def _compute_preferences_met(walk: ForwardPush, query: Query) -> float:
    """Return the fraction of the (positive, negative) pairs of `query` that `walk` orders right."""
    if len(query.positives) == 0 or len(query.negatives) == 0:
        return 1.0
    positive_visits, negative_visits = (
        round_scores(walk.get_node_visits(nodes)) for nodes in query[1:]
    )
    return float(np.mean(positive_visits[:, None] > negative_visits))
