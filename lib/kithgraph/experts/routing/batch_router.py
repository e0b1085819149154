"""The task side of `route`: convert rows of questions to rows of suggestions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.arrays.bitmap import Bitmap
from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.scipy_sparse import from_scipy
from kithgraph.arrays.types import BoolArray, FloatArray, IntArray
from kithgraph.experts.features.encoder import Encoder
from kithgraph.experts.features.history import QuestionBatch
from kithgraph.experts.filters.constraints import CANDIDATES, EXCLUDED
from kithgraph.experts.filters.eligibility import Eligibility, LaterAnswers, compute_eligible_mask
from kithgraph.experts.model import GRMC, SECOND_STAGE
from kithgraph.experts.routing.explanations import Explainer
from kithgraph.experts.routing.exploration import Explorer
from kithgraph.experts.routing.topic_matches import TopicMatcher
from kithgraph.experts.scoring.reply_model import ReplyModel
from kithgraph.experts.scoring.router import TwoStageRouter
from kithgraph.experts.sites.questions import (
    check_vector_length,
    extract_word_counts,
    get_created_days,
)
from kithgraph.experts.sites.site import MISSING_INDEX, create_empty_embeddings
from kithgraph.experts.sites.text import build_encoder_texts
from kithgraph.experts.sites.vocabulary import Vocabulary
from kithgraph.graphs.ids import IdIndex
from kithgraph.ranking.filters import capacity
from kithgraph.runtime.table import regroup_batches

_ENTRIES_PER_BATCH = 1 << 20
_RERANKED_CANDIDATE_COUNT = 150
_MATCHING_BATCH_SIZE = 2000
_TIMESTAMP_TYPE = pa.timestamp("us", "UTC")


class DeliveryRules(NamedTuple):
    """The options of `route`, with defaults resolved."""

    top_k: int | None
    """If None, all of a question's candidates are returned."""
    willing: bool
    """Whether candidates are given, and are assumed to answer."""
    min_probability: float
    active_days: float | None
    max_load: int | None
    maximizes_answers: bool
    max_words: int
    max_related_questions: int


@dataclass(frozen=True)
class BatchRouter:
    """A model's indexes and the job's rules, which are broadcast to the tasks."""

    vocabulary: Vocabulary
    router: TwoStageRouter
    encoder: Encoder | None
    reply_models: dict[str, ReplyModel]
    explainer: Explainer
    topic_matcher: TopicMatcher | None
    explorer: Explorer | None
    user_ids: IdIndex
    excluded: Bitmap
    last_answer_times: FloatArray
    later_answers: LaterAnswers | None
    """In a backtest, the answers that are newer than the model, and not in `last_answer_times`."""
    rules: DeliveryRules

    def build_schema(self, question_id_type: pa.DataType) -> pa.Schema:
        """Return the schema of the output table."""
        return pa.schema(
            {
                "question_id": question_id_type,
                "rank": pa.int32(),
                "user_id": self.user_ids.type,
                "score": pa.float64(),
                "words": pa.list_(pa.string()),
                "probability": pa.float64(),
                "because": self.explainer.get_because_type(question_id_type),
                "explored": pa.bool_(),
                "created_at": _TIMESTAMP_TYPE,
                "topic_match": pa.bool_(),
            }
        )

    def route(self, questions: pa.Table, loads: IntArray | None = None) -> Iterator[pa.RecordBatch]:
        """Yield batches of suggestions for `questions`.

        Under a load cap, `questions` are all those of one period, and `loads` holds each user's
        count of earlier routes in it.
        """
        rules, fill = self.rules, capacity.fill_uncapped
        if not len(questions):
            return
        capacities: IntArray = np.ones(len(self.user_ids), np.int64)
        if rules.max_load:
            sort_columns = [
                name for name in ("created_at", "question_id") if name in questions.schema.names
            ]
            questions = questions.sort_by([(name, "ascending") for name in sort_columns])
            capacities = rules.max_load * capacities - (0 if loads is None else loads)
            fill = capacity.fill_by_matching if rules.maximizes_answers else capacity.fill_greedily
        max_candidates = 0
        if CANDIDATES in questions.schema.names:
            max_candidates = pc.max(pc.list_value_length(questions[CANDIDATES])).as_py()
        top_k = rules.top_k or max_candidates
        entries_per_question = (max_candidates or top_k) + (
            _RERANKED_CANDIDATE_COUNT if self.router.routing_mlp else 40
        )
        batch_size = (
            _MATCHING_BATCH_SIZE
            if rules.maximizes_answers
            else _ENTRIES_PER_BATCH // entries_per_question
        )
        for batch in regroup_batches(questions.to_batches(), max(1, batch_size)):
            yield self._route_batch(batch, top_k, fill, capacities)

    def _route_batch(
        self, batch: pa.RecordBatch, top_k: int, fill: capacity.FillFunction, capacities: IntArray
    ) -> pa.RecordBatch:
        """Return the output rows for `batch`. Under a load cap, `capacities` is decremented."""
        ids = batch["question_id"]
        queries, unknown_word_counts = self._encode_questions(batch)
        eligibility = self._build_eligibility(batch, queries)
        explored = CsrMatrix.create_empty(len(batch))
        if self.explorer:
            ranking = _create_exploration_rank_function(self.explorer, queries, eligibility)
            fill_explored = (
                capacity.fill_greedily if self.rules.max_load else capacity.fill_uncapped
            )
            explored = fill_explored(ranking, self.explorer.count_slots(ids, top_k), capacities)
            explored = self.router.grmc.score(
                self.router.grmc.project_questions(queries.features), explored
            )
            eligibility = eligibility.exclude_cold_users()
        ranked = fill(
            self._create_rank_function(batch, queries, eligibility),
            top_k - explored.row_lengths,
            capacities,
        )

        lists, order = ranked.append_entries(explored)
        probability = pa.nulls(len(order), pa.float64())
        if self.reply_models:
            probabilities = (
                self._predict_probabilities(
                    queries, ranked, has_routing_scores=not self.rules.willing
                ),
                self._predict_probabilities(queries, explored, has_routing_scores=False),
            )
            probability = np.concatenate(probabilities)[order]
        words, because, word_evidence = self.explainer.explain(
            ids, queries.features, lists, self.rules.max_words, self.rules.max_related_questions
        )
        is_topic_match = pa.nulls(len(order), pa.bool_())
        if self.topic_matcher:
            is_topic_match = self.topic_matcher.flag_matches(
                queries, unknown_word_counts, lists, word_evidence
            )
        times = batch["created_at"] if "created_at" in batch.schema.names else pa.nulls(len(ids))
        questions = lists.entry_rows
        columns = [
            ids.take(questions),
            (lists.entry_ranks + 1).astype(np.int32),
            self.user_ids.take(lists.indices),
            lists.values,
            words,
            probability,
            because,
            order >= len(ranked.indices),
            times.cast(_TIMESTAMP_TYPE).take(questions),
            is_topic_match,
        ]
        return pa.record_batch(columns, schema=self.build_schema(ids.type))

    def _encode_questions(self, batch: pa.RecordBatch) -> tuple[QuestionBatch, IntArray]:
        """Return the encoded rows of `batch`, and each one's count of out-of-vocabulary words."""
        vocabulary = self.vocabulary
        content = extract_word_counts(batch, vocabulary.is_text)
        if not vocabulary.is_text:
            check_vector_length(
                len(vocabulary.words) - vocabulary.is_normalized, len(content.words)
            )
        askers: IntArray = np.full(len(batch), MISSING_INDEX, np.int32)
        if "asker_id" in batch.schema.names:
            askers = self.user_ids.lookup_indices(batch["asker_id"])
        embeddings = create_empty_embeddings(len(batch))
        if self.encoder:
            embeddings = self.encoder.encode(build_encoder_texts(batch))
        features = from_scipy(vocabulary.encode(content))
        known_word_counts = features.row_lengths - vocabulary.is_normalized
        queries = QuestionBatch(features, askers, get_created_days(batch), embeddings)
        return queries, np.diff(content.matrix.indptr) - known_word_counts

    def _build_eligibility(self, batch: pa.RecordBatch, queries: QuestionBatch) -> Eligibility:
        """Return the exclusion and activity rules for the questions of `batch`."""
        active_since = np.full(len(batch), -np.inf)
        pairs = _to_user_lists(batch[EXCLUDED])
        if self.rules.active_days:
            newest_times = np.full(len(batch), self.last_answer_times.max())
            if self.later_answers:
                later_times = self.later_answers.find_newest_before(queries.times)
                newest_times = np.maximum(newest_times, later_times)
            active_since = np.fmin(queries.times, newest_times) - self.rules.active_days
        eligibility = Eligibility.from_arrays(
            self.excluded,
            self.last_answer_times,
            queries.askers,
            active_since,
            pairs.offsets,
            pairs.indices,
        )
        if self.later_answers:
            return eligibility.with_later_answers(self.later_answers, queries.times)
        return eligibility

    def _create_rank_function(
        self, batch: pa.RecordBatch, queries: QuestionBatch, eligibility: Eligibility
    ) -> capacity.RankFunction:
        """Return the function that ranks the candidates, or else all users, for `batch`."""
        rules = self.rules

        def rank_users(
            start: int, stop: int, depth: int, is_full: BoolArray
        ) -> tuple[CsrMatrix, FloatArray]:
            chunk = queries.slice_questions(start, stop)
            chunk_eligibility = eligibility.slice_questions(start, stop)
            if CANDIDATES in batch.schema.names:
                candidates = _to_user_lists(batch[CANDIDATES][start:stop])
                candidates = candidates.filter_entries(
                    compute_eligible_mask(
                        chunk_eligibility.exclude_users(is_full),
                        candidates.entry_rows,
                        candidates.indices,
                    )
                )
                lists = self.router.score(chunk, candidates, rules.willing).select_top_k(depth)
            else:
                lists = self.router.select_top_users(
                    chunk, depth, chunk_eligibility.exclude_users(is_full)
                )
            if not (rules.min_probability or rules.maximizes_answers):
                return lists, np.ones(len(lists.indices))
            probability = self._predict_probabilities(
                chunk, lists, has_routing_scores=not rules.willing
            )
            return lists, probability * (probability >= rules.min_probability)

        return rank_users

    def _predict_probabilities(
        self, queries: QuestionBatch, lists: CsrMatrix, *, has_routing_scores: bool
    ) -> FloatArray:
        """Return each pair's reply probability, which is the same however `lists` were ranked."""
        if not len(lists.indices):
            return np.zeros(0)
        if self.router.routing_mlp is None:  # GRMC's calibration ignores the scores.
            return self.reply_models[GRMC].predict_probabilities(queries, lists)
        if not has_routing_scores:
            lists = self.router.score(queries, lists, willing=False)
        return self.reply_models[SECOND_STAGE].predict_probabilities(queries, lists)


def _create_exploration_rank_function(
    explorer: Explorer, queries: QuestionBatch, eligibility: Eligibility
) -> capacity.RankFunction:
    """Return the function that ranks cold-start users, however long they have been inactive."""
    eligibility = eligibility.select_cold_users()

    def rank_users(
        start: int, stop: int, depth: int, is_full: BoolArray
    ) -> tuple[CsrMatrix, FloatArray]:
        chunk_eligibility = eligibility.slice_questions(start, stop).exclude_users(is_full)
        lists = explorer.select_top_users(
            queries.features.slice_rows(start, stop), depth, chunk_eligibility
        )
        return lists, np.ones(len(lists.indices))

    return rank_users


def _to_user_lists(column: pa.Array) -> CsrMatrix:
    """Convert the Arrow lists of user indices in `column` to a matrix with zero scores."""
    offsets = column.offsets.to_numpy().astype(np.int64)
    users = column.flatten().to_numpy()
    return CsrMatrix(offsets - offsets[0], users.copy(), np.zeros(len(users)))
