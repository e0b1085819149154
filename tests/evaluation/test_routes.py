import base64
import re

import numpy as np
import pandas as pd
import pytest

import kithgraph
from tests.experts.sites import generate_community, run_fit


def compute_metrics_and_html(routes, answers):
    result = kithgraph.evaluate_routes(routes, answers)
    metrics = result.tables["metrics"].to_arrow().to_pandas()
    return metrics.set_index(["protocol", "metric"]).value, result.files["report.html"].read_text()


def test_metrics_match_pandas_join(partitions):
    rng, question = np.random.default_rng(0), np.repeat(np.arange(500), 4)
    routes = pd.DataFrame(
        {
            "question_id": question,
            "rank": np.tile([1, 2, 3, 4], 500),
            "user_id": np.concatenate([rng.permutation(30)[:4] for _ in range(500)]),
            "probability": rng.random(2000) ** 2,
            "explored": np.tile([False, False, False, True], 500),
            "created_at": pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(question, "h"),
        }
    )
    replied = pd.Series(rng.random(2000) < routes.probability / 2)
    answers = routes[replied][["question_id", "user_id"]].astype(str)
    others = pd.DataFrame({"question_id": ["7", "x", "8"], "user_id": ["stranger", "1", None]})
    actual, page = compute_metrics_and_html(
        pd.concat([routes, routes[:9]]), pd.concat([answers, answers, others])
    )

    assert actual["routes", "reply rate"] == replied.mean()
    assert actual["routes", "questions covered"] == replied.groupby(question).any().mean()
    assert actual["routes", "answers by suggested users"] == len(answers) / (len(answers) + 1)
    assert actual["routes", "largest load"] == routes.user_id.value_counts().max()
    assert actual["routes/rank 2", "reply rate"] == replied[1::4].mean()
    assert actual["routes/explored true", "reply rate"] == replied[3::4].mean()
    assert actual["routes/week 2024-01-08", "reply rate"] == replied[question // 168 == 1].mean()
    gaps = (routes.probability - replied).groupby(pd.qcut(routes.probability, 10, False)).mean()
    assert actual["routes", "calibration gap"] == pytest.approx(gaps.abs().mean(), abs=2e-3)
    assert f"Of 2,000 suggestions, {replied.mean():.1%} drew a reply" in page
    week_chart = base64.b64decode(re.findall(r'base64,([^"]+)', page)[1]).decode()
    assert ">2024-01-08</text>" in week_chart


def test_accepts_minimal_routes_and_empty_answers():
    routes = pd.DataFrame({"question_id": [1, 1], "user_id": [2, 3], "probability": np.nan})
    actual, page = compute_metrics_and_html(routes, routes[:0])
    assert actual["routes", "reply rate"] == 0
    assert "Calibration" not in page


def test_calibration_is_checked_by_rank():
    """The errors of ranks 1 and 2 cancel out over all rows, and rank 3 is calibrated."""
    questions = np.arange(200)
    routes = pd.concat(
        pd.DataFrame({"question_id": questions, "rank": rank, "user_id": rank, "probability": 0.3})
        for rank in (1, 2, 3)
    )
    answers = routes[routes.question_id < routes["rank"].map({1: 30, 2: 90, 3: 60})]
    unpredicted = routes.assign(question_id=routes.question_id + 200, probability=np.nan)
    actual, page = compute_metrics_and_html(pd.concat([routes, unpredicted]), answers)
    assert actual["routes", "calibration gap"] == pytest.approx(0)
    assert actual["routes", "miscalibrated ranks"] == 2
    assert actual["routes/rank 1", "predicted reply rate"] == pytest.approx(0.3)
    assert actual["routes/rank 1", "calibration error"] == pytest.approx(0.15)
    assert "rank 1 was predicted at 30.0% and replied at 15.0%, over 200 suggestions" in page


@pytest.mark.parametrize(
    ("answer", "expected_cause"),
    [((1, 9), "--backtest"), ((7, 2), "same question_ids"), ((1, 2), None)],
)
def test_names_the_cause_of_a_zero_reply_rate(answer, expected_cause, caplog):
    routes = pd.DataFrame({"question_id": [1, 1], "user_id": [2, 3]})
    _, page = compute_metrics_and_html(routes, pd.DataFrame([answer], columns=routes.columns))
    for cause in "--backtest", "same question_ids":
        assert (cause in page) == (cause in caplog.text) == (cause == expected_cause)


def test_later_answers_are_blamed_only_without_backtest(tmp_path):
    site = {name: table.to_pandas() for name, table in generate_community(30, 120, 400).items()}
    questions, answers = site["questions"].sort_values("created_at"), site["answers"]
    is_early = answers.question_id.isin(questions.question_id[:90])
    model = run_fit(questions[:90], answers[is_early], tune=False, rerank=False)
    options = {"model": model, "questions": questions[90:], "answers": answers}
    leaked = kithgraph.publish("route", tmp_path / "leaked", **options)
    assert "--backtest" in kithgraph.evaluate_routes(leaked, answers).facts["warning"]
    backtest = kithgraph.publish("route", tmp_path / "backtest", backtest=True, **options)
    assert kithgraph.evaluate_routes(backtest, answers).facts["reply_rate"] > 0
    warning = kithgraph.evaluate_routes(backtest, answers.assign(user_id=-1)).facts["warning"]
    assert "user_ids" in warning
    assert "--backtest" not in warning
