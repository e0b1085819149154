"""The HTML report of `evaluate routes`."""

import pandas as pd

from kithgraph.evaluation.outcome_report import (
    MAX_TABLE_ROWS,
    RateLabels,
    build_overall_section,
    build_period_section,
    build_rank_section,
    build_rate_table,
    plot_success_rates,
)
from kithgraph.evaluation.outcomes import OutcomeCounts
from kithgraph.evaluation.output import Metric
from kithgraph.evaluation.routes.diagnostics import flag_miscalibrated
from kithgraph.reports import charts
from kithgraph.reports.page import Chart, Percentage, Report, ReportTable, Section

_LABELS = RateLabels("reply rate", "replies")
_DESCRIPTIONS = {
    "reply rate": "Suggestions whose user answered the question",
    "questions covered": "Routed questions that a suggested user answered",
    "questions answered": "Routed questions that anybody answered",
    "answers by suggested users": "Of all answers to routed questions",
    "suggestions": "Distinct pairs of a question and a user",
    "questions": "Routed questions",
    "users": "Users who were suggested",
    "largest load": "Suggestions of the most suggested user",
    "load share of the busiest tenth": "Suggestions that went to the top 10% of those users",
    "load gini": "0 if those users have equal loads, and near 1 if one has all",
    "calibration gap": "Mean absolute error of the predicted reply rate, over ten bins",
    "miscalibrated ranks": "Ranks whose reply rate differs significantly from the predicted one",
}
_WEEK_NOTE = (
    "Weeks start on Monday, in UTC. The latest questions have had the least time for replies."
)


def build_report(overall: list[Metric], counts: OutcomeCounts, warning: str) -> Report:
    """Return the report for the `overall` metrics and the grouped `counts`."""
    values = {metric.metric: metric.value for metric in overall}
    summary = (
        f"Of {values['suggestions']:,.0f} suggestions, {values['reply rate']:.1%} drew a reply, "
        f"and {values['questions covered']:.1%} of the {values['questions']:,.0f} routed "
        f"questions got one from a suggested user. {warning}"
    )
    groups = counts.groups
    sections = [build_overall_section(overall, _DESCRIPTIONS)]
    if "rank" in groups:
        sections.append(build_rank_section(groups["rank"], _LABELS))
    if "week" in groups:
        sections.append(
            build_period_section("By week", _WEEK_NOTE, groups["week"], "week", _LABELS)
        )
    if "probability" in groups:
        sections.append(_build_calibration_section(groups))
    if "explored" in groups:
        table = build_rate_table(groups["explored"], "explored", _LABELS)
        sections.append(Section("Exploration slots", items=[table]))
    sections.append(Section("Load", items=[charts.plot_exposure(counts.exposure, "users")]))
    return Report("Routes that were sent", summary.strip(), sections)


def _build_calibration_section(groups: dict[str, pd.DataFrame]) -> Section:
    """Return predicted against observed reply rates, by probability and by rank."""
    bins = groups["probability"]
    bins = bins.set_index(bins.expected / bins.suggestions)
    caption = "Suggestions in ten bins of equal size, by probability."
    items: list[Chart | ReportTable] = [
        plot_success_rates(bins, "probability", _LABELS, caption, bins.index.to_series())
    ]
    if "predicted rank" in groups:
        is_miscalibrated = flag_miscalibrated(groups["predicted rank"]).iloc[:MAX_TABLE_ROWS]
        ranks = groups["predicted rank"].iloc[:MAX_TABLE_ROWS]
        predicted = ranks.expected / ranks.suggestions
        caption = "Predicted and observed reply rates at each rank."
        table = build_rate_table(ranks, "rank", _LABELS)
        rows = [
            (*row, Percentage(rate), "yes" if is_flagged else "no")
            for row, rate, is_flagged in zip(table.rows, predicted, is_miscalibrated, strict=True)
        ]
        items += [
            plot_success_rates(ranks, "rank", _LABELS, caption, predicted),
            ReportTable(
                [*table.header, "predicted", "miscalibrated"],
                rows,
                "A two-sided binomial test at 5%, corrected for the number of ranks.",
            ),
        ]
    return Section("Calibration", items=items)
