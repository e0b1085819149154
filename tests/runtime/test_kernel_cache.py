"""How kernels are compiled, cached and shared between processes."""

import functools
import gc
import logging
import runpy
import shutil
import zipimport
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import caching, event

from kithgraph import kernel_cache, kernels
from kithgraph.local_files import hold_lock

PACKAGE = Path(kernels.__file__).parent
SOURCE = """
from kithgraph.kernels import kernel

@kernel
def double(value):
    return 2 * value

@kernel
def double_and_increment(value):
    return double(value) + 1
"""


@pytest.fixture
def import_kernels(tmp_path, monkeypatch):
    """A function that imports `SOURCE` anew, as another process would."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user_cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "example.py").write_text(SOURCE)
    return functools.partial(runpy.run_path, str(tmp_path / "example.py"), run_name=__name__)


def count_compilations(function, *arguments):
    with event.install_recorder("numba:compile") as recorder:
        function(*arguments)
    return len(recorder.buffer) // 2


@pytest.mark.parametrize(
    ("edited_file", "is_dependency"),
    [
        ("proximity/explanations.py", True),
        ("arrays/sorted_search.py", True),
        ("proximity/graph.py", True),  # It defines argument types, and no kernel.
        ("proximity/job.py", False),
    ],
)
def test_hash_changes_with_the_kernels_dependencies(monkeypatch, edited_file, is_dependency):
    def read_edited_source(path):
        return path.read_bytes() + (b"# edited" if path == PACKAGE / edited_file else b"")

    compute_hash = kernel_cache._hash_kernel_sources.__wrapped__
    original_hash = compute_hash(PACKAGE / "proximity/explanations.py")
    monkeypatch.setattr(kernel_cache, "_read_source", read_edited_source)
    assert (compute_hash(PACKAGE / "proximity/explanations.py") != original_hash) == is_dependency


def test_callee_has_no_machine_code_until_python_calls_it(import_kernels, tmp_path):
    module = import_kernels()
    assert module["double_and_increment"](3) == 7
    assert len(list(tmp_path.glob("__pycache__/*.nbc"))) == 1
    assert module["double"](4) == 8
    assert len(list(tmp_path.glob("__pycache__/*.nbc"))) == 2
    assert gc.isenabled()


def test_overloads_that_a_kernel_compiled_work_in_plain_numba(import_kernels):
    def create_array(length):
        return np.empty(length, np.int8)

    assert len(kernels.kernel(create_array)(2)) == 2
    assert len(numba.njit(create_array)(3)) == 3


def test_only_a_cache_miss_is_logged_and_only_once(import_kernels, caplog, monkeypatch):
    monkeypatch.setattr(kernels.log, "handlers", [caplog.handler])
    monkeypatch.setattr(kernels.log, "propagate", False)
    caplog.set_level(logging.INFO, kernels.log.name)
    for expected_count in (1, 0):
        kernels._log_compilation_once.cache_clear()
        caplog.clear()
        double = import_kernels()["double"]
        assert (double(1), double(0.25)) == (2, 0.5)
        assert caplog.text.count("Compiling kernels") == expected_count


def test_waiting_process_loads_what_the_lock_holder_compiled(import_kernels, tmp_path):
    import_kernels()["double"](1)
    (index_file,) = tmp_path.glob("__pycache__/*.nbi")
    (lock_file,) = tmp_path.glob("__pycache__/*.lock")
    hidden_file = index_file.rename(tmp_path / "hidden")
    with ThreadPoolExecutor() as executor:
        with hold_lock(lock_file):
            future = executor.submit(count_compilations, import_kernels()["double"], 1)
            assert not wait([future], timeout=1).done
            hidden_file.rename(index_file)
        assert future.result() == 0


def test_read_only_package_serves_its_kernels(import_kernels, tmp_path, monkeypatch):
    def deny_write(locator):
        raise PermissionError

    import_kernels()["double"](1)
    monkeypatch.setattr(caching.InTreeCacheLocator, "ensure_cache_path", deny_write)
    assert count_compilations(import_kernels()["double"], 1) == 0
    assert count_compilations(import_kernels()["double"], 0.5) == 1
    assert len(list(tmp_path.glob("user_cache/**/*.nbc"))) == 1
    assert count_compilations(import_kernels()["double"], 0.5) == 0


def test_kernel_in_a_zip_is_recompiled_when_another_member_changes(import_kernels, tmp_path):
    for version in (1, 2):
        (tmp_path / "code").mkdir(exist_ok=True)
        (tmp_path / "code/zipped.py").write_text(SOURCE)
        (tmp_path / "code/other.py").write_text(f"VERSION = {version}")
        archive = shutil.make_archive(str(tmp_path / "code"), "zip", tmp_path / "code")
        kernel_cache._hash_archive.cache_clear()
        importer = zipimport.zipimporter(archive)
        importer.invalidate_caches()
        module = {"__name__": __name__, "__loader__": importer}
        exec(importer.get_code("zipped"), module)
        assert count_compilations(module["double"], 1) == 1


def test_kernel_compiles_without_its_source_file(tmp_path):
    module = {"__name__": __name__}
    exec(compile(SOURCE, str(tmp_path / "driver_only.py"), "exec"), module)
    assert module["double_and_increment"](3) == 7
