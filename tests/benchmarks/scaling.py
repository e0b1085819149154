"""One executor against two: python -m tests.benchmarks.scaling [CASE...]

A standalone cluster, one core for each executor. Bytes come from Spark's event log.
"""

import os
import sys

import pandas as pd

from tests.benchmarks.experts import extend_bodies
from tests.benchmarks.harness import (
    KITHGRAPH,
    create_workspace,
    format_speedup,
    print_row,
    read_task_metrics,
    time_command,
)
from tests.cluster.standalone import run_standalone_cluster


def benchmark_similarity(workspace, scales=(21,)):
    for scale in scales:
        (directory := workspace / str(scale)).mkdir()
        _compare_executor_counts(
            directory, "similarity", "--graph", _prepare_rmat_graph(directory, scale), "--top-k", 20
        )


def benchmark_quint(workspace, method="margin", scale=20, count=12_000):
    graph = _prepare_rmat_graph(workspace, scale, "--undirected")
    queries = workspace / "queries"
    time_command(
        *KITHGRAPH, "generate", "queries", "--graph", graph, "--count", count, "--out", queries
    )
    _compare_executor_counts(
        workspace, "quint", "--graph", graph, "--queries", queries, "--method", method
    )


def benchmark_localized(workspace):
    benchmark_quint(workspace, "localized", scale=16, count=16_000)


def benchmark_fit(workspace):
    """Time a fit with many long questions per user, so that passes are long and factors small."""
    _compare_executor_counts(workspace, "fit", *_generate_long_questions(workspace))


def benchmark_fit_passes(workspace, **sizes):
    """Print the passes until the objective has settled, and until the gap is certified."""
    options = _generate_long_questions(workspace, **sizes)
    timing = time_command(*KITHGRAPH, "fit", *options, "--out", workspace / "model")
    history = pd.read_parquet(workspace / "model" / "history").sort_values("passes")
    final = history.iloc[-1]
    settled_passes = history.passes[history.objective <= 1.00002 * final.objective].min()
    print_row("fit", timing, settled_passes, f"{final.passes:.0f}", f"gap {final.gap:.1e}")


def _generate_long_questions(workspace, question_count=1_500_000, user_count=20_000):
    """Write a site whose questions have over 100 words, and return `fit`'s input options."""
    site = workspace / "site"
    sizes = "--questions", question_count, "--answers", 2 * question_count, "--users", user_count
    time_command(*KITHGRAPH, "generate", "community", *sizes, "--out", site)
    questions = extend_bodies(pd.read_parquet(site / "questions"))
    questions.to_parquet(workspace / "questions.parquet", row_group_size=50_000)
    return "--questions", workspace / "questions.parquet", "--answers", site / "answers"


def _prepare_rmat_graph(workspace, scale, *options):
    time_command(*KITHGRAPH, "generate", "graph", "--scale", scale, "--out", workspace / "edges")
    time_command(
        *KITHGRAPH, "graph", "--edges", workspace / "edges", *options, "--out", workspace / "graph"
    )
    return workspace / "graph"


def _compare_executor_counts(workspace, *job):
    """Run the command `job` on one executor and on two, and print the times and the speedup."""
    timings = []
    for executor_count in 1, 2:
        (directory := workspace / f"cluster{executor_count}").mkdir()
        log = {"enabled": "true", "dir": directory, "compress": "false", "rolling.enabled": "false"}
        conf = {f"eventLog.{key}": value for key, value in log.items()}
        conf |= {"cores.max": executor_count, "ui.enabled": "false", "driver.host": "127.0.0.1"}
        options = [f"--conf=spark.{key}={value}" for key, value in conf.items()]
        with run_standalone_cluster(directory, dict(os.environ)) as master:
            timings.append(
                time_command(
                    *KITHGRAPH, *job, *options, "--master", master, "--out", directory / "out"
                )
            )
        print_row(job[0], executor_count, timings[-1], *_summarize_tasks(directory))
    print_row(job[0], "gain", format_speedup(timings[1], timings[0]))


def _summarize_tasks(directory):
    """Return formatted task time, shuffled bytes and result bytes from the event log."""
    tasks = read_task_metrics(directory)
    sizes = [
        sum(task["Shuffle Write Metrics"]["Shuffle Bytes Written"] for task in tasks),
        sum(task["Result Size"] for task in tasks),
    ]
    seconds = sum(task["Executor Run Time"] for task in tasks) / 1000
    return f"{seconds:,.0f} s in {len(tasks):,} tasks", *(f"{size / 1e6:,.0f} MB" for size in sizes)


CASES = {
    "similarity": benchmark_similarity,
    "quint": benchmark_quint,
    "localized": benchmark_localized,
    "fit": benchmark_fit,
    "passes": benchmark_fit_passes,
}

if __name__ == "__main__":
    for name, run_case in CASES.items():
        if name in sys.argv or len(sys.argv) == 1:
            with create_workspace() as workspace:
                run_case(workspace)
