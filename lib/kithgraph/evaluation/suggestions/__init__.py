"""`evaluate suggestions`: measure the acceptance, exposure and churn of rankings that were sent.

The entry point is `job.run_evaluate_suggestions`. Read `counts` (one task's join of suggestions and
follows), then `job` (the metrics) and `report`.
"""
