"""The `evaluate routes` command."""

import logging
from collections.abc import Iterator

import pandas as pd

from kithgraph.evaluation.outcomes import (
    RANK,
    OutcomeCounts,
    build_exact_metric,
    build_rate_metric,
    count_outcomes,
    format_group,
    iter_group_metrics,
    to_facts,
)
from kithgraph.evaluation.output import Metric, build_result
from kithgraph.evaluation.routes import diagnostics
from kithgraph.evaluation.routes.counts import PAIR_COLUMNS, count_replies
from kithgraph.evaluation.routes.report import build_report
from kithgraph.evaluation.routes.settings import EvaluateRoutesSettings
from kithgraph.result import Result
from kithgraph.runtime.progress import track_stage
from kithgraph.tables.columns import CREATED_AT, QUESTION_ID, USER_ID, Column
from kithgraph.tables.id_domains import IdDomain, unify_id_types
from kithgraph.tables.reader import read_table
from kithgraph.tables.time_outliers import find_and_clear_outlying_times

log = logging.getLogger(__name__)

_ROUTE_COLUMNS = [
    QUESTION_ID,
    USER_ID._replace(blanks="refused"),
    CREATED_AT,
    RANK,
    Column("probability", "number", required=False, minimum=0),
    Column("explored", "text", required=False),
]
_PROBABILITY_BIN_COUNT = 10


def run_evaluate_routes(settings: EvaluateRoutesSettings) -> Result:
    """Return reply-rate, load and calibration metrics of the sent routes, with an HTML report."""
    routes = read_table(settings.get_input("routes"), _ROUTE_COLUMNS).ensure_repeatable()
    routes = find_and_clear_outlying_times(routes, "routes")
    id_domains = {name: IdDomain.from_table("the routes", routes, name) for name in PAIR_COLUMNS}
    answers = read_table(
        settings.get_input("answers"), [QUESTION_ID, USER_ID], id_domains, allow_empty=True
    )
    for name in PAIR_COLUMNS:
        routes, answers = unify_id_types([routes, answers], [name])
    with track_stage("Matching routes with answers"):
        counts = count_outcomes(routes, answers, "question_id", count_replies)
    counts = counts._replace(groups=_label_groups(counts.groups))
    warning = diagnostics.explain_no_replies(counts.totals, settings.routes)
    if not warning and "predicted rank" in counts.groups:
        warning = diagnostics.describe_miscalibrated_ranks(counts.groups["predicted rank"])
    if warning:
        log.warning("%s", warning)
    overall = list(_iter_overall_metrics(counts))
    return build_result(
        [*overall, *_iter_grouped_metrics(counts.groups)],
        to_facts(overall) | ({"warning": warning} if warning else {}),
        build_report(overall, counts, warning),
    )


def _label_groups(groups: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Return `groups` with levels merged into `probability` bins, and `explored` if it varies."""
    groups = dict(groups)
    if (levels := groups.pop("level", None)) is not None:
        sizes = levels.suggestions
        bins = (sizes.cumsum() - sizes / 2) * _PROBABILITY_BIN_COUNT // sizes.sum()
        groups["probability"] = levels.groupby(bins.astype(int) + 1).sum()
    explored = groups.pop("explored", None)
    if explored is not None and len(explored) > 1:
        groups["explored"] = explored.rename(str.lower)
    return groups


def _iter_overall_metrics(counts: OutcomeCounts) -> Iterator[Metric]:
    groups, totals, loads = counts
    yield build_rate_metric("routes", "reply rate", totals["replies"], totals["suggestions"])
    yield build_rate_metric("routes", "questions covered", totals["covered"], totals["routed"])
    yield build_rate_metric("routes", "questions answered", totals["answered"], totals["routed"])
    if totals["answers"]:
        yield build_rate_metric(
            "routes", "answers by suggested users", totals["replies"], totals["answers"]
        )
    exact_metrics = {
        "suggestions": totals["suggestions"],
        "questions": totals["routed"],
        "users": loads.item_count,
        "largest load": loads.exposures[0],
        "load share of the busiest tenth": loads.compute_top_fraction(10),
        "load gini": loads.compute_gini(),
    }
    if (bins := groups.get("probability")) is not None:
        gaps = (bins.expected - bins.successes).abs()
        exact_metrics["calibration gap"] = gaps.sum() / bins.suggestions.sum()
    if (ranks := groups.get("predicted rank")) is not None:
        exact_metrics["miscalibrated ranks"] = diagnostics.flag_miscalibrated(ranks).sum()
    for name, value in exact_metrics.items():
        yield build_exact_metric("routes", name, value)


def _iter_grouped_metrics(groups: dict[str, pd.DataFrame]) -> Iterator[Metric]:
    for name, rows in groups.items():
        if name != "predicted rank":
            yield from iter_group_metrics(f"routes/{name}", "reply rate", rows)
        if name in ("predicted rank", "probability"):
            yield from _iter_calibration_metrics(f"routes/{name.split()[-1]}", rows)


def _iter_calibration_metrics(prefix: str, counts: pd.DataFrame) -> Iterator[Metric]:
    """Yield each group's predicted reply rate, and its excess over the observed one."""
    for row in counts.itertuples():
        protocol = f"{prefix} {format_group(row.Index)}"
        predicted = row.expected / row.suggestions
        observed = build_rate_metric(protocol, "calibration error", row.successes, row.suggestions)
        yield build_exact_metric(protocol, "predicted reply rate", predicted)
        yield observed._replace(value=predicted - observed.value)
