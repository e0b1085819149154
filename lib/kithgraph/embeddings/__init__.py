"""Node embeddings and communities.

- `job`: the entry point.
- `transitions`, `sharded_matrix`: the random-walk matrix and the n × d matrix, both partitioned by
  node range, and their product.
- `vectors`: the randomized subspace iteration.
- `clustering`, `label_diffusion`: k-means and merging by modularity; then refinement node by node.
"""
