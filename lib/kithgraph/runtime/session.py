"""The Spark session, which starts only when it is needed, and its settings.

Settings come from the running session if there is one, and otherwise from `launch_settings`, then
the defaults here.
"""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from kithgraph.errors import UserError
from kithgraph.runtime import deployment, launch_settings, machine, task_errors
from kithgraph.runtime.job_context import get_current_job
from kithgraph.runtime.scratch import get_process_scratch

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame, SparkSession

_INITIAL_MAX_RETRIES = 4
"""Spark Connect retries when first connecting: about 5 s."""
_MAX_RETRIES = 6
"""Retries afterwards: about 60 s. Spark's default would wait 10 minutes for each cleanup call."""
_SQL_DEFAULTS = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
}
_LOOPBACK = "127.0.0.1"
_setting_locks: dict[str, threading.Lock] = {}


def get_setting(key: str) -> str | None:
    """Return the Spark setting `key`, or None if it is unset, without starting Spark."""
    if is_launched():
        with contextlib.suppress(task_errors.ServerRefusalError), task_errors.detect_refusal(key):
            return get_spark().conf.get(key, None) or launch_settings.configured.get(key)
        return launch_settings.configured.get(key)
    return launch_settings.get_settings().get(key)


@contextlib.contextmanager
def set_temporarily(key: str, value: str) -> Iterator[None]:
    """Set the session's setting `key` to `value` within the block, then restore it."""
    with _setting_locks.setdefault(key, threading.Lock()):
        conf = get_spark().conf
        with task_errors.detect_refusal(f"the setting {key}, which this job needs"):
            previous_value = conf.get(key, None)
            conf.set(key, value)
        try:
            yield
        finally:
            conf.unset(key) if previous_value is None else conf.set(key, previous_value)


def get_core_count() -> int:
    """Return the number of tasks that can run concurrently."""
    if deployment.is_connect():
        return get_current_job().get_state(_ConnectParallelism).core_count
    if deployment.LOCAL_MASTER.fullmatch(deployment.get_master()) is None:
        return get_spark().sparkContext.defaultParallelism
    return get_driver_core_count()


def get_driver_core_count() -> int:
    """Return the cores of a local master, or else of this machine. It does not start Spark."""
    local_match = deployment.LOCAL_MASTER.fullmatch(deployment.get_master())
    if local_match and local_match[1] != "*":
        return int(local_match[1] or 1)
    return machine.get_cpu_count()


def is_running() -> bool:
    """Return whether this process has a Spark session."""
    return bool(deployment.get_connect_session() or deployment.get_running_context())


def is_launched() -> bool:
    """Return whether Spark is up, here or on a server, so its static settings cannot change."""
    return deployment.is_connect() or deployment.get_running_context() is not None


def is_required() -> bool:
    """Return whether Spark is running or tasks need it, so `get_spark` adds no startup cost."""
    return is_running() or not deployment.is_local()


def get_local_gateway() -> tuple[int, str] | None:
    """Return the port and token of the driver's JVM if tasks can reach it, or else None."""
    if not deployment.is_local():
        return None
    gateway = get_spark().sparkContext._gateway.gateway_parameters  # type: ignore[union-attr]
    return gateway.port, gateway.auth_token


def has_jvm() -> bool:
    """Return whether Spark's JVM has started, so launch-time settings such as jars are fixed."""
    return launch_settings.is_submitted() or is_launched()


def get_spark() -> SparkSession:
    """Return the existing Spark session, or else start one."""
    from pyspark.sql import SparkSession

    if deployment.is_connect():
        return deployment.get_connect_session() or _create_connect_session()
    context = deployment.get_running_context() or _start_context()
    return SparkSession._instantiatedSession or SparkSession(context)


def count_partitions(frame: DataFrame) -> int:
    """Compute `frame`, and return its partition count up to the last nonempty partition."""
    with task_errors.decode_errors():
        partition_ids = frame.selectExpr("spark_partition_id() AS number")
        return int(partition_ids.groupBy().max().collect()[0][0] or 0) + 1


def free_shuffles() -> None:
    """Run Python and JVM garbage collection, so that Spark deletes unreferenced shuffle files."""
    if context := deployment.get_running_context():
        gc.collect()
        context._jvm.System.gc()  # type: ignore[union-attr]


def run_cleanup(cleanup: Callable[[], object]) -> None:
    """Call `cleanup` if Spark is running. Errors are ignored: a failed Spark holds nothing."""
    if is_running():
        with contextlib.suppress(Exception):
            cleanup()


def stop_spark() -> None:
    """Stop the SparkContext or close the Connect session, if either exists."""
    if running := deployment.get_connect_session() or deployment.get_running_context():
        running.stop()


class _ConnectParallelism:
    """A Connect server's default parallelism, measured as the partition count of a range."""

    def __init__(self) -> None:
        self.core_count = count_partitions(get_spark().range(1 << 16))


def _create_connect_session() -> SparkSession:
    """Connect to the Spark Connect server with bounded retries, and apply the settings."""
    from pyspark.sql import SparkSession
    from pyspark.sql.connect.client.retries import DefaultPolicy

    builder = SparkSession.builder.remote(deployment.get_connect_url() or "")
    client = cast(Any, builder.getOrCreate()).client
    client.set_retry_policies([DefaultPolicy(max_retries=_INITIAL_MAX_RETRIES)])
    with task_errors.decode_errors():
        client.get_configs("spark.app.name")
    client.set_retry_policies([DefaultPolicy(max_retries=_MAX_RETRIES)])
    for key, value in (_SQL_DEFAULTS | launch_settings.configured).items():
        if key not in ("spark.master", "spark.remote"):
            builder = builder.config(key, value)
    return builder.getOrCreate()


def _start_context() -> SparkContext:
    """Start a SparkContext with the default settings, overridden by the launch settings."""
    try:
        from pyspark import SparkConf, SparkContext
    except ImportError:
        raise UserError(
            "This job needs Spark, and the installed pyspark is only a Spark Connect client.\n"
            "Pass --master sc://HOST:15002, set SPARK_REMOTE, or create a Connect session first."
        ) from None

    _prepare_environment()
    conf = SparkConf().setAll(
        list((_get_default_settings() | launch_settings.get_settings()).items())
    )
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        return SparkContext.getOrCreate(conf)
    # On the main thread, pyspark would replace the program's SIGINT handler.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(SparkContext.getOrCreate, conf).result()


def _prepare_environment() -> None:
    """Check that Java is installed, and set environment defaults for a single-machine Spark."""
    if not (launch_settings.is_submitted() or os.environ.get("JAVA_HOME") or shutil.which("java")):
        raise UserError(
            "Spark needs Java 17 or 21, and there is no Java on PATH.\n"
            "On Debian or Ubuntu: sudo apt-get install openjdk-17-jre-headless"
        )
    if deployment.is_single_machine():
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        os.environ.setdefault("SPARK_LOCAL_IP", _LOOPBACK)


def _get_default_settings() -> dict[str, str]:
    """Return kithgraph's default Spark settings for the current deployment."""
    conf = {
        "spark.master": deployment.get_master(),
        "spark.app.name": "kithgraph",
        "spark.ui.showConsoleProgress": "false",
        "spark.shuffle.compress": "false",  # Blocks are packed arrays, which compress poorly.
        "spark.locality.wait": "0s",  # Fetching a block is faster than waiting for its host.
        # Otherwise stopping interrupts the removal of shuffle files, and prints stack traces.
        "spark.cleaner.referenceTracking.blocking.shuffle": "true",
        **_SQL_DEFAULTS,
    }
    if deployment.is_single_machine():
        conf |= {
            "spark.driver.host": _LOOPBACK,
            "spark.driver.bindAddress": _LOOPBACK,
            "spark.ui.enabled": "false",
            "spark.local.dir": str(get_process_scratch()),
        }
    if deployment.is_local():
        conf["spark.sql.shuffle.partitions"] = str(4 * get_core_count())
    if not launch_settings.is_submitted():
        log_config_uri = Path(__file__).with_name("log4j2.properties").as_uri()
        conf["spark.driver.defaultJavaOptions"] = f"-Dlog4j2.configurationFile={log_config_uri}"
        conf["spark.driver.memory"] = f"{_get_heap_megabytes()}m"
    return conf


def _get_heap_megabytes() -> int:
    """Return the driver's JVM heap size: an eighth of memory, and at least 1 GiB.

    The JVM only forwards blocks, so most memory is left for the Python workers.
    """
    return max(1024, (machine.get_memory_bytes() >> 20) // 8)
