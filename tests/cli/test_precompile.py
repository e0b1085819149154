"""The jobs that fill the kernel cache, and the process that a pipeline starts for them."""

import contextlib

import numba
import pytest

from kithgraph import precompile
from kithgraph.commands import COMMANDS


@pytest.mark.parametrize("name", precompile._JOBS)
def test_job_has_valid_options_and_inputs(name):
    command_name, options = precompile._JOBS[name]
    settings = COMMANDS[command_name].settings_class.from_options(options)
    for source in settings.get_inputs().values():
        assert source.removeprefix("@").partition("/")[0] in precompile._JOBS


@pytest.mark.parametrize(
    ("compile_count", "core_count", "expected_events"),
    [(0, 2, []), (1, 1, []), (2, 2, [["quint", "graph"], "killed"])],
)
def test_background_process_starts_once_and_only_on_a_miss(
    monkeypatch, compile_count, core_count, expected_events
):
    events = []

    @contextlib.contextmanager
    def start_process(job_names, _stderr):
        events.append(job_names)
        yield
        events.append("killed")

    monkeypatch.setattr(precompile, "_start_process", start_process)
    monkeypatch.setattr(precompile.session, "is_required", lambda: False)
    monkeypatch.setattr(precompile.session, "get_core_count", lambda: core_count)
    with precompile.compile_in_background(["graph", "components", "quint"]):
        for _ in range(compile_count):
            numba.njit(lambda: 0)()
    assert events == expected_events
