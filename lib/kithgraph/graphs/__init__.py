"""Prepared graphs: an id index, and a sharded CSR adjacency matrix for each direction.

- `loading`, `graph`: the entry point, and the `Graph` that it returns.
- `building`: assigns node indices (`id_indexing`, `ids`) and sorts the edges (`sorting`).
- `sharded_array`, `stored_format`: the array files, and their listing in a manifest.
- `edge_selection`, `edge_ages`: select edges by weight or time, and rank them by time.
- `node_batches`, `symmetric_rows`: read nodes with their ids, and rows without their direction.
- `adjacency`, `node_sets`: the types that kernels take.
"""
