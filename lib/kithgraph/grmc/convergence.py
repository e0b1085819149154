"""Stopping rules, the iteration history, and the duality gap that certifies a solution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from kithgraph.grmc.dual import Clipping, compute_clipping, compute_dual_bound
from kithgraph.grmc.low_rank import LowRank, Svd, orthonormalize_columns
from kithgraph.grmc.objective import GradientProducts, GrmcObjective
from kithgraph.grmc.randomized_svd import compute_krylov_svd


class StoppingRule(NamedTuple):
    """When a solver stops."""

    tolerance: float
    """The relative gap (h − h*)/h* to reach."""
    max_iterations: int = 300
    max_rank: int = 256
    certify: bool = True
    """False stops on the gap within the current rank, which is enough for a trial fit."""


class IterationRecord(NamedTuple):
    """One row of a solver's history."""

    iteration: int
    passes: int
    objective: float
    rank: int
    gap: float | None
    """Set on the rows that record a certificate."""


class Solution(NamedTuple):
    """A solver's result."""

    factors: LowRank
    objective: float
    gap: float
    converged: bool
    history: list[IterationRecord]


class StateStore(Protocol):
    """Checkpoint storage for the arrays from which a solver resumes exactly."""

    def load(self) -> list[Any] | None:
        """Return the last saved arrays, or None."""

    def save(self, arrays: Sequence[Any]) -> None:
        """Store `arrays`, if a checkpoint is due."""


@dataclass
class ConvergenceMonitor:
    """A run's history, and the best lower bound on the optimum that it has found."""

    objective: GrmcObjective
    stopping: StoppingRule
    store: StateStore | None = None
    history: list[IterationRecord] = field(default_factory=list)
    iteration_count: int = 0
    lower_bound: float = 0.0

    @property
    def is_at_iteration_limit(self) -> bool:
        """Whether the iteration limit has been reached."""
        return self.iteration_count >= self.stopping.max_iterations

    def record_iteration(self, rank: int, objective_value: float) -> None:
        """Add an iteration to the history."""
        self.iteration_count += 1
        self.history.append(self._make_record(objective_value, rank, None))

    def save(self, *state: Any) -> None:
        """Checkpoint the solver's `state`, as arrays and numbers, together with the monitor's."""
        if self.store:
            self.store.save(
                [
                    self.history,
                    self.iteration_count,
                    self.objective.pass_count,
                    self.lower_bound,
                    *state,
                ]
            )

    def resume(self) -> list[Any] | None:
        """Restore the monitor from the last checkpoint, and return the solver's state, or None."""
        if not (saved := self.store and self.store.load()):
            return None
        history, iterations, passes, lower_bound, *state = saved
        self.iteration_count = int(iterations)
        self.objective.pass_count = int(passes)
        self.lower_bound = float(lower_bound)
        self.history = [
            IterationRecord(
                int(iteration),
                int(pass_count),
                objective_value,
                int(rank),
                None if np.isnan(gap) else gap,
            )
            for iteration, pass_count, objective_value, rank, gap in history.tolist()
        ]
        return state

    def estimate_gap(
        self, objective_value: float, products: GradientProducts, sigma1: float
    ) -> float:
        """Return the duality gap, assuming that σ1(∇g) is attained within the current rank."""
        sigma1 = max(sigma1, self.objective.lambda2)
        return _compute_relative_gap(
            objective_value,
            max(self.lower_bound, compute_dual_bound(products, sigma1, self.objective.lambda2)),
        )

    def certify(self, point: Svd) -> tuple[Solution, Svd]:
        """Return `point` as a solution with a certified gap, and the directions to add to it."""
        objective = self.objective
        factors = point.to_balanced_factors()
        products = objective.compute_products(
            factors, objective.create_zero_factors()._replace(words=point.words)
        )
        objective_value = products.value + objective.lambda2 * float(point.values.sum())
        complement_svd = self._raise_lower_bound(point, factors, products, objective_value)
        solution = self.record_solution(
            factors, objective_value, _compute_relative_gap(objective_value, self.lower_bound)
        )
        return solution, complement_svd.shrink(objective.lambda2)

    def record_solution(self, factors: LowRank, objective_value: float, gap: float) -> Solution:
        """Append a row with `gap` to the history, and return `factors` as a `Solution`."""
        self.history.append(self._make_record(objective_value, factors.width, gap))
        return Solution(factors, objective_value, gap, gap <= self.stopping.tolerance, self.history)

    def _raise_lower_bound(
        self, point: Svd, factors: LowRank, products: GradientProducts, objective_value: float
    ) -> Svd:
        """Update `lower_bound` from the gradient at `point`, and return its outside triples."""
        objective = self.objective
        penalty = objective_value - products.value
        # Near the optimum, an excess of ε·λ2 in σ1 opens a gap of ε times the penalty.
        slack = objective.lambda2 * min(
            0.1, self.stopping.tolerance * objective_value / (penalty or 1e-300)
        )

        def compute_bound(clipping: Clipping, sigma1: float) -> float:
            clipped_products = products._replace(value=products.value + clipping.value_increase)
            return compute_dual_bound(clipped_products, sigma1, objective.lambda2)

        def record_bound(clipping: Clipping) -> Svd:
            """Record the bound of the gradient after `clipping`, and return its outside triples."""
            sigma1, complement_svd = compute_krylov_svd(
                objective, factors, point.words, products.by_user, clipping, slack
            )
            self.lower_bound = max(self.lower_bound, compute_bound(clipping, sigma1))
            return complement_svd

        def can_converge(clipping: Clipping) -> bool:
            """Return whether the gap is open, but would close if `clipping` left σ1 at λ2."""
            best_bound = compute_bound(clipping, objective.lambda2)
            return self.lower_bound < objective_value / (1 + self.stopping.tolerance) <= best_bound

        cluster = Svd.from_projection(point.words, products.by_user).users
        clipping = compute_clipping(objective, factors, cluster)
        complement_svd = record_bound(clipping)
        if objective.zero_weight and can_converge(clipping):
            # The remaining excess lies between the cluster and the vectors that Krylov found.
            vectors = orthonormalize_columns(np.hstack([cluster, complement_svd.users]))
            clipping = compute_clipping(objective, factors, vectors.astype(cluster.dtype))
            if can_converge(clipping):
                record_bound(clipping)
        return complement_svd

    def _make_record(self, objective_value: float, rank: int, gap: float | None) -> IterationRecord:
        return IterationRecord(
            self.iteration_count, self.objective.pass_count, objective_value, rank, gap
        )


def _compute_relative_gap(objective_value: float, lower_bound: float) -> float:
    if objective_value <= lower_bound:
        return 0.0
    return (objective_value - lower_bound) / lower_bound if lower_bound > 0 else math.inf
