"""The whole pipeline on workers whose only copy of kithgraph is the archive from `make dist`."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.cluster.standalone import run_standalone_cluster
from tests.end_to_end.pipeline import BIN, ROOT, assert_same_outputs, run_command, run_pipeline

pytestmark = pytest.mark.cluster


def test_workers_with_only_the_archive_give_the_rows_of_local_mode(local_output, tmp_path):
    dist = tmp_path / "dist"
    run_command("make", "dist", f"DIST={dist}", cwd=ROOT)
    assert (dist / "environment/packages/numba").exists()
    assert not (dist / "environment/packages/pyspark").exists()
    for module in ("approximate_search", "pair_features", "batch", "rank_one", "dense_walk"):
        index_files = list(dist.glob(f"environment/packages/kithgraph/**/{module}.*.nbi"))
        assert index_files
        assert all(b"x86-64-v3" in index_file.read_bytes() for index_file in index_files)
    (dist / "environment").rename(tmp_path / "driver")

    path_entries = [Path(sys.base_prefix, "bin"), Path(shutil.which("java")).parent, os.defpath]
    minimal_environment = {"PATH": os.pathsep.join(map(str, path_entries))}
    python = "python{}.{}".format(*sys.version_info)
    assert (
        "No module"
        in run_command(python, "-c", "import kithgraph", env=minimal_environment, status=1).stderr
    )

    with run_standalone_cluster(tmp_path, minimal_environment) as master:
        submit = [BIN / "spark-submit", "--master", master]
        submit += ["--archives", f"{dist}/environment.tar.gz#environment"]
        for setting in [
            "spark.pyspark.python=./environment/python",
            f"spark.pyspark.driver.python={tmp_path}/driver/python",
            "spark.kithgraph.minTasks=2",
            "spark.ui.enabled=false",
            "spark.driver.host=127.0.0.1",
        ]:
            submit += ["--conf", setting]
        run_pipeline([*submit, ROOT / "jobs/run_job.py"], tmp_path / "out", cwd=tmp_path)
    assert_same_outputs(local_output, tmp_path / "out")
    for worker in "127.0.0.2", "127.0.0.3":
        assert "Finished task" in "".join(map(Path.read_text, tmp_path.glob(f"{worker}/**/stderr")))
