"""Grow a real graph to any size, keeping its communities."""

import numpy as np
import pandas as pd

from tests.benchmarks.harness import DATA

COPIES_PER_GROUP = 16
BASE_GRAPHS = {
    "Bitcoin OTC": ("graphs/soc-sign-bitcoinotc.csv", {"header": None}),
    "Wiki-Vote": ("graphs/Wiki-Vote.txt", {"header": None, "sep": "\t", "comment": "#"}),
    "Advogato": ("graphs/out.advogato", {"sep": " "}),
    "Slashdot": ("graphs/soc-Slashdot0902.txt.gz", {"header": None, "sep": "\t", "comment": "#"}),
    "Twitter": ("twitter/follows.parquet", None),
}


def write_scaled_graph(name, copy_count, directory):
    """Write `copy_count` linked copies of the base graph `name` to `directory`, and return it.

    A copy keeps 90% of the edges, and 10% of those point into a random copy. All copies share the
    most followed 0.1% of the nodes, and each group of copies the rest of the top 1%.
    """
    path, csv_options = BASE_GRAPHS[name]
    edges = pd.read_csv(DATA / path, **csv_options) if csv_options else pd.read_parquet(DATA / path)
    ends = edges.iloc[:, :2].to_numpy(np.int64)
    node_count = ends.max() + 1
    by_popularity = np.argsort(-np.bincount(ends[:, 1], minlength=node_count), kind="stable")
    copies_per_node = np.ones(node_count, np.int64)
    copies_per_node[by_popularity[: -(-node_count // 100)]] = COPIES_PER_GROUP
    copies_per_node[by_popularity[: -(-node_count // 1000)]] = copy_count
    rng = np.random.default_rng(0)
    directory.mkdir()
    for copy in range(copy_count):
        src, dst = ends[rng.random(len(ends)) < 0.9].T
        is_rewired = rng.random(len(dst)) < 0.1
        dst_copies = np.where(is_rewired, rng.integers(0, copy_count, len(dst)), copy)
        dst_copies -= dst_copies % copies_per_node[dst]
        nodes = pd.DataFrame({"src": src + copy * node_count, "dst": dst + dst_copies * node_count})
        scramble_ids(nodes).to_parquet(directory / f"part-{copy:05}.parquet")
    return directory


def scramble_ids(ids):
    """Apply a bijection to `ids`, so that their order gives no locality."""
    return ids * 2_654_435_761 % 2**32
