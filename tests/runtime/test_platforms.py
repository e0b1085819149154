"""Executors that are other users, Connect-only installs, restricted servers, and Airflow."""

import datetime
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import jinja2
import pytest

from kithgraph.errors import UserError
from kithgraph.runtime import (
    backend_selection,
    deployment,
    launch_settings,
    session,
    sizing,
    task_errors,
    workers,
)
from kithgraph.runtime.directory_store import open_store
from kithgraph.runtime.file_cache import cache_in_files
from kithgraph.runtime.shared_directory import SharedDirectory
from kithgraph.runtime.shared_scratch import get_shared_scratch
from kithgraph.runtime.tasks import parallelize
from kithgraph.storage.file_systems import LocalFileSystem
from tests.end_to_end.pipeline import ROOT


@pytest.mark.parametrize("can_see_driver_cache", [True, False])
def test_executor_of_another_os_user_has_its_own_cache(monkeypatch, tmp_path, can_see_driver_cache):
    driver_cache, executor_disk = tmp_path / "driver", tmp_path / "executor"
    driver_cache.mkdir()
    executor_disk.mkdir()
    directory = SharedDirectory(open_store(str(tmp_path)), driver_cache)
    assert directory.get_cached_file("shard", Path.touch).parent == driver_cache
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(executor_disk))
    original_stat = Path.stat

    def stat_as_other_user(path, **options):
        if path.is_relative_to(driver_cache) and not can_see_driver_cache:
            raise PermissionError(13, "Permission denied", str(path))
        return original_stat(path, **options)

    with (
        mock.patch("os.geteuid", return_value=os.geteuid() + 1),
        mock.patch.object(Path, "stat", stat_as_other_user),
    ):
        assert directory.get_cached_file("shard", Path.touch).is_relative_to(executor_disk)


def test_unwritable_scratch_error_names_user_and_setting(monkeypatch, tmp_path, spark_settings):
    spark_settings["spark.kithgraph.scratch"] = tmp_path.as_uri()
    monkeypatch.setattr(deployment, "is_local", lambda: False)
    monkeypatch.setattr(backend_selection, "should_use_spark", lambda: False)
    monkeypatch.setattr("kithgraph.storage.resolver._is_default_file_system_local", lambda: True)
    monkeypatch.setattr(LocalFileSystem, "write", mock.Mock(side_effect=PermissionError("denied")))
    with pytest.raises(UserError, match=rf"(?s)user {workers.get_os_user()}, .*scratch=DIR"):
        get_shared_scratch()


def test_permission_error_in_a_task_names_the_user_and_the_path():
    with (
        pytest.raises(UserError, match=f"user {workers.get_os_user()}, who may not access /out"),
        task_errors.decode_errors(),
        task_errors.encode_errors(),
    ):
        raise PermissionError(13, "Permission denied", "/out")


def test_pyspark_client_without_server_url_raises_user_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark", ModuleType("pyspark"))
    assert deployment.get_running_context() is None
    with pytest.raises(UserError, match="--master sc://"):
        session._start_context()


def test_forbidden_setting_falls_back_to_the_configured_value(monkeypatch):
    spark = mock.Mock()
    spark.conf.get.side_effect = RuntimeError("[CONFIG_NOT_AVAILABLE] Configuration is unavailable")
    monkeypatch.setattr(deployment, "is_connect", lambda: True)
    monkeypatch.setattr(session, "get_spark", lambda: spark)
    monkeypatch.setattr(launch_settings, "configured", {"spark.kithgraph.taskMemory": "256m"})
    assert sizing.get_task_memory() == 256 << 20
    assert session.get_setting("spark.kithgraph.scratch") is None
    with (
        pytest.raises(UserError, match="forbids the setting a"),
        session.set_temporarily("a", ""),
    ):
        pass
    spark.conf.get.side_effect = RuntimeError("connection reset")
    with pytest.raises(RuntimeError, match="connection reset"):
        sizing.get_task_memory()


def test_file_cache_computes_once_and_keeps_partitions(monkeypatch, tmp_path, spark_settings):
    monkeypatch.setattr(session, "run_cleanup", lambda clean_up: clean_up())
    with pytest.raises(UserError, match=r"Set spark\.kithgraph\.scratch"):
        cache_in_files(parallelize([1]))
    spark_settings["spark.kithgraph.scratch"] = str(tmp_path)
    expand = mock.Mock(side_effect=range)
    cached = cache_in_files(parallelize([3, 0, 2]).flat_map(expand))
    assert cached.map_partitions(lambda items: [list(items)]).collect() == [[0, 1, 2], [], [0, 1]]
    assert cached.collect() == [0, 1, 2, 0, 1]
    assert expand.call_count == 3
    cached.release()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("logical_date", "data_interval_end", "run_after"),
    [("00:00", "00:00", "00:00"), (None, None, "00:20")],
    ids=["scheduled", "manual"],
)
def test_airflow_example_routes_the_finished_hour_and_suggests_for_the_new_day(
    monkeypatch, logical_date, data_interval_end, run_after
):
    def parse_time(time):
        return time and datetime.datetime.fromisoformat(f"2026-03-05T{time}")

    operators = mock.MagicMock()
    monkeypatch.setitem(sys.modules, "airflow.sdk", mock.MagicMock())
    monkeypatch.setitem(
        sys.modules, "airflow.providers.apache.spark.operators.spark_submit", operators
    )
    runpy.run_path(ROOT / "deploy/airflow/kithgraph_daily.py")
    dag_run = SimpleNamespace(
        logical_date=parse_time(logical_date),
        data_interval_end=parse_time(data_interval_end),
        run_after=parse_time(run_after),
    )
    variables = {"value": {"kithgraph_data": "data", "kithgraph_jobs": "jobs"}}
    commands = {}
    for call in operators.SparkSubmitOperator.call_args_list:
        template = jinja2.Template(
            " ".join([call.kwargs["application"], *call.kwargs["application_args"]])
        )
        words = template.render(dag_run=dag_run, macros=datetime, var=variables).split()
        assert (ROOT / words[0]).is_file()
        commands[call.kwargs["task_id"]] = set(words)
    assert commands["route"] >= {
        "--questions=data/new_questions/2026-03-04T23",
        "--out=data/routes/2026-03-04T23",
    }
    assert commands["quint"] >= {"--as-of=2026-03-05", "--out=data/suggestions/2026-03-05"}
