"""`route --backtest`, which must equal routing each question at the time it was asked."""

import functools

import pandas as pd
import pyarrow as pa
import pytest

from kithgraph.errors import UserError
from tests.experts.sites import (
    assert_same_routes,
    build_specialist_site,
    generate_community,
    run_fit,
    run_route,
)

QUESTIONS, ANSWERS = (generate_community()[name].to_pandas() for name in ("questions", "answers"))
CUTOFF = QUESTIONS.created_at.quantile(0.3)
LATER_QUESTIONS = QUESTIONS[QUESTIONS.created_at >= CUTOFF][::140]


@functools.cache
def fit_past_model():
    """Return a model of the site before `CUTOFF`, whose graph has users with no answer."""
    past_questions, past_answers = (rows[rows.created_at < CUTOFF] for rows in (QUESTIONS, ANSWERS))
    graph = pd.DataFrame({"src": range(149), "dst": range(1, 150)})
    return run_fit(past_questions, past_answers, similarity=graph, tune=False, rerank=True)


@pytest.mark.parametrize(
    "options",
    [{"active_within": 20}, {"rerank": False, "active_within": 0, "explore": 0.5}],
    ids=["active", "explore"],
)
def test_backtest_equals_routing_each_question_with_its_earlier_answers(options):
    model, options = fit_past_model(), options | {"top_k": 40}
    expected = pa.concat_tables(
        run_route(
            model,
            LATER_QUESTIONS[LATER_QUESTIONS.question_id == question.question_id],
            answers=ANSWERS[ANSWERS.created_at < question.created_at],
            **options,
        )
        for question in LATER_QUESTIONS.sort_values("question_id").itertuples()
    )
    routes = run_route(model, LATER_QUESTIONS, answers=ANSWERS, backtest=True, **options)
    assert_same_routes(routes, expected)


def test_only_answers_before_the_question_exclude_their_author(partitions):
    question = LATER_QUESTIONS[:1]
    users = run_route(fit_past_model(), question, rerank=False)["user_id"].to_pylist()[:4]
    offsets = pd.to_timedelta([-1, 0, 1, None], unit="s")
    answers = pd.DataFrame({"user_id": users, "created_at": question.created_at.iloc[0] + offsets})
    options = {"answers": answers.assign(question_id=question.question_id.iloc[0]), "top_k": 3}
    routes = run_route(fit_past_model(), question, rerank=False, backtest=True, **options)
    assert routes["user_id"].to_pylist() == users[1:]


def test_question_older_than_the_model_logs_warning(caplog):
    run_route(fit_past_model(), LATER_QUESTIONS, answers=ANSWERS, backtest=True)
    assert "--backtest" not in caplog.text
    run_route(fit_past_model(), QUESTIONS[:2], answers=ANSWERS, backtest=True)
    assert "2 questions were asked before the model's last answer" in caplog.text


@pytest.mark.parametrize(
    ("questions", "answers", "message"),
    [
        (LATER_QUESTIONS, None, "--backtest applies only with --answers"),
        (LATER_QUESTIONS.drop(columns="created_at"), ANSWERS, "--backtest needs a created_at"),
        (LATER_QUESTIONS, ANSWERS.drop(columns="created_at"), "no column 'created_at'"),
    ],
)
def test_input_without_times_is_refused(questions, answers, message):
    with pytest.raises(UserError, match=message):
        run_route(fit_past_model(), questions, answers=answers, backtest=True)


def test_model_without_times_is_refused():
    with pytest.raises(UserError, match="time of the model's last answer"):
        run_route(run_fit(*build_specialist_site()), QUESTIONS, answers=ANSWERS, backtest=True)
