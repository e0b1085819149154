"""`localized` against a plain walk: python -m tests.benchmarks.localized [GRAPH...]

A GRAPH is an R-MAT scale, a prepared graph or an edge list. Times are CPU time on one core, for the
second run of each query, when the pages that it reads are resident.
"""

import sys
import time
import tracemalloc

import numpy as np
import pyarrow.parquet as pq

from kithgraph.proximity.online import Proximity
from tests.benchmarks.harness import DATA, KITHGRAPH, create_workspace, print_row, time_command

QUERY_COUNT = 300
DEFAULT_GRAPHS = [str(DATA / "twitter" / "follows.parquet"), "16", "18", "20"]


def benchmark_query_cost(workspace, name):
    """Print the mean time of a query by each method, and `localized`'s peak allocation."""
    graph = workspace / "graph" if name.isdigit() else name
    if name.isdigit():
        time_command(*KITHGRAPH, "generate", "graph", "--scale", name, "--out", workspace / "edges")
        time_command(*KITHGRAPH, "graph", "--edges", workspace / "edges", "--out", graph)
    options = "--graph", graph, "--count", QUERY_COUNT, "--out", workspace / "queries"
    time_command(*KITHGRAPH, "generate", "queries", *options)
    rows = pq.read_table(workspace / "queries").to_pylist()
    queries = [(row["source"], row["positives"], row["negatives"]) for row in rows]
    plain, localized = (Proximity(graph, method=method) for method in ("rwr", "localized"))
    for query in queries:
        plain.query(*query)
    preferences_met = np.mean([localized.query(*query).preferences_met for query in queries])
    plain_ms, localized_ms = np.mean(
        [[_time_query_ms(method, query) for method in (plain, localized)] for query in queries], 0
    )
    tracemalloc.start()
    for query in queries:
        localized.query(*query)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print_row(
        name,
        f"{plain_ms:.1f} ms",
        f"{localized_ms:.1f} ms",
        f"{localized_ms / plain_ms:.2f}",
        f"{peak_bytes / 1e6:.1f} MB",
        f"{preferences_met:.1%}",
    )


def _time_query_ms(proximity, query):
    started = time.process_time()
    proximity.query(*query)
    return 1000 * (time.process_time() - started)


if __name__ == "__main__":
    print_row("Graph", "rwr", "localized", "Ratio", "Peak allocation", "Preferences met")
    for name in sys.argv[1:] or DEFAULT_GRAPHS:
        with create_workspace() as workspace:
            benchmark_query_cost(workspace, name)
