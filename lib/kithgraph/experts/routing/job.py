"""The `route` job: index the model once, broadcast it, and route the questions in tasks."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kithgraph.errors import UserError
from kithgraph.experts.filters.constraints import (
    ConstrainedQuestions,
    compute_load_periods,
    join_constraints,
)
from kithgraph.experts.model import Model
from kithgraph.experts.routing.batch_router import BatchRouter
from kithgraph.experts.routing.preparation import prepare_routing
from kithgraph.experts.settings import RouteSettings
from kithgraph.experts.sites.questions import extract_word_counts, get_created_days
from kithgraph.experts.sites.vocabulary import Vocabulary
from kithgraph.graphs.hashing import hash_ids
from kithgraph.result import Result
from kithgraph.runtime import sizing
from kithgraph.runtime.blocks import Blocks
from kithgraph.runtime.progress import track_stage
from kithgraph.runtime.sharing import Broadcast, broadcast
from kithgraph.runtime.table import Table, regroup_batches
from kithgraph.storage.accounting import SkippedRows, record_skipped_rows
from kithgraph.storage.file_listing import describe_source

log = logging.getLogger(__name__)

_BYTES_PER_QUESTION = 3500
_STALE_DAYS, _STALE_UNKNOWN_FRACTION = 90, 0.5
_SAMPLE_QUESTION_COUNT, _MIN_SAMPLE_WORDS = 1000, 50


class _TaskSummary(NamedTuple):
    """The statistics of one task's questions, which the driver collects."""

    max_time: float
    word_count: int
    known_word_count: int
    """Like `word_count`, counted in a sample of the questions."""
    candidate_count: int
    skipped: SkippedRows


def run_route(settings: RouteSettings) -> Result:
    """Return the suggested users for each question of `settings.questions`."""
    router, users, questions, tables = prepare_routing(settings)
    shared_router = broadcast(router)
    question_count = questions.count()
    task_count = sizing.get_task_count(question_count, _get_questions_per_task(router))
    with track_stage("Applying the rules"):
        partitions = join_constraints(questions, users.rule_sets, task_count, settings)
        stride = 1 + question_count // _SAMPLE_QUESTION_COUNT
        summaries = partitions.map(
            lambda partition: _summarize_partition(
                partition, shared_router.open().vocabulary, stride
            )
        ).collect()
    for name, table in tables.items():
        table.batches.release()
        users.rule_sets[name].release()
    if (
        question_count
        and "candidates" in tables
        and not any(summary.candidate_count for summary in summaries)
    ):
        raise UserError(
            f"No question_id of {describe_source(settings.candidates)} is among the question_ids "
            f"of {describe_source(settings.questions)}. Use the same ids in both."
        )
    record_skipped_rows(sum((summary.skipped for summary in summaries), users.skipped))

    if settings.max_load:
        routes = _route_with_load_cap(
            partitions, shared_router, task_count, settings.is_capped_by_day
        )
    else:
        routes = partitions.flat_map(
            lambda partition: shared_router.open().route(partition.questions)
        )
    facts: dict[str, Any] = {
        "questions": question_count,
        "second_stage": router.router.routing_mlp is not None,
        "active_within_days": router.rules.active_days,
        **_check_staleness(users.model, summaries if question_count else []),
    }
    if settings.explore:
        facts["explorable_users"] = (
            len(router.explorer.cold_index.users_by_norm) if router.explorer else 0
        )
    schema = router.build_schema(questions.schema.field("question_id").type)
    return Result({"": Table(schema, routes)}, facts)


def _get_questions_per_task(router: BatchRouter) -> int:
    """Return a question count that amortizes Spark's startup and fits in a task's memory."""
    target_count = 10_000 if router.encoder else 40_000 if router.router.routing_mlp else 300_000
    return min(target_count, 1 + sizing.get_task_memory() // _BYTES_PER_QUESTION)


def _summarize_partition(
    partition: ConstrainedQuestions, vocabulary: Vocabulary, stride: int
) -> _TaskSummary:
    """Return the statistics of `partition`, counting the words of one question in `stride`."""
    questions, word_count, known_count = partition.questions, 0, 0
    if vocabulary.is_text and len(questions):
        id_hashes = hash_ids(questions["question_id"].combine_chunks()) >> np.uint64(32)
        sample = questions.filter(id_hashes % np.uint64(stride) == 0).to_batches()
        for batch in regroup_batches(sample, _SAMPLE_QUESTION_COUNT):
            content = extract_word_counts(batch, is_text=True)
            word_count += int(content.matrix.sum())
            known_count += int(content.reindex_columns(vocabulary.words).sum())
    max_time = np.fmax.reduce(get_created_days(questions), initial=-np.inf)
    return _TaskSummary(
        float(max_time), word_count, known_count, partition.candidate_count, partition.skipped
    )


def _check_staleness(model: Model, summaries: list[_TaskSummary]) -> dict[str, float | None]:
    """Return the model's age and the fraction of unknown words, and warn if either is high.

    The age is measured at the newest question, or at the current time if none is dated.
    """
    age_days = unknown_fraction = None
    if summaries and model.end_time is not None:
        max_time = max(summary.max_time for summary in summaries)
        age_days = round(
            max(0, (max_time if np.isfinite(max_time) else time.time() / 86_400) - model.end_time),
            2,
        )
        if age_days > _STALE_DAYS:
            log.warning(
                "The model is stale: its last answer is %.0f days old. Fit it again.", age_days
            )
    if word_count := sum(summary.word_count for summary in summaries):
        unknown_fraction = round(
            1 - sum(summary.known_word_count for summary in summaries) / word_count, 4
        )
        if unknown_fraction > _STALE_UNKNOWN_FRACTION and word_count >= _MIN_SAMPLE_WORDS:
            log.warning(
                "The model is stale, or was fitted on another site: it does not know %.0f%% of "
                "the questions' words. Fit it again.",
                100 * unknown_fraction,
            )
    return {"model_age_days": age_days, "unknown_word_share": unknown_fraction}


def _route_with_load_cap(
    partitions: Blocks[ConstrainedQuestions],
    shared_router: Broadcast[BatchRouter],
    task_count: int,
    is_capped_by_day: bool,
) -> Blocks[pa.RecordBatch]:
    """Return the suggestions under a load cap. One task routes all the questions of a period."""
    task_count = task_count if is_capped_by_day else 1

    def split_by_task(
        partition: ConstrainedQuestions,
    ) -> Iterator[tuple[int, tuple[pa.Table, pa.Table]]]:
        """Yield the questions and loads of `partition`, keyed by the task of their period."""
        question_tasks = compute_load_periods(partition.questions, is_capped_by_day) % task_count
        load_tasks = partition.loads["period"].to_numpy() % task_count
        for task in np.union1d(question_tasks, load_tasks):
            task_tables = (
                partition.questions.filter(question_tasks == task),
                partition.loads.filter(load_tasks == task),
            )
            yield int(task), task_tables

    def route_periods(table_pairs: Iterator[tuple[pa.Table, pa.Table]]) -> Iterator[pa.RecordBatch]:
        """Route the received questions one period at a time, given its earlier loads."""
        if not (received := list(table_pairs)):
            return
        questions, loads = (pa.concat_tables(tables) for tables in zip(*received, strict=True))
        router = shared_router.open()
        periods = compute_load_periods(questions, is_capped_by_day)
        load_periods, users, counts = (loads[n].to_numpy() for n in ("period", "item", "count_all"))
        for period in np.unique(periods):
            period_loads = np.bincount(
                users, counts * (load_periods == period), len(router.user_ids)
            )
            yield from router.route(
                questions.filter(periods == period), period_loads.astype(np.int64)
            )

    return partitions.flat_map(split_by_task).shuffle(task_count).map_partitions(route_periods)
