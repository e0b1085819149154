"""The report sections that `evaluate routes` and `evaluate suggestions` share."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from kithgraph.evaluation.outcomes import format_group, to_facts
from kithgraph.evaluation.output import Metric
from kithgraph.ranking.significance import compute_wilson_interval
from kithgraph.reports import charts
from kithgraph.reports.page import Chart, Percentage, ReportTable, Section

_INTERVAL_NOTE = "Error bars are 95% Wilson intervals."
MAX_TABLE_ROWS = 20
_MAX_CHART_POINTS = 50


class RateLabels(NamedTuple):
    """The names of a rate, such as "reply rate", and of its numerator, such as "replies"."""

    rate: str
    successes: str


def build_overall_section(metrics: list[Metric], descriptions: Mapping[str, str]) -> Section:
    """Return a table of `metrics`. `descriptions` has the definition of each, by name."""
    rows = [
        (metric.metric, value, metric.standard_error or "", descriptions[metric.metric])
        for metric, value in zip(metrics, to_facts(metrics).values(), strict=True)
    ]
    header = ["metric", "value", "standard error", "definition"]
    return Section("Overall", items=[ReportTable(header, rows)])


def build_rank_section(counts: pd.DataFrame, labels: RateLabels) -> Section:
    """Return the success rate of the first ranks."""
    caption = f"The {labels.rate} at each rank."
    chart = plot_success_rates(counts.iloc[:_MAX_CHART_POINTS], "rank", labels, caption)
    table = build_rate_table(counts.iloc[:MAX_TABLE_ROWS], "rank", labels)
    return Section("By rank", items=[chart, table])


def build_period_section(
    heading: str, text: str, counts: pd.DataFrame, period: str, labels: RateLabels
) -> Section:
    """Return the success rate of the latest periods. `period` is "day" or "week"."""
    caption = f"The {labels.rate} by {period}."
    if len(counts) > _MAX_CHART_POINTS:
        caption = (
            f"The {labels.rate} in the latest {_MAX_CHART_POINTS} of {len(counts):,} {period}s."
        )
    chart = plot_success_rates(counts.iloc[-_MAX_CHART_POINTS:], period, labels, caption)
    table = build_rate_table(counts.iloc[-MAX_TABLE_ROWS:], period, labels)
    return Section(heading, text, [chart, table])


def plot_success_rates(
    counts: pd.DataFrame,
    x_label: str,
    labels: RateLabels,
    caption: str,
    predicted: pd.Series | None = None,
) -> Chart:
    """Plot the success rate of each row of `counts` against its index, with the `predicted` one."""
    return charts.plot_rates(
        counts.index.to_numpy(),
        (counts.successes / counts.suggestions).to_numpy(),
        compute_wilson_interval(counts.successes, counts.suggestions),
        (x_label, labels.rate),
        f"{caption} {_INTERVAL_NOTE}",
        predicted,
    )


def build_rate_table(counts: pd.DataFrame, group_name: str, labels: RateLabels) -> ReportTable:
    """Return a row for each group of `counts`, with its success rate and that rate's interval."""
    lower_bounds, upper_bounds = compute_wilson_interval(counts.successes, counts.suggestions)
    rows = [
        (
            format_group(row.Index),
            int(row.suggestions),
            int(row.successes),
            Percentage(row.successes / row.suggestions),
            f"{100 * lower:.2f}–{Percentage(upper)}",
        )
        for row, lower, upper in zip(counts.itertuples(), lower_bounds, upper_bounds, strict=True)
    ]
    header = [group_name, "sent", labels.successes, "rate", "95% interval"]
    return ReportTable(header, rows, is_half_width=True)
