"""Similarity between users' follow sets, and the Laplacian of that similarity.

`job.py` is the entry point. `selection.py` selects the users to compare, and tasks read their sets
(`sets.py`) through `comparison.py`. Each mode has a planner that partitions the work, and its own
kernels:

    linked_plan.py   linked_pairs.py, pair_scoring.py
    pairs_plan.py    pair_scoring.py
    top_k_plan.py    sharded_index.py, then top_k_search.py over inverted_index.py

`--approximate` searches the same shards with `approximate_search.py`, over `frequent_items.py`.
`search_budgets.py` gives each user's budget, and `recall.py` calibrates it on a sample.

`laplacian.py` is a separate command. `similarity_graph.py` builds the graph for `fit --follows`.
"""
