"""The disk cache of a kernel's machine code, which all processes of a machine share.

numba checks only a kernel's own file for changes, so it would reuse stale code of the kernels that
this one calls. Each cache file's name therefore includes a hash of all transitively imported kernel
files, and of the modules that they import. A cache index of other source code is then never opened,
which matters because it may name types that no longer exist.
"""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.registry import cpu_target

from kithgraph.local_files import hold_lock

_IMPORT_PATTERN = re.compile(rb"^from kithgraph([\w.]*) import (\([^)]*|.*)", re.MULTILINE)


class KernelCache:
    """One kernel's compiled signatures. An I/O error counts as a cache miss, and fails no job.

    Entries are written to the first writable directory of `NUMBA_CACHE_DIR`, the package and the
    user's cache. Unless that variable is set, they are also read from a read-only package.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        # Hashed on import, since the files may change before the first call.
        self._source_hash = _hash_sources(function)

    def load(self, signature: tuple[Any, ...]) -> Any:
        """Return numba's `CompileResult` for the argument types `signature`, or None."""
        for cache in filter(None, (self._package_cache, self._writable_cache)):
            with contextlib.suppress(OSError):
                if result := cache.load_overload(signature, cpu_target.target_context):
                    return result
        return None

    def save(self, signature: tuple[Any, ...], result: Any) -> None:
        """Store the `CompileResult` `result` for `signature`."""
        if self._writable_cache:
            with contextlib.suppress(OSError):
                self._writable_cache.save_overload(signature, result)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other processes from compiling this kernel, until the block or process ends."""
        with contextlib.ExitStack() as stack:
            if self._writable_cache:
                directory = Path(self._writable_cache.cache_path)
                with contextlib.suppress(OSError):
                    directory.mkdir(parents=True, exist_ok=True)
                    name = f"{self._function.__module__}.{self._function.__name__}.lock"
                    stack.enter_context(hold_lock(directory / name, create=True))
            yield

    @functools.cached_property
    def _package_cache(self) -> Any:
        return None if numba.config.CACHE_DIR else self._open_cache(_ReadOnlyPackageLocator)

    @functools.cached_property
    def _writable_cache(self) -> Any:
        return self._open_cache(
            caching.UserProvidedCacheLocator,
            caching.InTreeCacheLocator,
            caching.UserWideCacheLocator,
            caching.ZipCacheLocator,
        )

    def _open_cache(self, *locator_classes: type) -> Any:
        """Return a numba cache at the first usable of `locator_classes`, or None."""
        if (source_hash := self._source_hash) is None:
            return None

        class HashedCacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
            _locator_classes = locator_classes

            def get_filename_base(self, fullname: str, abiflags: str) -> Any:
                return super().get_filename_base(f"{fullname}-{source_hash}", abiflags)

        class HashedCache(caching.FunctionCache):  # type: ignore[misc]
            _impl_class = HashedCacheImpl

        try:
            return HashedCache(self._function)
        except RuntimeError:  # No locator has a usable directory.
            return None


class _ReadOnlyPackageLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    """Locates the package's `__pycache__` even if it is not writable, as in an image or on YARN."""

    def ensure_cache_path(self) -> None:
        """Skip numba's test for write access."""


def _hash_sources(function: Any) -> str | None:
    """Return a hash of the sources of `function`, or None if it was pickled on another machine."""
    if archive := getattr(function.__globals__.get("__loader__"), "archive", None):
        return _hash_archive(archive)
    source_file = Path(function.__code__.co_filename)
    return _hash_kernel_sources(source_file) if source_file.is_file() else None


@functools.cache
def _hash_archive(archive: str) -> str:
    """Return a hash of the zip file `archive`, from which kernels were imported."""
    return hashlib.sha256(Path(archive).read_bytes()).hexdigest()[:16]


@functools.cache
def _hash_kernel_sources(file: Path) -> str:
    """Return a hash of the kernel files that `file` imports transitively, and of their imports.

    A kernel's code also depends on the types and constants that its own file imports.
    """
    files = [file]
    for importer in files:
        files += [imported for imported in _find_imported_files(importer) if imported not in files]
    kernel_files = [path for path in files if b"\n@kernel" in _read_source(path)]
    dependencies = [imported for path in kernel_files for imported in _find_imported_files(path)]
    sources = map(_read_source, dict.fromkeys(kernel_files + dependencies))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


@functools.cache
def _find_imported_files(file: Path) -> list[Path]:
    """Return the source files of the kithgraph modules that `file` imports, in order."""
    modules = []
    for parent, names in _IMPORT_PATTERN.findall(_read_source(file)):
        path = Path(__file__).parent.joinpath(*parent.decode().split("."))
        modules += [path, *(path / name for name in re.findall(r"\w+", names.decode()))]
    return [
        module_file for module in modules if (module_file := module.with_suffix(".py")).is_file()
    ]


_read_source = functools.cache(Path.read_bytes)
