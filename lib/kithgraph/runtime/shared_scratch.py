"""Open shared directories, and remove a job's shared scratch directory and caches when it ends."""

import atexit
import contextlib
import hashlib
import os
import shutil
import uuid
from pathlib import Path

from kithgraph.errors import UserError
from kithgraph.runtime import deployment, scratch, session, task_errors, workers
from kithgraph.runtime.directory_store import DirectoryStore, open_store
from kithgraph.runtime.job_context import get_current_job
from kithgraph.runtime.scratch import SCRATCH_SETTING
from kithgraph.runtime.shared_directory import SharedDirectory, get_machine_cache
from kithgraph.runtime.tasks import parallelize


def get_shared_scratch() -> SharedDirectory:
    """Return the job's directory for intermediate arrays, which every machine can reach."""
    return get_current_job().get_state(_JobScratch).directory


def open_shared_directory(store: DirectoryStore) -> SharedDirectory:
    """Return the directory `store`, with the current job's cache."""
    return SharedDirectory(store, get_current_job().get_state(_JobCache).get_directory(store.path))


class _JobScratch:
    """The shared scratch directory of one job."""

    def __init__(self) -> None:
        job = get_current_job()
        configured_parent = session.get_setting(SCRATCH_SETTING)
        if deployment.is_local() and not configured_parent:
            self._open_directory(open_store(scratch.create_scratch_directory().as_uri()))
            return
        name = f"_kithgraph_scratch_{uuid.uuid4().hex}"
        if job.staging and not configured_parent:
            store = job.staging / name
        else:
            store = open_store(f"{configured_parent or _get_warehouse_directory()}/{name}")
        self._open_directory(store)
        if store.is_mounted:
            Path(store.path).mkdir(parents=True)
        atexit.register(self._delete_directory)  # A job with a lazy result ends with the process.
        job.cleanup.callback(self._delete_directory)
        if not deployment.is_local():
            parallelize([0]).map(lambda _: _check_writable(store)).collect()

    def _open_directory(self, store: DirectoryStore) -> None:
        self.directory = open_shared_directory(store)
        scratch.remove_at_job_end(self.directory.driver_cache)

    def _delete_directory(self) -> None:
        atexit.unregister(self._delete_directory)
        with contextlib.suppress(Exception):  # Spark, which reaches the store, may have stopped.
            self.directory.store.delete()


def _get_warehouse_directory() -> str:
    with task_errors.detect_refusal(
        f"reading spark.sql.warehouse.dir, so set {SCRATCH_SETTING} to a shared directory"
    ):
        return str(session.get_spark().conf.get("spark.sql.warehouse.dir"))


def _check_writable(store: DirectoryStore) -> None:
    """In a task, write a file to `store`, so that a job without access fails early."""
    probe = store / f"probe.{uuid.uuid4().hex}"
    try:
        if store.is_mounted:
            store.require_disk_path()
        probe.write_bytes(b"")
        probe.delete()
    except (UserError, PermissionError) as error:
        spark_user = None if store.disk_path else workers.get_spark_user()
        raise UserError(
            f"Tasks run as the user {spark_user or workers.get_os_user()}, and cannot write to the "
            f"scratch directory: {error}\nGrant that user write access, or pass "
            f"--conf {SCRATCH_SETTING}=DIR with a directory that every machine can write."
        ) from None


class _JobCache:
    """A job's cache directory on every machine. Jobs with lazy results share the process's."""

    def __init__(self) -> None:
        job = get_current_job()
        self._is_shared = not (job.staging or job.has_private_cache)
        self._root = (
            scratch.get_process_scratch() if self._is_shared else scratch.create_scratch_directory()
        )
        if job.staging and not deployment.is_local():
            job.cleanup.push(self._clear_executors)

    def get_directory(self, source_path: str) -> Path:
        """Return the cache for the files in `source_path`, which can be removed along with them."""
        if not self._is_shared:
            return self._root
        digest = hashlib.sha256(os.fsencode(f"{self._root}\0{source_path}")).hexdigest()
        directory = self._root / f"cache-{digest[:32]}"
        directory.mkdir(exist_ok=True)
        return directory

    def _clear_executors(self, exception_type: object, *_: object) -> None:
        """Delete the executors' caches, unless the job failed with `exception_type`.

        Spark cannot send a task to a given machine; two tasks per core reach nearly all.
        """
        root = self._root
        if exception_type is None:
            removals = parallelize(range(2 * session.get_core_count())).map(
                lambda _: shutil.rmtree(get_machine_cache(root), ignore_errors=True)
            )
            session.run_cleanup(removals.collect)
