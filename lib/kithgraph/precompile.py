"""Fill the kernel cache by running commands on small generated inputs.

`python -m kithgraph.precompile` runs every job below on two processes. With job names as
arguments, it runs those jobs and the ones that they read.
"""

import contextlib
import functools
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from numba.core import event

from kithgraph.commands import COMMANDS
from kithgraph.runtime import launch_settings, session

_SITE = {"questions": "@site/questions", "answers": "@site/answers"}
_FIT = _SITE | {"laplacian": "@laplacian", "encoder": "none"}
_ROUTE = {"model": "@fit", "questions": "@site/new_questions"}
_QUINT = {"graph": "@graph", "queries": "@queries"}
_TOP_K = {"graph": "@graph", "top_k": 5}
_DATED = {"edges": "@site/answers", "src": "user_id", "dst": "question_id"}

_JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "site": ("generate community", {"users": 300, "questions": 2000, "answers": 4000}),
    "graph": ("graph", {"edges": "@site/follows"}),
    "similarity": ("similarity", _TOP_K),
    "laplacian": ("laplacian", {"similarity": "@similarity"}),
    "embed": ("embed", {"graph": "@graph", "dimensions": 8, "clusters": 4}),
    "fit": ("fit", _FIT),
    "route": ("route", _ROUTE),
    "route-capped": ("route", _ROUTE | {"max_load": 2, "explore": 0.2}),
    "route-retrieval": ("route", _ROUTE | {"rerank": False}),
    "fit-paper": ("fit", _FIT | {"objective": "paper", "max_iterations": 5}),
    "sharded-fit": ("fit", _FIT | {"tune": False, "rerank": False, "max_iterations": 5}),
    "evaluate-experts": ("evaluate experts", _FIT | {"max_questions": 50, "max_iterations": 5}),
    "string-edges": ("generate graph", {"scale": 8, "string_ids": True}),
    "string-similarity": ("similarity", _TOP_K | {"graph": "@string-edges"}),
    "sharded-graph": ("graph", {"edges": "@site/follows"}),
    "sharded-similarity": ("similarity", _TOP_K | {"graph": "@sharded-graph"}),
    "sharded-string-similarity": ("similarity", _TOP_K | {"graph": "@string-edges"}),
    "linked": ("similarity", {"graph": "@graph", "min_similarity": 0.1}),
    "pairs": ("similarity", {"graph": "@graph", "pairs": "@site/follows"}),
    "approximate": ("similarity", _TOP_K | {"approximate": True, "budget": 16}),
    "weighted-graph": ("graph", {"edges": "@similarity", "weight": "weight"}),
    "weighted": (
        "similarity",
        {"graph": "@weighted-graph", "top_k": 5, "measure": "weighted-jaccard"}
        | {"max_popularity": 10},
    ),
    "dated-graph": ("graph", _DATED | {"bipartite": True}),
    "dated-quint": ("fit-quint", {"graph": "@dated-graph"}),
    "evaluate-quint": ("evaluate quint", {"graph": "@graph", "query_count": 10}),
    "quint-capped": ("quint", _QUINT | {"model": "@fit-quint", "max_exposure": 2}),
    **{
        f"quint-{method}": ("quint", _QUINT | {"method": method})
        for method in ("rwr", "localized", "rank-one", "taylor", "basic")
    },
    "sources": ("generate queries", {"graph": "@graph", "positives": 0, "negatives": 0}),
    "quint-sources": ("quint", _QUINT | {"queries": "@sources", "model": "@fit-quint"}),
    "queries": ("generate queries", {"graph": "@graph", "count": 10}),
    "fit-quint": ("fit-quint", {"graph": "@graph"}),
    "quint": ("quint", _QUINT | {"model": "@fit-quint"}),
}
"""Each job's command and options. "@name" is the output of the job `name`. A job that has the name
of its command compiles the kernels of that command's default options."""


@contextlib.contextmanager
def compile_in_background(command_names: Sequence[str]) -> Iterator[None]:
    """If the block misses the cache, compile the kernels of `command_names` in a second process.

    That process starts with the last command, and the two share their work through the cache.
    """
    job_names = [name for name in reversed(command_names) if name in _JOBS]
    with contextlib.ExitStack() as stack:
        if job_names and not session.is_required() and session.get_core_count() > 1:
            listener = _FirstCompileListener(
                lambda: stack.enter_context(_start_process(job_names, subprocess.DEVNULL))
            )
            stack.enter_context(event.install_listener("numba:compile", listener))
        yield


class _FirstCompileListener(event.Listener):  # type: ignore[misc]
    """Calls `callback` once, when numba first compiles a function."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = functools.cache(callback)

    def on_start(self, _event: object) -> None:
        self._callback()

    def on_end(self, _event: object) -> None:
        """Do nothing."""


@contextlib.contextmanager
def _start_process(job_names: Sequence[str], stderr: int | None = None) -> Iterator[Any]:
    """Yield a process that runs `job_names`. Kill it and delete its files when the block ends."""
    with tempfile.TemporaryDirectory(prefix="kithgraph-precompile-") as directory:
        environment = os.environ | {"TMPDIR": directory, "SPARK_LOCAL_DIRS": directory}
        environment.pop("PYSPARK_GATEWAY_PORT", None)  # Detaches it from spark-submit's JVM.
        command = [sys.executable, "-m", "kithgraph.precompile", *job_names]
        with subprocess.Popen(command, cwd=directory, env=environment, stderr=stderr) as process:
            try:
                yield process
            finally:
                process.kill()


def _run_job(name: str, directory: Path) -> None:
    """Write the job `name` to `directory`, after the jobs that it reads, unless it is there."""
    if (directory / name).exists():
        return
    command_name, options = _JOBS[name]
    inputs = {key: value[1:] for key, value in options.items() if str(value).startswith("@")}
    for path in inputs.values():
        _run_job(path.partition("/")[0], directory)
    paths = {key: str(directory / path) for key, path in inputs.items()}
    task_memory = "64k" if name.startswith("sharded") else "1g"
    launch_settings.configure("local[1]", {"spark.kithgraph.taskMemory": task_memory})
    command = COMMANDS[command_name]
    command.publish(command.settings_class.from_options(options | paths), str(directory / name))


def main(job_names: Sequence[str]) -> None:
    """Run `job_names`. If it is empty, run QUINT's jobs in one process and the rest in another."""
    logging.disable(logging.WARNING)
    if not job_names:
        quint_jobs = [name for name in _JOBS if "quint" in name]
        other_jobs = [name for name in _JOBS if name not in quint_jobs]
        with _start_process(quint_jobs) as first, _start_process(other_jobs) as second:
            sys.exit(first.wait() or second.wait())
    with tempfile.TemporaryDirectory() as directory:
        for name in job_names:
            _run_job(name, Path(directory))


if __name__ == "__main__":
    main(sys.argv[1:])
