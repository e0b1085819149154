"""The `quint` command: tasks run the queries, and cache the results until they are written."""

import collections
import datetime
import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kithgraph.arrays.ragged import RaggedArray
from kithgraph.graphs.loading import load_graph
from kithgraph.proximity.batch import AnswerBatch
from kithgraph.proximity.delivery.exposure_cap import cap_exposure, get_reserve_count
from kithgraph.proximity.delivery.ranker import DeliveryPlan, DeliveryRanker, RankedBatch
from kithgraph.proximity.explanations import ViaFinder
from kithgraph.proximity.filters.node_filters import read_node_filters
from kithgraph.proximity.filters.sent_input import read_sent_lists
from kithgraph.proximity.prepared import PreparedRanker
from kithgraph.proximity.queries import (
    QueryInputBatch,
    QueryRows,
    build_all_user_queries,
    build_query_rows,
    iter_query_batches,
    join_filters,
    open_queries,
    read_queries,
    shuffle_by_query,
)
from kithgraph.proximity.result_tables import ResultSchemas, build_result_batches
from kithgraph.proximity.settings import QuintSettings, check_edits_supported
from kithgraph.ranking.filters.rule_tables import RuleSet
from kithgraph.result import Result
from kithgraph.runtime import sizing
from kithgraph.runtime.blocks import Blocks
from kithgraph.runtime.progress import track_stage
from kithgraph.runtime.table import Table
from kithgraph.storage.accounting import SkippedRows, record_skipped_rows

log = logging.getLogger(__name__)

_QUERIES_PER_TASK = {"margin": 1000, "rwr": 8000, "localized": 4000}
"""Approximately how many queries one core runs on a small graph in Spark's start-up time."""
_SUGGESTION_EDGES_PER_TASK = 100_000_000
"""The same for suggestions without feedback, as their number times the edges read per pass."""
_GLOBAL_METHOD_QUERIES_PER_TASK = 100
_SMALL_GRAPH_EDGES = 4_000_000
_ROWS_PER_BATCH = 1 << 17
_ROWS_PER_EDIT = 1_000
"""The approximate number of output rows in one query's edit."""
_MAX_BATCH_SIZE = 1 << 13
"""It bounds the memory for the queries' reserves and histories."""
_BYTES_PER_SENT_ROW = 32


class _Batching(NamedTuple):
    """How tasks group their queries, and what a batch holds."""

    size: int
    has_candidates: bool
    has_history: bool
    reserve_count: int

    @staticmethod
    def from_settings(settings: QuintSettings, filters: Mapping[str, RuleSet]) -> "_Batching":
        rows_per_query = settings.top_k + settings.edits * _ROWS_PER_EDIT
        return _Batching(
            size=min(_MAX_BATCH_SIZE, max(1, _ROWS_PER_BATCH // rows_per_query)),
            has_candidates="candidates" in filters and bool(filters["candidates"].keyed),
            has_history=settings.sent is not None,
            reserve_count=get_reserve_count(settings.top_k) if settings.max_exposure else 0,
        )


class _ResultBlock(NamedTuple):
    """The output rows of one group of queries, by table name, with counts for the manifest."""

    tables: dict[str, pa.RecordBatch]
    status_counts: collections.Counter[str]
    skipped: SkippedRows


def run_quint(settings: QuintSettings) -> Result:
    """Run every query, and return the tables `rankings`, `queries` and optionally `edits`."""
    query_table = None if settings.queries is None else open_queries(settings.get_input("queries"))
    graph = load_graph(settings.get_input("graph"), uses_times=True)
    if settings.edits:
        check_edits_supported(settings, graph.bipartite)
    queries = build_query_rows(
        build_all_user_queries(graph) if query_table is None else read_queries(query_table, graph),
        graph,
    )
    filters = read_node_filters(settings, graph, queries.get_key_domains())
    sent_lists = read_sent_lists(settings, graph, queries.get_key_domains())
    ranker = PreparedRanker.fit(graph, settings, filters, queries.has_likes)
    plan = DeliveryPlan.create(ranker, settings)
    schemas = ResultSchemas.from_graph(graph, queries.table.schema, settings)
    batching = _Batching.from_settings(settings, filters)
    as_of = settings.as_of

    with track_stage("Answering queries"):
        rows, skipped = join_filters(queries, filters, sent_lists)
        sent_count = sum(lists.row_count for lists in sent_lists.values())
        task_count = _compute_task_count(settings, ranker, queries, sent_count)
        partitioned_rows = shuffle_by_query(rows, task_count)
        ranked_batches = partitioned_rows.map_partitions(
            lambda partition: _rank_partition(partition, plan, batching)
        )
        if settings.max_exposure:
            ranked_batches = cap_exposure(
                ranked_batches, plan, settings.max_exposure, queries.query_count
            )
        result_blocks = ranked_batches.map_partitions(
            lambda batches: _build_result_blocks(batches, ranker, schemas, as_of)
        ).cache()
        partitioned_rows.release()
        queries.table.batches.release()
        status_counts = _record_outcomes(
            result_blocks, skipped, has_query_table=query_table is not None
        )

    table_names = ["rankings", "queries", *(["edits"] if settings.edits else [])]
    tables = {
        name: _extract_table(result_blocks, name, getattr(schemas, name)) for name in table_names
    }
    facts = {"statuses": status_counts, "query_ids_are_sources": queries.ids_are_sources}
    return Result(tables, ranker.method.calibration._asdict() | facts)


def _compute_task_count(
    settings: QuintSettings, ranker: PreparedRanker, queries: QueryRows, sent_count: int
) -> int:
    """Return the number of tasks, from the cost per query and the memory for `sent_count` rows."""
    queries_per_task = _QUERIES_PER_TASK.get(settings.method, _GLOBAL_METHOD_QUERIES_PER_TASK)
    is_suggestion_only = not (queries.has_labels or settings.edits or settings.keep_neighbours)
    calibration, predictors = ranker.method
    if predictors and is_suggestion_only and settings.candidates is None and calibration.depth == 1:
        budget = predictors.without_likes.budget
        queries_per_task = _SUGGESTION_EDGES_PER_TASK // budget.edges_per_pass
    if ranker.graph.edge_count > _SMALL_GRAPH_EDGES:
        queries_per_task //= 2
    work = max(
        queries.query_count / queries_per_task,
        sent_count * _BYTES_PER_SENT_ROW / sizing.get_task_memory(),
    )
    return sizing.get_task_count(work, 1)


def _rank_partition(
    rows: Iterator[pa.RecordBatch], plan: DeliveryPlan, batching: _Batching
) -> Iterator[RankedBatch]:
    """Run the queries in one partition's `rows`, in batches."""
    ranker, top_k = DeliveryRanker(plan), plan.ranker.settings.top_k
    for inputs in iter_query_batches(
        rows, plan.ranker.graph, batching.size, batching.has_candidates, batching.has_history
    ):
        slot_counts = np.full(len(inputs.query_ids), top_k)
        yield RankedBatch(inputs, ranker.rank(inputs, slot_counts, batching.reserve_count))


def _build_result_blocks(
    batches: Iterator[RankedBatch],
    ranker: PreparedRanker,
    schemas: ResultSchemas,
    as_of: datetime.datetime | None,
) -> Iterator[_ResultBlock]:
    """Find `via` for one partition's `batches`, and yield their output blocks."""
    graph = ranker.graph.open()
    via_finder = ViaFinder(ranker.indexed_graph.open(), ranker.read_masks())
    for inputs, answers in batches:
        ranked_nodes = RaggedArray(answers.rankings.offsets, answers.rankings.indices)
        via = via_finder.find(inputs.queries.sources, inputs.queries.excluded, ranked_nodes)
        tables = build_result_batches(inputs, answers, via, graph, schemas, as_of)
        status_counts = collections.Counter(answers.diagnostics["status"].tolist())
        yield _ResultBlock(tables, status_counts, _count_skipped_rows(inputs, answers))


def _count_skipped_rows(input_batch: QueryInputBatch, answers: AnswerBatch) -> SkippedRows:
    """Count, by reason, the input rows of `input_batch` that were not used."""
    is_answered = ~np.isnan(answers.diagnostics["preferences_met"])
    reasons = {
        "rows of queries that could not be answered": input_batch.row_counts[~is_answered],
        "rows whose label is unknown, repeated or in conflict": input_batch.unused_row_counts[
            is_answered
        ],
    }
    return SkippedRows({("queries", reason): int(rows.sum()) for reason, rows in reasons.items()})


def _record_outcomes(
    result_blocks: Blocks[_ResultBlock], skipped: SkippedRows, has_query_table: bool
) -> dict[str, int]:
    """Record the skipped input rows, and return the number of queries with each status."""
    status_counts: collections.Counter[str] = collections.Counter()
    for block_counts, block_skipped in result_blocks.map(
        lambda block: (block.status_counts, block.skipped)
    ).collect():
        status_counts += block_counts
        skipped += block_skipped if has_query_table else SkippedRows()
    record_skipped_rows(skipped)
    if non_ok_counts := [
        f"{n:,} {status}" for status, n in sorted(status_counts.items()) if status != "ok"
    ]:
        log.warning(
            "Queries with a status other than ok: %s. See the queries table.",
            ", ".join(non_ok_counts),
        )
    return dict(sorted(status_counts.items()))


def _extract_table(result_blocks: Blocks[_ResultBlock], name: str, schema: pa.Schema) -> Table:
    """Return the output table `name`, made of its record batch in each of `result_blocks`."""
    return Table(schema, result_blocks.map(lambda block: block.tables[name]))
