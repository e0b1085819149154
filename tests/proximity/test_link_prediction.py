"""`margin`'s link predictor, and the calibration that trains it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from kithgraph.proximity.accumulator import SparseAccumulator
from kithgraph.proximity.candidates.row_sampling import compute_edge_strengths
from kithgraph.proximity.candidates.search_inputs import (
    SearchBudget,
    build_source_profile,
    compute_max_slots,
)
from kithgraph.proximity.engine import fit_method
from kithgraph.proximity.features import link_features
from kithgraph.proximity.features.link_features import (
    FIRST_SCORE,
    IN_DEGREE,
    IS_FOLLOWER,
    OUT_DEGREE,
    count_features,
)
from kithgraph.proximity.graph import SparseVector
from kithgraph.proximity.scoring import holdout, link_model, link_prediction
from kithgraph.proximity.scoring.link_prediction import QUICK_BUDGET
from kithgraph.proximity.settings import QuerySettings
from kithgraph.ranking.mlp import Mlp
from tests.proximity.graphs import (
    create_clustered_graph,
    create_engine,
    create_random_graph,
    run_query,
    to_walk_graph,
)
from tests.reference import proximity as reference


def compute_source_features(graph, source, budget):
    """Return the candidates of `source` in the SciPy `graph`, and their feature matrix."""
    walk_graph = to_walk_graph(graph)
    followees = SparseVector(
        walk_graph.get_followees(source).copy(), compute_edge_strengths(walk_graph.out, source)
    )
    profile = build_source_profile(source, followees, walk_graph.get_followers(source).copy())
    slots = SparseAccumulator(walk_graph.node_count).slots
    return link_features.compute_candidate_features(walk_graph, slots, profile, budget)


@given(seed=st.integers(0, 10**6), weighted=st.booleans(), is_thorough=st.booleans())
def test_features_match_dense_reference(seed, weighted, is_thorough):
    graph, source = create_random_graph(300, 6000, seed, weighted), seed % 100
    budget = SearchBudget(is_thorough, 100_000, 300, 300)
    nodes, features = compute_source_features(graph, source, budget)
    links, scores = graph.toarray() > 0, reference.compute_link_scores(graph, source)
    scores[:, links[source] | (np.arange(300) == source)] = 0
    scores = scores[: len(features) - FIRST_SCORE]
    assert sorted(nodes) == list(np.flatnonzero(scores.any(0)))
    expected = np.sqrt(scores / scores.max(1, keepdims=True))[:, nodes]
    assert features[FIRST_SCORE:] == pytest.approx(expected, abs=1e-4)
    assert (features[IS_FOLLOWER] == links[nodes, source]).all()
    degrees = np.log1p([links.sum(0), links.sum(1)])[:, nodes]
    assert features[[IN_DEGREE, OUT_DEGREE]] == pytest.approx(degrees, abs=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shortlist_size", [3, 100])
def test_the_shortlist_has_exact_scores_despite_sampling(weighted, shortlist_size):
    graph, source = create_random_graph(300, 20_000, weighted=weighted), 100
    nodes, features = compute_source_features(
        graph, source, QUICK_BUDGET._replace(candidate_count=shortlist_size, edges_per_pass=500)
    )
    assert len(nodes) == shortlist_size
    paths_and_overlap = reference.compute_link_scores(graph, source)[:2, nodes]
    expected = np.sqrt(paths_and_overlap / paths_and_overlap.max(1, keepdims=True))
    assert features[FIRST_SCORE : FIRST_SCORE + 2] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("count", [100, 120])
def test_sparse_neighbourhood_gets_candidates_from_longer_paths(count):
    budget = QUICK_BUDGET._replace(min_candidate_count=count)
    nodes, _ = compute_source_features(sparse.csr_array(np.eye(300, k=1)), 0, budget)
    assert sorted(nodes) == list(range(2, 2 + count))


@pytest.mark.parametrize("is_thorough", [False, True])
def test_hub_candidate_search_stays_within_slot_bound(is_thorough):
    budget = QUICK_BUDGET._replace(is_thorough=is_thorough, candidate_count=100)
    graph = create_random_graph(100_000, 1_000_000, undirected=True)
    walk_graph, accumulator = to_walk_graph(graph), SparseAccumulator(100_000)
    feature_count = count_features(walk_graph, budget)
    model = link_model.create_initial_model(feature_count, feature_count - FIRST_SCORE)
    predictor = link_prediction.LinkPredictor(budget, model)
    for source in (0, 50):
        followees = SparseVector.from_nodes(walk_graph.get_followees(source))
        profile = build_source_profile(source, followees, walk_graph.get_followers(source).copy())
        assert (
            len(predictor.predict(walk_graph, accumulator, profile).nodes) == budget.candidate_count
        )
        assert len(accumulator) <= compute_max_slots(walk_graph, budget, len(followees.nodes))


@pytest.mark.parametrize("with_likes", [False, True])
@pytest.mark.parametrize("undirected", [False, True])
def test_training_features_match_graph_without_held_out_edges(with_likes, undirected):
    graph, rng = create_random_graph(200, 6000, undirected=undirected), np.random.default_rng(0)
    walk_graph = to_walk_graph(graph)
    budget = QUICK_BUDGET._replace(
        edges_per_pass=100_000, similar_user_count=200, candidate_count=200
    )
    reciprocity = holdout.measure_reciprocity(walk_graph, np.arange(200, dtype=np.int32))
    assert (reciprocity == 1) == undirected
    for user in range(20, 30):
        held_out = holdout.hold_out_edges(walk_graph, user, with_likes, reciprocity, rng)
        reduced_graph = graph.tolil()
        reduced_graph[user, held_out.hidden_followees] = reduced_graph[
            held_out.hidden_followers, user
        ] = 0
        accumulator = SparseAccumulator(200)
        example = link_prediction.build_training_example(walk_graph, accumulator, held_out, budget)
        nodes, features = link_features.compute_candidate_features(
            to_walk_graph(reduced_graph.tocsr()), accumulator.slots, held_out.profile, budget
        )
        assert set(nodes[example.is_relevant]) == set(held_out.hidden_followees)
        assert example.features[:5] == pytest.approx(features[:5], abs=1e-5)
        assert example.features[FIRST_SCORE:] == pytest.approx(features[FIRST_SCORE:], abs=0.1)


@pytest.mark.parametrize("follows_back", [False, True])
def test_followers_are_suggested_only_in_reciprocal_graph(follows_back):
    """All users also follow ten sinks, so under half of the edges are mutual."""
    graph = create_clustered_graph()
    if not follows_back:
        graph = graph - sparse.triu(graph.multiply(graph.T))
        graph.eliminate_zeros()
    graph = sparse.hstack([graph, sparse.csr_array(np.ones((600, 10)))], format="csr")
    graph.resize((610, 610))
    engine = create_engine(graph, top_k=1)
    sources = [n for n in range(0, 600, 3) if (graph.T[[n]] > graph[[n]]).nnz]
    follower_fraction = np.mean([graph[run_query(engine, n).top.nodes[0], n] for n in sources])
    assert follower_fraction > 0.8 if follows_back else follower_fraction < 0.05


def test_popular_nodes_are_suggested_only_to_connected_source():
    graph = create_clustered_graph().tolil()
    graph[1:, 0] = 1
    graph.resize((602, 602))
    graph[600, 7] = 1
    engine = create_engine(graph.tocsr(), top_k=50)
    assert 0 in run_query(engine, 600).top.nodes
    assert len(run_query(engine, 601).top.nodes) == 0


def compute_calibration(graph, **options):
    """Return `margin`'s `Calibration` for the SciPy `graph`, with settings `options`."""
    return fit_method(
        to_walk_graph(graph), QuerySettings(graph="", **options), expects_likes=False
    )[0]


def test_calibration_selects_depth_one_unless_settings_override():
    graph = create_clustered_graph()
    assert compute_calibration(graph) == (0.99, 0.5, 150, 1)
    assert compute_calibration(graph, lookalike_share=0.3) == (0.99, 0.3, 150, 1)
    for options in ({"tolerance": 1e-9}, {"work_limit": 100}, {"top_k": 101}):
        assert compute_calibration(graph, **options) == (0.99, 0.5, 150, None)
    assert compute_calibration(graph, restart_probability=0.33)[::3] == (0.33, None)
    assert compute_calibration(graph, lookalike_share=0)[1::2] == (0, None)
    assert compute_calibration(create_random_graph(10, 20)) == (0.5, 0.2, 0, None)


def test_calibration_keeps_depth_one_below_min_gain(monkeypatch):
    def compute_fake_precisions(nodes, scores, hidden):
        return np.full(scores.shape[:-1], 0.002 * scores.ndim)  # Twice as good for a walk.

    monkeypatch.setattr(
        "kithgraph.proximity.scoring.calibration._compute_average_precisions",
        compute_fake_precisions,
    )
    assert compute_calibration(create_clustered_graph()).depth == 1


def test_calibration_selects_unlimited_depth_when_it_scores_higher(monkeypatch):
    monkeypatch.setattr(
        link_model, "train_model", lambda _, initial, *__: Mlp.from_linear(-initial.direct)
    )
    calibration = compute_calibration(create_clustered_graph())
    assert calibration.depth is None and calibration.restart_probability < 0.9
