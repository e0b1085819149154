import json

import pandas as pd
import pytest

import kithgraph
from tests.cluster.test_installs import create_virtualenv
from tests.end_to_end.pipeline import BIN, ENVIRONMENT, ROOT, run_command

pytestmark = pytest.mark.cluster

# A spark-submit wrapper that exits 1 after its first successful job, to force a retry.
FLAKY_SUBMIT_SCRIPT = f"""#!/bin/sh
"{BIN}/spark-submit" "$@" && [ -e "$0.failed" ] && exit 0
touch "$0.failed"
exit 1
"""


def test_the_dags_fit_route_suggest_and_survive_a_retry(tmp_path):
    airflow_bin = create_virtualenv(
        tmp_path, "apache-airflow>=3", "apache-airflow-providers-apache-spark"
    )
    data, flaky_submit = tmp_path / "data", tmp_path / "bin" / "spark-submit"
    community = kithgraph.generate_community(users=80, questions=150, answers=400)
    (data / "new_questions").mkdir(parents=True)
    hours = "2026-03-04T09", "2026-03-04T10"
    for name in "follows", "questions", "answers", *(f"new_questions/{hour}" for hour in hours):
        community.tables[name.split("/")[0]].to_arrow().to_pandas().to_parquet(data / name)
    (data / "opt_outs").write_text("user_id\n19\n")
    (data / "accounts").write_text("query_id,source\n1,1\n1000,1000\n")
    (data / "blocks").write_text("source,node\n,19\n")
    (data / "unfollows").write_text("source,node\n1,20\n")
    flaky_submit.parent.mkdir()
    flaky_submit.write_text(FLAKY_SUBMIT_SCRIPT)
    flaky_submit.chmod(0o755)
    environment = ENVIRONMENT | {
        "PATH": f"{flaky_submit.parent}:{ENVIRONMENT['PATH']}",
        "AIRFLOW_HOME": str(tmp_path / "home"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "deploy" / "airflow"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW_CONN_SPARK_DEFAULT": json.dumps({"conn_type": "spark", "host": "local[2]"}),
        "AIRFLOW_VAR_KITHGRAPH_JOBS": str(ROOT / "jobs"),
        "AIRFLOW_VAR_KITHGRAPH_DATA": str(data),
    }
    run_command(airflow_bin / "airflow", "db", "migrate", env=environment)
    completed = run_command(
        airflow_bin / "airflow", "dags", "test", "kithgraph_daily", "2026-03-04", env=environment
    )
    assert "similarity is already the result of this job" in completed.stdout + completed.stderr
    for trigger_time in "2026-03-04T10:00", "2026-03-04T11:00":
        run_command(
            airflow_bin / "airflow",
            "dags",
            "test",
            "kithgraph_hourly",
            trigger_time,
            env=environment,
        )
    routes = pd.concat(pd.read_parquet(data / "routes" / hour) for hour in hours)
    assert routes.groupby("question_id").user_id.nunique().tolist() == [10] * 10
    assert 19 not in set(routes.user_id)

    nights = "2026-03-09", "2026-03-10"
    for dag_run in (
        ("kithgraph_weekly", "2026-03-08T12:00"),
        *(("kithgraph_nightly", n) for n in nights),
    ):
        run_command(airflow_bin / "airflow", "dags", "test", *dag_run, env=environment)
    rankings = pd.concat(pd.read_parquet(data / "suggestions" / n / "rankings") for n in nights)
    assert rankings.groupby("source").node.nunique().to_dict() == {1: 20, 1000: 20}
    assert 19 not in set(rankings.node)
