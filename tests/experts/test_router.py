"""`Router`, which must return what `route` writes."""

import datetime
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import kithgraph
from kithgraph import Router, UserError
from tests.experts.sites import (
    build_questions,
    build_specialist_site,
    fit_community_model,
    generate_community,
    run_fit,
    run_route,
    with_column,
)


@pytest.fixture(scope="module")
def questions():
    return generate_community()["new_questions"].slice(0, 12)


@pytest.fixture(scope="module")
def specialist_router():
    return Router(run_fit(*build_specialist_site()))


def query_row(router, row, **options):
    """Return the result of `router` for a row of a questions table."""
    return router.query(**{k: v for k, v in row.items() if k != "question_id"}, **options)


def assert_matches_routes(experts, routes):
    assert experts.user_ids == routes["user_id"].to_pylist()
    assert experts.scores == pytest.approx(routes["score"].to_pylist(), abs=1e-5)
    assert experts.probabilities == pytest.approx(routes["probability"].to_pylist(), abs=1e-6)
    assert experts.words == routes["words"].to_pylist()
    assert experts.because == routes["because"].to_pylist()
    assert experts.topic_matches == routes["topic_match"].to_pylist()


def test_exclude_is_a_list_of_ids_or_of_tables(questions, tmp_path):
    model, row = fit_community_model(), questions.to_pylist()[0]
    first, second, *others = query_row(Router(model, top_k=3), row).user_ids
    (tmp_path / "opt_outs.csv").write_text(f"user_id\n{first}\n")
    for exclude in [first, second], [str(tmp_path / "opt_outs.csv"), [second]]:
        routes = kithgraph.route(model, questions[:1], exclude=exclude, output_type="arrow")
        assert routes["user_id"][:1].to_pylist() == others
        assert_matches_routes(query_row(Router(model, exclude=exclude), row), routes)


@pytest.mark.parametrize("has_options", [False, True])
def test_query_equals_route(questions, has_options):
    options = {}
    if has_options:
        last_time = pd.Timestamp(max(generate_community()["answers"]["created_at"].to_pylist()))
        answers = pd.DataFrame({"user_id": [3, 9999], "created_at": last_time + pd.Timedelta("1s")})
        options = {"answers": answers, "exclude": pd.DataFrame({"user_id": range(10, 60)})}
        options |= {"top_k": 4, "active_within": 30, "min_probability": 0.01, "because": 1}
    routes = run_route(fit_community_model(), questions, **options)
    router = Router(fit_community_model(), **options)
    assert len(routes)
    for row in questions.to_pylist():
        expected = routes.filter(np.asarray(routes["question_id"]) == row["question_id"])
        assert_matches_routes(query_row(router, row), expected)


def test_exclude_and_top_k_apply_to_one_query(questions):
    router, [row] = Router(fit_community_model()), questions.slice(0, 1).to_pylist()
    unfiltered = query_row(router, row)
    excluded_ids = [*unfiltered.user_ids[:2], 123_456]
    exclude = pa.table({"user_id": excluded_ids})
    expected = run_route(fit_community_model(), questions.slice(0, 1), exclude=exclude, top_k=3)
    assert_matches_routes(query_row(router, row, exclude=excluded_ids, top_k=3), expected)
    assert query_row(router, row) == unfiltered


def test_threads_share_a_router(questions):
    router, rows = Router(fit_community_model()), questions.to_pylist() * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda row: query_row(router, row), rows))
    assert results == [query_row(router, row) for row in rows]


def test_topic_finds_its_specialist(specialist_router):
    assert specialist_router.query("rye bread", top_k=1).user_ids == ["cy"]
    assert specialist_router.query(body="<p>c# generics</p>", top_k=1).user_ids == ["bob"]
    assert "cy" not in specialist_router.query("rye bread", asker_id="cy").user_ids
    assert specialist_router.query("rye", exclude={"ann", "bob", "cy"}).user_ids == []


def test_equivalent_argument_forms_give_the_same_result(questions):
    router, [row] = Router(fit_community_model()), questions.slice(0, 1).to_pylist()
    time = datetime.datetime(2031, 1, 31, 9)
    expected = router.query(row["title"], tags=row["tags"], created_at=time)
    for created_at in "2031-01-31T10:00+01:00", "31/01/2031 09:00", np.datetime64(time, "ns"):
        tags = ",".join(row["tags"])
        assert router.query(row["title"], np.nan, tags, created_at=created_at) == expected
    assert router.query(row["title"], tags=row["tags"], created_at=pd.NaT) != expected


def test_model_of_vectors_takes_features():
    questions, answers = build_specialist_site()
    questions = questions.append_column("features", [np.eye(3).repeat(8, axis=0).tolist()])
    router = Router(run_fit(questions.drop_columns("title"), answers))
    assert router.query(features=np.array([0, 1.0, 0]), top_k=1).user_ids == ["bob"]
    with pytest.raises(UserError, match="Pass `features`"):
        router.query("rye bread")
    with pytest.raises(UserError, match="3 numbers and others 2"):
        router.query(features=[0, 1])


def test_reload_switches_models_and_keeps_the_old_one_on_error(tmp_path):
    questions, answers = build_specialist_site()
    kithgraph.publish("fit", tmp_path / "model", questions=questions, answers=answers)
    router = Router(tmp_path / "model", top_k=1)
    assert not router.reload()
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(UserError):
        router.reload()
    assert router.query("rye bread").user_ids == ["cy"]
    answers = with_column(answers, "user_id", answers["user_id"].to_pylist()[::-1])
    kithgraph.publish("fit", tmp_path / "model", questions=questions, answers=answers)
    assert router.reload()
    assert router.query("rye bread").user_ids == ["ann"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"title": None}, "Pass `title` or `body` or `tags`"),
        ({"title": {"text": "rye"}}, "`title` is .* Pass a string"),
        ({"tags": ["rye", {}]}, "`tags` is"),
        ({"created_at": "yesterday"}, "`created_at` is 'yesterday'"),
        ({"created_at": "01/02/2024"}, "unambiguous"),
        ({"top_k": 0}, "top_k = 0"),
        ({"asker_id": ["ann", "bob"]}, "one id, not 2"),
        ({"asker_id": "Ann"}, "not an id of the model"),
        ({"exclude": ["BOB"]}, "not an id of the model"),
    ],
)
def test_invalid_argument_raises_user_error(specialist_router, arguments, message):
    with pytest.raises(UserError, match=message):
        specialist_router.query(**{"title": "rye"} | arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_load": 1}, "Unknown setting 'max_load'"),
        ({"questions": build_questions("rye")}, "Unknown setting 'questions'"),
        ({"exclude": pa.table({"question_id": [1], "user_id": [3]})}, "single queries have none"),
    ],
)
def test_setting_for_many_questions_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Router(fit_community_model(), **settings)
