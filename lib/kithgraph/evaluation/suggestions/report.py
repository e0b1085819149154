"""The HTML report of `evaluate suggestions`."""

from kithgraph.evaluation.outcome_report import (
    RateLabels,
    build_overall_section,
    build_period_section,
    build_rank_section,
)
from kithgraph.evaluation.outcomes import OutcomeCounts
from kithgraph.evaluation.output import Metric
from kithgraph.reports import charts
from kithgraph.reports.page import Report, Section

_ACCEPTANCE_LABELS = RateLabels("acceptance rate", "accepted")
_CHURN_LABELS = RateLabels("churn", "new")
_DESCRIPTIONS = {
    "acceptance rate": "Suggestions that led to a follow",
    "pairs accepted": "The same, with a pair that several runs suggested counted once",
    "users who accepted": "Users who accepted at least one suggestion",
    "follows that were suggested": "Of the users' follows since their first suggestion",
    "churn": "Suggestions that were not in the same user's previous list",
    "coverage": "Nodes that were suggested at least once",
    "exposure gini": "0 if all nodes are suggested equally often, and near 1 if one has all",
    "exposure gini of suggested nodes": "The same, without the nodes that were never suggested",
    "exposure of the top percent": "Suggestions that went to the top 1% of the nodes",
    "largest exposure": "Suggestions of the most suggested node, over all runs",
    "suggestions": "Rows of all lists",
    "acceptances": "Suggested pairs that became follows",
    "users": "Users who had a suggestion",
    "nodes": "The accounts in either input; in a bipartite graph, the items",
    "suggested nodes": "Nodes in at least one list",
}
_DAY_NOTE = (
    "Days are in UTC. A follow is credited to the last suggestion before it, so the last day "
    "depends on how long the follows continue after it."
)
_CHURN_NOTE = (
    "Each list is compared with the same user's previous one. First lists are not counted."
)
_NO_CHURN_NOTE = (
    "Churn needs two lists for the same user, with different created_at. Give each run of quint "
    "--as-of, and pass the directory of their outputs."
)


def build_report(overall: list[Metric], counts: OutcomeCounts, warning: str) -> Report:
    """Return the report for the `overall` metrics and the grouped `counts`."""
    values = {metric.metric: metric.value for metric in overall}
    sentences = [
        f"Of {values['suggestions']:,.0f} suggestions to {values['users']:,.0f} users, "
        f"{values['acceptances']:,.0f} were accepted ({values['acceptance rate']:.2%}).",
        f"They cover {values['coverage']:.1%} of the nodes, and the Gini coefficient of exposure "
        f"is {values['exposure gini']:.2f}.",
    ]
    groups = counts.groups
    sections = [build_overall_section(overall, _DESCRIPTIONS)]
    if "rank" in groups:
        sections.append(build_rank_section(groups["rank"], _ACCEPTANCE_LABELS))
    if "day" in groups:
        sections.append(
            build_period_section("By day", _DAY_NOTE, groups["day"], "day", _ACCEPTANCE_LABELS)
        )
    if "churn" in groups:
        sentences.append(f"From one run to the next, {values['churn']:.1%} of a list is new.")
        sections.append(
            build_period_section("Churn", _CHURN_NOTE, groups["churn"], "day", _CHURN_LABELS)
        )
    else:
        sections.append(Section("Churn", _NO_CHURN_NOTE))
    sections.append(Section("Exposure", items=[charts.plot_exposure(counts.exposure, "nodes")]))
    return Report("Suggestions that were sent", " ".join([*sentences, warning]).strip(), sections)
