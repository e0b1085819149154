"""Write a table as Parquet, one file per task, on any file system."""

import functools
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from kithgraph.local_files import sync_to_disk
from kithgraph.result import TableObserver
from kithgraph.runtime.shared_directory import SharedDirectory
from kithgraph.runtime.shared_scratch import open_shared_directory
from kithgraph.runtime.table import Table
from kithgraph.storage.location import Location
from kithgraph.storage.staging import to_staged_path

_MAX_GROUP_ROWS = 1 << 20
_MAX_GROUP_BYTES = 64 << 20


class _TaskOutputFile(NamedTuple):
    """The temporary file that one task attempt wrote."""

    name: str
    row_count: int


def write_table(
    table: Table, directory: Location, temporary_directory: Location, observer: TableObserver | None
) -> tuple[int, dict[str, Any]]:
    """Write staged files into `directory`. Return the number of rows, and the facts of `observer`.

    Every attempt at a task writes its own file in `temporary_directory`, and only the files of the
    attempts that Spark returns are moved.
    """
    if disk_path := temporary_directory.disk_path:
        temporary_directory.run_batch(lambda: disk_path.mkdir(parents=True, exist_ok=True))
        write_file = functools.partial(_write_to_disk, temporary_directory, table.schema)
    else:
        remote_directory = open_shared_directory(temporary_directory)
        write_file = functools.partial(_write_and_upload, remote_directory, table.schema)

    def run_task(batches: Iterator[pa.RecordBatch]) -> list[tuple[_TaskOutputFile, list[Any]]]:
        summaries: list[Any] = []
        file = write_file(observer.observe_batches(batches, summaries) if observer else batches)
        return [(file, summaries)]

    results = table.batches.map_partitions(run_task).collect()
    files = [file for file, _ in results if file.row_count]
    summaries = [summary for _, task_summaries in results for summary in task_summaries]
    # With unique file names, a reader of a replaced result fails instead of mixing two versions.
    run_id = uuid.uuid4().hex[:8]

    def move_files() -> None:
        """Move the tasks' files into `directory`, or one empty file if there are no rows."""
        for index, file in enumerate(files or [write_file(iter([]))]):
            staged_name = to_staged_path(f"part-{index:05}-{run_id}.parquet")
            (temporary_directory / file.name).move_to(directory / staged_name)

    directory.run_batch(move_files)
    facts = observer.compute_facts(summaries) if observer else {}
    return sum(file.row_count for file in files), facts


def _write_to_disk(
    directory: Location, schema: pa.Schema, batches: Iterator[pa.RecordBatch]
) -> _TaskOutputFile:
    """Write `batches` to a uniquely named Parquet file in the mounted `directory`."""
    path = directory.require_disk_path() / uuid.uuid4().hex
    row_count = _write_batches(path, schema, batches)
    sync_to_disk(path)
    return _TaskOutputFile(path.name, row_count)


def _write_and_upload(
    directory: SharedDirectory, schema: pa.Schema, batches: Iterator[pa.RecordBatch]
) -> _TaskOutputFile:
    """Write `batches` to a local Parquet file, and upload it to the remote `directory`."""
    name, row_count = uuid.uuid4().hex, 0

    def write_local_file(path: Path) -> None:
        nonlocal row_count
        row_count = _write_batches(path, schema, batches)

    local_path = directory.get_cached_file(name, write_local_file)
    (directory.store / name).upload(local_path)
    local_path.unlink()
    return _TaskOutputFile(name, row_count)


def _write_batches(path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> int:
    """Write `batches` to the Parquet file `path`, and return the row count."""
    row_count = 0
    with open_writer(path, schema) as writer:
        for group in _iter_row_groups(batches):
            writer.write_table(group.cast(schema), _MAX_GROUP_ROWS)
            row_count += len(group)
    return row_count


def open_writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    """Return a writer of dictionary and plain encodings: Snowflake's default lacks DELTA_*."""
    return pq.ParquetWriter(
        path, schema, compression="zstd", compression_level=1, write_page_checksum=True
    )


def _iter_row_groups(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Combine `batches` into tables of about one Parquet row group each."""
    pending: list[pa.RecordBatch] = []
    row_count = byte_count = 0
    for batch in filter(len, batches):
        if pending and (row_count + len(batch) > _MAX_GROUP_ROWS or byte_count >= _MAX_GROUP_BYTES):
            yield _concatenate_batches(pending)
            pending, row_count, byte_count = [], 0, 0
        pending.append(batch)
        row_count, byte_count = row_count + len(batch), byte_count + batch.nbytes
    if pending:
        yield _concatenate_batches(pending)


def _concatenate_batches(batches: list[pa.RecordBatch]) -> pa.Table:
    return pa.concat_tables(map(pa.table, batches), promote_options="permissive")
