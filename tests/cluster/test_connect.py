"""Spark Connect, against a server whose file system differs from the client's."""

import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyspark
import pytest

import kithgraph
from kithgraph.errors import UserError
from kithgraph.runtime.sharing import collect
from kithgraph.runtime.spark_backend import SparkBlocks
from kithgraph.runtime.tasks import parallelize
from kithgraph.storage import connect, locks
from kithgraph.storage.file_systems import LocalFileSystem
from kithgraph.storage.location import Location
from kithgraph.storage.resolver import resolve_location
from tests.cluster.servers import run_connect_server, start_worker_process
from tests.cluster.test_installs import CLEAN_ENVIRONMENT, create_virtualenv
from tests.end_to_end.pipeline import (
    BIN,
    ENVIRONMENT,
    KITHGRAPH,
    ROOT,
    assert_same_outputs,
    run_command,
    run_pipeline,
)

pytestmark = pytest.mark.cluster

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--mount"]
# The server's `disk` is the client's `mirror`, and the client's temporary files are hidden from it.
MOUNT_SCRIPT = 'mount --bind mirror disk && mount -t tmpfs none client && exec "$@"'


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("connect")
    for name in ("mirror", "disk", "client"):
        (directory / name).mkdir()
    return directory


@pytest.fixture(scope="module")
def url(directory):
    if sys.platform != "linux" or subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("needs a mount namespace for the server's disk")
    conf = {
        "spark.sql.shuffle.partitions": 2,
        "spark.sql.warehouse.dir": directory / "disk" / "warehouse",
        "spark.hadoop.fs.viewfs.mounttable.server.link./disk": (directory / "disk").as_uri(),
    }
    with run_connect_server(
        directory, conf, [*UNSHARE_COMMAND, "sh", "-c", MOUNT_SCRIPT, "sh"], env=ENVIRONMENT
    ) as url:
        yield url


def connect_client(url, directory):
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_DIRS"] = str(directory / "client")
    SparkSession.builder.remote(url).getOrCreate()


@pytest.fixture(scope="module")
def call(url, directory):
    with start_worker_process(connect_client, url, directory) as call:
        yield call


def check_function_and_command(directory):
    from pyspark.sql import SparkSession

    follows = SparkSession.active().createDataFrame([(1, 2), (1, 3), (2, 3)], "src long, dst long")
    assert list(map(tuple, kithgraph.similarity(follows).collect())) == [(1, 2, 0.5)]
    (directory / "mirror" / "follows.csv").write_text("src,dst\n1,2\n1,3\n2,3\n")
    job = {"out": directory / "disk" / "similar", "graph": directory / "disk" / "follows.csv"}
    kithgraph.publish("similarity", **job)
    assert pd.read_parquet(directory / "mirror" / "similar").to_numpy().tolist() == [[1, 2, 0.5]]
    assert kithgraph.publish("similarity", **job).reused
    assert not any((directory / "disk").iterdir())
    with pytest.raises(UserError, match="needs GraphFrames on the Connect server"):
        kithgraph.similarity_graph(follows)


def test_smoke_function_and_command_work(call, directory):
    call(check_function_and_command, directory)


def test_unreachable_server_fails_with_a_clear_error(tmp_path):
    with socket.socket() as unreachable_socket:
        unreachable_socket.bind(("127.0.0.1", 0))
        job = (
            "generate",
            "graph",
            "--scale",
            4,
            "--master",
            "sc://{}:{}".format(*unreachable_socket.getsockname()),
        )
        completed = run_command(*KITHGRAPH, *job, "--out", tmp_path / "out", status=1)
    assert "Connect server does not answer" in completed.stderr
    assert "Traceback" not in completed.stderr


def check_large_blocks():
    arrays = parallelize([1, 2]).map(lambda value: np.full(50_000_000, value)).cache()
    halves = arrays.flat_map(lambda array: enumerate(np.split(array, 2))).shuffle(2).cache()
    doubled = collect(halves.map(lambda half: 2 * half).cache())
    assert [half.sum() for half in doubled] == [50_000_000, 100_000_000] * 2


def test_large_blocks_do_not_exhaust_the_server_heap(call):
    call(check_large_blocks)


def check_many_files(directory):
    (directory / "mirror" / "parts").mkdir()
    for part in range(40):
        (directory / "mirror" / "parts" / f"{part}.csv").write_text(f"src,dst\n{part},{part + 1}\n")
    with mock.patch.object(
        SparkBlocks, "from_task_inputs", wraps=SparkBlocks.from_task_inputs
    ) as tasks:
        assert kithgraph.graph(directory / "disk" / "parts").facts["edges"] == 40
    assert tasks.call_count < 20


def test_directory_input_does_not_run_one_task_per_file(call, directory):
    call(check_many_files, directory)


def check_file_transfer(directory, root, size):
    content = np.random.default_rng(0).bytes(size)
    (client_file := directory / "client" / "large").write_bytes(content)
    file = resolve_location(f"{root}/files/large")
    with mock.patch.object(connect, "_CHUNK_BYTES", 1000):
        file.upload(client_file)
        assert file.download(directory / "client" / "copy").read_bytes() == content
    assert (directory / "mirror" / "files" / "large").read_bytes() == content
    assert file.parent.list_relative_paths() == ["large"]
    file.parent.delete()
    with pytest.raises(FileNotFoundError):
        file.read_bytes(1)
    with pytest.raises(UserError, match="does not exist"):
        kithgraph.graph(str(client_file))


@pytest.mark.parametrize("root", ["{}/disk", "viewfs://server/disk"], ids=["disk", "hadoop"])
@pytest.mark.parametrize("size", [2000, 2500])
def test_files_transfer_between_client_and_server(call, directory, root, size):
    call(check_file_transfer, directory, root.format(directory), size)


def check_busy_job_keeps_lease(directory, root):
    """Check the lease from the client's disk, as a concurrent job on another cluster would."""
    signals = directory / "mirror" / "signals"
    shutil.rmtree(signals, ignore_errors=True)
    signals.mkdir()

    def hold_core(index):
        (directory / "disk" / "signals" / f"started-{index}").touch()
        while not (directory / "disk" / "signals" / "finish").exists():
            time.sleep(0.1)

    work_directory = resolve_location(f"{root}/leased")
    with (
        locks.hold_output_lease(work_directory, "job", "out") as confirm,
        ThreadPoolExecutor(1) as pool,
    ):
        busy_stage = pool.submit(parallelize(range(2)).map(hold_core).collect)
        try:
            while len(list(signals.iterdir())) < 2 and not busy_stage.done():
                time.sleep(0.1)
            with pytest.raises(UserError, match="Another job is writing"):
                locks._wait_for_lease_expiry(
                    Location(LocalFileSystem(), f"{directory}/mirror/leased") / locks.LOCK_NAME,
                    "out",
                )
        finally:
            (signals / "finish").touch()
        busy_stage.result()
        confirm()


@pytest.mark.parametrize("root", ["{}/disk", "viewfs://server/disk"], ids=["disk", "hadoop"])
def test_a_job_that_occupies_every_core_keeps_its_lease(call, directory, root):
    call(check_busy_job_keeps_lease, directory, root.format(directory))


def check_unqueued_call_starts_no_task(directory):
    marker = resolve_location(f"{directory}/disk/marker")
    with mock.patch.object(connect, "parallelize", side_effect=AssertionError("Started a task")):
        marker.file_system.run_without_queueing(lambda: marker.write_bytes(b"1"))
    assert (directory / "mirror" / "marker").read_bytes() == b"1"


def test_unqueued_call_starts_no_task(call, directory):
    call(check_unqueued_call_starts_no_task, directory)


def test_jobs_run_from_pyspark_client_on_a_restricted_server(url, directory, tmp_path):
    requirements = tmp_path / "requirements.txt"
    requirements.write_text(run_command("sh", ROOT / "deploy/print-requirements.sh").stdout)
    client = "pyspark-client=={}.{}.*".format(*pyspark.__version__.split("."))
    constraints = ROOT / "conf/constraints.txt"
    scripts = create_virtualenv(tmp_path, client, "-r", requirements, "-c", constraints)
    run_command(BIN / "uv", "pip", "install", "--python", scripts / "python", "--no-deps", ROOT)
    (directory / "mirror" / "edges.csv").write_text("src,dst\n1,2\n1,3\n2,3\n")
    job = scripts / "kithgraph", "similarity", "--graph", directory / "disk" / "edges.csv"

    run_command(
        *job, "--out", directory / "disk" / "from-client", "--master", url, env=CLEAN_ENVIRONMENT
    )
    assert pd.read_parquet(directory / "mirror" / "from-client").to_numpy().tolist() == [
        [1, 2, 0.5]
    ]

    program = Path(__file__).with_name("restricted_client.py")
    run_command(
        scripts / "python", program, url, directory / "disk" / "restricted", env=CLEAN_ENVIRONMENT
    )
    assert [path.name for path in (directory / "mirror" / "restricted").iterdir()] == ["similarity"]
    rows = pd.read_parquet(directory / "mirror" / "restricted" / "similarity")
    assert rows.to_numpy().tolist() == [[1, 2, 0.5]]


def run_public_functions(dump):
    """Run the Python API on a small site; return each function's numeric columns, by name."""
    site = kithgraph.generate_community(users=40, questions=80, answers=200)
    questions, answers, graph = site["questions"], site["answers"], kithgraph.graph(site["follows"])
    similar = kithgraph.similarity(graph, top_k=3)
    model = kithgraph.fit(questions, answers, similarity=similar, tune=False, rerank=False)
    queries = kithgraph.generate_queries(graph, count=5)
    routes = kithgraph.route(model, questions, top_k=2)
    frames = {
        "stackexchange": kithgraph.stackexchange(dump)["answers"],
        "evaluate_routes": kithgraph.evaluate_routes(routes, answers)["metrics"],
        "evaluate_experts": kithgraph.evaluate_experts(questions, answers)["metrics"],
        "evaluate_quint": kithgraph.evaluate_quint(graph)["metrics"],
        "generate_graph": kithgraph.generate_graph(scale=5),
        "similarity": similar,
        "laplacian": kithgraph.laplacian(similar),
        "components": kithgraph.components(similar),
        "expertsrank": kithgraph.expertsrank(questions, answers),
        "route": kithgraph.route(model, site["new_questions"], top_k=2),
        "quint": kithgraph.quint(graph, queries, top_k=2)["rankings"],
    }
    tables = {name: frame.toPandas().select_dtypes("number") for name, frame in frames.items()}
    return {n: t.sort_values(list(t.columns[:2]), ignore_index=True) for n, t in tables.items()}


def test_the_functions_give_the_rows_of_a_classic_session(call, directory):
    (directory / "mirror" / "Posts.xml").write_text(
        '<posts>\n<row Id="1" PostTypeId="1" OwnerUserId="9" />\n'
        '<row Id="2" PostTypeId="2" ParentId="1" OwnerUserId="8" />\n</posts>'
    )
    connect_tables = call(run_public_functions, directory / "disk" / "Posts.xml")
    for name, rows in run_public_functions(directory / "mirror" / "Posts.xml").items():
        assert len(rows)
        pd.testing.assert_frame_equal(connect_tables[name], rows, rtol=1e-4, obj=name)


def check_catalog():
    job = {"out": "table:edges/day=5", "scale": 4}
    stored = kithgraph.publish("generate graph", **job)
    assert stored.table().count() == stored.manifest.tables[""].rows > 0
    assert kithgraph.publish("generate graph", **job).reused
    assert not kithgraph.publish("generate graph", **job, seed=9, overwrite=True).reused


def test_a_catalog_table_is_written(call):
    call(check_catalog)


def test_the_pipeline_equals_the_local_one(url, directory, local_output):
    environment = ENVIRONMENT | {"SPARK_LOCAL_DIRS": str(directory / "client")}
    run_pipeline([*KITHGRAPH, "run"], directory / "disk" / "out", "--master", url, env=environment)
    assert_same_outputs(local_output, directory / "mirror" / "out")
