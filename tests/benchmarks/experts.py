"""The figures of docs/benchmarks/experts.md.

Run `python -m tests.benchmarks.experts [CASE...]`, with cases from `CASES`.
"""

import json
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

import kithgraph
from kithgraph.evaluation.experts.experiment import (
    DEFAULT_METHOD,
    BacktestModel,
    build_model_scorers,
)
from kithgraph.evaluation.experts.protocols import TrainTestSplit
from kithgraph.experts.settings import FitSettings
from kithgraph.experts.sites.reading import read_site
from kithgraph.ranking.significance import estimate_mean
from tests.benchmarks.harness import (
    DATA,
    KITHGRAPH,
    PYTHON,
    build_cluster_options,
    create_workspace,
    format_speedup,
    print_row,
    time_command,
)

PAPER_SIZE = {"questions": 444_138, "users": 95_915, "answers": 887_771}
ROUTED_QUESTION_COUNT = 100_000


def read_facts(directory):
    return json.loads((directory / "_manifest.json").read_text())["facts"]


def get_table_paths(site):
    return {name: site / name for name in ("questions", "answers")}


def build_input_options(site):
    return ["--questions", site / "questions", "--answers", site / "answers"]


def prepare_real_site(name, directory):
    """Return the question and answer paths of the site `name`, importing its dump if needed."""
    if name == "forum":
        return {table: DATA / name / f"{table}.parquet" for table in ("questions", "answers")}
    kithgraph.publish("stackexchange", dump=DATA / "qa" / name, out=directory / name)
    return get_table_paths(directory / name)


def benchmark_quality(directory, names=("travel", "forum", "beer", "opendata")):
    """Print the metrics of `evaluate experts` on each real site of `names`."""
    for name in names:
        kithgraph.publish(
            "evaluate experts", out=directory / f"{name}-test", **prepare_real_site(name, directory)
        )
        metrics = pd.read_parquet(directory / f"{name}-test" / "metrics")
        for protocol in "routing", "rolling", "paper", "routing/rank 1", "routing/rank 2":
            for method, rows in metrics[metrics.protocol == protocol].groupby("method", sort=False):
                fields = (f"{r.value:.4f} ± {r.standard_error:.3f}" for r in rows.itertuples())
                print_row(name, protocol, method, *fields)


def benchmark_votes(directory):
    """Print the MRR gain from votes on Travel, which bounds leakage from post-cutoff votes."""
    settings = FitSettings(**prepare_real_site("travel", directory), encoder="none")
    corpus = read_site(settings).collect_all()
    site = corpus.site
    unvoted = replace(site, answers=site.answers._replace(score=0 * site.answers.score))
    for protocol in "routing", "paper":
        split = TrainTestSplit.from_site(site, protocol, 10_000)
        ranks = []
        for training in site, unvoted:
            model = BacktestModel.from_split(
                corpus._replace(site=training), split, lambda _: None, settings
            )
            tested = replace(model.site, answers=site.answers)
            ranks.append(
                split.evaluate(tested, build_model_scorers(model, split)[DEFAULT_METHOD])["MRR"]
            )
        gain = "{:+.3f} ± {:.3f}".format(*estimate_mean(ranks[0] - ranks[1]))
        print_row(protocol, *(f"{row_ranks.mean():.3f}" for row_ranks in ranks), gain)


def benchmark_delivery(directory, names=("forum", "opendata", "beer")):
    """Fit on nine tenths of the questions, route the rest, and score the routes."""
    for name in names:
        questions, answers = map(pd.read_parquet, prepare_real_site(name, directory).values())
        cutoff = questions.created_at.quantile(0.9)
        model = kithgraph.fit(
            questions[questions.created_at < cutoff], answers[answers.created_at < cutoff]
        )
        later = {"model": model, "questions": questions[questions.created_at >= cutoff]}
        fresh = {"answers": answers[["user_id", "created_at"]]}
        capped = fresh | {"top_k": 3, "max_load": len(later["questions"]) // 10}
        variants = {"frozen": {}, "fresh": fresh, "GRMC": {"rerank": False}}
        variants |= {"GRMC, fresh": fresh | {"rerank": False}, "capped": capped}
        variants |= {"capped, for answers": capped | {"assign": "answers"}}
        for variant, route_options in variants.items():
            routes = (
                compute_command("route", **later, **route_options).tables[""].to_arrow().to_pandas()
            )
            facts = kithgraph.evaluate_routes(routes, answers).facts
            words = routes.words.explode()
            print_row(
                name,
                variant,
                f"gap {facts['calibration_gap']:.3f}",
                f"{facts['reply_rate'] * len(routes):.0f} replies to {len(routes)}",
                f"{routes.probability.sum():.0f} expected",
                f"{facts['questions_covered']:.3f} covered",
                f"{words.dropna().isin(ENGLISH_STOP_WORDS).mean():.2f} stop words",
                f"{routes.words.map(len).gt(0).mean():.2f} with words",
            )


def benchmark_encoder(directory):
    """Print MRR, fit time and route time on Travel, with and without the sentence encoder."""
    site = directory / "travel"
    kithgraph.publish("stackexchange", dump=DATA / "qa" / "travel", out=site)
    for name, choice in ("default", ()), ("none", ("--encoder", "none")):
        test, model, routes = (directory / f"{name}-{step}" for step in ("test", "model", "routes"))
        time_command(
            *KITHGRAPH, "evaluate", "experts", *build_input_options(site), *choice, "--out", test
        )
        fit = time_command(*KITHGRAPH, "fit", *build_input_options(site), *choice, "--out", model)
        arguments = "--model", model, "--questions", site / "questions", "--out", routes
        metrics = pd.read_parquet(test / "metrics").set_index(["protocol", "method", "metric"])
        mrr = metrics.value["routing", "kithgraph", "MRR"]
        print_row(name, f"{mrr:.4f}", fit, time_command(*KITHGRAPH, "route", *arguments))


def benchmark_solver_passes(directory):
    """Print each solver's passes over the ratings, sketch included, until (h − h*)/h* ≤ 1e-4."""
    site, similar = directory / "travel", directory / "similar"
    kithgraph.publish("stackexchange", dump=DATA / "qa" / "travel", out=site)
    kithgraph.publish("similarity", graph=site / "follows", out=similar)
    problems = ("routing", 0.03, None), ("paper", 1e-4, None), ("paper", 1e-4, 1500)
    for objective, lambda1, lambda2 in problems:
        settings = {"objective": objective, "lambda1": lambda1, "lambda2": lambda2}
        settings |= {"tune": False, "rerank": False} if objective == "routing" else {}
        fits = {
            solver: kithgraph.fit(
                **get_table_paths(site),
                similarity=similar,
                solver=solver,
                tolerance=tolerance,
                **settings,
            )
            for solver, tolerance in (("factored", 1e-6), ("agm", 1e-3), ("egm", 1e-3))
        }
        optimum = fits["factored"].facts["objective_value"]
        for solver, fit in fits.items():
            history = fit.tables["history"].to_arrow().to_pandas()
            reached = history.passes[history.objective <= optimum * (1 + 1e-4)]
            count = reached.min() if len(reached) else f"over {history.passes.max()}"
            print_row(
                objective,
                lambda2,
                solver,
                count,
                f"rank {fit.facts['rank']}",
                f"gap {fit.facts['gap']:.0e}",
            )


def benchmark_cold_start(_):
    """Print the AUC for users with no history on Last.fm, with a real and a shuffled graph.

    Artists are questions, tags are words, and a fifth of the users have no history.
    """
    plays, tagged, friends = (
        pd.read_csv(DATA / "lastfm" / f"user_{name}.dat", sep="\t")
        for name in ("artists", "taggedartists", "friends")
    )
    users = plays.userID.unique()
    friends = friends.set_axis(["src", "dst"], axis=1)
    aucs = {"real": [], "shuffled": []}
    for seed in range(3):
        rng = np.random.default_rng(seed)
        cold = rng.choice(users, len(users) // 5, replace=False)
        tags = tagged[~tagged.userID.isin(cold)].astype({"tagID": str}).groupby("artistID").tagID
        artists = tags.agg(list).rename_axis("question_id").rename("tags").reset_index()
        is_training = rng.random(len(artists)) < 0.5
        listens = plays.set_axis(["question_id" if c == "artistID" else c for c in plays], axis=1)
        listens = listens.rename(columns={"userID": "user_id"})[["question_id", "user_id"]]
        answers = listens[~listens.user_id.isin(cold)].merge(artists[is_training][["question_id"]])
        truth = listens[listens.user_id.isin(cold)].assign(listens=True)
        tested = artists[~is_training & artists.question_id.isin(truth.question_id)]
        candidates = tested[["question_id"]].merge(pd.DataFrame({"user_id": cold}), how="cross")
        shuffled = friends.map(dict(zip(users, rng.permutation(users), strict=True)).get)
        for name, graph in ("real", friends), ("shuffled", shuffled):
            similar = compute_command("similarity", graph=graph, top_k=50)
            model = kithgraph.fit(artists[is_training], answers, similarity=similar)
            routes = compute_command("route", model=model, questions=tested, candidates=candidates)
            routes = routes.tables[""].to_arrow().to_pandas().merge(truth, how="left")
            aucs[name].append(
                routes.groupby("question_id")[["score", "listens"]].apply(compute_auc).mean()
            )
            if name == "real":
                report_exploration(model, tested, truth, len(cold))
    for name, values in aucs.items():
        print_row(f"{name} graph", f"{np.mean(values):.3f}", *(f"{value:.3f}" for value in values))


def report_exploration(model, tested, truth, cold_user_count):
    """Print the hit rate of `explore=0.1` recommendations, against a random cold-start user."""
    routes = (
        compute_command("route", model=model, questions=tested, explore=0.1).tables[""].to_arrow()
    )
    explored_routes = routes.to_pandas().query("explored")
    hit_rate = len(explored_routes.merge(truth)) / len(explored_routes)
    random_hit_rate = len(truth.merge(tested[["question_id"]])) / len(tested) / cold_user_count
    users = f"{explored_routes.user_id.nunique()} of {cold_user_count} users"
    print_row(
        "explored", f"{hit_rate:.3f} hit", f"{hit_rate / random_hit_rate:.1f} times chance", users
    )


def compute_command(command, **options):
    """Run `command` in this process, and return its `Result`."""
    from kithgraph.commands import COMMANDS

    return COMMANDS[command].compute(options)


def compute_auc(rows):
    listens = rows.listens.notna()
    rank_excess = rows.score.rank()[listens].mean() - (listens.sum() + 1) / 2
    return rank_excess / (~listens).sum()


def benchmark_against_als(directory):
    """Compare whole-process fit and route times with Spark's implicit ALS."""
    site = generate_site(directory, 1)
    fit = time_command(*KITHGRAPH, "fit", *build_input_options(site), "--out", directory / "model")
    pd.read_parquet(site / "questions")[:ROUTED_QUESTION_COUNT].to_parquet(
        directory / "new.parquet"
    )
    arguments = "--model", directory / "model", "--questions", directory / "new.parquet"
    route = time_command(*KITHGRAPH, "route", *arguments, "--out", directory / "routes")
    rank = read_facts(directory / "model")["rank"]
    als_fit, als_route = (
        time_command(*PYTHON, "-m", __spec__.name, "--als", step, directory / "als", site, rank)
        for step in ("fit", "route")
    )
    print_row(f"Fit, rank {rank}", fit, als_fit, format_speedup(fit, als_fit))
    print_row(
        f"Top 10 for {ROUTED_QUESTION_COUNT:,} questions",
        route,
        als_route,
        format_speedup(route, als_route),
    )


def benchmark_driver_memory(directory):
    """Print the Python driver's peak memory with separate executors, as the questions grow."""
    for question_count in 250_000, 1_000_000:
        site = directory / f"site-{question_count}"
        model = directory / f"model-{question_count}"
        sizes = {"questions": question_count, "users": 20_000, "answers": 2 * question_count}
        kithgraph.publish("generate community", out=site, **sizes)
        arguments = (
            *build_input_options(site),
            "--encoder",
            "none",
            *build_cluster_options(directory),
        )
        fit = time_command(*KITHGRAPH, "fit", *arguments, "--out", model)
        print_row(f"{question_count:,} questions", fit, f"{fit.driver_resident_gb:.2f} GB")


def benchmark_tenfold_site(directory, on_executors=True):
    """Time a fit at ten times the paper's size, with 21 similar users for each user."""
    site = generate_site(directory, 10)
    similar = directory / "similar"
    model = directory / "model"
    write_similarity_graph(PAPER_SIZE["users"] * 10, similar)
    arguments = (
        *build_input_options(site),
        "--similarity",
        similar,
        *build_cluster_options(directory) * on_executors,
    )
    fit = time_command(*KITHGRAPH, "fit", *arguments, "--out", model, verbose=True)
    summary = (f"{name} {read_facts(model)[name]}" for name in ("rank", "passes", "converged"))
    print_row(
        fit, f"driver {fit.driver_resident_gb:.1f} GB", f"all {fit.memory_gb:.1f} GB", *summary
    )


def benchmark_tenfold_site_locally(directory):
    benchmark_tenfold_site(directory, on_executors=False)


def benchmark_evaluation(directory):
    """Time `evaluate experts` on 19,000 generated questions with 100-word bodies."""
    sizes = {"questions": 19_000, "users": 4000, "answers": 38_000}
    kithgraph.publish("generate community", out=directory / "site", **sizes)
    questions = extend_bodies(pd.read_parquet(directory / "site" / "questions"))
    questions.to_parquet(directory / "questions.parquet")
    arguments = (
        "--questions",
        directory / "questions.parquet",
        "--answers",
        directory / "site/answers",
    )
    print_row(
        time_command(*KITHGRAPH, "evaluate", "experts", *arguments, "--out", directory / "test")
    )


def extend_bodies(questions):
    """Return `questions` with 100 Zipf-distributed words appended to each body."""
    ranks = 30_000 ** np.random.default_rng(0).random((len(questions), 100))
    words = (" ".join(f"w{rank}" for rank in row_ranks) for row_ranks in ranks.astype(int))
    return questions.assign(body=questions.body + list(words))


def write_similarity_graph(user_count, file):
    """Write 21 random weighted edges per user to `file`, within the generator's niches."""
    rng = np.random.default_rng(0)
    niche_count = user_count // 2000
    src = np.repeat(np.arange(user_count), 21)
    dst = src % niche_count + niche_count * rng.integers(user_count // niche_count, size=len(src))
    pd.DataFrame({"src": src, "dst": dst, "weight": rng.random(len(src)) ** 3}).to_parquet(file)


def generate_site(directory, scale_factor):
    """Generate a site of `scale_factor` times the paper's size, and return its directory."""
    sizes = {name: size * scale_factor for name, size in PAPER_SIZE.items()}
    kithgraph.publish("generate community", out=directory / f"site-{scale_factor}", **sizes)
    return directory / f"site-{scale_factor}"


def run_als(step, model, site, rank):
    """Fit Spark's ALS on `site` if `step` is "fit"; otherwise recommend with the saved `model`."""
    from pyspark.ml.recommendation import ALS, ALSModel
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[*]").config("spark.driver.memory", "4g")
    spark = builder.config("spark.ui.enabled", "false").getOrCreate()
    if step == "fit":
        ratings = spark.read.parquet(f"{site}/answers").selectExpr(
            "int(user_id) user", "int(question_id) item", "float(1) rating"
        )
        ALS(rank=int(rank), maxIter=10, implicitPrefs=True).fit(ratings).save(model)
        return
    fitted = ALSModel.load(model)
    items = fitted.itemFactors.selectExpr("id item").orderBy("item").limit(ROUTED_QUESTION_COUNT)
    fitted.recommendForItemSubset(items, 10).write.parquet(f"{model}-routes")


CASES = {
    "quality": benchmark_quality,
    "votes": benchmark_votes,
    "delivery": benchmark_delivery,
    "encoder": benchmark_encoder,
    "passes": benchmark_solver_passes,
    "cold_users": benchmark_cold_start,
    "speed": benchmark_against_als,
    "driver": benchmark_driver_memory,
    "tenfold": benchmark_tenfold_site,
    "tenfold_local": benchmark_tenfold_site_locally,
    "evaluation": benchmark_evaluation,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--als"]:
        run_als(*sys.argv[2:])
    else:
        for name in sys.argv[1:] or CASES:
            with create_workspace() as workspace:
                CASES[name](workspace)
