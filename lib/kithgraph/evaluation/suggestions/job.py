"""The `evaluate suggestions` command."""

import functools
import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd

from kithgraph.evaluation.outcomes import (
    OutcomeCounts,
    build_exact_metric,
    build_rate_metric,
    count_outcomes,
    format_group,
    iter_group_metrics,
    to_facts,
)
from kithgraph.evaluation.output import Metric, build_result
from kithgraph.evaluation.suggestions.counts import count_acceptances
from kithgraph.evaluation.suggestions.inputs import read_follows, read_suggestions
from kithgraph.evaluation.suggestions.report import build_report
from kithgraph.evaluation.suggestions.settings import EvaluateSuggestionsSettings
from kithgraph.result import Result
from kithgraph.runtime.progress import track_stage
from kithgraph.tables.id_domains import IdDomain, unify_id_types

log = logging.getLogger(__name__)


def run_evaluate_suggestions(settings: EvaluateSuggestionsSettings) -> Result:
    """Return acceptance, exposure and churn metrics of the sent suggestions, with a report."""
    suggestions = read_suggestions(settings.get_input("suggestions"))
    id_domain = IdDomain.from_table("the suggestions", suggestions, "source", "node")
    follows, is_bipartite = read_follows(settings.get_input("follows"), id_domain)
    suggestions, follows = unify_id_types([suggestions, follows], ["source", "node"])
    count_partition = functools.partial(count_acceptances, is_bipartite=is_bipartite)
    with track_stage("Matching suggestions with follows"):
        counts = count_outcomes(suggestions, follows, "source", count_partition)
    for name in counts.groups.keys() & {"day", "churn"}:
        rows = counts.groups[name]
        rows.index = pd.DatetimeIndex(rows.index.to_numpy(np.int64).astype("datetime64[D]"))
    if warning := _explain_no_acceptances(counts.totals):
        log.warning("%s", warning)
    overall = list(_iter_overall_metrics(counts))
    return build_result(
        [*overall, *_iter_grouped_metrics(counts.groups)],
        to_facts(overall) | ({"warning": warning} if warning else {}),
        build_report(overall, counts, warning),
    )


def _explain_no_acceptances(totals: pd.Series) -> str:
    """Return the likely cause of an acceptance rate of 0; "" if it is not 0."""
    if totals["acceptances"]:
        return ""
    if not totals["user follows"]:
        return (
            "No follow is by a user who had a suggestion. Check that --follows has the same ids, "
            "with the follower as src."
        )
    if not totals["later follows"]:
        return (
            "Every follow precedes its user's first suggestion. Pass later edges as --follows, and "
            "check the --as-of that quint was given."
        )
    return (
        "No follow is of a suggested node. This happens if quint's graph already had these "
        "follows, since it suggests no existing edge. Run quint on the graph from before them."
    )


def _iter_overall_metrics(counts: OutcomeCounts) -> Iterator[Metric]:
    groups, totals, exposure = counts
    suggested = exposure.drop_unexposed()
    ratios = {
        "acceptance rate": (totals["acceptances"], totals["suggestions"]),
        "pairs accepted": (totals["acceptances"], totals["pairs"]),
        "users who accepted": (totals["accepting users"], totals["users"]),
        "follows that were suggested": (totals["acceptances"], totals["later follows"]),
    }
    if "churn" in groups:
        ratios["churn"] = groups["churn"].successes.sum(), groups["churn"].suggestions.sum()
    for name, (success_count, trial_count) in ratios.items():
        if trial_count:
            yield build_rate_metric("suggestions", name, success_count, trial_count)
    exact_metrics = {
        "coverage": suggested.item_count / exposure.item_count,
        "exposure gini": exposure.compute_gini(),
        "exposure gini of suggested nodes": suggested.compute_gini(),
        "exposure of the top percent": exposure.compute_top_fraction(1),
        "largest exposure": exposure.exposures[0],
        "suggestions": totals["suggestions"],
        "acceptances": totals["acceptances"],
        "users": totals["users"],
        "nodes": exposure.item_count,
        "suggested nodes": suggested.item_count,
    }
    for name, value in exact_metrics.items():
        yield build_exact_metric("suggestions", name, value)


def _iter_grouped_metrics(groups: dict[str, pd.DataFrame]) -> Iterator[Metric]:
    for name in "rank", "day":
        if name in groups:
            yield from iter_group_metrics(f"suggestions/{name}", "acceptance rate", groups[name])
    if "churn" in groups:
        for day, suggestion_count, new_count in groups["churn"].itertuples():
            protocol = f"suggestions/day {format_group(day)}"
            yield build_rate_metric(protocol, "churn", new_count, suggestion_count)
