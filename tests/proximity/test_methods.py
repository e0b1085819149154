"""Tests of the contract that all methods share, and of method-specific behaviour."""

import numpy as np
import pytest
from scipy import sparse

from kithgraph.errors import UserError
from kithgraph.proximity.features.relevance_feedback import compute_followee_relevance
from kithgraph.proximity.graph import Query
from tests.proximity.graphs import (
    create_clustered_graph,
    create_engine,
    create_random_graph,
    create_two_communities,
    run_query,
    to_walk_graph,
)
from tests.reference import proximity as reference

WMW_METHODS = ["basic", "rank-one", "taylor", "localized"]
GRAPHS = {
    "directed": create_random_graph(),
    "weighted": create_random_graph(seed=1, weighted=True),
    "undirected": create_random_graph(seed=2, undirected=True),
}
parametrize_methods = pytest.mark.parametrize("method", ["margin", *WMW_METHODS])
parametrize_graphs = pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)


def create_fixed_engine(graph, method, **options):
    """Return an engine for `method` that ranks all nodes, with fixed walk parameters."""
    defaults = {"restart_probability": 0.5, "top_k": graph.shape[0]}
    if method == "margin":
        defaults["lookalike_share"] = 0.2
    return create_engine(graph, method=method, **defaults | options)


def compute_exact_scores(graph, source, answer):
    """Assert that `answer.edit` is valid, and return the direct solve on the edited `graph`."""
    transitions = reference.apply_edit(
        reference.build_transition_matrix(graph), answer.edit.f, answer.edit.g
    )
    assert transitions.min() >= -1e-15
    assert transitions.sum(0).max() <= answer.edit.max_column_sum + 1e-9 < 2
    return reference.compute_scores(transitions, source, 0.5)


def create_contrary_feedback(graph, source):
    """Return (positives, negatives) for `source`, where rwr ranks the positives just lower."""
    rwr_ranking = run_query(create_fixed_engine(graph, "rwr"), source).top.nodes
    return rwr_ranking[8:11], rwr_ranking[4:7]


@parametrize_methods
@parametrize_graphs
@pytest.mark.parametrize("hard", [False, True])
def test_scores_match_direct_solve_on_edited_graph(method, graph, hard):
    for source, positives, negatives in [
        (3, *create_contrary_feedback(graph, 3)),
        (0, [40, 41], graph[[0]].indices[:2]),
        (59, [1], [2]),
        (5, [30], []),
        (5, [], [30]),
        (5, [], []),
    ]:
        answer = run_query(
            create_fixed_engine(graph, method, hard=hard), source, positives, negatives
        )
        exact = compute_exact_scores(graph, source, answer)
        is_ranked = exact > 1e-13
        is_ranked[[source, *positives, *negatives, *graph[[source]].indices]] = False
        assert sorted(answer.top.select(answer.top.values > 1e-13).nodes) == list(
            np.flatnonzero(is_ranked)
        )
        assert answer.top.values == pytest.approx(exact[answer.top.nodes], abs=1e-10)
        assert (np.diff(answer.top.values) <= 0).all()
        pairs = [exact[x] > exact[y] + 1e-15 for x in positives for y in negatives]
        assert answer.preferences_met == (np.mean(pairs) if pairs else 1)


@parametrize_methods
@parametrize_graphs
def test_feedback_increases_preferences_met(method, graph):
    feedback = create_contrary_feedback(graph, 3)
    assert run_query(create_fixed_engine(graph, "rwr"), 3, *feedback).preferences_met == 0
    assert run_query(create_fixed_engine(graph, method), 3, *feedback).preferences_met > 0.7


@parametrize_methods
@parametrize_graphs
def test_hard_formulation_meets_preferences_that_soft_misses(method, graph):
    source = 1
    positives = run_query(create_fixed_engine(graph, "rwr"), source).top.nodes[-3:]
    negatives = run_query(
        create_fixed_engine(graph, "rwr", keep_neighbours=True), source
    ).top.nodes[:2]
    soft_options = {} if method == "margin" else {"loss_width": 1e-4}
    soft = run_query(
        create_fixed_engine(graph, method, **soft_options), source, positives, negatives
    )
    hard = run_query(create_fixed_engine(graph, method, hard=True), source, positives, negatives)
    assert method == "margin" or soft.preferences_met < 1
    assert (hard.status, hard.preferences_met) == ("ok", 1)


def test_preferences_that_cannot_be_met_are_reported():
    path = sparse.csr_array(np.eye(4, k=1))
    answer = run_query(create_fixed_engine(path, "rwr", hard=True), 0, [3], [1])
    assert (answer.status, answer.preferences_met) == ("preferences_unmet", 0)


@parametrize_methods
def test_engine_keeps_no_state_between_queries(method):
    engine = create_fixed_engine(GRAPHS["directed"], method)
    expected = run_query(engine, 3, [20, 21], [4])
    run_query(engine, 0, [33], [1, 2])
    np.testing.assert_array_equal(run_query(engine, 3, [21, 20, 20], [4]).top, expected.top)


def test_localized_edits_only_the_neighbourhoods():
    graph = create_random_graph(400, 1600)
    positives, negatives = create_contrary_feedback(graph, 3)
    f, g, _ = run_query(create_fixed_engine(graph, "localized"), 3, positives, negatives).edit
    labels = [*positives, *negatives]
    assert set(labels) < set(f.nodes) | set(negatives) <= {*labels, *graph[:, labels].nonzero()[0]}
    assert set(g.nodes) <= {3, *graph[[3]].indices}


def test_basic_rejects_graph_above_node_limit():
    with pytest.raises(UserError, match=r"2,500 nodes.*3,000"):
        create_engine(create_random_graph(3000), method="basic")


@pytest.mark.parametrize(("size", "degree"), [(40, 8), (200, 20), (600, 10)])
@pytest.mark.parametrize("options", [{}, {"restart_probability": 0.15, "lookalike_share": 0}])
def test_feedback_shifts_ranking_between_two_communities(size, degree, options):
    first_community_counts = np.zeros(3)
    for seed in range(4):
        graph, source = create_two_communities(size, degree, seed), 2 * size
        non_followees = np.setdiff1d(np.arange(size), graph[[source]].indices)
        labels = np.random.default_rng(seed).choice(non_followees, 3, replace=False)
        engine = create_engine(graph, **options)
        for case, feedback in enumerate([([], []), ([], labels), (labels, [])]):
            first_community_counts[case] += (
                run_query(engine, source, *feedback).top.nodes < size
            ).sum()
    neither, disliked, liked = first_community_counts
    assert disliked <= neither / 2
    assert liked > neither


def test_margin_ranks_unreachable_followee_of_similar_user():
    follows = np.zeros((6, 6))
    follows[0, [2, 3]] = follows[1, [2, 3, 4]] = 1
    graph = sparse.csr_array(follows)
    assert len(run_query(create_engine(graph, method="rwr"), 0).top.nodes) == 0
    assert run_query(create_engine(graph), 0).top.nodes[0] == 4


def test_liking_followees_ranks_their_cluster_first():
    graph = sparse.vstack([create_clustered_graph(), np.arange(600) < 90], "csr")
    graph.resize(601, 601)
    engine = create_engine(graph, keep_neighbours=True, top_k=27)
    for cluster in range(3):
        negatives = 30 * ((cluster + 1) % 3) + np.arange(10, 13)
        top = run_query(engine, 600, 30 * cluster + np.arange(10, 13), negatives).top.nodes
        assert (top // 30 == cluster).mean() > 0.9


def test_followee_relevance_matches_dense_formula():
    graph, liked, disliked = create_random_graph(), [1, 2], [4, 50]
    followers = graph.toarray().T + np.eye(60)
    followers[:, 0] = 0
    nodes = np.union1d(graph[[0]].indices, [*liked, *disliked])
    weighted = followers / np.sqrt(1 + graph.sum(1))
    lengths = np.sqrt(weighted.sum(1) + weighted[nodes].sum() / followers[nodes].sum())
    cosines = weighted @ followers.T / np.outer(lengths, lengths)
    liked_cosine, disliked_cosine = cosines[:, liked].mean(1), cosines[:, disliked].mean(1)
    floor = 0.1 * (liked_cosine + disliked_cosine)[nodes].mean()
    expected = ((liked_cosine + floor) / (disliked_cosine + floor) ** 0.22)[graph[[0]].indices]
    query = Query(0, np.array(liked, np.int32), np.array(disliked, np.int32))
    assert compute_followee_relevance(to_walk_graph(graph), query) == pytest.approx(
        expected / expected.mean()
    )


@pytest.mark.parametrize("method", ["margin", "localized"])
def test_new_source_scores_match_graph_with_added_node(method):
    graph = GRAPHS["weighted"]
    answer = run_query(create_fixed_engine(graph, method), -1, [7, 20], [4])
    transitions = np.pad(reference.build_transition_matrix(graph), (0, 1))
    transitions[answer.edit.f.nodes, 60] = answer.edit.f.values
    assert answer.status == "new_source" and len(answer.top.nodes) > 20
    assert transitions[[7, 20], 60].min() > 0 and transitions[:, 60].sum() == pytest.approx(1)
    assert answer.top.values == pytest.approx(
        reference.compute_scores(transitions, 60, 0.5)[answer.top.nodes]
    )
    assert run_query(create_fixed_engine(graph, method), -1, [], [4]).status == "unknown_source"
    assert run_query(create_fixed_engine(graph, "rwr"), -1, [7]).status == "unknown_source"
