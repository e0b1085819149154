"""The pipeline from fresh installs, and on the oldest and newest Spark."""

import shutil
import sys

import pytest

from tests.end_to_end.pipeline import (
    BIN,
    ENVIRONMENT,
    ROOT,
    assert_same_outputs,
    run_command,
    run_pipeline,
)

pytestmark = pytest.mark.cluster

CLEAN_ENVIRONMENT = {name: value for name, value in ENVIRONMENT.items() if "PYTHON" not in name}
LOCAL_CLUSTER_OPTIONS = (
    "--master",
    "local-cluster[2,1,1024]",
    "--conf",
    "spark.kithgraph.minTasks=2",
)


def create_virtualenv(directory, *requirements, python=sys.executable):
    """Install `requirements` in a new virtual environment, and return its `bin` directory."""
    run_command(BIN / "uv", "venv", "--python", python, directory / "venv")
    run_command(BIN / "uv", "pip", "install", "--python", directory / "venv", *requirements)
    return directory / "venv" / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_plain_install_runs_the_pipeline_outside_the_checkout(local_output, tmp_path, source):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command(BIN / "uv", "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    command = [create_virtualenv(tmp_path, package) / "kithgraph", "run"]
    run_pipeline(
        command, tmp_path / "out", *LOCAL_CLUSTER_OPTIONS[2:], cwd=tmp_path, env=CLEAN_ENVIRONMENT
    )
    assert_same_outputs(local_output, tmp_path / "out")
    (tmp_path / "site.7z").write_bytes(b"7z\xbc\xaf\x27\x1c")
    unpack = command[0], "stackexchange", "--dump", "site.7z", "--out", "site"
    assert (
        "install py7zr"
        in run_command(*unpack, cwd=tmp_path, env=CLEAN_ENVIRONMENT, status=2).stderr
    )


def test_mypy_checks_a_program_against_the_installed_wheel(tmp_path):
    packages = tmp_path / "packages"
    run_command(BIN / "uv", "pip", "install", "--no-deps", "--target", packages, ROOT)
    program = shutil.copy(ROOT / "tests" / "api" / "typed_program.py", tmp_path)
    environment = CLEAN_ENVIRONMENT | {"PYTHONPATH": str(packages)}
    run_command(BIN / "mypy", "--strict", program, cwd=tmp_path, env=environment)


@pytest.mark.parametrize(
    ("spark", "python"),
    [("pyspark==3.5.*", shutil.which("python3.12")), ("pyspark>4.1.999,<5", sys.executable)],
    ids=["3.5", "newest"],
)
def test_other_spark_versions_give_the_same_rows(local_output, tmp_path, spark, python):
    if not python:
        pytest.skip("needs python3.12, which has no distutils")
    command = [
        create_virtualenv(tmp_path, "--editable", ROOT, spark, python=python) / "kithgraph",
        "run",
    ]
    environment = CLEAN_ENVIRONMENT | {"PATH": f"{command[0].parent}:{CLEAN_ENVIRONMENT['PATH']}"}
    run_pipeline(command, tmp_path / "out", *LOCAL_CLUSTER_OPTIONS, cwd=tmp_path, env=environment)
    assert_same_outputs(local_output, tmp_path / "out", has_other_numpy=python != sys.executable)


def test_catalogs_work_on_the_oldest_spark(tmp_path):
    if not shutil.which("mvn"):
        pytest.skip("needs Maven")
    tools = "pytest", "duckdb", "hypothesis", "polars"
    scripts = create_virtualenv(tmp_path, "--editable", ROOT, "pyspark==3.5.*", *tools)
    tests = "-m", "cluster", "--basetemp", tmp_path / "runs", "tests/cluster/test_catalogs.py"
    environment = CLEAN_ENVIRONMENT | {"PATH": f"{scripts}:{CLEAN_ENVIRONMENT['PATH']}"}
    run_command(scripts / "python", "-m", "pytest", *tests, cwd=ROOT, env=environment)


def test_the_lowest_declared_versions_give_the_same_rows(local_output, tmp_path):
    command = [
        create_virtualenv(
            tmp_path, "--resolution", "lowest-direct", "-r", ROOT / "pyproject.toml", f"{ROOT}[7z]"
        )
        / "kithgraph",
        "run",
    ]
    environment = CLEAN_ENVIRONMENT | {"PATH": f"{command[0].parent}:{CLEAN_ENVIRONMENT['PATH']}"}
    run_pipeline(
        command, tmp_path / "out", *LOCAL_CLUSTER_OPTIONS[2:], cwd=tmp_path, env=environment
    )
    assert_same_outputs(local_output, tmp_path / "out", has_other_numpy=True)
    modules = "pkgutil.walk_packages(kithgraph.__path__, 'kithgraph.')"
    program = (
        f"import kithgraph, pkgutil; [__import__(m.name) for m in {modules} if '__' not in m.name]"
    )
    run_command(command[0].with_name("python"), "-c", program, cwd=tmp_path, env=environment)
