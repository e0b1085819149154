"""One contract for the three solvers."""

import functools

import numpy as np
import pytest

from kithgraph.arrays.scipy_sparse import Sparse, from_scipy
from kithgraph.grmc.convergence import ConvergenceMonitor, StoppingRule
from kithgraph.grmc.dual import compute_clipping, compute_dual_bound
from kithgraph.grmc.gradient import RatingBlock
from kithgraph.grmc.laplacian import LaplacianOperator, WeightBlock
from kithgraph.grmc.low_rank import LowRank
from kithgraph.grmc.objective import GrmcObjective
from kithgraph.grmc.randomized_svd import compute_initial_sketch
from kithgraph.grmc.solvers import solve_grmc
from tests.reference.experts import generate_problem

parametrize_solvers = pytest.mark.parametrize("solver", ["factored", "agm", "egm"])


class InMemoryPartitions(list):
    def apply(self, function):
        return map(function, self)


def build_objective(problem, block_count=1, precision=np.float64):
    """Return the dense `problem` as a `GrmcObjective` with `block_count` rating blocks."""
    block_rows = np.array_split(np.arange(len(problem.features)), block_count)
    observed_indices = np.nonzero(problem.observed)
    ratings = Sparse(
        (problem.ratings[observed_indices], observed_indices), shape=problem.ratings.shape
    )
    rows = from_scipy(Sparse(np.diag(np.diag(problem.laplacian)) - problem.laplacian))
    weight_blocks = InMemoryPartitions(
        [WeightBlock(0, rows.slice_rows(0, 4)), WeightBlock(4, rows.slice_rows(4, 999))]
    )
    return GrmcObjective(
        InMemoryPartitions(
            RatingBlock.from_sparse(
                Sparse(problem.features[questions]), ratings[questions], precision
            )
            for questions in block_rows
        ),
        problem.features.shape[1],
        problem.ratings.shape[1],
        LaplacianOperator.from_weight_blocks(
            weight_blocks, len(problem.laplacian), normalized=False
        ),
        *map(float, (problem.lambda1, problem.lambda2, problem.zero_weight)),
        precision,
    )


def solve_problem(
    problem, solver, block_count=1, sketch_width=8, tolerance=1e-6, max_iterations=5000, **stopping
):
    objective = build_objective(problem, block_count)
    stopping = StoppingRule(tolerance, max_iterations, **stopping)
    return solve_grmc(objective, solver, stopping, compute_initial_sketch(objective, sketch_width))


def to_dense(factors):
    return factors.words @ factors.users.T


@functools.cache
def create_problem_with_optimum(seed):
    """Return a random problem, and its optimal objective value according to cvxpy."""
    problem = generate_problem(
        seed,
        lambda1=[0.05, 0, 1][seed % 3],
        zero_weight=0.3 * (seed % 2),
        lambda2_fraction=0.3 / (1 + seed),
    )
    return problem, problem.compute_optimum()


@pytest.mark.parametrize("block_count", [1, 3, 40])
def test_gradient_products_match_dense_formulas(block_count):
    problem = generate_problem(1, zero_weight=0.3)
    rng = np.random.default_rng(0)
    point = LowRank(rng.normal(size=(7, 3)), rng.normal(size=(9, 3)))
    other = LowRank(rng.normal(size=(7, 2)), rng.normal(size=(9, 5)))
    gradient = problem.compute_gradient(to_dense(point))
    for multipliers in point, other:
        products = build_objective(problem, block_count).compute_products(point, multipliers)
        assert products.value == pytest.approx(problem.compute_smooth_term(to_dense(point)))
        np.testing.assert_allclose(products.by_word, gradient @ multipliers.users)
        np.testing.assert_allclose(products.by_user, gradient.T @ multipliers.words)


def test_hessian_diagonal_matches_second_differences():
    problem = generate_problem(2, zero_weight=0.3)
    rng = np.random.default_rng(0)
    point = LowRank(rng.normal(size=(7, 2)), rng.normal(size=(9, 2)))
    for factor_matrix, diagonal in zip(
        point, build_objective(problem, 3).compute_hessian_diagonal(point), strict=True
    ):
        for entry in np.ndindex(factor_matrix.shape):
            values = []
            for move in -1, 2, -1:
                factor_matrix[entry] += move
                values.append(problem.compute_smooth_term(to_dense(point)))
            assert diagonal[entry] == pytest.approx(values[0] + values[1] - 2 * values[2])


@parametrize_solvers
@pytest.mark.parametrize(("seed", "block_count"), [(0, 1), (1, 12), (2, 1), (3, 2), (4, 1), (5, 1)])
def test_optimum_matches_cvxpy(solver, seed, block_count):
    problem, optimum = create_problem_with_optimum(seed)
    solution = solve_problem(problem, solver, block_count)
    assert solution.converged
    assert solution.objective == pytest.approx(
        problem.compute_objective(to_dense(solution.factors)), rel=1e-9
    )
    assert solution.objective == pytest.approx(optimum, rel=1e-6)


@parametrize_solvers
@pytest.mark.parametrize("iterations", [1, 3, 6])
def test_iteration_limit_reports_unconverged_with_valid_gap(solver, iterations):
    problem, optimum = create_problem_with_optimum(3)
    solution = solve_problem(problem, solver, max_iterations=iterations)
    assert not solution.converged
    assert solution.history[-1].iteration == iterations
    assert solution.history[-1].gap == solution.gap
    assert 0 < problem.compute_objective(to_dense(solution.factors)) / optimum - 1 <= solution.gap


@parametrize_solvers
def test_rank_grows_and_gap_matches_full_svd(solver):
    problem = generate_problem(
        7, 400, word_count=90, user_count=120, lambda1=0.01, zero_weight=0.3, lambda2_fraction=0.012
    )
    solution = solve_problem(problem, solver, sketch_width=2, tolerance=1e-3)
    x = to_dense(solution.factors)
    assert solution.converged
    assert solution.factors.width > 10
    dual_term = -np.sum(
        problem.observed * (problem.features @ x - problem.ratings) * problem.ratings
    )
    scale = min(
        dual_term / problem.compute_smooth_term(x),
        problem.lambda2 / np.linalg.norm(problem.compute_gradient(x), 2),
    )
    assert (
        problem.compute_objective(x)
        / (2 * scale * dual_term - scale**2 * problem.compute_smooth_term(x))
        - 1
        < 1.1e-3
    )


@pytest.mark.parametrize("lambda1", [0, 1])
def test_clipping_matches_dense_dual_point(lambda1):
    problem = generate_problem(3, lambda1=lambda1, zero_weight=0.3)
    rng = np.random.default_rng(0)
    factors = LowRank(rng.normal(size=(7, 2)) / 5, rng.normal(size=(9, 2)))
    cluster = np.linalg.qr(rng.normal(size=(9, 4)))[0]
    clipping = compute_clipping(build_objective(problem, 3), factors, cluster)
    gradient, clip = problem.compute_gradient(to_dense(factors)), clipping.apply(np.eye(9))
    singular_values = np.linalg.svd(gradient @ cluster, compute_uv=False)
    assert singular_values[0] > problem.lambda2
    assert np.linalg.svd(gradient @ clip @ cluster, compute_uv=False) == pytest.approx(
        singular_values.clip(max=problem.lambda2)
    )
    scores = problem.features @ to_dense(factors)
    residuals = problem.observed * (scores - problem.ratings)
    coupled = (residuals + scores @ problem.coupling) @ clip - residuals
    value = np.sum(residuals**2) + np.trace(coupled @ np.linalg.solve(problem.coupling, coupled.T))
    increase = value - problem.compute_smooth_term(to_dense(factors))
    assert clipping.value_increase >= increase - 1e-9
    assert lambda1 or clipping.value_increase == pytest.approx(increase)


def test_clipping_tightens_gap_of_error_along_frequent_word():
    problem = generate_problem(
        7, 400, word_count=40, user_count=300, lambda1=0.01, zero_weight=0.3, lambda2_fraction=0.05
    )
    problem.features[:, 0] = 30
    optimum = solve_problem(problem, "factored", tolerance=1e-7)
    error = np.random.default_rng(0).normal(size=(300, 1))
    error *= 0.5 * problem.lambda2 / np.linalg.norm(error) / (2 * 0.3 * 400 * 30**2)
    point = optimum.factors.add(LowRank(np.eye(40, 1), error))
    objective = build_objective(problem)
    sigma1 = np.linalg.norm(problem.compute_gradient(to_dense(point)), 2)
    products = objective.compute_products(point, point)
    unclipped_bound = compute_dual_bound(products, sigma1, problem.lambda2)
    solution, _ = ConvergenceMonitor(objective, StoppingRule(1e-3)).certify(point.compute_svd())
    assert solution.objective / optimum.objective - 1 <= solution.gap
    assert solution.gap < (solution.objective / unclipped_bound - 1) / 20


@parametrize_solvers
def test_binding_max_rank_reports_unconverged(solver):
    solution = solve_problem(
        create_problem_with_optimum(5)[0], solver, max_rank=1, max_iterations=100
    )
    assert solution.factors.width == 1
    assert not solution.converged


@parametrize_solvers
@pytest.mark.parametrize("ratings", [0, 1])
def test_solution_is_zero_above_critical_lambda2(solver, ratings):
    problem = generate_problem(0, lambda2_fraction=1.01)
    solution = solve_problem(problem._replace(ratings=ratings * problem.ratings), solver)
    assert (solution.factors.width, solution.converged) == (0, True)


@parametrize_solvers
def test_warm_start_reduces_iterations(solver):
    problem, optimum = create_problem_with_optimum(3)
    cold = solve_problem(problem, solver)
    objective = build_objective(problem)
    warm = solve_grmc(
        objective, solver, StoppingRule(1e-5), compute_initial_sketch(objective, 8), cold.factors
    )
    assert warm.objective == pytest.approx(optimum, rel=1e-5)
    assert warm.history[-1].iteration < cold.history[-1].iteration / 3


def test_single_precision_meets_default_tolerance():
    problem = generate_problem(1)
    stopping = StoppingRule(1e-3, 5000)
    objective = build_objective(problem, 2, np.float32)
    solution = solve_grmc(objective, "factored", stopping, compute_initial_sketch(objective, 8))
    words, users = solution.factors
    assert users.dtype == np.float32
    assert solution.converged
    assert (
        problem.compute_objective(words @ users.T) / problem.compute_optimum() - 1
        <= solution.gap + 1e-6
    )
