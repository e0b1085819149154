"""Approximate top 20 on scaled real graphs: python -m tests.benchmarks.top_k [CASE...] [COPIES]

The cases `small` and `large` have 128 copies. `billion`, which runs only if named, has 640.
"""

import json
import sys

import duckdb

from tests.benchmarks.billion import time_pipeline
from tests.benchmarks.harness import (
    KITHGRAPH,
    create_workspace,
    print_row,
    time_command,
)
from tests.benchmarks.scaled_graphs import write_scaled_graph

TOP_20 = ("--top-k", 20)
SIZE_CLASS = "1 + (followees > 8)::INT + (followees > 32)::INT + (followees > 128)::INT"
TIMED_SAMPLE_MODULUS = 50
CHECKED_USERS_PER_CLASS = 1000


def benchmark_small_graphs(copy_count=128):
    for name in "Bitcoin OTC", "Wiki-Vote", "Advogato":
        _compare_with_exact(name, copy_count, sample_modulus=1)


def benchmark_large_graphs(copy_count=128):
    for name in "Slashdot", "Twitter":
        _compare_with_exact(name, copy_count, TIMED_SAMPLE_MODULUS)


def benchmark_billion_edges(copy_count=640):
    """Run `graph` and the approximate top 20 on two executors, and check a sample."""
    with create_workspace() as work:
        write_scaled_graph("Twitter", copy_count, work / "edges")
        steps = [
            ["graph", "--edges", work / "edges"],
            ["similarity", "--graph", work / "graph", *TOP_20, "--approximate"],
        ]
        time_pipeline(steps, work)
        duckdb.sql(f"""
            SELECT id AS user_id FROM '{work}/graph/*.parquet' WHERE followees > 0
            QUALIFY row_number() OVER (PARTITION BY {SIZE_CLASS} ORDER BY hash(id))
                <= {CHECKED_USERS_PER_CLASS}
        """).write_parquet(str(work / "sources.parquet"))
        _time_top_20(work, "exact", "--sources", work / "sources.parquet")
        print_row(f"Twitter × {copy_count}", *_compare_rows(work))


def _compare_with_exact(name, copy_count, sample_modulus):
    """Time both searches on a prepared graph. Exact search takes 1 in `sample_modulus` users."""
    with create_workspace() as work:
        write_scaled_graph(name, copy_count, work / "edges")
        time_command(*KITHGRAPH, "graph", "--edges", work / "edges", "--out", work / "graph")
        seconds = _time_top_20(work, "similarity", "--approximate").seconds
        if sample_modulus == 1:
            exact_seconds = _time_top_20(work, "exact").seconds
        else:
            duckdb.sql(f"""
                SELECT id AS user_id FROM '{work}/graph/*.parquet'
                WHERE hash(id) % {sample_modulus} = 0
            """).write_parquet(str(work / "sources.parquet"))
            timing = _time_top_20(work, "exact", "--sources", work / "sources.parquet")
            stage_seconds = _read_manifest(work / "exact")["timings"]
            search_seconds = stage_seconds["Computing and writing the result"]
            exact_seconds = timing.seconds + (sample_modulus - 1) * search_seconds
        print_row(
            f"{name} × {copy_count}",
            f"{seconds:,.1f} s",
            f"exact {'' if sample_modulus == 1 else 'about '}{exact_seconds:,.1f} s",
            f"{exact_seconds / seconds:.1f}×",
            *_compare_rows(work),
        )


def _time_top_20(work, output_name, *options):
    graph_options = "--graph", work / "graph", *TOP_20, *options
    return time_command(*KITHGRAPH, "similarity", *graph_options, "--out", work / output_name)


def _read_manifest(directory):
    return json.loads((directory / "_manifest.json").read_text())


def _compare_rows(work):
    """Check the lists flagged `exact`, and return the measured and reported recalls as text."""
    db = duckdb.connect()
    db.execute(f"""
        CREATE VIEW expected AS FROM '{work}/exact/*.parquet';
        CREATE TABLE users AS
        SELECT src, min(weight) AS min_weight, count(*) AS row_count,
            sum(hash(dst, weight, rank)) AS digest, any_value({SIZE_CLASS}) AS size_class
        FROM expected JOIN '{work}/graph/*.parquet' ON id = src GROUP BY src;
        CREATE TABLE found AS
        SELECT src, count_if(weight >= min_weight) AS hit_count, bool_and("exact") AS is_flagged,
            sum(hash(dst, weight, rank)) AS found_digest
        FROM '{work}/similarity/*.parquet' JOIN users USING (src) GROUP BY src;
    """)
    classes = db.sql("""
        SELECT sum(hit_count) / sum(row_count), count_if(is_flagged) / count(*),
            count_if(is_flagged AND digest != found_digest)
        FROM users LEFT JOIN found USING (src) GROUP BY size_class ORDER BY size_class
    """).fetchall()
    recalls, flagged_fractions, mismatch_counts = zip(*classes, strict=True)
    assert not any(mismatch_counts)
    reported = _read_manifest(work / "similarity")["facts"]["recall_by_size"].values()
    return (
        "recall by class " + ", ".join(f"{recall:.3f}" for recall in recalls),
        "reported " + ", ".join(f"{facts['recall']:.3f}" for facts in reported),
        "budget scales " + ", ".join(str(facts["budget_scale"]) for facts in reported),
        "flagged exact " + ", ".join(f"{fraction:.2f}" for fraction in flagged_fractions),
    )


CASES = {
    "small": benchmark_small_graphs,
    "large": benchmark_large_graphs,
    "billion": benchmark_billion_edges,
}

if __name__ == "__main__":
    with create_workspace() as warm:  # Kernels are compiled once for an installation.
        time_command(*KITHGRAPH, "generate", "graph", "--scale", 8, "--out", warm / "graph")
        _time_top_20(warm, "similarity", "--approximate", "--budget", 100)
    copy_counts = [int(word) for word in sys.argv[1:] if word.isdecimal()]
    for case in [word for word in sys.argv[1:] if not word.isdecimal()] or ["small", "large"]:
        CASES[case](*copy_counts)
