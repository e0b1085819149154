"""The state of one job, so that jobs on several threads of a process share nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from kithgraph.runtime.directory_store import DirectoryStore

S = TypeVar("S")

process_resources: set[object] = set()
"""Handles on the resources of lazy results that must last until the process exits."""


class JobContext:
    """A job's state, and the cleanup callbacks that run when it ends."""

    def __init__(self) -> None:
        self.cleanup = contextlib.ExitStack()
        self.scratch_directories: list[Path] = []
        """The job's directories on the driver's disk."""
        self.input_resources: set[object] = set()
        """Handles on the resources of the lazy results that this job reads."""
        self.staging: DirectoryStore | None = None
        """The staging directory next to the output, if the job writes one."""
        self.has_private_cache = False
        """Whether a job with no `staging` also deletes its cached copies of shards when it ends."""
        self.task_progress = 0, 0
        """The completed and total task counts of the running local stage."""
        self._states: dict[type, Any] = {}

    def get_state(self, state_type: type[S]) -> S:
        """Return this job's singleton instance of `state_type`, creating it on first use."""
        if state_type not in self._states:
            self._states[state_type] = state_type()
        state: S = self._states[state_type]
        return state


_current_job: ContextVar[JobContext] = ContextVar("job")


def get_current_job() -> JobContext:
    """Return this thread's job context. Outside a job, create one for the thread's lifetime."""
    if _current_job.get(None) is None:
        job = JobContext()
        job.input_resources = process_resources  # What it loads may outlive the thread.
        _current_job.set(job)
    return _current_job.get()


@contextlib.contextmanager
def open_job_context() -> Iterator[JobContext]:
    """Make a new `JobContext` current within the block. The caller closes its `cleanup`."""
    token = _current_job.set(JobContext())
    try:
        yield _current_job.get()
    finally:
        _current_job.reset(token)
