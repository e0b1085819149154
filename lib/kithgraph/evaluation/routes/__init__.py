"""`evaluate routes`: measure the reply rates of suggestions that were sent.

The entry point is `job.run_evaluate_routes`. Read `counts` (one task's join of routes and answers),
then `job` (the metrics), `diagnostics` and `report`.
"""
