"""Supervised random walks, after Backstrom and Leskovec: one model of edge strength for all.

An edge's weight is multiplied by exp(model · features). The model minimises the WMW loss between
the log-scores of relevant and other nodes, among the 500 that RWR ranks highest for each
validation user.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import LinearOperator
from scipy.special import expit

from kithgraph.arrays.scipy_sparse import from_scipy, to_adjacency
from kithgraph.arrays.types import Float64Array
from kithgraph.evaluation.quint.protocols import LabelledQuery, select_top_nodes
from kithgraph.grmc.sparse_products import compute_product
from kithgraph.proximity.graph import WalkGraph
from kithgraph.proximity.matrices import (
    Matrix,
    build_weight_matrix,
    compute_series_order,
    normalize_rows,
    sum_neumann_series,
)

MAX_NODES, MAX_EDGES = 10_000, 250_000
_MAX_TRAINING_CASES = 50
_CANDIDATE_COUNT = 500
_L2_PENALTY = 0.01
_LOG_EPSILON = 1e-9
_FEATURE_COUNT = 3


def is_small_enough(graph: WalkGraph) -> bool:
    """Return whether `graph` is within the size limits for training."""
    return graph.node_count <= MAX_NODES and graph.edge_count <= MAX_EDGES


def fit_edge_model(graph: WalkGraph, cases: Sequence[LabelledQuery], c: float) -> Float64Array:
    """Return the feature weights that minimize the ranking loss on `cases`, with damping `c`."""
    loss, start = build_objective(graph, cases[:_MAX_TRAINING_CASES], c), np.zeros(_FEATURE_COUNT)
    bounds, options = [(-3, 3)] * _FEATURE_COUNT, {"maxfun": 12}
    model: Float64Array = optimize.minimize(loss, start, jac=True, bounds=bounds, options=options).x
    return model


def reweight_graph(graph: WalkGraph, model: Float64Array) -> WalkGraph:
    """Return `graph` with the edge weights that `model` predicts."""
    edges = normalize_rows(build_weight_matrix(graph))
    transitions = _build_weighted_transitions(edges, _compute_edge_features(edges), model)
    return WalkGraph(
        to_adjacency(transitions, weighted=True), to_adjacency(transitions.T, weighted=True)
    )


def build_objective(
    graph: WalkGraph, cases: Sequence[LabelledQuery], c: float
) -> Callable[[Float64Array], tuple[float, Float64Array]]:
    """Return a function from feature weights to the loss on `cases` and its gradient.

    Each call computes one forward and one adjoint walk.
    """
    edges, order = normalize_rows(build_weight_matrix(graph)), compute_series_order(c, 1e-4)
    features = _compute_edge_features(edges)
    starts = np.zeros((graph.node_count, len(cases)))
    starts[[case.query.source for case in cases], np.arange(len(cases))] = 1
    rwr_scores = sum_neumann_series(_to_operator(edges.T), c, order, starts)
    candidate_lists = [
        select_top_nodes(graph, case.query, rwr_scores[:, k], _CANDIDATE_COUNT)
        for k, case in enumerate(cases)
    ]
    label_groups = [
        (np.intersect1d(candidates, case.relevant), np.setdiff1d(candidates, case.relevant))
        for candidates, case in zip(candidate_lists, cases, strict=True)
    ]

    def compute_loss_and_gradient(model: Float64Array) -> tuple[float, Float64Array]:
        transitions = _build_weighted_transitions(edges, features, model)
        visits = sum_neumann_series(_to_operator(transitions.T), c, order, starts)
        logs, visit_gradient = np.log(visits + _LOG_EPSILON), np.zeros_like(visits)
        total = _L2_PENALTY * float(model @ model)
        for k, (relevant, others) in enumerate(label_groups):
            losses = expit(logs[others, k] - logs[relevant, k][:, None])
            slopes = losses * (1 - losses) / max(1, losses.size)
            visit_gradient[others, k], visit_gradient[relevant, k] = slopes.sum(0), -slopes.sum(1)
            total += losses.sum() / max(1, losses.size)
        adjoint = sum_neumann_series(
            _to_operator(transitions), c, order, visit_gradient / (visits + _LOG_EPSILON)
        )
        # An edge's probability changes with its feature, less the mean feature of its tail's edges.
        node_gains = np.einsum("nk,nk->n", visits, _to_operator(transitions) @ adjoint)
        gradient = 2 * _L2_PENALTY * model
        for index, feature in enumerate(features):
            weighted = _replace_weights(transitions, transitions.data * feature)
            gradient[index] += c * (
                np.vdot(visits, _to_operator(weighted) @ adjoint) - weighted.sum(1) @ node_gains
            )
        return total, gradient

    return compute_loss_and_gradient


def _compute_edge_features(edges: Matrix) -> Float64Array:
    """Return three rows of edge features: common neighbours, head in-degree, and reciprocity."""
    links = edges.sign()
    tails, heads = edges.tocoo().coords
    shared = (links @ links).sorted_indices()[tails, heads] if edges.nnz else np.empty(0)
    is_reciprocal = links.T.tocsr()[tails, heads] if edges.nnz else np.empty(0)
    return np.array([np.log1p(shared), np.log1p(links.sum(0)[heads]), is_reciprocal])


def _build_weighted_transitions(
    edges: Matrix, features: Float64Array, model: Float64Array
) -> Matrix:
    """Return the transition matrix of `edges` with weights scaled by exp(model · features)."""
    return normalize_rows(_replace_weights(edges, edges.data * np.exp(model @ features)))


def _replace_weights(edges: Matrix, weights: Float64Array) -> Matrix:
    return sparse.csr_array((weights, edges.indices, edges.indptr), edges.shape)


def _to_operator(matrix: Matrix) -> LinearOperator:
    """Return `matrix` with a compiled product, which is faster than SciPy's for many columns."""
    multiply = functools.partial(compute_product, from_scipy(matrix.tocsr()))
    return LinearOperator(matrix.shape, matrix.dot, matmat=multiply, dtype=float)
