"""The `evaluate experts` command."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from kithgraph.errors import UserError
from kithgraph.evaluation.experts import diagnostics
from kithgraph.evaluation.experts.calibration import iter_calibration_metrics
from kithgraph.evaluation.experts.experiment import BacktestModel, Experiment, run_experiment
from kithgraph.evaluation.experts.graph_term import measure_graph_effect
from kithgraph.evaluation.experts.protocols import ROLLING, TrainTestSplit, categorize_titles
from kithgraph.evaluation.experts.report import (
    ExpertsReportData,
    build_report,
    summarize_experiment,
)
from kithgraph.evaluation.experts.rolling import run_rolling_experiment
from kithgraph.evaluation.experts.settings import EvaluateExpertsSettings
from kithgraph.evaluation.output import Metric, build_result
from kithgraph.experts.fitting.user_graph import GraphLoader, create_graph_loader
from kithgraph.experts.model import Model
from kithgraph.experts.settings import FitSettings, TrainingSettings
from kithgraph.experts.sites.reading import read_site
from kithgraph.experts.sites.site import Site
from kithgraph.ranking.significance import estimate_mean
from kithgraph.result import Result
from kithgraph.runtime.progress import track_stage
from kithgraph.tables.id_domains import IdDomain


def run_evaluate_experts(settings: EvaluateExpertsSettings) -> Result:
    """Run the protocols, and return their metrics, diagnostics and HTML report."""
    fit_settings = FitSettings(
        **{name: getattr(settings, name) for name in TrainingSettings.model_fields}
    )
    with track_stage("Reading questions and answers"):
        corpus = read_site(settings, with_encoder_texts=True).collect_all()
    site = corpus.site
    splits = [
        TrainTestSplit.from_site(site, protocol, settings.max_questions)
        for protocol in ("routing", "paper")
    ]
    if not any(splits):
        raise UserError(
            "There is nothing to test on: no later question has one answer that outscores its "
            "others. Give more questions, and their answers' scores."
        )
    graph = create_graph_loader(settings, IdDomain.from_array("the site", site.user_ids))

    def select_graph(split: TrainTestSplit) -> GraphLoader:
        has_dated_edges = settings.follows is not None
        return _restrict_graph_to_training(split, site, graph) if has_dated_edges else graph

    def refit_model(split: TrainTestSplit, previous_model: Model) -> BacktestModel:
        return BacktestModel.from_split(
            corpus, split, select_graph(split), fit_settings, previous_model
        )

    experiments = [
        run_experiment(corpus, split, select_graph(split), fit_settings)
        for split in splits
        if split
    ]
    if splits[0] and site.is_dated:
        with track_stage("Running the rolling protocol"):
            experiments.insert(
                1, run_rolling_experiment(experiments[0], settings.refits, refit_model)
            )
    with track_stage("Studying the models"):
        report_data = _collect_report_data(
            experiments, corpus.encoder_texts, _list_caveats(settings, site, splits)
        )
    tables = {"convergence": _build_convergence_table(report_data)}
    if report_data.sweep:
        tables["sweep"] = pa.Table.from_pylist([point._asdict() for point in report_data.sweep])
    facts = {
        experiment.split.protocol: summarize_experiment(experiment) for experiment in experiments
    }
    if report_data.graph_effect:
        facts["graph"] = report_data.graph_effect.summary
    return build_result(report_data.metrics, facts, build_report(report_data), **tables)


def _restrict_graph_to_training(
    split: TrainTestSplit, site: Site, graph_before: GraphLoader
) -> GraphLoader:
    """Wrap `graph_before` so that it never includes edges after the cutoff of `split`."""
    return lambda day: graph_before(min(day, site.asked_at[split.cutoff] if site.is_dated else day))


def _collect_report_data(
    experiments: list[Experiment], titles: pa.ChunkedArray | None, caveats: list[str]
) -> ExpertsReportData:
    """Compute the metrics and diagnostics of `experiments` for the report."""
    main_experiment = experiments[0]
    is_routing = main_experiment.split.protocol == "routing"
    names = main_experiment.routing.site.question_ids if titles is None else titles
    examples = diagnostics.sample_example_routes(main_experiment) if is_routing else ()
    metrics = [metric for experiment in experiments for metric in _iter_metrics(experiment, titles)]
    if is_routing:
        metrics += iter_calibration_metrics(main_experiment)
    fixed_experiments = [item for item in experiments if item.split.protocol != ROLLING]
    effect = measure_graph_effect(main_experiment)
    return ExpertsReportData(
        experiments,
        metrics + (effect.metrics if effect else []),
        diagnostics.trace_solvers(main_experiment),
        [
            point
            for experiment in fixed_experiments
            for point in diagnostics.sweep_lambda1(experiment)
        ],
        diagnostics.count_user_loads(main_experiment) if is_routing else {},
        [(str(names[int(example.question)].as_py()), example) for example in examples],
        caveats,
        effect,
    )


def _iter_metrics(experiment: Experiment, titles: pa.ChunkedArray | None) -> Iterator[Metric]:
    """Yield each method's metrics, overall and by category, and its gain over the baseline."""
    protocol, questions = experiment.split.protocol, experiment.split.questions
    groups = {protocol: np.ones(len(questions), bool)}
    if titles is not None:
        categories = categorize_titles(titles.take(questions))
        groups |= {
            f"{protocol}/{category}": categories == category for category in np.unique(categories)
        }
    baseline_mrr = experiment.method_metrics[experiment.best_baseline]["MRR"]
    for method, question_metrics in experiment.method_metrics.items():
        for group, is_in_group in groups.items():
            for metric, values in question_metrics.items():
                yield Metric(group, method, metric, *estimate_mean(values[is_in_group]))
        gain = estimate_mean(question_metrics["MRR"] - baseline_mrr)
        yield Metric(protocol, method, "MRR less the best baseline's", *gain)


def _build_convergence_table(report_data: ExpertsReportData) -> pa.Table:
    return pa.Table.from_pylist(
        [
            {"solver": solver, "passes": step.passes, "objective": step.objective}
            for solver, history in report_data.convergence.items()
            for step in history
        ]
    )


def _list_caveats(
    settings: EvaluateExpertsSettings, site: Site, splits: list[TrainTestSplit | None]
) -> list[str]:
    """Return the report's warnings about the validity of this evaluation."""
    caveats = {
        "The questions have no dates, so they were split at random.": not site.is_dated,
        "The graph was used as given: if it was derived from the test period's activity, it "
        "inflates GRMC's metrics. Pass dated edges as --follows to prevent this leakage.": (
            settings.similarity is not None or settings.laplacian is not None
        ),
        "One protocol was skipped, since the site has no questions for it.": not all(splits),
    }
    return [text for text, applies in caveats.items() if applies]
