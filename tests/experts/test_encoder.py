"""The sentence encoder, tested with a toy model that embeds each town by its country."""

import errno
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers

import kithgraph
from kithgraph.arrays.csr import CsrMatrix
from kithgraph.errors import UserError
from kithgraph.experts.features import embedding_features
from kithgraph.experts.features.embedding_features import EmbeddingConfig, EmbeddingIndex
from kithgraph.experts.features.encoder import EMBEDDING_NORM, Encoder
from kithgraph.experts.fitting import encoder_selection
from kithgraph.experts.fitting.encoder_optimization import quantize_by_token
from kithgraph.experts.settings import FitSettings
from kithgraph.experts.sites.reading import read_site
from kithgraph.experts.sites.text import build_encoder_texts
from kithgraph.runtime.scratch import get_process_scratch
from kithgraph.runtime.table import Table
from tests.end_to_end.pipeline import ENVIRONMENT, run_command
from tests.experts.sites import (
    assert_same_routes,
    build_questions,
    build_specialist_site,
    run_fit,
    run_route,
)

COUNTRY_COUNT, TOWN_COUNT, KNOWN_TOWN_COUNT = 6, 700, 600


def write_encoder(directory, vectors):
    """Write an ONNX encoder that maps the token `town<i>` to `vectors[i]`; return its path."""
    words = {f"town{number}": number for number in range(TOWN_COUNT)} | {"?": TOWN_COUNT}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (directory / "onnx").mkdir(parents=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    graph = helper.make_graph(
        [helper.make_node("Gather", ["vectors", "input_ids"], ["tokens"])],
        "look-up",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, [None, None])],
        [helper.make_tensor_value_info("tokens", TensorProto.FLOAT, [None, None, COUNTRY_COUNT])],
        [
            numpy_helper.from_array(
                np.vstack([vectors, np.zeros(COUNTRY_COUNT)]).astype("f4"), "vectors"
            )
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    (directory / "onnx" / "model.onnx").write_bytes(model.SerializeToString())
    return str(directory)


def write_country_encoder(directory):
    """Write an encoder that maps each town to its country's one-hot vector plus noise."""
    noise = np.random.default_rng(0).normal(0, 0.1, (TOWN_COUNT, COUNTRY_COUNT))
    return write_encoder(
        directory, np.eye(COUNTRY_COUNT)[np.arange(TOWN_COUNT) % COUNTRY_COUNT] + noise
    )


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    return write_country_encoder(tmp_path_factory.mktemp("atlas"))


@pytest.fixture(scope="module")
def site():
    """Questions on distinct towns, with one expert for each country. Rows are not in time order."""
    towns = np.random.default_rng(0).permutation(KNOWN_TOWN_COUNT)
    days = pd.date_range("2020-01-01", periods=len(towns))
    questions = pd.DataFrame({"question_id": towns, "created_at": days})
    questions["title"] = [f"Visiting town{town}" for town in towns]
    answers = pd.DataFrame({"question_id": towns, "user_id": towns % COUNTRY_COUNT})
    return questions.sort_values("question_id"), answers


@pytest.fixture(scope="module")
def model(site, encoder_directory):
    return run_fit(*site, encoder=encoder_directory, tune=False)


NEW_TOWNS = range(KNOWN_TOWN_COUNT, TOWN_COUNT)
NEW_QUESTIONS = build_questions(*(f"Visiting town{town}" for town in NEW_TOWNS))


def compute_top_1_accuracy(model):
    """Return the fraction of `NEW_QUESTIONS` whose top user is their country's expert."""
    top_users = run_route(model, NEW_QUESTIONS, top_k=1)["user_id"].to_numpy()
    return np.mean(top_users == np.array(NEW_TOWNS) % COUNTRY_COUNT)


def test_encoder_routes_out_of_vocabulary_words_to_experts(site, model):
    assert compute_top_1_accuracy(model) == 1
    assert compute_top_1_accuracy(run_fit(*site, encoder="none", tune=False)) < 0.3


def test_stored_model_routes_without_encoder_directory(site, model, tmp_path, partitions):
    encoder_directory = write_country_encoder(tmp_path / "atlas")
    questions, answers = site
    options = {
        "questions": questions,
        "answers": answers,
        "encoder": encoder_directory,
        "tune": False,
    }
    kithgraph.publish("fit", out=tmp_path / "model", **options)
    (tmp_path / "atlas").rename(tmp_path / "gone")
    routes = run_route(str(tmp_path / "model"), NEW_QUESTIONS)
    assert_same_routes(routes, run_route(model, NEW_QUESTIONS), tolerance=1e-3)


def test_score_is_independent_of_batch_load_cap_and_candidates(model):
    routes = run_route(model, NEW_QUESTIONS)
    last = routes.slice(len(routes) - COUNTRY_COUNT)
    assert run_route(model, NEW_QUESTIONS[-1:]).equals(last)
    assert run_route(model, NEW_QUESTIONS, max_load=1000).equals(routes)
    candidates = routes.select(["question_id", "user_id"])
    assert run_route(model, NEW_QUESTIONS, candidates=candidates, willing=False).equals(routes)
    assert np.isfinite(run_route(model, build_questions("", None, "unknown"))["score"]).all()


@pytest.mark.parametrize("encoder", ["knowing", "ignorant"])
def test_default_encoder_is_selected_only_if_it_improves_ranking(
    site, tmp_path, monkeypatch, encoder
):
    if encoder == "knowing":
        write_country_encoder(tmp_path)
    else:
        write_encoder(tmp_path, np.ones((TOWN_COUNT, COUNTRY_COUNT)))
    monkeypatch.setattr(encoder_selection, "DEFAULT_ENCODER", str(tmp_path))
    monkeypatch.setattr(encoder_selection, "_MIN_ANSWERED_QUESTIONS", KNOWN_TOWN_COUNT)
    monkeypatch.setattr(embedding_features, "_MAX_INDEXED_QUESTIONS", 100)
    model = run_fit(*site, tune=False)
    is_selected = encoder == "knowing"
    assert (model.facts["encoder"] is not None) == ("encoder" in model.tables) == is_selected
    assert (compute_top_1_accuracy(model) == 1) == is_selected


def test_unavailable_default_encoder_is_refused(site, monkeypatch):
    def fail_download(*args, **options):
        raise LocalEntryNotFoundError("No connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    monkeypatch.setattr(encoder_selection, "_MIN_ANSWERED_QUESTIONS", KNOWN_TOWN_COUNT)
    with pytest.raises(UserError, match=r"No connection\n.*--encoder none.*local directory"):
        run_fit(*site, tune=False)


def test_encoder_is_downloaded_to_scratch_if_the_cache_is_read_only(encoder_directory, monkeypatch):
    def download_file(name, filename, revision, cache_dir=None):
        if cache_dir is None:
            raise OSError(errno.EROFS, "Read-only file system")
        assert cache_dir.is_relative_to(get_process_scratch())
        if not (path := Path(encoder_directory, filename)).exists():
            raise EntryNotFoundError(filename)
        return path

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    assert encoder_selection.load_encoder(encoder_selection.DEFAULT_ENCODER).width == COUNTRY_COUNT


def test_changed_encoder_files_prevent_output_reuse(site, tmp_path):
    options = {"encoder": write_country_encoder(tmp_path / "encoder"), "tune": False}
    for name, table in zip(("questions", "answers"), site, strict=True):
        options[name] = tmp_path / f"{name}.csv"
        table.to_csv(options[name], index=False)
    kithgraph.publish("fit", tmp_path / "model", **options)
    assert kithgraph.publish("fit", tmp_path / "model", **options).reused
    shutil.rmtree(tmp_path / "encoder")
    write_encoder(tmp_path / "encoder", np.ones((TOWN_COUNT, COUNTRY_COUNT)))
    with pytest.raises(UserError, match="its encoder_sha256 was"):
        kithgraph.publish("fit", tmp_path / "model", **options)


@pytest.fixture
def embedded_texts(monkeypatch):
    """The texts that any encoder's network has been run on."""
    texts, run_network = [], Encoder._run_network

    def record_texts(encoder, new_texts):
        texts.extend(new_texts)
        return run_network(encoder, new_texts)

    monkeypatch.setattr(Encoder, "_run_network", record_texts)
    return texts


def test_start_from_embeds_only_new_and_edited_questions(
    site, model, encoder_directory, embedded_texts
):
    questions, answers = site[0].copy(), site[1]
    questions.loc[questions.question_id == 7, "title"] = "Leaving town8"
    options = {"encoder": encoder_directory, "tune": False}
    refitted = run_fit(questions, answers, start_from=model, **options)
    assert embedded_texts == ["Leaving town8"]
    expected = run_fit(questions, answers, **options).tables["meanings"].to_arrow()
    assert refitted.tables["meanings"].to_arrow().equals(expected)


def test_start_from_ignores_embeddings_of_another_encoder(site, model, tmp_path, embedded_texts):
    other_directory = write_encoder(tmp_path, np.ones((TOWN_COUNT, COUNTRY_COUNT)))
    run_fit(*site, start_from=model, encoder=other_directory, tune=False)
    assert len(embedded_texts) == KNOWN_TOWN_COUNT


def test_route_embeds_only_texts_that_the_model_lacks(model, embedded_texts):
    questions = build_questions("Visiting town5", "Visiting town605")
    routes = run_route(model, questions)
    assert embedded_texts == ["Visiting town605"]
    unhashed = Table.from_arrow(model.tables["meanings"].to_arrow().drop_columns("text_hash"))
    older_model = replace(model, tables=model.tables | {"meanings": unhashed})
    assert run_route(older_model, questions).equals(routes)
    assert len(embedded_texts) == 3


def test_topic_match_uses_embeddings_for_unknown_words(model):
    routes = run_route(model, NEW_QUESTIONS).to_pandas()
    is_expert = routes.user_id == (routes.question_id + KNOWN_TOWN_COUNT) % COUNTRY_COUNT
    assert routes.topic_match[is_expert].mean() > 0.8
    assert not routes.topic_match[~is_expert].any()


def test_router_matches_route_with_an_encoder(model):
    expected = run_route(model, NEW_QUESTIONS[:1])
    experts = kithgraph.Router(model).query(NEW_QUESTIONS["title"][0].as_py())
    assert experts.user_ids == expected["user_id"].to_pylist()
    assert experts.scores == pytest.approx(expected["score"].to_pylist())


def build_quantized_network(vectors, weights, opset):
    """Return a network that multiplies each token's vector by `weights`, dynamically quantized."""
    nodes = [
        helper.make_node("Gather", ["vectors", "input_ids"], ["x"]),
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        helper.make_node("Mul", ["scale", "weight_scale"], ["scales"]),
        helper.make_node("MatMulInteger", ["q", "weights", "zero"], ["integers"]),
        helper.make_node("Cast", ["integers"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["floats", "scales"], ["products"]),
        helper.make_node("Add", ["bias", "products"], ["tokens"]),
    ]
    constants = {"vectors": vectors, "weights": weights, "weight_scale": np.array(0.1, "f4")}
    constants["bias"] = np.ones(weights.shape[1], "f4")
    graph = helper.make_graph(
        nodes,
        "quantized",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, [None, None])],
        [helper.make_tensor_value_info("tokens", TensorProto.FLOAT, [None, None, None])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    return model.SerializeToString()


@pytest.mark.parametrize(("opset", "is_rewritten"), [(11, False), (11, True), (18, True)])
def test_quantized_embedding_is_independent_of_batch(encoder_directory, opset, is_rewritten):
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(20, 16)) * np.geomspace(0.1, 30, 20)[:, None]).astype("f4")
    weights = rng.integers(-64, 64, (16, 8), np.int8)
    network = build_quantized_network(np.resize(vectors, (TOWN_COUNT + 1, 16)), weights, opset)
    files = quantize_by_token(network) if is_rewritten else network
    tokenizer = np.fromfile(Path(encoder_directory, "tokenizer.json"), np.uint8)
    encoder = Encoder("quantized", np.frombuffer(files, np.uint8), tokenizer)
    assert encoder._supports_batches == is_rewritten

    texts = pa.array([f"town{number}" for number in range(20)])
    embeddings = encoder.encode(texts)
    assert (embeddings == np.vstack([encoder.encode(texts[i : i + 1]) for i in range(20)])).all()
    expected = 0.1 * vectors @ weights + 1
    expected *= EMBEDDING_NORM / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(embeddings, expected, atol=0.02 * EMBEDDING_NORM)


def test_willing_candidates_have_the_same_probabilities(model):
    routes = run_route(model, NEW_QUESTIONS).select(["question_id", "user_id", "probability"])
    willing = run_route(model, NEW_QUESTIONS, candidates=routes.drop_columns("probability"))
    order = [("question_id", "ascending"), ("user_id", "ascending")]
    assert_same_routes(willing.sort_by(order), routes.sort_by(order))


def test_unusable_explicit_encoder_raises_user_error(site, encoder_directory, tmp_path):
    broken = write_country_encoder(tmp_path)
    (tmp_path / "onnx" / "model.onnx").write_text("not a network")
    with pytest.raises(UserError, match="cannot be loaded"):
        run_fit(*site, encoder=broken)
    with pytest.raises(UserError, match="Leave out --encoder"):
        run_fit(*build_specialist_site(), encoder=encoder_directory)


def test_affinities_match_their_definition(site, encoder_directory, monkeypatch):
    monkeypatch.setattr(embedding_features, "_QUESTION_BATCH_SIZE", 2)
    corpus = read_site(
        FitSettings(questions=site[0], answers=site[1]), with_encoder_texts=True
    ).collect_all()
    embedder = encoder_selection.QuestionEmbedder.from_site(
        corpus.site, corpus.encoder_texts, encoder_directory
    )
    embedded_site = embedder.embed_questions(corpus.site, np.arange(KNOWN_TOWN_COUNT))
    query_embeddings = embedder.encoder.encode(pa.array(["town600", "town601 town602", "town605"]))
    questions = np.array([0, 0, 1, 2, 2])
    users = np.array([0, 3, 2, 5, 1], np.int32)
    actual = np.zeros((5, 4), np.float32)
    embedded_site = replace(embedded_site, askers=np.arange(embedded_site.question_count) % 2)
    index = EmbeddingIndex.from_site(embedded_site, 100, EmbeddingConfig())
    index.compute_features(query_embeddings, CsrMatrix.from_pairs(questions, users, 3), actual)

    answers, end_time = embedded_site.select_non_self_answers(), embedded_site.end_time
    weights = np.exp((answers.time - end_time) / 200)
    past, queries = (
        index.projection.apply(vectors) / EMBEDDING_NORM
        for vectors in (embedded_site.embeddings, query_embeddings)
    )
    for row, question, user in zip(actual, questions, users, strict=True):
        answered = np.bincount(answers.question, weights * (answers.user == user), len(past))
        asked = np.exp((embedded_site.asked_at - end_time) / 200) * (embedded_site.askers == user)
        definitions = (4, answered), (8, answered), (16, answered), (8, asked)
        for value, (sharpness, user_weights) in zip(row, definitions, strict=True):
            similarities = np.exp(sharpness * past @ queries[question])
            site_mean = np.average(similarities[answers.question], weights=weights)
            lift = (user_weights @ similarities / site_mean + 2) / (user_weights.sum() + 2)
            assert value == pytest.approx(np.log(lift), abs=1e-4)
    assert actual[-1, 3] != 0


def test_encoder_text_is_title_or_body_followed_by_tags():
    questions = {
        "title": ["A <b>", " ", None, None],
        "body": ["unread", "<p>B</p>", "é" * 999, None],
        "tags": [["x", "y"], None, [], ["z"]],
    }
    assert build_encoder_texts(pa.record_batch(questions)).to_pylist() == [
        "A <b> x y",
        "B",
        "é" * 300,
        "z",
    ]


def test_onnx_runtime_writes_no_telemetry(encoder_directory, tmp_path):
    program = f"import {encoder_selection.__name__} as u; u.load_encoder({encoder_directory!r})"
    environment = {key: ENVIRONMENT[key] for key in ["PATH"]} | {"HOME": str(tmp_path)}
    run_command(sys.executable, "-c", program, env=environment)
    assert not list(tmp_path.rglob("*onnxruntime*"))


def test_default_encoder_embeds_cities_near_their_countries():
    try:
        encoder = encoder_selection.load_encoder(encoder_selection.DEFAULT_ENCODER)
    except UserError as error:
        if "connection" not in str(error):
            raise
        pytest.skip("the Hugging Face Hub cannot be reached")
    texts = (
        "Trains from Oslo to Bergen",
        "Hiking in Norway",
        "Hiking in Peru",
        "Buses from Lima to Cusco",
    )
    oslo, norway, peru, lima = encoder.encode(pa.array(texts)).astype(float)
    assert oslo @ norway > oslo @ peru
    assert lima @ peru > lima @ norway
    assert encoder._supports_batches
    assert (encoder.encode(pa.array(["Can I do the hiking in Peru?"])) == peru).all()
