"""What `evaluate routes` and `evaluate suggestions` share: joining suggestions with outcomes.

A suggestion is a success if it led to a reply or a follow. Tasks return only aggregated counts.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from kithgraph.evaluation.output import Metric
from kithgraph.graphs.grouping import cogroup_tables, get_rows_per_task
from kithgraph.ranking.exposure import ExposureHistogram, build_exposure_histogram
from kithgraph.ranking.significance import estimate_proportion
from kithgraph.runtime import sizing
from kithgraph.runtime.table import Table
from kithgraph.storage.accounting import SkippedRows, record_skipped_rows
from kithgraph.tables.columns import Column

RANK = Column("rank", "number", required=False, minimum=0)


class PartitionCounts(NamedTuple):
    """The counts of one task. Those of several tasks add up."""

    groups: dict[str, pd.DataFrame]
    """For each grouping, such as "rank", a table with the columns suggestions and successes."""
    totals: pd.Series
    skipped: SkippedRows


class OutcomeCounts(NamedTuple):
    """The sum of all tasks' counts, without the groupings that have no rows."""

    groups: dict[str, pd.DataFrame]
    totals: pd.Series
    exposure: ExposureHistogram


def count_outcomes(
    suggestions: Table,
    outcomes: Table,
    key: str,
    count_partition: Callable[[pa.Table, pa.Table], tuple[PartitionCounts, pa.RecordBatch]],
) -> OutcomeCounts:
    """Partition both tables by the column `key`, and sum the results of `count_partition`.

    It returns its counts, and `item, exposure` rows, which stay in tasks.
    """
    row_count = suggestions.count() + outcomes.count()
    task_count = sizing.get_task_count(row_count, get_rows_per_task() // 4 + 1)
    partitions = cogroup_tables([suggestions, outcomes], key, task_count)
    results = partitions.map(lambda tables: count_partition(*tables)).cache()
    partitions.release()
    partial_counts = results.map(lambda result: result[0]).collect()
    exposure = build_exposure_histogram(results.map(lambda result: result[1]), row_count)
    results.release()
    record_skipped_rows(sum((counts.skipped for counts in partial_counts), SkippedRows()))
    groups = {
        name: pd.concat(counts.groups[name] for counts in partial_counts).groupby(level=0).sum()
        for name in partial_counts[0].groups
    }
    return OutcomeCounts(
        {name: rows for name, rows in groups.items() if len(rows)},
        sum(counts.totals for counts in partial_counts),
        exposure,
    )


def sum_by_group(
    rows: pd.DataFrame, group_names: list[str], value_names: list[str]
) -> dict[str, pd.DataFrame]:
    """Sum the columns `value_names` by each of the `group_names` that `rows` has as a column."""
    return {name: rows.groupby(name)[value_names].sum() for name in group_names if name in rows}


def format_group(group: object) -> str:
    """Return the label of a rank, a day or another `group`."""
    if isinstance(group, pd.Timestamp):
        return str(group.date())
    return f"{group:.15g}" if isinstance(group, float) else str(group)


def build_rate_metric(protocol: str, name: str, success_count: float, trial_count: float) -> Metric:
    """Return the metric `success_count / trial_count`, with its binomial standard error."""
    return Metric(protocol, "sent", name, *estimate_proportion(success_count, trial_count))


def build_exact_metric(protocol: str, name: str, value: float) -> Metric:
    """Return a metric that has no sampling error."""
    return Metric(protocol, "sent", name, float(value), 0.0)


def iter_group_metrics(prefix: str, rate_name: str, counts: pd.DataFrame) -> Iterator[Metric]:
    """Yield the success rate and size of each group of `counts`, as the protocol `prefix GROUP`."""
    for row in counts.itertuples():
        protocol = f"{prefix} {format_group(row.Index)}"
        yield build_rate_metric(protocol, rate_name, row.successes, row.suggestions)
        yield build_exact_metric(protocol, "suggestions", row.suggestions)


def to_facts(metrics: list[Metric]) -> dict[str, float]:
    """Return the values of `metrics` by name, for the manifest. Counts are integers."""
    return {
        name.replace(" ", "_"): int(value) if value.is_integer() else value
        for _, _, name, value, _ in metrics
    }
