"""Read a query table, in either layout and any row order, and group it into batches in tasks.

A query's labels, exclusions and candidates all become rows of `query_id, source, node, role`. A row
with no node represents the query itself, so that one without feedback is kept. One shuffle by
`query_id` then brings each query's rows to one task, with its lists of sent nodes.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kithgraph.arrays.ragged import RaggedArray, compute_entry_rows, compute_offsets
from kithgraph.arrays.types import Int64Array
from kithgraph.errors import UserError
from kithgraph.graphs.graph import Graph
from kithgraph.graphs.grouping import partition_by_hash
from kithgraph.proximity.batch import QueryBatch
from kithgraph.proximity.filters.node_filters import KEY_COLUMNS
from kithgraph.ranking.filters.id_mismatches import check_id_types
from kithgraph.ranking.filters.rule_join import join_rules, match_rules
from kithgraph.ranking.filters.rule_tables import KeyedRules, RuleSet
from kithgraph.ranking.filters.sent_history import LIST_FIELDS, SentHistory
from kithgraph.runtime.blocks import Blocks
from kithgraph.runtime.table import Table, regroup_batches
from kithgraph.runtime.tasks import parallelize_range
from kithgraph.storage.accounting import SkippedRows
from kithgraph.storage.file_listing import describe_source
from kithgraph.tables.columns import AbsenceGuard, Column
from kithgraph.tables.id_domains import IdDomain
from kithgraph.tables.ids import as_id_type
from kithgraph.tables.reader import OpenTable, open_table
from kithgraph.tables.settings import InputSpec

_LIKES_GUARD = AbsenceGuard("no query would have likes", alternatives=("label",))
_DISLIKES_GUARD = AbsenceGuard("disliked nodes could be suggested", alternatives=("label",))
_NO_LABEL, _LIKED, _DISLIKED, _UNREADABLE, _EXCLUDED, _CANDIDATE = range(6)
_LIKED_LABEL = r"^(\+?0*[1-9]\d*([.,]0*)?|\+|true|yes|pos|positives?|liked?)$"
_DISLIKED_LABEL = r"^(-\d+([.,]0*)?|0([.,]0*)?|-|false|no|neg|negatives?|disliked?)$"
_ROWS_PER_BATCH = 1 << 16
_USERS_PER_TASK = 1 << 22


class QueryInputBatch(NamedTuple):
    """A batch of queries, with their ids and their input row counts."""

    query_ids: pa.Array
    source_ids: pa.Array
    queries: QueryBatch
    row_counts: Int64Array
    """The number of input rows of each query."""
    unused_row_counts: Int64Array
    """The number of those rows whose label is unknown, repeated or in conflict."""
    history: SentHistory | None = None
    """None without `--sent`."""


class QueryRows(NamedTuple):
    """The rows of a job's queries, cached in tasks."""

    table: Table
    query_count: int
    """An upper estimate: a query whose rows span several batches is counted in each."""
    has_labels: bool
    has_likes: bool
    ids_are_sources: bool
    """Whether every query's `query_id` is its `source`."""

    def get_key_domains(self) -> dict[str, IdDomain]:
        """Return the ids that a filter's `query_id` and `source` refer to."""
        return {key: IdDomain.from_table("the queries", self.table, key) for key in KEY_COLUMNS}


def open_queries(input_spec: InputSpec) -> OpenTable:
    """Open the query table of `input_spec`, and resolve and validate its label columns."""
    options = input_spec.options
    # With `negatives=none`, a table without feedback need not also declare `positives=none`.
    has_no_dislikes = (options.shared_column_mapping | options.input_column_mapping).get(
        "negatives"
    ) == "none"
    columns = [
        Column("query_id", "id", blanks="refused"),
        Column("source", "id"),
        Column("negatives", "ids", required=False, guard=_DISLIKES_GUARD),
        Column("positives", "ids", required=False, guard=None if has_no_dislikes else _LIKES_GUARD),
        Column("node", "id", required=False),
        Column("label", "text", required=False),
    ]
    queries = open_table(input_spec, columns)
    column_names = queries.scan.report.columns
    if ("node" in column_names) != ("label" in column_names):
        present, missing = ("node", "label") if "node" in column_names else ("label", "node")
        raise UserError(
            f"{describe_source(input_spec.source)} has a column {present!r} but "
            f"no column {missing!r}. "
            f"Add it, or name it with --columns {missing}=NAME."
        )
    return queries


def read_queries(queries: OpenTable, graph: Graph) -> Table:
    """Read the rows of `queries`, with their ids converted to the id types of `graph`."""
    domains = dict.fromkeys(["positives", "negatives", "node"], graph.target_ids.to_domain())
    return queries.read_rows({"source": graph.ids.to_domain(), **domains}, allow_empty=True)


def build_all_user_queries(graph: Graph) -> Table:
    """Return a query without feedback for each possible source, whose id is the `query_id`."""
    ids = graph.ids

    def build_query_batch(node_range: range) -> pa.RecordBatch:
        """Return a `query_id, source` row for each node in `node_range`."""
        source_ids = graph.ids.take(np.arange(node_range.start, node_range.stop, dtype=np.int32))
        return pa.record_batch({"query_id": source_ids, "source": source_ids})

    schema = pa.schema({"query_id": ids.type, "source": ids.type})
    return Table(schema, parallelize_range(len(ids), _USERS_PER_TASK).map(build_query_batch))


def build_query_rows(queries: Table, graph: Graph) -> QueryRows:
    """Convert `queries` to cached `query_id, source, node, role` rows, with node indices.

    Raises `UserError` if no source or like is in `graph` and the source ids are of another type.
    """
    fields = [queries.schema.field("query_id"), queries.schema.field("source")]
    schema = pa.schema([*fields, ("node", pa.int32()), ("role", pa.int8()), ("is_row", pa.bool_())])

    def convert_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield each batch of input queries as rows of `schema`."""
        for batch in regroup_batches(batches, _ROWS_PER_BATCH):
            yield pa.concat_batches(list(_iter_label_rows(batch, graph, schema)))

    def compute_batch_statistics(batch: pa.RecordBatch) -> list[int]:
        """Return the query count, then 0 or 1 for any label, known like, known source, other id."""
        roles = batch["role"].to_numpy()
        is_like = (roles == _LIKED) & (batch["node"].to_numpy() >= 0)
        is_known_source = graph.ids.lookup_indices(batch["source"]) >= 0
        is_source = pc.equal(as_id_type(batch["query_id"], batch["source"].type), batch["source"])
        is_other_id = ~np.asarray(is_source.fill_null(False))
        return [
            len(batch["query_id"].unique()),
            *(int(x.any()) for x in (roles, is_like, is_known_source, is_other_id)),
        ]

    rows = queries.batches.map_partitions(convert_batches).cache()
    query_count, has_labels, has_likes, has_known_source, has_other_ids = np.sum(
        [[0] * 5, *rows.map(compute_batch_statistics).collect()], 0
    ).tolist()
    if query_count and not (has_known_source or has_likes):
        check_id_types(
            IdDomain.from_table("queries", Table(schema, rows), "source"),
            "source",
            graph.ids.to_domain(),
        )
    return QueryRows(
        Table(schema, rows), query_count, has_labels > 0, has_likes > 0, not has_other_ids
    )


def join_filters(
    queries: QueryRows, filters: Mapping[str, RuleSet], sent_lists: Mapping[str, KeyedRules]
) -> tuple[Blocks[pa.RecordBatch], SkippedRows]:
    """Return the rows of `queries`, plus one for each (query, node) pair of the keyed `filters`.

    Other batches have the `query_id` and `LIST_FIELDS` of the `sent_lists` that match a query.
    """
    rows = queries.table.batches
    skipped = SkippedRows()
    for key in KEY_COLUMNS:
        keyed_rules = {
            name: rules.keyed[key] for name, rules in filters.items() if key in rules.keyed
        }
        if key in sent_lists:
            keyed_rules["sent"] = sent_lists[key]
        if keyed_rules:
            join_results = _join_keyed_rules(queries.table, key, keyed_rules)
            rows = rows.concat(join_results.flat_map(lambda part: part[0]))
            skipped = sum(join_results.map(lambda part: part[1]).collect(), skipped)
    return rows, skipped


def _join_keyed_rules(
    queries: Table, key: str, rules: Mapping[str, KeyedRules]
) -> Blocks[tuple[list[pa.RecordBatch], SkippedRows]]:
    """Return, for each task, the query rows that `rules` add and the counts of unmatched rules."""
    schema = queries.schema

    def select_ids(batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the key columns of the rows of `batch` whose `key` is not null."""
        return batch.select(KEY_COLUMNS).filter(batch[key].is_valid())

    def build_rows(
        query_ids: pa.Table, task_rules: dict[str, pa.Table]
    ) -> tuple[list[pa.RecordBatch], SkippedRows]:
        """Return a query row for each match in `task_rules`, and the unmatched rule counts."""
        query_ids = query_ids.group_by(query_ids.column_names, use_threads=False).aggregate([])
        batches = []
        skipped = SkippedRows()
        for name, rule_rows in task_rules.items():
            if name == "sent":
                lists, unmatched_count = _match_sent_lists(query_ids, rule_rows)
                batches += lists.to_batches()
            else:
                query_indices, nodes, unmatched_count = match_rules(query_ids, rule_rows)
                matched_ids = query_ids.take(query_indices)
                role = _CANDIDATE if name == "candidates" else _EXCLUDED
                batches.append(_build_role_rows(schema, matched_ids, nodes, role, False))
            skipped[name, "rows that apply to no query"] = unmatched_count
        return batches, skipped

    id_table = Table(pa.schema(map(schema.field, KEY_COLUMNS)), queries.batches.map(select_ids))
    return join_rules(id_table, key, rules, queries.batches.partition_count, build_rows)


def _match_sent_lists(query_ids: pa.Table, lists: pa.Table) -> tuple[pa.Table, int]:
    """Return `lists` keyed by `query_id`, and the number of nodes in those that match no query."""
    list_indices = pa.table({"key": lists["key"], "item": np.arange(len(lists))})
    matches = match_rules(query_ids, list_indices)
    lengths = pc.list_value_length(lists["items"]).to_numpy()
    unmatched_count = int(np.delete(lengths, matches.items).sum())
    matched_ids = query_ids["query_id"].take(matches.query_indices)
    return lists.take(matches.items).set_column(0, "query_id", matched_ids), unmatched_count


def shuffle_by_query(rows: Blocks[pa.RecordBatch], task_count: int) -> Blocks[pa.RecordBatch]:
    """Return `rows` hash-partitioned by `query_id`. The caller must release the result."""
    return rows.flat_map(lambda batch: partition_by_hash(batch, "query_id", task_count)).shuffle(
        task_count
    )


def iter_query_batches(
    row_batches: Iterator[pa.RecordBatch],
    graph: Graph,
    batch_size: int,
    has_candidates: bool,
    has_history: bool,
) -> Iterator[QueryInputBatch]:
    """Yield one task's `row_batches` as batches of up to `batch_size` complete queries."""
    batches: list[pa.RecordBatch] = []
    list_batches: list[pa.RecordBatch] = []
    for batch in filter(len, row_batches):
        (batches if "role" in batch.schema.names else list_batches).append(batch)
    if not batches:
        return
    sort_keys = [(name, "ascending") for name in ("query_id", "node", "role")]
    rows = pa.Table.from_batches(batches).sort_by(sort_keys).combine_chunks()
    queries = pc.run_end_encode(rows["query_id"].combine_chunks())
    starts = np.append(0, queries.run_ends)
    list_schema = pa.schema([rows.field("query_id"), *LIST_FIELDS])
    lists = pa.Table.from_batches(list_batches, list_schema).combine_chunks()
    list_queries = pc.index_in(lists["query_id"], queries.values).to_numpy().astype(np.int64)
    for first_query in range(0, len(starts) - 1, batch_size):
        offsets = starts[first_query : first_query + batch_size + 1]
        batch_rows = rows.slice(offsets[0], offsets[-1] - offsets[0])
        input_batch = _build_input_batch(batch_rows, offsets - offsets[0], graph, has_candidates)
        if has_history:
            is_in_batch = list_queries // batch_size == first_query // batch_size
            history = SentHistory.from_lists(
                lists.filter(is_in_batch), list_queries[is_in_batch] - first_query, len(offsets) - 1
            )
            input_batch = input_batch._replace(history=history)
        yield input_batch


def _build_input_batch(
    rows: pa.Table, offsets: Int64Array, graph: Graph, has_candidates: bool
) -> QueryInputBatch:
    """Return the queries in `rows`, sorted by query, node and role and delimited by `offsets`."""
    starts = offsets[:-1]
    query_count = len(offsets) - 1
    query_indices = compute_entry_rows(offsets)
    nodes, roles, is_row = (rows[name].to_numpy() for name in ("node", "role", "is_row"))

    def count_per_query(mask: NDArray[np.bool_]) -> Int64Array:
        """Return the number of rows of each query for which `mask` is true."""
        return np.bincount(query_indices[mask], minlength=query_count)

    def group_nodes_by_query(role: int) -> RaggedArray:
        """Return the nodes that have `role`, with a row for each query."""
        return RaggedArray(compute_offsets(count_per_query(roles == role)), nodes[roles == role])

    source_codes = np.asarray(rows["source"].combine_chunks().dictionary_encode("encode").indices)
    error_statuses = np.full(query_count, None, object)
    error_statuses[count_per_query(roles == _UNREADABLE) > 0] = "unreadable_label"
    error_statuses[count_per_query(source_codes != source_codes[starts][query_indices]) > 0] = (
        "conflicting_sources"
    )
    source_ids = rows["source"].take(starts).combine_chunks()
    sources = graph.ids.lookup_indices(source_ids)

    is_label = (roles == _LIKED) | (roles == _DISLIKED)
    is_first = np.append(True, (np.diff(query_indices) != 0) | (np.diff(nodes) != 0))
    pair_indices = is_first.cumsum()
    is_liked, is_disliked = (
        np.isin(pair_indices, pair_indices[roles == role]) for role in (_LIKED, _DISLIKED)
    )
    is_repeat = ~is_first & (roles == np.roll(roles, 1))
    is_unused = (
        (nodes < 0) | (nodes == sources[query_indices]) | (is_liked & is_disliked) | is_repeat
    )
    candidates = group_nodes_by_query(_CANDIDATE) if has_candidates else None
    return QueryInputBatch(
        rows["query_id"].take(starts).combine_chunks(),
        source_ids,
        QueryBatch(
            sources,
            error_statuses.tolist(),
            group_nodes_by_query(_LIKED),
            group_nodes_by_query(_DISLIKED),
            group_nodes_by_query(_EXCLUDED),
            candidates,
        ),
        count_per_query(is_row),
        count_per_query(is_row & is_label & is_unused),
    )


def _iter_label_rows(
    batch: pa.RecordBatch, graph: Graph, schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    """Yield a row of `schema` for each row of `batch`, and one for each entry of a label list."""
    find_nodes = graph.target_ids.lookup_indices
    if "node" in batch.schema.names:
        roles = _parse_label_roles(batch["node"], batch["label"])
        yield _build_role_rows(schema, batch, find_nodes(batch["node"]), roles, True)
    else:
        yield _build_role_rows(schema, batch, -1, _NO_LABEL, True)
    for name, role in (("positives", _LIKED), ("negatives", _DISLIKED)):
        if name in batch.schema.names:
            query_indices = np.repeat(
                np.arange(len(batch)), batch[name].value_lengths().fill_null(0)
            )
            queries = batch.select(["query_id", "source"]).take(query_indices)
            yield _build_role_rows(schema, queries, find_nodes(batch[name].flatten()), role, False)


def _build_role_rows(schema: pa.Schema, queries: Any, *node_role_is_row: Any) -> pa.RecordBatch:
    """Return rows of `schema`: the ids in `queries`, then `node_role_is_row`, broadcast."""
    key_columns = [pa.table(queries)[name].combine_chunks() for name in ("query_id", "source")]
    value_columns = [np.broadcast_to(values, len(queries)).copy() for values in node_role_is_row]
    return pa.record_batch([*key_columns, *value_columns], schema=schema)


def _parse_label_roles(nodes: pa.Array, labels: pa.Array) -> NDArray[Any]:
    """Return each row's role from its text in `labels`: none, liked, disliked or unreadable."""
    normalized_labels = pc.utf8_lower(pc.utf8_trim_whitespace(labels.fill_null("")))
    conditions = [
        pc.and_(nodes.is_null(), pc.equal(normalized_labels, "")),
        pc.match_substring_regex(normalized_labels, _LIKED_LABEL),
        pc.match_substring_regex(normalized_labels, _DISLIKED_LABEL),
    ]
    return np.select(list(map(np.asarray, conditions)), [_NO_LABEL, _LIKED, _DISLIKED], _UNREADABLE)
