"""The report of `run`: a summary, charts and sample rows for each step's output."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kithgraph.ranking.exposure import ExposureHistogram, build_exposure_histogram, count_exposures
from kithgraph.reports import charts
from kithgraph.reports.page import Chart, Report, ReportTable, Section
from kithgraph.reports.samples import build_sample_tables
from kithgraph.result import Result
from kithgraph.runtime.scratch import create_scratch_directory
from kithgraph.storage.atomic_publish import publish_result
from kithgraph.storage.stored import Stored

_WEIGHT_BIN_COUNT = 40


def publish_report(steps: Mapping[str, Stored], out: str) -> Stored:
    """Publish the report of `steps` to `out`. It is rebuilt only when a step's output changes."""

    def compute_result() -> Result:
        return Result(
            {}, files={"report.html": _build_report(steps).write(create_scratch_directory())}
        )

    inputs = {name: stored.path for name, stored in steps.items()}
    return publish_result(
        out, command="run", parameters={}, inputs=inputs, compute=compute_result, overwrite=True
    )


def _build_report(steps: Mapping[str, Stored]) -> Report:
    sections, summaries = [], []
    for name, stored in steps.items():
        if stored.command in _DESCRIBERS and _count_rows(stored):
            summary, items = _DESCRIBERS[stored.command](stored)
            summaries.append(summary)
            sections.append(
                Section(name, f"This step {summary}.", [*items, *build_sample_tables(stored)])
            )
    rows = [
        (name, stored.command, _count_rows(stored), stored.path) for name, stored in steps.items()
    ]
    sections.append(
        Section("All steps", items=[ReportTable(("step", "command", "rows", "directory"), rows)])
    )
    summary = "; ".join(summaries) or f"finished {len(steps)} steps"
    return Report("Pipeline run", f"The pipeline {summary}.", sections)


def _describe_graph(stored: Stored) -> tuple[str, list[Chart]]:
    """Return a summary phrase and the degree distribution chart of a `graph` output."""
    degree_counts = {side: _count_values(stored, side) for side in ("followees", "followers")}
    summary = "prepared {edges:,} edges among {nodes:,} users".format(**stored.facts)
    return summary, [
        charts.plot_degree_counts(degree_counts, "How many users have at least each degree.")
    ]


def _describe_similarity(stored: Stored) -> tuple[str, list[Chart]]:
    """Return a summary phrase and the weight histogram of a `similarity` output."""

    def assign_bins(weights: pa.Array) -> NDArray[np.int64]:
        return np.asarray(
            np.minimum(weights.to_numpy() * _WEIGHT_BIN_COUNT, _WEIGHT_BIN_COUNT - 1).astype(
                np.int64
            )
        )

    bins, counts = _count_values(stored, "weight", assign_bins)

    def draw_histogram(axes: Any) -> None:
        axes.bar(bins / _WEIGHT_BIN_COUNT, counts, 0.9 / _WEIGHT_BIN_COUNT, align="edge")
        axes.set(xlabel="similarity", ylabel="pairs", xlim=(0, 1))

    return f"scored {_count_rows(stored):,} pairs", [
        charts.render_chart(draw_histogram, "Distribution of similarity weights.")
    ]


def _describe_embed(stored: Stored) -> tuple[str, list[Chart | ReportTable]]:
    from kithgraph.reports.embeddings import describe_embeddings  # scikit-learn is slow to load.

    return describe_embeddings(stored)


def _describe_route(stored: Stored) -> tuple[str, list[Chart]]:
    """Return a summary phrase and the load chart of a `route` output."""
    loads = _compute_exposure(stored, "", "user_id")
    summary = f"made {_count_rows(stored):,} suggestions of {loads.item_count:,} experts"
    return summary, [charts.plot_exposure(loads, "experts")]


def _describe_quint(stored: Stored) -> tuple[str, list[Chart]]:
    """Return a summary phrase and the exposure chart of a `quint` output."""
    statuses = dict(zip(*_count_values(stored, "status", table="queries"), strict=True))
    summary = f"answered {statuses.get('ok', 0):,} of {sum(statuses.values()):,} queries in full"
    if not stored.manifest.tables["rankings"].rows:
        return summary, []
    exposure = _compute_exposure(stored, "rankings", "node")
    return f"{summary}, with {exposure.item_count:,} distinct nodes", [
        charts.plot_exposure(exposure, "suggested nodes")
    ]


def _describe_suggestion_evaluation(stored: Stored) -> tuple[str, list[Chart]]:
    """Return the main metrics of an `evaluate suggestions` output, which has its own charts."""
    summary = (
        "measured an acceptance rate of {acceptance_rate:.2%}, a coverage of {coverage:.1%}, "
        + "a churn of {churn:.1%}, " * ("churn" in stored.facts)
        + "and a Gini coefficient of exposure of {exposure_gini:.2f}"
    )
    return summary.format(**stored.facts), []


_DESCRIBERS: dict[str, Callable[[Stored], tuple[str, Sequence[Chart | ReportTable]]]] = {
    "graph": _describe_graph,
    "similarity": _describe_similarity,
    "embed": _describe_embed,
    "route": _describe_route,
    "quint": _describe_quint,
    "evaluate suggestions": _describe_suggestion_evaluation,
}


def _count_rows(stored: Stored) -> int:
    return sum(table.rows for table in stored.manifest.tables.values())


def _compute_exposure(stored: Stored, table: str, column: str) -> ExposureHistogram:
    """Return the histogram of how often each id occurs in `column` of `table`."""
    batches = stored.table(table).batches.map(lambda batch: count_exposures(batch[column]))
    return build_exposure_histogram(batches, stored.manifest.tables[table].rows)


def _count_values(
    stored: Stored, column: str, key: Callable[[pa.Array], Any] = pa.array, table: str = ""
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Return the distinct values of `key(column)` in ascending order, and their counts."""

    def count_partition(batches: Iterator[pa.RecordBatch]) -> Iterator[Counter[Any]]:
        counts: Counter[Any] = Counter()
        for batch in batches:
            values, occurrences = pc.value_counts(key(batch[column])).flatten()
            counts.update(dict(zip(values.to_pylist(), occurrences.to_pylist(), strict=True)))
        yield counts

    total: Counter[Any] = Counter()
    for counts in stored.table(table).batches.map_partitions(count_partition).collect():
        total.update(counts)
    keys = sorted(total)
    return np.array(keys), np.array([total[value] for value in keys])
