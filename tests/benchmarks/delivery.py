"""`quint`'s delivery rules on Twitter: python -m tests.benchmarks.delivery [cap] [week]

A random tenth of the follows is held out. KITHGRAPH_BENCH_EDGES limits the number of edges.
"""

import os
import sys

import numpy as np
import pandas as pd

import kithgraph
from tests.benchmarks.harness import DATA, KITHGRAPH, create_workspace, print_row, time_command

CAP_OPTIONS = "--max-exposure", 200


def benchmark_cap(workspace):
    """Print the recall, the exposure and the time with and without a cap."""
    test_edges = _prepare_inputs(workspace)
    print_row("top k", "cap", "recall", "largest exposure", "top 1%", "rows", "time", "CPU")
    for top_k in 10, 20:
        for options in (), CAP_OPTIONS:
            timing = _run_quint(workspace, "out", "--top-k", top_k, *options)
            rankings = pd.read_parquet(workspace / "out" / "rankings", columns=["query_id", "node"])
            hits = test_edges.merge(rankings, left_on=["src", "dst"], right_on=["query_id", "node"])
            recalls = hits.src.value_counts() / test_edges.src.value_counts().clip(upper=top_k)
            exposures = rankings.node.value_counts()
            top_count = rankings.query_id.nunique() // 100
            print_row(
                top_k,
                options[-1] if options else "none",
                f"{recalls.fillna(0).mean():.3f}",
                exposures.max(),
                f"{exposures.iloc[:top_count].sum() / len(rankings):.1%}",
                len(rankings),
                timing,
                f"{timing.cpu_seconds:.1f} s",
            )


def benchmark_week(workspace):
    """Print the time of seven nights of ten suggestions, and of the last one with other rules."""
    _prepare_inputs(workspace)

    def time_night(name, output_name, *options):
        timing = _run_quint(workspace, output_name, "--top-k", 10, *options)
        print_row(name, timing, f"{timing.cpu_seconds:.1f} s")

    time_night("no rules", "plain")
    for day in range(1, 8):
        sent_options = "--sent", workspace / "sent", "--as-of", f"2027-01-0{day}"
        time_night(f"--sent, night {day}", f"sent/{day}", *sent_options)
    time_night("all rules, night 7", "sent/7", *sent_options, *CAP_OPTIONS, "--popular-fallback")


def _prepare_inputs(workspace):
    """Write the graph and the model, compile the kernels, and return the held-out edges."""
    edges = pd.read_parquet(DATA / "twitter" / "follows.parquet").set_axis(["src", "dst"], axis=1)
    edges = edges[: int(os.environ.get("KITHGRAPH_BENCH_EDGES", len(edges)))]
    is_held_out = np.random.default_rng(0).random(len(edges)) < 0.1
    kithgraph.publish("graph", workspace / "graph", edges=edges[~is_held_out])
    kithgraph.publish("fit-quint", workspace / "model", graph=workspace / "graph")
    _run_quint(workspace, "warm-up", *CAP_OPTIONS)
    return edges[is_held_out]


def _run_quint(workspace, output_name, *options):
    inputs = "--graph", workspace / "graph", "--model", workspace / "model"
    output = "--out", workspace / output_name, "--overwrite"
    return time_command(*KITHGRAPH, "quint", *inputs, *options, *output)


CASES = {"cap": benchmark_cap, "week": benchmark_week}

if __name__ == "__main__":
    for case_name, run_case in CASES.items():
        if case_name in sys.argv[1:] or not sys.argv[1:]:
            with create_workspace() as directory:
                run_case(directory)
