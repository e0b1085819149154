"""The WMW methods' gradients, series, subgraphs and descent, against dense references."""

import numpy as np
import pytest
from scipy import sparse

from kithgraph.proximity.accumulator import SparseAccumulator
from kithgraph.proximity.graph import Query
from kithgraph.proximity.scoring.wmw import basic, subgraph
from kithgraph.proximity.scoring.wmw.problem import WmwProblem
from kithgraph.proximity.scoring.wmw.rank_one import fit_rank_one_edit
from kithgraph.proximity.scoring.wmw.series import PrunedSeries, apply_series
from tests.proximity.graphs import create_random_graph, to_walk_graph
from tests.reference import proximity as reference
from tests.reference import wmw as reference_wmw


def create_query(source, positives, negatives):
    return Query(source, *(np.sort(nodes).astype(np.int32) for nodes in (positives, negatives)))


def create_problem(graph, source, width, penalty):
    """Return the dense transitions of `graph`, and a problem whose labels oppose the plain walk."""
    transitions = reference.build_transition_matrix(graph)
    ranking = np.argsort(-reference.compute_visits(transitions, source, 0.6))
    query = create_query(source, ranking[6:8], ranking[3:6])
    full_subgraph = subgraph.Subgraph(
        np.arange(len(ranking), dtype=np.int32), sparse.csc_array(transitions)
    )
    return transitions, WmwProblem(full_subgraph, query, 0.6, width, penalty)


def sum_dense_series(transitions, order):
    return sum(np.linalg.matrix_power(0.6 * transitions, k) for k in range(order + 1))


def to_dense_factors(edit, node_count):
    return [np.bincount(*factor, minlength=node_count) for factor in (edit.f, edit.g)]


def test_basic_gradient_matches_finite_differences():
    transitions, problem = create_problem(create_random_graph(12, 50, weighted=True), 0, 0.05, 0.7)
    change = np.random.default_rng(0).random((12, 12)) / 50

    def compute_loss(change):
        x = reference.compute_visits(transitions + change, 0, 0.6)
        return 0.7 * np.sum(change**2) + reference.compute_wmw_loss(x, *problem.query[1:], 0.05)

    loss, gradient = basic.compute_loss_and_gradient(problem, change)
    assert loss == pytest.approx(compute_loss(change))
    assert gradient == pytest.approx(
        reference.compute_numerical_gradient(compute_loss, change), abs=1e-6
    )


@pytest.mark.parametrize(("order", "tolerance"), [(1, 0.0), (5, 0.0), (60, 0.0), (60, 1e-5)])
def test_series_matches_dense_product_within_tolerance(order, tolerance):
    transitions = reference.build_transition_matrix(create_random_graph(weighted=True))
    x, product = np.random.default_rng(0).uniform(-1, 1, 60), np.empty(60)
    series = PrunedSeries.from_matrix(sparse.csr_array(transitions), 0.6, order)
    apply_series(series, tolerance, x, product)
    error = np.abs(product - sum_dense_series(transitions, order) @ x).sum()
    assert error <= 1e-12 + tolerance * (np.count_nonzero(transitions) + 60) * 0.6 / 0.4


@pytest.mark.parametrize("order", [1, 2, 40])
@pytest.mark.parametrize(("width", "penalty"), [(0.05, 0.7), (0.005, 0.01)])
def test_rank_one_descent_matches_reference(order, width, penalty):
    graph = create_random_graph(20, 100, weighted=True)
    transitions, problem = create_problem(graph, 1, width, penalty)
    q = sum_dense_series(transitions, order)
    expected = reference_wmw.fit_factors(transitions, q, *problem[1:])
    factors = to_dense_factors(fit_rank_one_edit(problem, order, is_local=False), 20)
    assert np.outer(*factors) == pytest.approx(np.outer(*expected), abs=1e-6)


@pytest.mark.parametrize("source", [1, 3, 8])
def test_localized_reaches_loss_of_unpruned_reference(source):
    transitions, problem = create_problem(create_random_graph(80, 600), source, 0.001, 1.0)
    reaches = transitions + np.eye(80) > 0
    masks = reaches[np.append(*problem.query[1:])].any(0), reaches[:, source]
    constants = np.linalg.inv(np.eye(80) - 0.6 * transitions), *problem[1:]
    expected = reference_wmw.fit_factors(transitions, *constants, *masks)
    factors = to_dense_factors(fit_rank_one_edit(problem, 40, is_local=True), 80)
    assert reference_wmw.compute_loss(*constants, *factors) == pytest.approx(
        reference_wmw.compute_loss(*constants, *expected), rel=0.02
    )


@pytest.mark.parametrize("weighted", [False, True])
def test_local_subgraph_is_bounded_submatrix(monkeypatch, weighted):
    monkeypatch.setattr(subgraph, "_EDGE_BUDGET", 300)
    graph = create_random_graph(1000, 6000, weighted=weighted)
    nodes, matrix = subgraph.extract_local_subgraph(
        to_walk_graph(graph), SparseAccumulator(1000), 0.5, create_query(300, [20, 990], [500])
    )
    assert {300, 20, 990, 500} < set(nodes)
    assert 0 < matrix.nnz <= 2 * 300 + graph[[300]].nnz
    expected = reference.build_transition_matrix(graph)[np.ix_(nodes, nodes)]
    assert matrix.toarray() == pytest.approx(expected)
