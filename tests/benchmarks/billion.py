"""graph → linked pairs → Laplacian on R-MAT: python -m tests.benchmarks.billion [local] [SCALE]

Scale 26, the default, is a billion edges. It runs on two separate executors, or on a local master.
"""

import sys

import duckdb

from tests.benchmarks.harness import (
    KITHGRAPH,
    build_cluster_options,
    create_workspace,
    get_free_disk_gb,
    print_row,
    read_task_metrics,
    time_command,
)

SAMPLE_SIZE = 1000


def run_benchmark(scale, workspace, is_local=False):
    """Time graph, similarity and laplacian on an R-MAT graph of `scale`, then verify them."""
    edges = workspace / "edges"
    graph = workspace / "graph"
    similarity = workspace / "similarity"
    time_command(*KITHGRAPH, "generate", "graph", "--scale", scale, "--out", edges)
    print_row("edges", f"{_measure_directory_gb(edges):.1f} GB")
    steps = [
        ["graph", "--edges", edges],
        ["similarity", "--graph", graph],
        ["laplacian", "--similarity", similarity],
    ]
    time_pipeline(steps, workspace, is_local)
    verify_sampled_pairs(workspace)


def time_pipeline(steps, workspace, is_local=False):
    """Run each of `steps` into `workspace / command`, and print its time and resource use."""
    initial_free_gb = get_free_disk_gb() + _measure_directory_gb(workspace)
    for command, *inputs in steps:
        (log := workspace / f"{command}.log").mkdir()
        options = [] if is_local else build_cluster_options(log)
        timing = time_command(
            *KITHGRAPH, command, *inputs, *options, "--out", workspace / command, verbose=True
        )
        tasks = read_task_metrics(log)
        seconds = sum(task["Executor Run Time"] for task in tasks) / 1000
        print_row(
            command,
            timing,
            f"{seconds:,.0f} s in {len(tasks)} tasks",
            f"{sum(task['Result Size'] for task in tasks) / 1e6:,.1f} MB to the driver",
            f"driver {timing.driver_resident_gb:.2f} GB, worker {timing.worker_resident_gb:.2f} GB",
            f"disk {initial_free_gb - timing.min_free_disk_gb:.1f} GB",
            f"output {_measure_directory_gb(workspace / command):.1f} GB",
        )


def verify_sampled_pairs(workspace):
    """Check a sample of edges' scores, zeros included, against DuckDB on the raw edges."""
    db = duckdb.connect()
    for name in "edges", "similarity", "laplacian":
        db.read_parquet(f"{workspace / name}/*.parquet").create_view(name)
    db.execute(f"""
        CREATE TABLE pairs AS SELECT DISTINCT least(src, dst) AS a, greatest(src, dst) AS b
        FROM (FROM edges USING SAMPLE {SAMPLE_SIZE} (reservoir, 0)) WHERE src != dst;
        CREATE TABLE users AS SELECT a AS id FROM pairs UNION SELECT b FROM pairs;
    """)
    sets = dict(
        db.sql("""
            SELECT src, list(DISTINCT dst) FROM edges SEMI JOIN users ON src = id
            WHERE src != dst GROUP BY src
        """).fetchall()
    )
    written = db.sql("""
        SELECT a, b, coalesce(weight, 0), coalesce(value, 0) FROM pairs
        LEFT JOIN (FROM similarity SEMI JOIN pairs ON src = a AND dst = b) ON src = a AND dst = b
        LEFT JOIN (FROM laplacian SEMI JOIN pairs ON col = a AND "row" = b) ON col = a AND "row" = b
    """).fetchall()
    assert len(written) == len(db.table("pairs"))
    for a, b, weight, value in written:
        left, right = set(sets.get(a, ())), set(sets.get(b, ()))
        assert weight == -value == len(left & right) / len(left | right), (a, b)
    print(f"{len(written)} sampled pairs are exact; {sum(w[2] == 0 for w in written)} are zeros.")


def _measure_directory_gb(directory):
    return sum(file.stat().st_size for file in directory.rglob("*")) / 1e9


if __name__ == "__main__":
    with create_workspace() as temporary:
        run_benchmark(
            int(next(filter(str.isdecimal, sys.argv), 26)), temporary, "local" in sys.argv
        )
