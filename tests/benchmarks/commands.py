"""The figures of docs/benchmarks/commands.md: python -m tests.benchmarks.commands [CASE...]"""

import json
import shutil
import sys
from functools import partial

import duckdb

from tests.benchmarks.harness import (
    DATA,
    ENVIRONMENT,
    KITHGRAPH,
    PYTHON,
    build_submit_command,
    create_workspace,
    print_row,
    time_command,
)
from tests.benchmarks.inputs import write_posts
from tests.cluster.servers import run_connect_server

BARE_SPARK = (
    "from pyspark.sql import SparkSession as S;"
    "S.builder.config('spark.ui.enabled', 'false').getOrCreate().stop()"
)
FROM_PYTHON = (
    "import json, kithgraph, sys; kithgraph.publish(sys.argv[1], **json.loads(sys.argv[2]))"
)
FIVE_EDGES = (
    "import kithgraph, pandas;"
    "edges = pandas.DataFrame({'src': list('aabbc'), 'dst': list('xyxzx')});"
    "similar = kithgraph.similarity(edges, top_k=2, output_type='%s');"
    "similar.toPandas() if hasattr(similar, 'toPandas') else similar"
)


def benchmark_output_types():
    """Time a process that computes the similarity of a five-edge pandas table."""
    time_command(*PYTHON, "-c", FIVE_EDGES % "pandas")  # Warms the kernel cache.
    for output_type in ("pandas", "polars", "arrow", "spark"):
        timing = time_command(*PYTHON, "-c", FIVE_EDGES % output_type)
        print_row(output_type, timing, f"{timing.cpu_seconds:.1f} CPU s")


def benchmark_small_inputs(work, interfaces):
    """Time every command through each of `interfaces`, on Wiki-Vote and Beer."""
    votes = DATA / "graphs" / "Wiki-Vote.txt"
    site = work / "stackexchange"
    _time_job("generate queries", {"graph": votes}, work)
    print_row("bare Spark start and stop", time_command(*PYTHON, "-c", BARE_SPARK))
    print_row("--help", time_command(*KITHGRAPH, "fit", "--help"))
    tables = {"questions": site / "questions", "answers": site / "answers"}
    for job, options in {
        "graph": {"edges": votes},
        "similarity": {"graph": votes, "top_k": 20},
        "laplacian": {"similarity": work / "similarity"},
        "embed": {"graph": votes, "clusters": 20},
        "quint": {"graph": votes, "queries": work / "generate queries"},
        "stackexchange": {"dump": DATA / "qa" / "beer"},
        "fit": tables,
        "route": {"model": work / "fit", "questions": site / "questions"},
        "components": {"similarity": work / "similarity"},
        "expertsrank": tables,
        "evaluate routes": {"routes": work / "route", "answers": site / "answers"},
        "evaluate experts": tables,
        "evaluate quint": {"graph": votes},
        "generate queries": {"graph": votes},
        "generate graph": {"scale": 12},
        "generate community": {},
    }.items():
        _time_job(job, options, work)  # Warms the kernel cache.
        print_row(job, *(_time_job(job, options, work, interface) for interface in interfaces))
    print_row("show", time_command(*KITHGRAPH, "show", work / "route"))
    print_row("run", time_command(*KITHGRAPH, "run", "conf/demo.toml", "--out", work / "demo"))


def benchmark_input_growth(work, interfaces):
    """Time every command on generated CSV inputs, at a tenth of their size and at full size."""
    small_timings = {}
    for job, options in generate_growth_jobs(work, 1).items():
        _time_job(job, options, work)  # Warms the kernel cache.
        small_timings[job] = _time_job(job, options, work)
    for job, options in generate_growth_jobs(work, 10).items():
        print_row(
            job,
            small_timings[job],
            *(_time_job(job, options, work, interface) for interface in interfaces),
        )


def generate_growth_jobs(work, factor):
    """Write inputs scaled by `factor`, and return each command's options for them.

    The inputs are CSV: a bipartite graph with string ids, and questions with long bodies.
    """
    site = work / "generate community"
    sizes = {"users": 400, "questions": 2000, "answers": 4000}
    edges, few_edges, questions = (work / f"{name}.csv" for name in ("all", "few", "questions"))
    sizes = {name: size * factor for name, size in sizes.items()}
    _time_job(site.name, sizes, work)
    for path, row_count in (edges, 1_000_000 * factor), (few_edges, 20_000 * factor):
        duckdb.sql(f"""
            SELECT 'member/' || i // 20 AS follower,
                'topic/' || hash(i) % {row_count // 100} AS followee
            FROM range({row_count}) t(i)
        """).write_csv(str(path))
    duckdb.read_parquet(f"{site}/questions/*.parquet").select(
        "question_id, title, created_at, repeat('<p>' || title || '</p>', 60) AS body"
    ).write_csv(str(questions))
    write_posts(work / "Posts.xml", 0.05 * factor)
    tables = {"questions": questions, "answers": site / "answers"}
    no_encoder = {"encoder": "none"}  # Otherwise only the larger site would load an encoder.
    return {
        "graph": {"edges": edges, "undirected": True},
        "similarity": {"graph": work / "graph", "top_k": 20},
        "laplacian": {"similarity": work / "similarity"},
        "embed": {"graph": work / "graph", "clusters": 20},
        "generate queries": {"graph": work / "graph", "count": 200 * factor},
        "quint": {"graph": work / "graph", "queries": work / "generate queries"},
        "evaluate quint": {"graph": few_edges, "undirected": True},
        "stackexchange": {"dump": work / "Posts.xml"},
        "fit": tables | no_encoder,
        "route": {"model": work / "fit", "questions": questions},
        "evaluate routes": {"routes": work / "route", "answers": site / "answers"},
        "evaluate experts": tables | no_encoder,
        "expertsrank": tables | {"questions": site / "questions"},
        "components": {"similarity": edges},
        "generate graph": {"scale": 16, "edge_factor": 16 * factor, "string_ids": True},
        "generate community": {name: 10 * size for name, size in sizes.items()},
    }


def _format_flags(options):
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


def _build_cli_command(job, options):
    return [*KITHGRAPH, *job.split(), *_format_flags(options)]


def _build_spark_submit_command(job, options):
    submit, *arguments = build_submit_command(job.split()[0])
    return [submit, *arguments, *job.split()[1:], *_format_flags(options)]


def _build_python_command(job, options):
    return [*PYTHON, "-c", FROM_PYTHON, job, json.dumps(options, default=str)]


def _build_connect_command(url, job, options):
    return _build_cli_command(job, options | {"master": url})


def _time_job(job, options, work, interface=_build_cli_command):
    """Time `job` through `interface`, writing to the directory `work / job`."""
    shutil.rmtree(work / job, ignore_errors=True)
    return time_command(*interface(job, {**options, "out": work / job}))


CASES = {
    "small": benchmark_small_inputs,
    "growth": benchmark_input_growth,
}

if __name__ == "__main__":
    if "output-types" in sys.argv or len(sys.argv) == 1:
        benchmark_output_types()
    for name, run_case in CASES.items():
        if name in sys.argv or len(sys.argv) == 1:
            with create_workspace() as work, run_connect_server(work, {}, env=ENVIRONMENT) as url:
                connect = partial(_build_connect_command, url)
                run_case(
                    work,
                    [
                        _build_cli_command,
                        _build_spark_submit_command,
                        _build_python_command,
                        connect,
                    ],
                )
