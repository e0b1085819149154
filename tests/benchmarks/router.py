"""`Router`'s latency, the encoder's cost and `topic_match`, for docs/benchmarks/router.md.

Run `python -m tests.benchmarks.router [CASE...]`, with cases from `CASES`.
KITHGRAPH_BENCH_QUESTIONS limits each site to its latest questions.
"""

import os
import sys
import time

import numpy as np
import pandas as pd

import kithgraph
from tests.benchmarks.experts import extend_bodies, prepare_real_site
from tests.benchmarks.harness import KITHGRAPH, create_workspace, print_row, time_command

MAX_QUESTION_COUNT = int(os.environ.get("KITHGRAPH_BENCH_QUESTIONS", 10**9))
QUERY_COUNT = 300


def read_site(name, directory):
    """Return the questions, oldest first, and the answers of the site `name`."""
    if name == "generated":
        question_count = min(100_000, MAX_QUESTION_COUNT)
        sizes = {"users": question_count // 5, "answers": 2 * question_count}
        site = kithgraph.generate_community(questions=question_count, **sizes, output_type="pandas")
        questions, answers = extend_bodies(site["questions"]), site["answers"]
    else:
        questions, answers = map(pd.read_parquet, prepare_real_site(name, directory).values())
    questions = questions.sort_values("created_at").tail(MAX_QUESTION_COUNT)
    return questions, answers[answers.question_id.isin(questions.question_id)]


def fit_before_last_tenth(questions, answers, **options):
    """Return a model of the first nine tenths of `questions`, and the other questions."""
    cutoff = questions.created_at.quantile(0.9)
    past_questions, past_answers = (rows[rows.created_at < cutoff] for rows in (questions, answers))
    model = kithgraph.fit(past_questions, past_answers, tune=False, **options)
    return model, questions[questions.created_at >= cutoff]


def benchmark_latency(directory):
    """Print the median and 99th percentile time of `Router.query`, for unseen questions."""
    for name, encoder in ("forum", "none"), ("generated", "none"), ("travel", None):
        model, questions = fit_before_last_tenth(*read_site(name, directory), encoder=encoder)
        router = kithgraph.Router(model)
        milliseconds = []
        for arguments in questions[:QUERY_COUNT].drop(columns="question_id").to_dict("records"):
            start_time = time.perf_counter()
            router.query(**arguments)
            milliseconds.append(1000 * (time.perf_counter() - start_time))
        percentiles = (f"{value:.1f} ms" for value in np.percentile(milliseconds, [50, 99]))
        print_row(name, f"encoder {model.facts['encoder']}", *percentiles)


def benchmark_encoder(directory):
    """Time `fit` on Travel, a refit with a hundredth more questions, and `route`.

    `route` reuses the embeddings of its model, so it is also timed on titles that all differ.
    """
    questions, answers = read_site("travel", directory)
    tables = {
        "answers": answers,
        "earlier": questions[: len(questions) * 99 // 100],
        "all": questions,
        "edited": questions.assign(title=questions.title + " ?"),
    }
    for name, table in tables.items():
        table.to_parquet(directory / f"{name}.parquet")

    def time_job(command, questions_name, output_name, *options):
        arguments = "--questions", directory / f"{questions_name}.parquet"
        timing = time_command(
            *KITHGRAPH, command, *arguments, *options, "--out", directory / output_name
        )
        print_row(output_name, timing, f"{timing.cpu_seconds:.0f} CPU s")

    answers_option = "--answers", directory / "answers.parquet"
    time_job("fit", "earlier", "fit", *answers_option)
    time_job("fit", "all", "refit", *answers_option, "--start-from", directory / "fit")
    for name in "all", "edited":
        time_job("route", name, f"route-{name}", "--model", directory / "refit")


def benchmark_topic_match(directory):
    """Print how often the forum's top five have `topic_match`, for its own and Travel's titles."""
    model, questions = fit_before_last_tenth(*read_site("forum", directory))
    variants = {
        "forum": questions,
        "forum, without tags": questions.drop(columns="tags"),
        "travel": read_site("travel", directory)[0][["question_id", "title"]][-500:],
    }
    for name, variant in variants.items():
        routes = kithgraph.route(model, variant, top_k=5, output_type="pandas")
        print_row(
            name,
            f"{routes.topic_match.mean():.0%}",
            f"{routes.words.map(len).gt(0).mean():.0%} with words",
        )


CASES = {"latency": benchmark_latency, "encoder": benchmark_encoder, "topic": benchmark_topic_match}

if __name__ == "__main__":
    for case_name in sys.argv[1:] or CASES:
        with create_workspace() as workspace:
            CASES[case_name](workspace)
