"""Two weeks of a real forum, routed hour by hour as docs/experts.md describes."""

import pandas as pd
import pytest
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

import kithgraph

START, HOUR = pd.Timestamp("2017-05-22", tz="UTC"), pd.Timedelta(hours=1)
MAX_LOAD, TOP_K, MIN_PROBABILITY, ACTIVE_WINDOW = 3, 4, 0.02, pd.Timedelta(days=365)


@pytest.fixture(scope="module")
def forum(shared_data):
    return [
        pd.read_parquet(shared_data / "forum" / f"{n}.parquet") for n in ("questions", "answers")
    ]


@pytest.fixture(scope="module")
def opt_outs(forum):
    recent = forum[1][forum[1].created_at.between(START - ACTIVE_WINDOW / 12, START)]
    return recent.user_id.value_counts().index[:2].to_frame(index=False)


@pytest.fixture(scope="module")
def replay(forum, opt_outs, tmp_path_factory):
    """The directory of outputs, and their rows with the time of each run.

    A question is routed in the hour that it is asked, and again an hour after the next midnight.
    Of the hours with nothing to route, only the first is run.
    """
    (questions, answers), directory = forum, tmp_path_factory.mktemp("forum")
    (sent := directory / "sent").mkdir()
    opt_outs.to_csv(directory / "opt_outs.csv", index=False)
    past, known_answers = (table[table.created_at < START] for table in forum)
    asker_answerer_pairs = known_answers.merge(past, on="question_id")[["asker_id", "user_id"]]
    options = {"similarity": asker_answerer_pairs.set_axis(["src", "dst"], axis=1), "tune": False}
    kithgraph.publish("fit", directory / "model", questions=past, answers=known_answers, **options)
    runs, question_times = [], questions.created_at
    for now in pd.date_range(START, periods=14 * 24, freq="h"):
        known_answers = answers[answers.created_at < now]
        is_due_again = question_times.dt.ceil("D") == now - HOUR
        due = questions[
            (question_times >= START) & ((question_times.dt.ceil("h") == now) | is_due_again)
        ]
        if len(due) or now == START:
            due.to_parquet(directory / "new.parquet")
            known_answers.to_parquet(directory / "answers.parquet")
            options = {
                "model": directory / "model",
                "questions": directory / "new.parquet",
                "sent": sent,
            }
            options |= {
                "answers": directory / "answers.parquet",
                "exclude": directory / "opt_outs.csv",
            }
            options |= {"top_k": TOP_K, "max_load": MAX_LOAD, "load_period": "day", "explore": 0.25}
            options |= {"min_probability": MIN_PROBABILITY, "out": sent / f"{now:%Y-%m-%dT%H}"}
            runs.append(
                kithgraph.publish("route", **options).table().to_arrow().to_pandas().assign(now=now)
            )
    assert kithgraph.publish("route", **options).reused
    return sent, pd.concat(filter(len, runs), ignore_index=True)


def test_caps_and_exclusions_hold_over_all_runs(forum, opt_outs, replay):
    (questions, answers), (_, routes) = forum, replay
    assert routes.groupby(["user_id", routes.created_at.dt.date]).size().max() == MAX_LOAD
    assert routes.groupby(["question_id", "now"]).size().max() == TOP_K
    assert routes.groupby("question_id").size().max() == 2 * TOP_K
    assert not routes.duplicated(["question_id", "user_id"]).any()
    assert not routes.user_id.isin(opt_outs.user_id).any()
    routed_questions = routes.merge(questions, on=["question_id", "created_at"])
    assert len(routed_questions) == len(routes)
    assert (routed_questions.user_id != routed_questions.asker_id).all()
    replies = routes.merge(answers, on=["question_id", "user_id"], suffixes=("", "_reply"))
    assert len(replies) > 10
    assert (replies.created_at_reply >= replies.now).all()


def test_routes_go_to_active_or_cold_start_users(forum, replay):
    answers, routes = forum[1], replay[1]
    for route in routes.itertuples():
        known_answers = answers[answers.created_at < route.now]
        user_answers = known_answers[known_answers.user_id == route.user_id]
        assert user_answers.empty == route.explored
        assert set(route.because) <= set(user_answers.question_id)
        if not route.explored:
            assert (
                user_answers.created_at.max()
                >= min(route.created_at, known_answers.created_at.max()) - ACTIVE_WINDOW
            )
            assert route.probability >= MIN_PROBABILITY
    assert routes.explored.sum() == routes.groupby(["question_id", "now"]).ngroups
    assert routes.user_id[routes.explored].nunique() > routes.explored.sum() / 2


def test_explanations_have_few_stop_words(replay):
    words = replay[1].words.explode().dropna()
    assert len(words) > (~replay[1].explored).sum() / 5
    assert words.isin(ENGLISH_STOP_WORDS).mean() < 0.05


def test_output_directory_can_be_evaluated(forum, replay):
    sent, routes = replay
    facts = kithgraph.evaluate_routes(sent, forum[1]).facts
    replies = routes.merge(forum[1], on=["question_id", "user_id"])
    assert facts["reply_rate"] == pytest.approx(len(replies) / len(routes))
