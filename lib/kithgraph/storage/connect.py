"""File access under Spark Connect, whose client has no JVM, server disks or credentials."""

import functools
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from kithgraph.errors import UserError
from kithgraph.local_files import write_atomically
from kithgraph.runtime.tasks import parallelize
from kithgraph.storage.file_systems import FileStatus, FileSystem

T = TypeVar("T")

_CHUNK_BYTES = 16 << 20
"""The server's heap holds several copies of all that one call sends or returns."""


class ConnectFileSystem(FileSystem):
    """Runs each call in a Spark task. It unpickles as the server's file system."""

    def __init__(self, server_file_system: FileSystem) -> None:
        self._server_file_system = server_file_system

    def __reduce__(self) -> tuple[Any, ...]:
        return _return_file_system, (self._server_file_system,)

    def run_batch(self, calls: Callable[[], T]) -> T:
        def run_calls(_: object) -> T | Exception:
            """Return the result of `calls`, or the exception if a retry would not help."""
            try:
                return calls()
            except (UserError, OSError) as error:  # Deterministic: do not retry the task.
                return error

        (outcome,) = parallelize([0]).map(run_calls).collect()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def run_without_queueing(self, calls: Callable[[], None]) -> None:
        from pyspark.errors import PySparkException

        try:
            _run_on_server_driver(calls)
        except PySparkException:  # The server's driver may lack kithgraph, or the executors' mount.
            self.run_batch(calls)

    def list_files(self, path: str) -> list[FileStatus]:
        return self.run_batch(lambda: self.list_files(path))

    def exists(self, path: str) -> bool:
        return self.run_batch(lambda: self.exists(path))

    def expand_glob(self, pattern: str) -> list[str]:
        return self.run_batch(lambda: self.expand_glob(pattern))

    def read(self, path: str, limit: int, start: int = 0) -> bytes:
        return self.run_batch(lambda: self.read(path, limit, start))

    def write(self, path: str, content: bytes) -> None:
        self.run_batch(lambda: self.write(path, content))

    def upload(self, local_path: Path, path: str) -> None:
        if local_path.stat().st_size <= _CHUNK_BYTES:
            return self.write(path, local_path.read_bytes())
        chunk_directory = f"{path}.{uuid.uuid4().hex}"
        for index, chunk in enumerate(_read_chunks(local_path)):
            self.write(f"{chunk_directory}/{index:06}", chunk)
        self.run_batch(lambda: _concatenate_chunks(self, chunk_directory, path))
        return self.delete(chunk_directory)

    def download(self, path: str, target: Path) -> Path:
        with write_atomically(target) as temporary_path, temporary_path.open("wb") as stream:
            while stream.write(self.read(path, _CHUNK_BYTES, stream.tell())) == _CHUNK_BYTES:
                pass
        return target

    def move(self, source: str, target: str) -> None:
        self.run_batch(lambda: self.move(source, target))

    def delete(self, path: str) -> None:
        self.run_batch(lambda: self.delete(path))


def _run_on_server_driver(calls: Callable[[], None]) -> None:
    """Run `calls` with no task: Spark runs a table function's `analyze` while it plans a query."""
    from pyspark.sql.connect.functions import udtf
    from pyspark.sql.types import IntegerType, StructType
    from pyspark.sql.udtf import AnalyzeResult

    class PlanningCall:
        @staticmethod
        def analyze() -> AnalyzeResult:
            calls()
            return AnalyzeResult(StructType().add("unused", IntegerType()))

        def eval(self) -> None:
            """Required of a table function. The query is never executed."""

    table_function: Any = udtf(PlanningCall)
    _ = table_function().schema


def _return_file_system(file_system: FileSystem) -> FileSystem:
    """Return `file_system` unchanged, as the unpickling function of `ConnectFileSystem`."""
    return file_system


def _read_chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        yield from iter(functools.partial(stream.read, _CHUNK_BYTES), b"")


def _concatenate_chunks(file_system: FileSystem, chunk_directory: str, path: str) -> None:
    """Concatenate the files in `chunk_directory`, in name order, into the file `path`."""
    with tempfile.TemporaryDirectory() as local_directory:
        with Path(local_directory, "whole").open("wb") as combined:
            for file in file_system.list_files(chunk_directory):
                combined.write(file_system.read(file.path, _CHUNK_BYTES))
        file_system.upload(Path(local_directory, "whole"), path)
