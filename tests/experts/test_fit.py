import gc
import tempfile
import tracemalloc
from dataclasses import replace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import kithgraph
from kithgraph.errors import UserError
from kithgraph.experts.fitting import limits
from kithgraph.experts.settings import FitSettings
from kithgraph.experts.sites.corpus import ShardedCorpus
from kithgraph.experts.sites.reading import read_site
from kithgraph.experts.sites.vocabulary import Vocabulary
from kithgraph.grmc.convergence import ConvergenceMonitor
from kithgraph.runtime import iteration, local_backend
from kithgraph.runtime.local_backend import LocalBlocks
from kithgraph.runtime.scratch import create_scratch_directory, get_process_scratch
from kithgraph.runtime.threads import run_on_threads
from tests.experts.sites import (
    assert_same_routes,
    build_questions,
    build_specialist_site,
    compute_weight_matrix,
    fit_community_model,
    generate_community,
    group_users_by_question,
    run_fit,
    run_route,
    with_column,
)
from tests.reference.experts import build_dense_laplacian, generate_problem


def build_paper_problem():
    """Return input tables, the equivalent dense problem, and the graph's weight matrix.

    The tables have votes outside [0, 100], one-way edges, and a user who is only in the graph.
    """
    dense = generate_problem(3)
    rng = np.random.default_rng(0)
    questions, users = np.nonzero(dense.observed)
    scores = dense.ratings[questions, users]
    scores[:2] = -4, 250
    dense.ratings[questions, users] = scores.clip(0, 100)
    weights = rng.random((10, 10)) * (rng.random((10, 10)) < 0.3)
    src, dst = np.nonzero(weights)
    tables = {
        "questions": pa.table({"question_id": range(30), "features": dense.features.tolist()}),
        "answers": pa.table({"question_id": questions, "user_id": users, "score": scores}),
        "users": pa.table({"user_id": range(9)}),
        "similarity": pa.table({"src": src, "dst": dst, "weight": weights[src, dst]}),
    }
    return tables, dense._replace(laplacian=build_dense_laplacian(weights[:9, :9])), weights


def fit_paper_objective(tables, dense, **options):
    """Fit `tables` with the paper's objective and the regularization weights of `dense`."""
    lambdas = {"lambda1": dense.lambda1, "lambda2": dense.lambda2}
    return run_fit(**tables, **lambdas, **{"objective": "paper", "tolerance": 1e-7, **options})


@pytest.mark.parametrize("solver", ["factored", "agm"])
@pytest.mark.parametrize(
    "partitions",
    ["one task", "three threads", pytest.param("three Spark tasks", marks=pytest.mark.cluster)],
    indirect=True,
)
def test_the_papers_objective_is_equation_7(solver, partitions):
    tables, dense, _ = build_paper_problem()
    model = fit_paper_objective(tables, dense, solver=solver)
    assert model.facts["converged"]
    assert dense.compute_objective(compute_weight_matrix(model)) == pytest.approx(
        dense.compute_optimum(), rel=1e-6
    )
    routes = run_route(model, tables["questions"], top_k=9)
    scores = (dense.features @ compute_weight_matrix(model))[
        routes["question_id"], routes["user_id"]
    ]
    np.testing.assert_allclose(routes["score"], scores, atol=1e-10)


def test_a_repeated_pair_has_its_larger_weight_and_is_counted_once(tmp_path):
    tables, dense, weights = build_paper_problem()
    weaker = with_column(tables["similarity"][:5], "weight", [1e-3] * 5)
    tables["similarity"] = pa.concat_tables([weaker, tables["similarity"], tables["similarity"]])
    model = fit_paper_objective(tables, dense)
    assert dense.compute_objective(compute_weight_matrix(model)) == pytest.approx(
        dense.compute_optimum(), rel=1e-6
    )
    stored = kithgraph.publish("fit", tmp_path / "model", objective="paper", **tables)
    assert stored.manifest.reading["similarity"].used == np.count_nonzero(
        weights - np.diag(np.diag(weights))
    )


def test_empty_similarity_disables_graph_term(caplog):
    model = run_fit(
        *build_specialist_site(), similarity=pa.table({"src": ["ann"], "dst": ["bob"]})[:0]
    )
    assert model.facts["lambda1"] == 0
    assert "no graph term" in caplog.text


def test_laplacian_is_restricted_to_modelled_users(caplog):
    tables, dense, weights = build_paper_problem()
    laplacian = build_dense_laplacian(weights)
    row, col = np.nonzero(laplacian)
    del tables["similarity"]
    tables["laplacian"] = pa.table({"row": row, "col": col, "value": laplacian[row, col]})
    model = fit_paper_objective(tables, dense)
    assert "self-loops" not in caplog.text
    assert dense.compute_objective(compute_weight_matrix(model)) == pytest.approx(
        dense.compute_optimum(), rel=1e-6
    )


def test_a_fit_that_runs_out_of_iterations_warns_and_records_its_gap(caplog):
    model = fit_paper_objective(*build_paper_problem()[:2], max_iterations=2)
    assert not model.facts["converged"]
    assert model.tables["history"].to_arrow()["gap"][-1].as_py() == model.facts["gap"] > 1e-7
    assert "did not converge" in caplog.text


@pytest.mark.parametrize("leak", [None, "files", "descriptors", "memory"])
def test_iterations_leak_no_files_descriptors_or_memory(leak, monkeypatch):
    """Passes take the executor code path, in which an injected leak must be detected."""
    resource_usage, leaked = [], []
    record, collect = ConvergenceMonitor.record_iteration, iteration.collect

    def record_and_measure(*arguments):
        record(*arguments)
        if arguments[0].iteration_count in (5, 25):
            gc.collect()
            files = sum(path.is_file() for path in get_process_scratch().rglob("*"))
            resource_usage.append(
                (files, psutil.Process().num_fds(), tracemalloc.get_traced_memory()[0])
            )
            tracemalloc.start()

    def collect_with_leak(blocks, function):
        if leak == "files":
            (create_scratch_directory() / "leaked_file").touch()
        leaked.append(
            {"descriptors": tempfile.TemporaryFile, "memory": lambda: function}.get(leak, int)()
        )
        return collect(blocks, function)

    monkeypatch.setattr(ConvergenceMonitor, "record_iteration", record_and_measure)
    monkeypatch.setattr(iteration, "_fits_driver", lambda entries: False)
    monkeypatch.setattr(iteration, "collect", collect_with_leak)
    monkeypatch.setattr(LocalBlocks, "runs_in_driver", False)
    monkeypatch.setattr(local_backend, "run_in_processes", run_on_threads)
    site = generate_community(100, 500, 1300)
    options = {"objective": "paper", "solver": "egm", "lambda2": 1, "max_iterations": 25}
    try:
        run_fit(
            site["questions"], site["answers"], similarity=site["follows"], max_rank=16, **options
        )
    finally:
        tracemalloc.stop()
    grown = np.subtract(resource_usage[1], resource_usage[0]) > [5, 5, 3_000_000]
    assert grown.tolist() == [leak == resource for resource in ("files", "descriptors", "memory")]


def test_graph_only_users_are_ranked_like_their_neighbours():
    pairs = pa.table({"src": ["dee", "eve", "fay"], "dst": ["ann", "cy", "gus"]})
    routes = group_users_by_question(
        run_route(
            run_fit(*build_specialist_site(), similarity=pairs), build_questions("c++", "bread")
        )
    )
    graph_only_users = [[user for user in users if user > "cy"] for users in routes.values()]
    assert graph_only_users == [["dee", "eve"], ["eve", "dee"]]


def test_max_neighbours_selects_by_total_edge_weight():
    pairs = pa.table(
        {"src": ["dee", "eve", "bob"], "dst": ["ann", "ann", "eve"], "weight": [0.5, 0.3, 0.3]}
    )
    model = run_fit(*build_specialist_site(), similarity=pairs, max_neighbours=1)
    assert sorted(group_users_by_question(run_route(model, build_questions("c++")))[0]) == [
        "ann",
        "bob",
        "cy",
        "eve",
    ]


def test_only_listed_users_are_suggested():
    model = run_fit(*build_specialist_site(), users=pa.table({"user_id": ["bob", "cy", "zed"]}))
    assert sorted(group_users_by_question(run_route(model, build_questions("c++")))[0]) == [
        "bob",
        "cy",
        "zed",
    ]


def test_skipped_rows_are_counted_once(tmp_path):
    questions, answers = build_specialist_site()
    questions = questions.append_column("asker_id", [["ann"] + ["dee"] * 23])
    extra = pa.table(
        {"question_id": [1, 1, 99, 2, 0], "user_id": ["ann", "ann", "ann", None, "ann"]}
    )
    inputs = {"questions": questions, "answers": pa.concat_tables([answers, extra])}
    users = pa.table({"user_id": ["ann", "bob", "bob", None]})
    model = kithgraph.publish("fit", tmp_path / "model", users=users, **inputs)
    assert model.manifest.reading["answers"].skipped == {
        "answers with no user": 1,
        "answers to unknown questions": 1,
        "repeated answers to one question": 3,
        "answers by users who are not listed": 8,
        "answers by the question's own asker": 1,
    }
    assert model.facts["answers"] == 29 - 14
    assert sum(model.manifest.reading["users"].skipped.values()) == 2


def test_integer_and_string_ids_match():
    tables, dense, _ = build_paper_problem()
    expected = compute_weight_matrix(fit_paper_objective(tables, dense))
    for table, column in ("similarity", "src"), ("users", "user_id"), ("answers", "question_id"):
        tables[table] = with_column(tables[table], column, tables[table][column].cast(pa.string()))
    np.testing.assert_allclose(
        compute_weight_matrix(fit_paper_objective(tables, dense)), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    "partitions",
    ["one task", "three threads", pytest.param("three Spark tasks", marks=pytest.mark.cluster)],
    indirect=True,
)
def test_fit_is_independent_of_row_order_batches_and_tasks(partitions):
    def shuffle_and_rebatch(table):
        table = table.take(np.random.default_rng(0).permutation(len(table)))
        return pa.Table.from_batches(table.to_batches(max_chunksize=7))

    site = generate_community()
    model = run_fit(
        shuffle_and_rebatch(site["questions"]), shuffle_and_rebatch(site["answers"]), rerank=True
    )
    assert_same_routes(
        run_route(model, site["new_questions"]),
        run_route(fit_community_model(), site["new_questions"]),
        1e-3,
    )


def test_precomputed_vectors_support_retrieval_and_reranking():
    def convert_to_vectors(questions):
        tags = sorted({tags[0] for tags in generate_community()["questions"]["tags"].to_pylist()})
        vectors = np.eye(len(tags))[[tags.index(t[0]) for t in questions["tags"].to_pylist()]]
        metadata = questions.select(["question_id", "created_at", "asker_id"])
        return metadata.append_column("features", pa.array((vectors - 0.05).tolist()))

    site = generate_community()
    model = run_fit(convert_to_vectors(site["questions"]), site["answers"], rerank=True)
    by_vectors = group_users_by_question(
        run_route(model, convert_to_vectors(site["new_questions"]), top_k=3)
    )
    by_text = group_users_by_question(
        run_route(fit_community_model(), site["new_questions"], top_k=1)
    )
    assert np.mean([best in by_vectors[question] for question, (best,) in by_text.items()]) > 0.7
    with pytest.raises(UserError, match="no column features"):
        run_route(model, site["new_questions"])
    with pytest.raises(UserError, match="12 numbers and others 2"):
        run_route(model, pa.table({"question_id": [1], "features": [[1.0, 2.0]]}))


def test_backtest_word_weights_use_only_training_questions():
    corpus = read_site(
        FitSettings(**{n: generate_community()[n] for n in ("questions", "answers")})
    ).collect_all()
    counts, cutoff = corpus.counts, 700
    full_vocabulary, past_vocabulary = (
        Vocabulary.from_corpus(
            ShardedCorpus.from_corpus(part), corpus.words, is_normalized=True, max_words=10**6
        )
        for part in (corpus, corpus.take(np.arange(cutoff)))
    )
    site = replace(corpus.site, features=full_vocabulary.encode(counts))
    columns = pc.index_in(past_vocabulary.words, full_vocabulary.words).to_numpy()
    assert abs(site.features[:, columns] - past_vocabulary.encode(counts)).max() > 0.1
    reweighted = full_vocabulary.reweight_site(site, cutoff).features
    assert abs(reweighted[:, columns] - past_vocabulary.encode(counts)).max() < 1e-12
    assert reweighted.nnz == past_vocabulary.encode(counts).nnz


def test_warm_start_needs_fewer_iterations():
    site = generate_community()
    options = {"rerank": False, "tune": False}
    previous_model = run_fit(site["questions"][:1190], site["answers"], **options)
    cold = run_fit(site["questions"], site["answers"], **options).facts
    warm = run_fit(site["questions"], site["answers"], start_from=previous_model, **options).facts
    assert warm["objective_value"] == pytest.approx(cold["objective_value"], rel=1e-3)
    assert warm["iterations"] < cold["iterations"]


@pytest.mark.parametrize("solver", ["factored", "agm"])
@pytest.mark.parametrize("iterations", [4, 30, -2])
def test_interrupted_fit_resumes_to_identical_model(solver, iterations, tmp_path, monkeypatch):
    site = generate_community(100, 500, 1300)
    options = {"questions": site["questions"], "answers": site["answers"], "solver": solver}
    options |= {"similarity": site["follows"], "rerank": False, "tolerance": 1e-5}
    recorded, limit, record = [], None, ConvergenceMonitor.record_iteration

    def record_or_interrupt(*arguments):
        if len(recorded) == limit:
            raise KeyboardInterrupt
        recorded.append(record(*arguments))

    monkeypatch.setattr(ConvergenceMonitor, "record_iteration", record_or_interrupt)
    expected = run_fit(**options)
    options |= {"checkpoint": str(tmp_path), "checkpoint_seconds": 0}
    total_iterations = len(recorded)
    limit = len(recorded) + iterations % len(recorded)
    with pytest.raises(KeyboardInterrupt):
        run_fit(**options)
    recorded, limit = [], None
    resumed = run_fit(**options)
    assert len(recorded) < total_iterations
    assert resumed.facts == expected.facts
    for name, table in expected.tables.items():
        assert resumed.tables[name].to_arrow() == table.to_arrow(), name
    assert not list(tmp_path.iterdir())


def test_checkpoint_options_do_not_prevent_output_reuse(tmp_path):
    options = {name: tmp_path / f"{name}.parquet" for name in ("questions", "answers")}
    for table, file in zip(build_specialist_site(), options.values(), strict=True):
        pq.write_table(table, file)
    kithgraph.publish("fit", tmp_path / "model", **options)
    options |= {"checkpoint": str(tmp_path / "saved"), "checkpoint_seconds": 0}
    assert kithgraph.publish("fit", tmp_path / "model", **options).reused


def test_a_problem_too_large_for_the_driver_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(limits, "get_memory_bytes", lambda: 1_000_000)
    with pytest.raises(UserError, match=r"need 0\.0\d+ GB on the driver, which has 0\.001 GB"):
        run_fit(generate_community()["questions"], generate_community()["answers"])


def test_small_site_reranker_uses_new_answers():
    site = generate_community(30, 60, 150)
    model = run_fit(site["questions"], site["answers"])
    new = site["new_questions"][-1:]
    before = run_route(model, new, top_k=30)
    user, time = before["user_id"][8], site["new_questions"]["created_at"][-2]
    answers = pa.table({"user_id": pa.repeat(user, 5), "created_at": pa.repeat(time, 5)})
    assert (
        group_users_by_question(run_route(model, new, answers=answers))[69].index(user.as_py()) < 4
    )


def test_identical_question_times_disable_reranker():
    site = generate_community()
    questions = with_column(
        site["questions"], "created_at", [site["questions"]["created_at"][0]] * 1200
    )
    assert not run_fit(questions, site["answers"]).facts["second_stage"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"similarity": pa.table({"src": [1], "dst": [2]})}, "No user_id .* src and dst"),
        ({"laplacian": pa.table({"row": ["ann"], "col": ["cy"], "value": [1.0]})}, "not a Lapl"),
        ({"answers": pa.table({"question_id": [99], "user_id": [1]})}, "among the question_ids"),
        ({"questions": pa.table({"question_id": [1], "other": ["x"]})}, "no column title"),
        ({"questions": pa.table({"question_id": [1, 1], "title": ["a", "b"]})}, "more than once"),
        ({"questions": build_questions("?", None)}, "no words"),
        (
            {"questions": pa.table({"question_id": [1, 2], "features": [[1.0], [1.0, 2]]})},
            "others 1",
        ),
        ({"questions": pa.table({"question_id": [1], "features": [[np.inf]]})}, "finite|features"),
        ({"users": pa.table({"user_id": ["zed"]})}, "no answer to learn from"),
        ({"rerank": True}, "needs created_at"),
    ],
)
def test_invalid_input_raises_user_error(change, message):
    questions, answers = build_specialist_site()
    with pytest.raises(UserError, match=message):
        run_fit(**{"questions": questions, "answers": answers, **change})
