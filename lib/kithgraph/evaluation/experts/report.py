"""The HTML report of `evaluate experts`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kithgraph.arrays.types import IntArray
from kithgraph.evaluation.experts.calibration import (
    OBSERVED_RATE,
    PREDICTED_RATE,
    RANK_PROTOCOL_PREFIX,
)
from kithgraph.evaluation.experts.diagnostics import LOAD_TOP_K, ExampleRoute, SweepPoint
from kithgraph.evaluation.experts.experiment import (
    DEFAULT_METHOD,
    FRESH_ACTIVITY_METHOD,
    KITHGRAPH_METHODS,
    Experiment,
)
from kithgraph.evaluation.experts.graph_term import GraphEffect
from kithgraph.evaluation.experts.protocols import CATEGORIES, ROLLING
from kithgraph.evaluation.output import Metric, describe_comparison
from kithgraph.grmc.convergence import IterationRecord
from kithgraph.ranking.metrics import TARGET_METRICS
from kithgraph.reports import charts
from kithgraph.reports.page import Chart, Report, ReportTable, Section

_PROTOCOL_DESCRIPTIONS = {
    "routing": (
        "Routing: ranking all users",
        "Each method is trained on the first 90% of the answered questions, and then ranks "
        "every known answerer for {count:,} later ones. The target is the author of the top-voted "
        "answer, and a first-time answerer counts as a miss for every method.",
    ),
    ROLLING: (
        "Rolling: refits and fresh answers",
        "The same {count:,} questions, as on a live site: each method is refitted at evenly spaced "
        "cutoffs, and knows who has answered before each question. A user can be ranked after "
        "their first answer.",
    ),
    "paper": (
        "The paper's protocol: ranking the actual answerers",
        "Each method is trained on the first half of the questions with several answers, and then "
        "ranks the actual answerers of {count:,} later ones. Most have two or three, so random "
        "order already scores well.",
    ),
}
_TASKS = {
    "routing": "Ranking all users",
    ROLLING: "With refits and fresh answers",
    "paper": "Ranking the answerers",
}
_NOTES = (
    "Bars show one standard error. AuthorityRank, ExpertsRank, TSPM, DRM and CRAR are built from "
    "the paper's descriptions, and are not their authors' code. Ties count in expectation, and "
    "nDCG has the paper's discount, which treats ranks 1 and 2 alike."
)


class ExpertsReportData(NamedTuple):
    """The data that the report displays."""

    experiments: list[Experiment]
    metrics: list[Metric]
    convergence: dict[str, list[IterationRecord]]
    sweep: list[SweepPoint]
    loads: dict[str, IntArray]
    examples: list[tuple[str, ExampleRoute]]
    """Pairs of question title and example route."""
    caveats: list[str]
    graph_effect: GraphEffect | None


def build_report(report_data: ExpertsReportData) -> Report:
    sections = [
        *(
            _build_experiment_section(experiment, report_data.metrics)
            for experiment in report_data.experiments
        ),
        *_build_calibration_sections(report_data.metrics),
        *_build_example_sections(report_data.examples),
        *_build_load_sections(report_data.loads),
        *(
            [Section("Effect of the graph", report_data.graph_effect.summary)]
            if report_data.graph_effect
            else []
        ),
        _build_sweep_section(report_data.sweep),
        _build_convergence_section(report_data.convergence),
        Section("How to read this", " ".join([_NOTES, *report_data.caveats])),
    ]
    return Report("Expert finding", summarize_experiment(report_data.experiments[0]), sections)


def summarize_experiment(experiment: Experiment) -> str:
    """Return a sentence comparing the default model with the best baseline, paired by question."""
    baseline = experiment.best_baseline
    model_mrr, baseline_mrr = (
        experiment.method_metrics[method]["MRR"] for method in (DEFAULT_METHOD, baseline)
    )
    verdict, means = describe_comparison(model_mrr, baseline_mrr)
    task = _TASKS[experiment.split.protocol]
    return f"{task}, kithgraph {verdict} the best baseline, {baseline}: its MRR is {means}."


def _build_experiment_section(experiment: Experiment, metrics: list[Metric]) -> Section:
    protocol = experiment.split.protocol
    estimates = {row[:3]: (row.value, row.standard_error) for row in metrics}
    methods = sorted(
        experiment.method_metrics, key=lambda method: -estimates[protocol, method, "MRR"][0]
    )
    mrr = {method: estimates[protocol, method, "MRR"] for method in methods}
    rows = [
        [method, *(estimates[protocol, method, name][0] for name in TARGET_METRICS)]
        for method in methods
    ]
    pair = DEFAULT_METHOD, experiment.best_baseline
    by_category = [
        [
            category,
            *(
                "{:.3f} ± {:.3f}".format(*estimates[f"{protocol}/{category}", m, "MRR"])
                for m in pair
            ),
        ]
        for category in CATEGORIES
        if (f"{protocol}/{category}", DEFAULT_METHOD, "MRR") in estimates
    ]
    heading, text = _PROTOCOL_DESCRIPTIONS[protocol]
    text = (
        f"{text.format(count=len(experiment.split.questions))} {summarize_experiment(experiment)}"
    )
    if FRESH_ACTIVITY_METHOD in experiment.method_metrics:
        text += " Fresh activity is the same model, with activity updated before each question."
    items: list[Chart | ReportTable] = [
        charts.plot_ranked_bars(
            mrr, KITHGRAPH_METHODS, "MRR", "Mean reciprocal rank of the best answerer."
        ),
        ReportTable(["method", *TARGET_METRICS], rows),
        ReportTable(["head word", *pair], by_category, "MRR by the first word of the title."),
    ]
    return Section(heading, text, items if by_category else items[:2])


def _build_calibration_sections(metrics: list[Metric]) -> Iterator[Section]:
    values = {row[:3]: row.value for row in metrics}
    rows = [
        [
            row.protocol.removeprefix(RANK_PROTOCOL_PREFIX),
            row.method,
            values[row.protocol, row.method, PREDICTED_RATE],
            f"{row.value:.3f} ± {row.standard_error:.3f}",
        ]
        for row in metrics
        if row.metric == OBSERVED_RATE
    ]
    if rows:
        table = ReportTable(["rank", "method", PREDICTED_RATE, OBSERVED_RATE], rows)
        text = (
            "The mean probability at each rank, and how often that user answered. Unanswered "
            "questions count. One user may hold a rank for many questions, so if that user stops "
            "answering, the difference can exceed the standard error many times."
        )
        yield Section("Calibration by rank", text, [table])


def _build_example_sections(examples: list[tuple[str, ExampleRoute]]) -> Iterator[Section]:
    rows = [
        [
            title,
            "; ".join(
                f"{user} ({', '.join(words) or 'generally active'})"
                for user, words in zip(example.suggested_users, example.words, strict=True)
            ),
            str(example.best_answerer),
        ]
        for title, example in examples
    ]
    if rows:
        grid = ReportTable(
            ["question", "top suggestions and matching words", "best answerer"], rows
        )
        yield Section("Example routes", "Evenly spaced test questions, hits and misses.", [grid])


def _build_load_sections(loads: dict[str, IntArray]) -> Iterator[Section]:
    if loads:
        nonzero_loads = {method: load[load > 0] for method, load in loads.items()}
        caption = f"How often each user is in the top {LOAD_TOP_K} suggestions."
        chart = charts.plot_user_loads(nonzero_loads, caption)
        user_counts = " and ".join(
            f"{len(load):,} by {method}" for method, load in nonzero_loads.items()
        )
        text = f"Distinct users suggested: {user_counts}. route --max-load sets a cap."
        yield Section("Load on each expert", text, [chart])


def _build_sweep_section(sweep: list[SweepPoint]) -> Section:
    heading = "The weight of the graph, λ1"
    if not sweep:
        return Section(heading, "No graph was given, so λ1 has no effect.")
    items = []
    for protocol in dict.fromkeys(point.protocol for point in sweep):
        no_graph, *points = (p for p in sweep if (p.protocol, p.metric) == (protocol, "MRR"))
        x = [point.lambda1 for point in points]
        series = {
            "with the graph": (x, [point.value for point in points]),
            "without": (x, [no_graph.value] * len(x)),
        }
        caption = f"The {protocol} protocol; one standard error is {no_graph.standard_error:.3f}."
        items.append(charts.plot_lines(series, caption, xlabel="λ1", ylabel="MRR", xscale="log"))
    text = "GRMC alone, on the test questions. These results were not used to tune λ1."
    return Section(heading, text, items)


def _build_convergence_section(histories: dict[str, list[IterationRecord]]) -> Section:
    min_objective = min(step.objective for history in histories.values() for step in history)
    series = {
        solver: (
            [step.passes for step in history],
            [
                max(1e-8, (step.objective - min_objective) / (min_objective or 1))
                for step in history
            ],
        )
        for solver, history in histories.items()
    }
    caption = "The objective's relative distance from the lowest value that any solver reached."
    chart = charts.plot_lines(series, caption, xlabel="passes", ylabel="distance", yscale="log")
    return Section("Solvers", "Each starts from zero, on the latest questions.", [chart])
