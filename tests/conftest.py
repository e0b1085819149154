import os
from pathlib import Path

import pytest
from hypothesis import settings

import kithgraph.storage  # noqa: F401  It supplies the runtime's scratch directory.
from kithgraph.runtime import backend_selection, deployment, launch_settings, session
from kithgraph.runtime.job_context import open_job_context
from tests.end_to_end.pipeline import ENVIRONMENT, KITHGRAPH, ROOT, run_pipeline

# The tests start many short-lived JVMs, in which the optimising compiler costs more than it saves.
os.environ["JDK_JAVA_OPTIONS"] = ENVIRONMENT["JDK_JAVA_OPTIONS"] = "-XX:TieredStopAtLevel=1"
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
)
settings.load_profile("seeded")
launch_settings.configure(
    "local[2,3]", {"spark.driver.memory": "1g", "spark.sql.shuffle.partitions": "2"}
)


@pytest.fixture(scope="session")
def spark():
    return session.get_spark()


@pytest.fixture(scope="session")
def local_output(tmp_path_factory):
    """The output directory of the test pipeline, run on a local master."""
    output_directory = tmp_path_factory.mktemp("local")
    run_pipeline([*KITHGRAPH, "run"], output_directory)
    return output_directory


@pytest.fixture(autouse=True)
def job_context():
    """A new job context for each test, with its own backend, scratch space and counts."""
    with open_job_context() as job, job.cleanup:
        yield job


@pytest.fixture
def spark_settings(monkeypatch):
    """A dictionary whose entries override Spark settings for one test."""
    setting, overrides = session.get_setting, {}
    monkeypatch.setattr(session, "get_setting", lambda key: overrides.get(key) or setting(key))
    return overrides


@pytest.fixture
def forbid_spark(monkeypatch):
    """Fail the test if it needs Spark. A session that another test started is hidden."""
    monkeypatch.setattr(deployment, "get_running_context", lambda: None)
    monkeypatch.setattr(session, "get_spark", lambda: pytest.fail("Spark was started"))


@pytest.fixture(params=["one task", "three threads", "three Spark tasks"])
def partitions(request, monkeypatch, spark_settings):
    """Run the test as one task, as three on threads and as three on Spark; return the count."""
    count = 1 if request.param == "one task" else 3
    spark_settings["spark.kithgraph.minTasks"] = str(count)
    if request.param == "three threads":
        monkeypatch.setattr(backend_selection, "should_use_spark", lambda: False)
        monkeypatch.setattr(backend_selection, "get_max_threaded_task_count", lambda: 0)
        monkeypatch.setattr(backend_selection, "should_use_threads", lambda task_count: True)
    return count


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets that cannot be redistributed; docs/architecture.md lists them."""
    directory = Path(os.environ.get("KITHGRAPH_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip(f"no real data sets in {directory}; set KITHGRAPH_TEST_DATA")
    return directory
