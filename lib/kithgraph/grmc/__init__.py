"""Graph-regularized matrix completion (GRMC): the objective and its solvers, without Spark.

The entry point is `solvers.solve_grmc`. See `gradient` (one block's term of ∇g), `objective` (the
sum over blocks), `randomized_svd`, `dual` and `convergence` (the duality gap), and the solvers:
`factored`, the default, and `proximal`, the paper's two. The others are supporting linear algebra.
"""
