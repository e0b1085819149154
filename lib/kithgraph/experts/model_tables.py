"""A model as Parquet tables. Later releases must read this format, given in docs/experts.md."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from kithgraph.arrays.ragged import compute_offsets
from kithgraph.arrays.scipy_sparse import Sparse, narrow_offsets
from kithgraph.arrays.types import FloatArray, IntArray
from kithgraph.errors import UserError
from kithgraph.experts.candidates.question_index import find_first_indexed_question
from kithgraph.experts.features.encoder import EmbeddingCache, Encoder
from kithgraph.experts.features.pair_features import FEATURE_NAMES
from kithgraph.experts.features.term_weighting import WordStatistics
from kithgraph.experts.model import Model, Reranker, RoutingParameters
from kithgraph.experts.model_migration import (
    FORMAT_1_PARAMETERS,
    FORMAT_2_PARAMETERS,
    migrate_format_1_tables,
)
from kithgraph.experts.scoring.reply_model import REPLY_FEATURES
from kithgraph.experts.sites.site import Answers, Site, create_empty_embeddings
from kithgraph.experts.sites.vocabulary import Vocabulary
from kithgraph.grmc.convergence import IterationRecord
from kithgraph.grmc.low_rank import LowRank
from kithgraph.ranking.mlp import Mlp
from kithgraph.result import Result
from kithgraph.runtime.table import Table
from kithgraph.storage.stored import open_output

_ENCODER_FILES = "model.onnx", "tokenizer.json"
_CHUNK_BYTES = 1 << 20
_HISTORY_SCHEMA = pa.schema(
    {
        "iteration": pa.int64(),
        "passes": pa.int64(),
        "objective": pa.float64(),
        "rank": pa.int64(),
        "gap": pa.float64(),
    }
)


class ModelFacts(BaseModel):
    """The manifest facts needed to load a model."""

    objective: Literal["routing", "paper"]
    second_stage: bool
    encoder: str | None = None
    content: Literal["text", "features"]
    users_given: bool
    time_unit_days: float | None
    dated: bool = True


def serialize_model(model: Model, history: list[IterationRecord], facts: dict[str, Any]) -> Result:
    """Return `model` as tables. Their `number` columns make the row order in files irrelevant."""
    vocabulary = model.vocabulary
    site = model.site
    reranker = model.reranker
    assert model.word_statistics
    is_modelled = np.zeros(len(model.user_ids), bool)
    is_modelled[model.modelled_users] = True
    users = {
        "user_id": model.user_ids,
        "modelled": is_modelled,
        "last_answer": model.last_answer_times,
    }
    if model.quality is not None:
        users["quality"] = model.quality
    words = {"word": vocabulary.words, "weight": vocabulary.weights}
    words |= model.word_statistics._asdict()
    tables = {
        "users": _add_number_column(users | {"factors": _to_list_array(model.factors.users)}),
        "words": _add_number_column(words | {"factors": _to_list_array(model.factors.words)}),
        "history": pa.Table.from_pylist([step._asdict() for step in history], _HISTORY_SCHEMA),
        "past_questions": _serialize_past_questions(site),
        "past_answers": _add_number_column(site.answers._asdict()),
    }
    if model.reply_weights:
        tables["calibration"] = _add_number_column(
            {"feature": REPLY_FEATURES, **model.reply_weights}
        )
    if reranker:
        tables["judging"] = _serialize_mlp(reranker.quality_mlp)
        if reranker.routing_mlp:
            tables["routing"] = _serialize_mlp(reranker.routing_mlp)
        if reranker.encoder:
            tables["meanings"] = _serialize_embeddings(reranker.encoder)
            tables["encoder"] = _serialize_encoder(reranker.encoder)
    model_facts = ModelFacts(
        objective="routing" if vocabulary.is_normalized else "paper",
        second_stage="routing" in tables,
        encoder=model.encoder.name if model.encoder else None,
        content="text" if vocabulary.is_text else "features",
        users_given=model.has_fixed_users,
        time_unit_days=model.time_unit_days,
        dated=site.is_dated,
    )
    shared_tables = {name: Table.from_arrow(table) for name, table in tables.items()}
    return Result(shared_tables, facts | model_facts.model_dump(), requires_directory=True)


def load_model(source: Any) -> Model:
    """Load the model from `source`: a path, or the `Result` that `fit` returned."""
    if isinstance(source, Result):
        if source.command != "fit":
            raise UserError("The result that was passed is not a model. Pass what `fit` returned.")
        facts = ModelFacts.model_validate(source.facts)
        return _build_model(facts, _read_tables(source.tables), RoutingParameters())
    stored = open_output(source, "fit")
    facts = ModelFacts.model_validate(stored.facts)
    tables = _read_tables({name: stored.table(name) for name in stored.manifest.tables})
    if stored.manifest.format_version == 1:
        return _build_model(facts, migrate_format_1_tables(tables), FORMAT_1_PARAMETERS)
    if stored.manifest.format_version == 2:
        return _build_model(facts, tables, FORMAT_2_PARAMETERS)
    return _build_model(facts, tables, RoutingParameters())


def _read_tables(tables: dict[str, Table]) -> dict[str, pa.Table]:
    """Read all but the solver's `history`, with the rows in order of `number`."""

    def read_sorted(table: Table) -> pa.Table:
        rows = table.to_arrow()
        is_sorted = np.all(np.diff(rows["number"].to_numpy()) > 0)
        return rows if is_sorted else rows.sort_by("number")

    return {name: read_sorted(table) for name, table in tables.items() if name != "history"}


def _build_model(
    facts: ModelFacts, tables: dict[str, pa.Table], parameters: RoutingParameters
) -> Model:
    """Deserialize a `Model` from its manifest `facts` and `tables`."""
    users, words = tables["users"], tables["words"]
    user_ids = users["user_id"].combine_chunks()
    vocabulary = Vocabulary(
        words["word"].combine_chunks(),
        words["weight"].to_numpy(),
        is_text=facts.content == "text",
        is_normalized=facts.objective == "routing",
    )
    site = _deserialize_past_site(
        tables["past_questions"], tables["past_answers"], user_ids, len(words)
    )
    site = replace(site, is_dated=facts.dated and site.question_count > 0)
    reranker = encoder = word_statistics = None
    if facts.encoder:
        site = _attach_embeddings(site, tables["meanings"])
        encoder = _deserialize_encoder(facts.encoder, tables["encoder"], tables["meanings"])
    if "judging" in tables:
        routing_mlp = _deserialize_mlp(tables["routing"]) if facts.second_stage else None
        reranker = Reranker(routing_mlp, _deserialize_mlp(tables["judging"]), encoder)
    if "dispersion" in words.schema.names:
        word_statistics = WordStatistics(*(words[n].to_numpy() for n in WordStatistics._fields))
    return Model(
        vocabulary,
        user_ids,
        LowRank(_to_matrix(words["factors"]), _to_matrix(users["factors"])),
        np.flatnonzero(users["modelled"].to_numpy()),
        facts.users_given,
        site,
        facts.time_unit_days or 1.0,
        users["last_answer"].to_numpy(),
        word_statistics,
        users["quality"].to_numpy() if "quality" in users.schema.names else None,
        reranker,
        _deserialize_reply_weights(tables["calibration"]) if "calibration" in tables else {},
        parameters,
    )


def _deserialize_reply_weights(table: pa.Table) -> dict[str, FloatArray]:
    return {name: table[name].to_numpy() for name in table.schema.names[2:]}


def _serialize_past_questions(site: Site) -> pa.Table:
    """Return the `past_questions` table, in which only the indexed questions keep their words."""
    first_question = find_first_indexed_question(site)
    recent = site.features[first_question:]
    offsets = np.append(np.zeros(first_question, np.int64), recent.indptr)
    words, values = (_build_list_array(offsets, column) for column in (recent.indices, recent.data))
    return _add_number_column(
        {
            "question_id": site.question_ids,
            "time": site.asked_at,
            "asker": site.askers,
            "words": words,
            "values": values,
        }
    )


def _deserialize_past_site(
    questions: pa.Table, answers: pa.Table, user_ids: pa.Array, word_count: int
) -> Site:
    offsets = narrow_offsets(compute_offsets(pc.list_value_length(questions["words"]).to_numpy()))
    entries = (pc.list_flatten(questions[name]).to_numpy().copy() for name in ("values", "words"))
    return Site(
        user_ids,
        questions["question_id"].combine_chunks(),
        Sparse((*entries, offsets), shape=(len(questions), word_count)),
        questions["time"].to_numpy(),
        questions["asker"].to_numpy(),
        Answers(*(answers[name].to_numpy() for name in Answers._fields)),
        is_dated=True,
        embeddings=create_empty_embeddings(len(questions)),
    )


def _serialize_embeddings(encoder: Encoder) -> pa.Table:
    """Return the embeddings that a fit computed: the cache of `encoder`, by question index."""
    assert encoder.cache is not None
    questions = np.flatnonzero(encoder.cache.text_hashes)
    vectors = _to_list_array(encoder.cache.embeddings[questions], np.int16)
    text_hashes = encoder.cache.text_hashes[questions].view(np.int64)
    return _add_number_column({"question": questions, "vector": vectors, "text_hash": text_hashes})


def _attach_embeddings(site: Site, table: pa.Table) -> Site:
    """Return `site` with the embeddings stored in `table`, and zeros for other questions."""
    vectors = _to_matrix(table["vector"])
    embeddings = np.zeros((site.question_count, vectors.shape[1]), np.int16)
    embeddings[table["question"].to_numpy()] = vectors
    return replace(site, embeddings=embeddings)


def _serialize_encoder(encoder: Encoder) -> pa.Table:
    """Return the encoder's two files as a table of chunks small enough for Parquet readers."""
    chunks = [
        {"file": name, "piece": content[start : start + _CHUNK_BYTES].tobytes()}
        for name, content in zip(_ENCODER_FILES, (encoder.network, encoder.tokenizer), strict=True)
        for start in range(0, len(content), _CHUNK_BYTES)
    ]
    return _add_number_column(pa.Table.from_pylist(chunks))


def _deserialize_encoder(name: str, table: pa.Table, embeddings: pa.Table) -> Encoder:
    """Return the encoder in `table`, with `embeddings` as its cache if they have text hashes."""
    cache = None
    if "text_hash" in embeddings.schema.names:
        text_hashes = embeddings["text_hash"].to_numpy().view(np.uint64)
        cache = EmbeddingCache(text_hashes, _to_matrix(embeddings["vector"]))
    chunks = (
        table.filter(pc.field("file") == file)["piece"].to_pylist() for file in _ENCODER_FILES
    )
    network, tokenizer = (np.frombuffer(b"".join(file_chunks), np.uint8) for file_chunks in chunks)
    return Encoder(name, network, tokenizer, cache)


def _serialize_mlp(mlp: Mlp) -> pa.Table:
    return _add_number_column(
        {
            "signal": [*FEATURE_NAMES, "(bias)", "(output)"],
            "direct": np.append(mlp.direct, [0.0, 0.0]),
            "hidden": _to_list_array(np.vstack([mlp.hidden, mlp.bias, mlp.output])),
        }
    )


def _deserialize_mlp(table: pa.Table) -> Mlp:
    """Return the MLP stored in `table`. A feature that it does not name gets the weight 0."""
    feature_indices = [FEATURE_NAMES.index(name) for name in table["signal"].to_pylist()[:-2]]
    hidden_rows = _to_matrix(table["hidden"])
    direct = np.zeros(len(FEATURE_NAMES))
    hidden = np.zeros((len(FEATURE_NAMES), hidden_rows.shape[1]))
    direct[feature_indices], hidden[feature_indices] = (
        table["direct"].to_numpy()[:-2],
        hidden_rows[:-2],
    )
    return Mlp(direct, hidden, hidden_rows[-2], hidden_rows[-1])


def _add_number_column(columns: dict[str, Any] | pa.Table) -> pa.Table:
    """Return `columns` as a table whose first column, `number`, is the row index."""
    table = pa.table(columns)
    return table.add_column(0, "number", pa.array(np.arange(len(table))))


def _build_list_array(offsets: IntArray, values: FloatArray) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def _to_list_array(matrix: FloatArray, dtype: type = np.float64) -> pa.Array:
    """Return an Arrow array with one list for each row of `matrix`."""
    return _build_list_array(
        np.arange(len(matrix) + 1) * matrix.shape[1], matrix.astype(dtype).ravel()
    )


def _to_matrix(lists: pa.ChunkedArray) -> FloatArray:
    """Return a matrix with one row for each of the equal-length `lists`."""
    values: FloatArray = pc.list_flatten(lists).to_numpy()
    return values.reshape(len(lists), len(values) // len(lists))
