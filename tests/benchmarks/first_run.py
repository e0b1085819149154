"""The cost of compiling kernels: python -m tests.benchmarks.first_run [CASE...]

`cold` also times the checkout that KITHGRAPH_BASELINE names, if that variable is set.
"""

import os
import shutil
import sys
from pathlib import Path

from tests.benchmarks.harness import DATA, PYTHON, ROOT, create_workspace, print_row, time_command

FIVE_EDGES = "follower,followee\nana,bo\nana,cy\nana,di\neve,bo\neve,cy\n"
PORTABLE_TARGET = ["NUMBA_CPU_NAME=x86-64-v3", "NUMBA_CPU_FEATURES="]


def time_kithgraph(variables, arguments, output_directory):
    """Time the command with `arguments`, and with the environment `variables`, as NAME=VALUE."""
    shutil.rmtree(output_directory, ignore_errors=True)
    command = [*PYTHON, "-m", "kithgraph", *arguments, "--out", output_directory]
    return time_command("env", *variables, *command)


def benchmark_cold_cache(work):
    """Time the README's example and each checkout's demo, with an empty cache and then again."""
    (work / "follows.csv").write_text(FIVE_EDGES)
    example = ["similarity", "--graph", work / "follows.csv", "--top-k", 20]
    for checkout in filter(None, (os.environ.get("KITHGRAPH_BASELINE"), ROOT)):
        demo = ["run", Path(checkout, "conf/demo.toml")]
        variables = [f"PYTHONPATH={checkout}/lib", f"NUMBA_CACHE_DIR={work}/cache"]
        for name, arguments in {"five edges": example, "demo": demo}.items():
            shutil.rmtree(work / "cache", ignore_errors=True)
            cold, warm = (time_kithgraph(variables, arguments, work / "out") for _ in range(2))
            print_row(checkout, name, cold, f"{cold.cpu_seconds:.1f} CPU s", warm)


def benchmark_portable_target(work):
    """Time jobs with kernels for this CPU and for `make dist`'s target: the best of three runs."""
    votes = DATA / "graphs" / "Wiki-Vote.txt"
    site = ["--users", 4000, "--questions", 20000, "--answers", 40000]
    time_kithgraph([], ["generate", "graph", "--scale", 18], work / "edges")
    time_kithgraph([], ["generate", "community", *site], work / "site")
    time_kithgraph([], ["generate", "queries", "--graph", votes, "--count", 3000], work / "queries")
    tables = ["--questions", work / "site/questions", "--answers", work / "site/answers"]
    for arguments in (
        ["graph", "--edges", work / "edges"],
        ["similarity", "--graph", work / "graph", "--top-k", 20],
        ["fit", *tables, "--encoder", "none"],
        ["quint", "--graph", votes, "--queries", work / "queries"],
    ):
        native, portable = (
            min(time_kithgraph(target, arguments, work / arguments[0]) for _ in range(3))
            for target in ([], PORTABLE_TARGET)
        )
        print_row(arguments[0], native, portable, f"{portable.seconds / native.seconds:.2f}×")


CASES = {"cold": benchmark_cold_cache, "portable": benchmark_portable_target}

if __name__ == "__main__":
    for case_name in sys.argv[1:] or CASES:
        with create_workspace() as workspace:
            CASES[case_name](workspace)
