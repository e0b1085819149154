"""The link predictor: the edges that a source is likely to add, learned from the graph itself.

It trains on the held-out edges of a fixed number of users, so its cost is bounded.
"""

import itertools
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.sorted_search import is_in_sorted
from kithgraph.arrays.top_k import find_top_k
from kithgraph.arrays.types import Float32Array, Int32Array
from kithgraph.proximity.accumulator import SparseAccumulator
from kithgraph.proximity.candidates.search_inputs import (
    SearchBudget,
    SourceProfile,
    compute_max_slots,
    count_scores,
)
from kithgraph.proximity.features.link_features import (
    IN_DEGREE,
    OUT_DEGREE,
    compute_candidate_features,
    count_features,
)
from kithgraph.proximity.graph import NO_NODES, SparseVector, WalkGraph
from kithgraph.proximity.scoring import link_model
from kithgraph.proximity.scoring.holdout import HeldOutEdges, Holdout
from kithgraph.proximity.scoring.user_sample import UserSample, draw_users
from kithgraph.ranking.mlp import Mlp, predict_probabilities
from kithgraph.ranking.signed_training import TrainingExample
from kithgraph.runtime.iteration import DriverBlocks

QUICK_BUDGET = SearchBudget(
    is_thorough=False, edges_per_pass=1_000, similar_user_count=25, candidate_count=128
)
"""The budget for queries without likes, of which there may be one for every user."""
WIDE_BUDGET = SearchBudget(
    is_thorough=False, edges_per_pass=4_000, similar_user_count=50, candidate_count=200
)
"""Replaces `QUICK_BUDGET` in a dated or bipartite graph, whose targets are more dispersed."""
THOROUGH_BUDGET = SearchBudget(
    is_thorough=True, edges_per_pass=15_000, similar_user_count=100, candidate_count=1_000
)

MIN_USERS = 20
_QUICK_EXAMPLES = 1_000
_WIDE_EXAMPLES = 4_000
_THOROUGH_EXAMPLES = 2_000
_DEGREES_WITHOUT_LIKES = (3, 200)
_DEGREES_WITH_LIKES = (8, 100)
_TRAINING_CANDIDATES = 400
_EXAMPLES_PER_CHUNK = 250
_PERIOD_DECAY = 0.7
"""The weight of a period's examples, relative to those of the next period."""
_MAX_POPULAR_NODES = 30
_MIN_POPULARITY_RATIO = 10
_POPULAR_SAMPLE_SIZE = 1_000


class LinkPredictor(NamedTuple):
    """A candidate search budget, and the model that scores the candidates."""

    budget: SearchBudget
    model: Mlp

    def predict(
        self, graph: WalkGraph, accumulator: SparseAccumulator, profile: SourceProfile
    ) -> SparseVector:
        """Return the likely next followees for `profile`, with probabilities that sum to 1."""
        nodes, features = _reserve_and_compute_features(graph, accumulator, profile, self.budget)
        return SparseVector(nodes, predict_probabilities(self.model, features))


def select_search_budget(graph: WalkGraph, user_pool: UserSample, with_likes: bool) -> SearchBudget:
    """Return the search budget for queries of `graph` with likes, or for those without."""
    if with_likes:
        return THOROUGH_BUDGET
    budget = WIDE_BUDGET if _needs_wide_search(graph) else QUICK_BUDGET
    if graph.has_recency:  # Its trending nodes serve as the popular ones.
        return budget
    return budget._replace(popular_nodes=_find_popular_nodes(graph, user_pool))


def _needs_wide_search(graph: WalkGraph) -> bool:
    return graph.has_recency or graph.first_target > 0


def train_predictor(holdout: Holdout, with_likes: bool, rng: np.random.Generator) -> LinkPredictor:
    """Train a link predictor on the edges that `holdout` hides, for queries with or without likes.

    If fewer than `MIN_USERS` users give an example, the predictor has the untrained model.
    """
    graph = holdout.graph
    budget = select_search_budget(graph, holdout.pool, with_likes)
    example_count = _WIDE_EXAMPLES if _needs_wide_search(graph) else _QUICK_EXAMPLES
    degree_range = _DEGREES_WITHOUT_LIKES
    if with_likes:
        example_count = _THOROUGH_EXAMPLES
        degree_range = _DEGREES_WITH_LIKES
    training_budget = budget._replace(
        candidate_count=min(budget.candidate_count, _TRAINING_CANDIDATES)
    )
    examples = []
    sort_keys = []
    users = set()
    for period_index, period in enumerate(holdout.list_periods()):
        splits = list(period.draw_splits(example_count, degree_range, with_likes, rng))
        period_examples = _build_examples(period.graph, [s for s, _ in splits], training_budget)
        for (held_out, user_rng), example in zip(splits, period_examples, strict=True):
            user_keys = user_rng.random(link_model.EPOCHS)
            if example.is_relevant.any():
                examples.append(example._replace(weight=_PERIOD_DECAY**period_index))
                sort_keys.append(user_keys)
                users.add(held_out.profile.source)
        if len(examples) >= example_count // 2:
            break
    model = link_model.create_initial_model(
        count_features(graph, budget), count_scores(graph, budget)
    )
    if len(users) >= MIN_USERS:
        model = link_model.train_model(examples, model, np.array(sort_keys), rng)
    return LinkPredictor(budget, model)


def _find_popular_nodes(graph: WalkGraph, user_pool: UserSample) -> Int32Array:
    """Return the followees of sampled users with the highest in-degrees, if far above the mean."""
    eligible_users = user_pool.select_by_degree(graph, _DEGREES_WITHOUT_LIKES)
    users = draw_users(eligible_users, _POPULAR_SAMPLE_SIZE, np.random.default_rng(0)).users
    followees = np.unique(np.concatenate([NO_NODES, *map(graph.get_followees, users.tolist())]))
    in_degrees = graph.transpose().get_out_degrees(followees)
    top_indices = find_top_k(in_degrees, _MAX_POPULAR_NODES)
    min_in_degree = _MIN_POPULARITY_RATIO * graph.edge_count / graph.node_count
    return followees[top_indices[in_degrees[top_indices] >= min_in_degree]]


def _build_examples(
    graph: WalkGraph, splits: list[HeldOutEdges], budget: SearchBudget
) -> list[TrainingExample]:
    """Return the example of each of `splits`, computed on the driver's threads."""

    def build_chunk(start: int) -> list[TrainingExample]:
        accumulator = SparseAccumulator(graph.node_count)
        chunk = splits[start : start + _EXAMPLES_PER_CHUNK]
        return [build_training_example(graph, accumulator, split, budget) for split in chunk]

    chunks = DriverBlocks(range(0, len(splits), _EXAMPLES_PER_CHUNK)).apply(build_chunk)
    return list(itertools.chain.from_iterable(chunks))


def build_training_example(
    graph: WalkGraph, accumulator: SparseAccumulator, held_out: HeldOutEdges, budget: SearchBudget
) -> TrainingExample:
    """Return the labelled candidates of `held_out`, with hidden edges subtracted from degrees."""
    nodes, features = _reserve_and_compute_features(graph, accumulator, held_out.profile, budget)
    is_hidden = is_in_sorted(nodes, held_out.hidden_followees)
    is_hidden_follower = is_in_sorted(nodes, held_out.hidden_followers)
    is_in_graph = is_in_sorted(nodes, held_out.profile.held_out)
    for row, has_hidden_edge in ((IN_DEGREE, is_in_graph), (OUT_DEGREE, is_hidden_follower)):
        features[row, has_hidden_edge] = np.log(np.expm1(features[row, has_hidden_edge]))
    return TrainingExample(features, is_hidden)


def _reserve_and_compute_features(
    graph: WalkGraph, accumulator: SparseAccumulator, profile: SourceProfile, budget: SearchBudget
) -> tuple[Int32Array, Float32Array]:
    """Clear and size `accumulator`, then return the candidates of `profile` and their features."""
    accumulator.clear()
    known_count = len(profile.followees.nodes) + len(graph.get_unwalked_targets(profile.source))
    accumulator.reserve(compute_max_slots(graph, budget, known_count))
    return compute_candidate_features(graph, accumulator.slots, profile, budget)
