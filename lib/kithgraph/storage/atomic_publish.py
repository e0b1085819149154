"""Compute a result and publish it atomically and idempotently."""

import contextlib
import datetime
import errno
import importlib.metadata
import json
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from kithgraph.errors import UserError
from kithgraph.result import Result
from kithgraph.runtime.job_context import get_current_job
from kithgraph.runtime.progress import StageTimings, track_stage
from kithgraph.runtime.scratch import create_scratch_directory
from kithgraph.storage.accounting import InputReports
from kithgraph.storage.catalog import CatalogTable, request_metastore
from kithgraph.storage.catalog_output import CatalogOutput
from kithgraph.storage.directory_output import DirectoryOutput
from kithgraph.storage.input_versions import pin_inputs
from kithgraph.storage.location import Location
from kithgraph.storage.manifest import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    InputVersion,
    Manifest,
    StoredFile,
    StoredTable,
    compute_crc32,
)
from kithgraph.storage.parquet_writer import write_table
from kithgraph.storage.resolver import resolve_location
from kithgraph.storage.staging import StagingArea, open_staging_area, to_published_path
from kithgraph.storage.stored import Stored

log = logging.getLogger(__name__)

_MAX_CHECKSUM_BYTES = 256 << 20
"""A larger output is verified by file sizes only, so that opening it is fast."""
_DISK_FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


class _JobIdentity(NamedTuple):
    """Everything that determines a result. The field names are manifest keys."""

    written_by: str
    format_version: int
    command: str
    parameters: dict[str, Any]
    inputs: dict[str, InputVersion]


def publish_result(
    out: str | os.PathLike[str],
    *,
    command: str,
    parameters: Mapping[str, Any],
    inputs: Mapping[str, Any],
    compute: Callable[[], Result],
    overwrite: bool = False,
    accumulating: Collection[str] = (),
) -> Stored:
    """Write the result of `compute` to `out`, unless `out` already holds the same job's.

    `accumulating` names the inputs that consist of earlier outputs, and so may contain `out`.
    docs/outputs.md states the guarantees.
    """
    for source in (out, *inputs.values()):
        request_metastore(source)
    path = os.fspath(out)
    table = CatalogTable.from_source(path)
    output = CatalogOutput(table, overwrite) if table else DirectoryOutput(resolve_location(path))
    with _translate_disk_errors(output.name), contextlib.ExitStack() as stack:
        pinned = stack.enter_context(pin_inputs(inputs, output.name, accumulating))
        json_parameters = json.loads(json.dumps(dict(parameters)))
        identity = _JobIdentity(
            _get_release_name(), FORMAT_VERSION, command, json_parameters, pinned.versions
        )
        output.check_before_locking()
        staging = stack.enter_context(open_staging_area(output.location))
        if isinstance(output, CatalogOutput):
            output.recover_tables()
        previous = output.read_previous_manifest()
        if previous and (difference := _describe_job_difference(previous, identity)):
            if not overwrite:
                raise UserError(
                    f"{output.name} holds the result of another job: {difference}.\n"
                    "Pass --overwrite to replace it, or choose another --out."
                )
        elif previous and _is_current_release(previous) and output.is_intact(previous):
            create_scratch_directory()  # This also deletes the scratch files of killed runs.
            log.info("%s is already the result of this job", output.name)
            return Stored(output.name, previous, reused=True)
        try:
            manifest = _compute_and_stage(identity, compute, staging)
        except Exception:  # A lost lease or a changed input can cause any error.
            staging.check_ownership()
            pinned.check_unchanged()
            raise
        pinned.check_unchanged()
        output.commit(staging, manifest)
    return Stored(output.name, manifest)


def _compute_and_stage(
    identity: _JobIdentity, compute: Callable[[], Result], staging: StagingArea
) -> Manifest:
    """Call `compute`, write its tables, files and manifest to `staging`; return the manifest."""
    directory = staging.result_directory
    get_current_job().staging = staging.directory
    result = compute()
    tables, facts = {}, dict(result.facts)
    for name, table in result.tables.items():
        with track_stage(f"Computing and writing {name or 'the result'}"):
            row_count, table_facts = write_table(
                table, directory / name, staging.temporary_directory, result.observers.get(name)
            )
        facts |= table_facts
        tables[name] = StoredTable(rows=row_count, columns=table.schema.names)
    staging.add_files(result.files)
    input_reports = get_current_job().get_state(InputReports)
    manifest = Manifest(
        **identity._asdict(),
        facts=facts,
        skipped=input_reports.count_skipped_rows(),
        reading=input_reports,
        tables=tables,
        files=_describe_written_files(directory),
        requires_directory=result.requires_directory,
        timings=get_current_job().get_state(StageTimings),
        finished_at=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
    )
    (directory / MANIFEST_NAME).write_bytes(f"{manifest.model_dump_json(indent=2)}\n".encode())
    return manifest


def _describe_written_files(directory: Location) -> dict[str, StoredFile]:
    """Return the size and checksum of each file in `directory`, by published path."""
    files = directory.list_files()
    is_small = directory.is_mounted and sum(file.size for file in files) <= _MAX_CHECKSUM_BYTES
    return {
        to_published_path(file.path.removeprefix(f"{directory}/")): StoredFile(
            bytes=file.size, crc32=compute_crc32(file.path) if is_small else None
        )
        for file in files
    }


def _describe_job_difference(previous: Manifest, identity: _JobIdentity) -> str | None:
    """Return how the job of `previous` differs from `identity`, or None if it does not."""
    if difference := previous.describe_settings_difference(identity.command, identity.parameters):
        return difference
    for name in sorted(previous.inputs.keys() | identity.inputs.keys()):
        previous_version, current_version = previous.inputs.get(name), identity.inputs.get(name)
        if current_version and current_version.fingerprint is None:
            return f"the input {name} is a table with no version, so it may have changed"
        if previous_version != current_version:
            return f"the input {name} has changed"
    return None


def _is_current_release(manifest: Manifest) -> bool:
    """Return whether `manifest` was written by this release, in the current format."""
    return (manifest.written_by, manifest.format_version) == (_get_release_name(), FORMAT_VERSION)


def _get_release_name() -> str:
    """Return the manifest's `written_by` value: "kithgraph" and the installed version."""
    try:
        return f"kithgraph {importlib.metadata.version('kithgraph')}"
    except importlib.metadata.PackageNotFoundError:  # Run from a checkout or a zip.
        return "kithgraph"


@contextlib.contextmanager
def _translate_disk_errors(out: str) -> Iterator[None]:
    """Convert disk-full, permission and invalid-path errors for `out` to `UserError`."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS:
            raise UserError(
                f"The disk is full ({os.strerror(error.errno)}), so {out} is left as it was.\n"
                "Free some space there or in spark.local.dir, and run the job again."
            ) from None
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise UserError(f"{error.filename}: {error.strerror}. {out} was not written.") from None
        raise
