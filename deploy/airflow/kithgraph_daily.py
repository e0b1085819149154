"""Airflow DAGs for expert routing, and for who-to-follow suggestions.

- `kithgraph_daily` computes similarity and fits a model, with which `kithgraph_hourly` routes new
  questions. The run at 10:00 UTC routes the hour that has just finished, 09. An hour's routes go to
  `routes/<hour>`, and count towards `max_load` in later hours.
- `kithgraph_weekly` trains the model with which `kithgraph_nightly` suggests accounts to follow, so
  run it once first. A night's rankings go to `suggestions/<day>`, and are not repeated for a week.

They need the connection `spark_default`, and two variables:

- `kithgraph_jobs`: the directory of the job scripts;
- `kithgraph_data`: a directory or URL with `follows`. For routing it has `questions`, `answers` and
  `opt_outs`, and each hour's questions in `new_questions/<hour>`, such as
  `new_questions/2026-03-04T09`. For suggestions it has `accounts` (`query_id, source`), and
  `blocks` and `unfollows` (`source, node`).

Retries are idempotent: a finished job succeeds immediately, and one whose input has changed
replaces its entire output.
"""

from datetime import datetime, timedelta

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import DAG

DATA_ROOT = "{{ var.value.kithgraph_data }}"
# With either cron timetable, data_interval_end is the trigger time. A manual run may have none.
TRIGGER_TIME = "(dag_run.data_interval_end or dag_run.run_after)"
HOUR = "{{ (" + TRIGGER_TIME + " - macros.timedelta(hours=1)).strftime('%Y-%m-%dT%H') }}"
DAY = "{{ " + TRIGGER_TIME + ".strftime('%Y-%m-%d') }}"
DAG_DEFAULTS = {"start_date": datetime(2026, 1, 1), "catchup": False, "max_active_runs": 1}


def create_task(command: str, *arguments: str, **options: str) -> SparkSubmitOperator:
    """Return a spark-submit task, with retries, that runs `command` with the given flags."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return SparkSubmitOperator(
        task_id=command,
        name=f"kithgraph-{command}",
        application="{{ var.value.kithgraph_jobs }}" + f"/{command.replace('-', '_')}_job.py",
        application_args=[*arguments, *flags, "--overwrite"],
        retries=2,
        retry_delay=timedelta(seconds=10),
        retry_exponential_backoff=True,
    )


with DAG("kithgraph_weekly", schedule="0 12 * * 0", **DAG_DEFAULTS):
    # At noon, since a nightly job fails if its model is replaced while it runs.
    create_task("fit-quint", graph=f"{DATA_ROOT}/follows", out=f"{DATA_ROOT}/quint_model")

with DAG("kithgraph_nightly", schedule="@daily", **DAG_DEFAULTS):
    graph = create_task("graph", edges=f"{DATA_ROOT}/follows", out=f"{DATA_ROOT}/graph")
    quint = create_task(
        "quint",
        f"--exclude={DATA_ROOT}/blocks",
        f"--exclude={DATA_ROOT}/unfollows",
        "--popular-fallback",
        graph=f"{DATA_ROOT}/graph",
        model=f"{DATA_ROOT}/quint_model",
        queries=f"{DATA_ROOT}/accounts",
        sent=f"{DATA_ROOT}/suggestions",
        as_of=DAY,
        top_k="10",
        max_exposure="200",
        out=f"{DATA_ROOT}/suggestions/{DAY}",
    )
    graph >> quint

with DAG("kithgraph_daily", schedule="@daily", **DAG_DEFAULTS):
    similarity = create_task(
        "similarity", graph=f"{DATA_ROOT}/follows", top_k="20", out=f"{DATA_ROOT}/similarity"
    )
    fit = create_task(
        "fit",
        questions=f"{DATA_ROOT}/questions",
        answers=f"{DATA_ROOT}/answers",
        similarity=f"{DATA_ROOT}/similarity",
        out=f"{DATA_ROOT}/model",
    )
    similarity >> fit

with DAG("kithgraph_hourly", schedule="@hourly", **DAG_DEFAULTS):
    create_task(
        "route",
        model=f"{DATA_ROOT}/model",
        questions=f"{DATA_ROOT}/new_questions/{HOUR}",
        answers=f"{DATA_ROOT}/answers",
        exclude=f"{DATA_ROOT}/opt_outs",
        sent=f"{DATA_ROOT}/routes",
        top_k="5",
        max_load="5",
        load_period="day",
        explore="0.1",
        out=f"{DATA_ROOT}/routes/{HOUR}",
    )
