"""`evaluate quint`: compare QUINT with its baselines on held-out edges, groups and topics.

The entry point is `job.run_evaluate_quint`. Read `cases` for each protocol's training graph,
`protocols` for its queries, and `ground_truth` for user-supplied labels; `scorers`, `dense_walk`
and `supervised_walks` for the methods and baselines; then `results`, `report` and `example_query`.
"""
