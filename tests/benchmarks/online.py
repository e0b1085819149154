"""`Proximity` on Twitter: latency, and two threads against one. python -m tests.benchmarks.online

KITHGRAPH_BENCH_BASELINE may name a checkout of another version, which is measured on the same
queries. KITHGRAPH_BENCH_QUERIES sets their number.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import kithgraph
from tests.benchmarks.harness import DATA, ENVIRONMENT, PYTHON, ROOT, create_workspace, print_row

EDGES = DATA / "twitter" / "follows.parquet"
QUERY_COUNT = int(os.environ.get("KITHGRAPH_BENCH_QUERIES", 1000))
REPEAT_COUNT = 3


def benchmark_versions(workspace):
    """Write the queries, and measure each version in a process of its own."""
    stored = kithgraph.publish(
        "generate queries", workspace / "queries", graph=EDGES, count=QUERY_COUNT
    )
    rows = stored.table().to_arrow().to_pylist()
    queries_path = workspace / "queries.json"
    queries_path.write_text(
        json.dumps([[row["source"], row["positives"], row["negatives"]] for row in rows])
    )
    print_row("version", "queries", "median", "99th percentile", "1 thread", "2 threads", "ratio")
    for checkout in filter(None, [ROOT, os.environ.get("KITHGRAPH_BENCH_BASELINE")]):
        subprocess.run(
            [*PYTHON, "-m", "tests.benchmarks.online", queries_path],
            cwd=ROOT,
            env=ENVIRONMENT | {"PYTHONPATH": f"{checkout}/lib"},
            check=True,
        )


def measure_imported_version(queries):
    """Print the latency and the throughput of `queries`, without their feedback and with it."""
    proximity = kithgraph.Proximity(EDGES)
    variants = {"no feedback": [query[:1] for query in queries], "with feedback": queries}
    for name, variant in variants.items():
        time_queries(proximity, variant)  # Loads the kernels and the graph's pages.
        milliseconds = 1000 * np.array(time_queries(proximity, variant))
        rates = [
            [measure_throughput(proximity, variant, thread_count) for thread_count in (1, 2)]
            for _ in range(REPEAT_COUNT)
        ]
        one_thread, two_threads = np.median(rates, axis=0)
        print_row(
            Path(kithgraph.__file__).parents[2],
            name,
            *(f"{value:.2f} ms" for value in np.percentile(milliseconds, [50, 99])),
            f"{one_thread:,.0f}/s",
            f"{two_threads:,.0f}/s",
            f"{two_threads / one_thread:.2f}×",
        )


def time_queries(proximity, queries):
    """Return the seconds that each of `queries` takes."""
    seconds = []
    for query in queries:
        started = time.perf_counter()
        proximity.query(*query)
        seconds.append(time.perf_counter() - started)
    return seconds


def measure_throughput(proximity, queries, thread_count):
    """Return the queries per second of `thread_count` threads that take turns from `queries`."""
    pending_queries = iter(queries)
    started = time.perf_counter()
    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(lambda _: time_queries(proximity, pending_queries), range(thread_count)))
    return len(queries) / (time.perf_counter() - started)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_imported_version(json.loads(Path(sys.argv[1]).read_text()))
    else:
        with create_workspace() as directory:
            benchmark_versions(directory)
