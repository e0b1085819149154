import itertools
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from kithgraph.commands import COMMANDS
from kithgraph.errors import UserError
from kithgraph.evaluation.experts import baselines
from kithgraph.evaluation.experts.experiment import (
    DEFAULT_METHOD,
    GRMC_METHOD,
    BacktestModel,
    Experiment,
)
from kithgraph.evaluation.experts.protocols import TrainTestSplit, categorize_titles
from kithgraph.evaluation.experts.rolling import run_rolling_experiment
from kithgraph.experts.model_tables import serialize_model
from kithgraph.experts.settings import FitSettings
from kithgraph.experts.sites.reading import read_site
from kithgraph.experts.sites.site import Site
from kithgraph.ranking.metrics import TARGET_METRICS
from tests.experts.sites import build_specialist_site, generate_community, with_column

SITE_SIZE = 100, 500, 1300


def run_evaluation(**options):
    return COMMANDS["evaluate experts"].compute(options)


def load_corpus_and_settings(**options):
    settings = FitSettings(
        **{name: generate_community(*SITE_SIZE)[name] for name in ("questions", "answers")},
        **options,
    )
    return read_site(settings).collect_all(), settings


def compute_reference_metrics(scores, votes):
    """Return the paper's metrics, averaged over every ranking consistent with `scores`."""

    def compute_dcg(gains):
        return gains[0] + sum(gain / np.log2(i) for i, gain in enumerate(gains[1:], 2))

    metric_values = []
    for order in map(list, itertools.permutations(range(len(scores)))):
        if np.all(np.diff(scores[order]) <= 0):
            rank, count = order.index(votes.argmax()) + 1, len(order)
            ndcg = compute_dcg(votes[order]) / compute_dcg(np.sort(votes)[::-1])
            metric_values.append(
                [1 / rank, ndcg, rank == 1, (count - rank) / (count - 1), rank <= 10]
            )
    return np.mean(metric_values, axis=0)


def test_paper_metrics_average_over_ties():
    site = load_corpus_and_settings()[0].site
    split, scores = TrainTestSplit.from_site(site, "paper", 60), np.arange(site.user_count) % 3.0
    metric_values = split.evaluate(site, baselines.build_constant_scorer(scores))
    for row, question in enumerate(split.questions):
        answers = site.answers.select_rows(site.answers.question == question)
        expected = compute_reference_metrics(scores[answers.user], answers.score)
        np.testing.assert_allclose(
            [metric_values[metric][row] for metric in TARGET_METRICS], expected
        )


def test_routing_excludes_asker_and_counts_new_users_as_misses():
    site = load_corpus_and_settings()[0].site
    split = TrainTestSplit.from_site(site, "routing", 1000)
    scores = np.random.default_rng(0).random(site.user_count)
    is_first_question = site.answers.question == split.questions[0]
    newcomer = np.setdiff1d(np.arange(site.user_count), site.answers.user)[0]
    users = np.where(is_first_question & site.answers.is_best(), newcomer, site.answers.user)
    site = replace(site, answers=site.answers._replace(user=users))
    known, expected = set(site.slice_before(split.cutoff).answers.user), []
    for question in split.questions:
        answers = site.answers.select_rows(site.answers.question == question)
        ranked = sorted(known - {site.askers[question]}, key=lambda user: -scores[user])
        best = answers.user[answers.score.argmax()]
        expected.append(1 / (ranked.index(best) + 1) if best in ranked else 0)
    assert expected[0] == 0
    np.testing.assert_allclose(
        split.evaluate(site, baselines.build_constant_scorer(scores))["MRR"], expected
    )


def test_rolling_protocol_uses_exactly_the_answers_before_each_question():
    site = load_corpus_and_settings()[0].site
    split = TrainTestSplit.from_site(site, "routing", 1000)._replace(protocol="rolling")
    newcomer = np.setdiff1d(np.arange(site.user_count), site.answers.user)[0]
    is_replaced = np.isin(site.answers.question, split.questions[::9]) & site.answers.is_best()
    users = np.where(is_replaced, newcomer, site.answers.user)
    site = replace(site, answers=site.answers._replace(user=users))
    answers, expected = site.answers, []
    for question in split.questions:
        ages = site.asked_at[question] - answers.time
        activity = np.bincount(answers.user, (ages > 0) * np.exp(-ages / 30), site.user_count)
        activity[site.askers[question]] = 0
        best = answers.user[(answers.question == question) & answers.is_best()][0]
        expected.append((activity[best] > 0) / np.sum(activity >= activity[best]))
    assert expected[0] == 0 < expected[18]
    actual = split.evaluate(
        site, lambda holdout: baselines.compute_fresh_activity(site, holdout, 30)
    )
    np.testing.assert_allclose(actual["MRR"], expected)


def test_rolling_protocol_refits_before_each_period():
    corpus, settings = load_corpus_and_settings(rerank=False, tune=False)
    split = TrainTestSplit.from_site(corpus.site, "routing", 30)
    splits = []

    def fit_model(split, previous_model=None):
        splits.append(split)
        return BacktestModel.from_split(corpus, split, lambda _: None, settings, previous_model)

    model = fit_model(split)
    rolling = run_rolling_experiment(Experiment(split, model, model, 30.0, {}), 2, fit_model)
    assert [later.cutoff for later in splits[1:]] == list(split.questions[[10, 20]])
    assert [len(later.questions) for later in splits[1:]] == [10, 10]
    assert {len(metrics["MRR"]) for metrics in rolling.method_metrics.values()} == {30}


def slice_with_answer_leak(site, question):
    """Return a faulty `Site.slice_before` result that keeps answers posted after the cutoff."""
    return site._slice_questions(0, question, site.answers.question < question)


def slice_with_feature_leak(site, question, before=Site.slice_before):
    """Return a faulty `Site.slice_before` result that uses later questions' features."""
    return replace(before(site, question), features=site.features[-question:])


def slice_with_asker_leak(site, question, before=Site.slice_before):
    """Return a faulty `Site.slice_before` result that uses later questions' askers."""
    return replace(before(site, question), askers=site.askers[-question:])


@pytest.mark.parametrize(
    "leaky_slice", [None, slice_with_answer_leak, slice_with_feature_leak, slice_with_asker_leak]
)
def test_data_after_cutoff_does_not_leak_into_model(leaky_slice, monkeypatch):
    """Sites that differ only after the cutoff give equal models, unless a leak is injected."""
    corpus, settings = load_corpus_and_settings(rerank=True, tune=False)
    split, answers = TrainTestSplit.from_site(corpus.site, "routing", 1000), corpus.site.answers
    site = replace(corpus.site, answers=answers._replace(time=answers.time + 20))
    is_late = site.answers.time > site.asked_at[split.cutoff]
    is_later = np.arange(site.question_count) >= split.cutoff
    assert np.any(is_late & (answers.question < split.cutoff))
    changed = site.answers._replace(score=np.where(is_late, 99, answers.score))
    changed_site = replace(
        site,
        answers=changed.select_rows(~is_late | (answers.user % 2 == 0)),
        features=site.features[np.where(is_later, 0, np.arange(site.question_count))],
        askers=np.where(is_later, 0, site.askers),
    )
    if leaky_slice:
        before = Site.slice_before
        monkeypatch.setattr(
            Site,
            "slice_before",
            lambda *args: (leaky_slice if args[1] == split.cutoff else before)(*args),
        )

    def fit_model_tables(site):
        trained = BacktestModel.from_split(
            corpus._replace(site=site), split, lambda _: None, settings
        ).trained
        return [
            table.to_arrow() for table in serialize_model(trained.model, [], {}).tables.values()
        ]

    assert (fit_model_tables(site) == fit_model_tables(changed_site)) == (leaky_slice is None)


def test_experts_rank_is_pagerank():
    site = load_corpus_and_settings()[0].site
    links = np.zeros((site.user_count, site.user_count))
    np.add.at(links, (site.answers.user, site.askers[site.answers.question]), 1)
    transitions = links / links.sum(axis=0).clip(1)
    exact = np.linalg.solve(np.eye(site.user_count) - 0.85 * transitions, np.ones(site.user_count))
    np.testing.assert_allclose(baselines.compute_experts_rank(site), exact / exact.sum(), rtol=1e-5)


def test_titles_are_categorized_by_first_word():
    titles = pa.array(["“What's this?", "Whole milk", "HOW so", "Tell me why", ""])
    assert list(categorize_titles(titles)) == ["what", "general", "how", "general", "general"]


def test_the_job_reports_every_method_and_escapes_titles():
    site = generate_community(*SITE_SIZE)
    titles = [f"{title} <script>" for title in site["questions"]["title"].to_pylist()]
    start = site["questions"]["created_at"][0]
    result = run_evaluation(
        questions=with_column(site["questions"], "title", titles),
        answers=site["answers"],
        follows=site["follows"].append_column("created_at", pa.repeat(start, len(site["follows"]))),
    )
    metrics = result.tables["metrics"].to_arrow().to_pandas()
    assert np.isfinite(metrics[["value", "standard_error"]]).all(axis=None)
    assert {"routing", "rolling", "paper", "paper/how"} <= set(metrics.protocol)
    mrr = metrics.query("protocol == 'routing' and metric == 'MRR'").set_index("method").value
    assert min(mrr[[DEFAULT_METHOD, GRMC_METHOD, "profile × activity"]]) > 2 * mrr["answer count"]
    assert min(mrr[["TSPM", "DRM", "CRAR", "AuthorityRank", "ExpertsRank"]]) > mrr["random"]
    assert len(set(result.tables["sweep"].to_arrow()["lambda1"].to_pylist())) == 7
    gains = metrics.query("protocol == 'routing/graph'").set_index("metric").value
    assert f"a difference of {gains['MRR gain, users with history']:+.3f}" in result.facts["graph"]
    rates = metrics.query("method == @DEFAULT_METHOD").set_index(["protocol", "metric"]).value
    first_rank, fifth_rank = rates["routing/rank 1"], rates["routing/rank 5"]
    assert first_rank["predicted reply rate"] > fifth_rank["predicted reply rate"]
    assert first_rank["reply rate"] == pytest.approx(first_rank["predicted reply rate"], abs=0.2)
    page = result.files["report.html"].read_text()
    assert f"its MRR is {mrr[DEFAULT_METHOD]:.3f}" in page
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_a_small_site_without_dates_or_votes_gets_the_routing_protocol():
    questions, answers = build_specialist_site()
    assert list(run_evaluation(questions=questions, answers=answers).facts) == ["routing"]
    with pytest.raises(UserError, match="nothing to test on"):
        run_evaluation(questions=questions[:1], answers=answers)
