"""`--sent`: read earlier rankings as lists of nodes, keyed by `source` or else by `query_id`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.errors import UserError
from kithgraph.graphs.graph import Graph
from kithgraph.proximity.settings import QuintSettings
from kithgraph.ranking.filters.id_mismatches import check_rule_ids
from kithgraph.ranking.filters.rule_tables import KeyedRules, read_rule_table
from kithgraph.ranking.filters.sent_history import LIST_FIELDS, Cooldown, group_into_lists
from kithgraph.runtime.blocks import Blocks
from kithgraph.runtime.table import Table
from kithgraph.storage.accounting import SkippedRows, record_skipped_rows
from kithgraph.storage.file_listing import describe_source
from kithgraph.tables.columns import CREATED_AT, Column
from kithgraph.tables.id_domains import IdDomain

_KEY_COLUMNS = ("source", "query_id")
_COLUMNS = [
    Column("node", "id"),
    *(Column(name, "id", required=False) for name in _KEY_COLUMNS),
    CREATED_AT,
]
_LATER = "rows that are not before --as-of"
_UNKNOWN = "rows whose node is not in the graph"


class _SentBlock(NamedTuple):
    """One batch of `--sent`."""

    lists: pa.RecordBatch
    unknown_node_ids: pa.Array
    """Distinct within the batch."""
    skipped: SkippedRows


def read_sent_lists(
    settings: QuintSettings, graph: Graph, key_domains: Mapping[str, IdDomain]
) -> dict[str, KeyedRules]:
    """Return the rows of `--sent` as tables of `key` and `LIST_FIELDS`, by key column."""
    node_domain = graph.target_ids.to_domain()
    table = read_rule_table(settings, "sent", _COLUMNS, {"node": node_domain, **key_domains})
    if table is None or settings.as_of is None:
        return {}
    key_columns = [name for name in _KEY_COLUMNS if name in table.schema.names]
    cooldown, label = Cooldown(settings.as_of, settings.cooldown), describe_source(settings.sent)
    blocks = table.batches.map(
        lambda batch: _convert_batch(batch, graph, key_columns, cooldown, label)
    ).cache()
    table.batches.release()
    record_skipped_rows(sum(blocks.map(lambda block: block.skipped).collect(), SkippedRows()))

    rules = {}
    for key_column in key_columns:
        lists = _select_keyed_lists(blocks, table.schema.field(key_column), key_columns)
        row_counts = lists.batches.map(lambda batch: len(batch["items"].flatten())).collect()
        if row_count := sum(row_counts):
            check_rule_ids(settings, "sent", lists, key_column, key_domains[key_column])
            rules[key_column] = KeyedRules(_rename_key(lists), row_count)
    unknown_nodes = Table(
        pa.schema([table.schema.field("node")]),
        blocks.map(lambda block: pa.record_batch({"node": block.unknown_node_ids})),
    )
    if unknown_nodes.count():
        check_rule_ids(settings, "sent", unknown_nodes, "node", node_domain, checks_type=not rules)
    return rules


def _convert_batch(
    batch: pa.RecordBatch, graph: Graph, key_columns: list[str], cooldown: Cooldown, label: str
) -> _SentBlock:
    """Group the usable rows of `batch` into lists. Raise `UserError` if a time or key is absent."""
    if "created_at" not in batch.schema.names or batch["created_at"].null_count:
        raise UserError(
            f"{label} has rows without a created_at, so their cooldown is unknown. `quint` writes "
            "it only with --as-of.\nMove such outputs out of --sent, and pass them to --exclude; "
            "or name the time column with --columns sent.created_at=NAME."
        )
    if not key_columns:
        raise UserError(
            f"{label} has no column 'query_id' and no column 'source'.\n"
            "Name yours with --columns, as in --columns sent.source=user_id."
        )
    rows = cooldown.select_earlier_rows(batch)
    nodes = graph.target_ids.lookup_indices(rows["node"])
    is_known = nodes >= 0
    unknown_node_ids = rows["node"].filter(~is_known)
    skipped = {("sent", _LATER): len(batch) - len(rows), ("sent", _UNKNOWN): len(unknown_node_ids)}
    if len(unknown_node_ids):
        rows, nodes = rows.filter(is_known), nodes[is_known]
    lists = group_into_lists(rows, nodes, key_columns, cooldown)
    has_no_key = np.all([np.asarray(lists[name].is_null()) for name in key_columns], axis=0)
    skipped["sent", "rows with no source or query_id"] = len(
        lists["items"].filter(has_no_key).flatten()
    )
    return _SentBlock(lists, unknown_node_ids.unique(), SkippedRows(skipped))


def _select_keyed_lists(
    blocks: Blocks[_SentBlock], key_field: pa.Field, key_columns: list[str]
) -> Table:
    """Return the lists in `blocks` whose first non-null of `key_columns` is `key_field`."""
    schema = pa.schema([key_field, *LIST_FIELDS])
    earlier_columns = key_columns[: key_columns.index(key_field.name)]

    def select_lists(block: _SentBlock) -> pa.RecordBatch:
        has_key = block.lists[key_field.name].is_valid()
        for name in earlier_columns:
            has_key = pc.and_(has_key, block.lists[name].is_null())
        return block.lists.select(schema.names).filter(has_key)

    return Table(schema, blocks.map(select_lists))


def _rename_key(lists: Table) -> Table:
    """Return `lists` with its first column named `key`."""
    schema = lists.schema.set(0, lists.schema.field(0).with_name("key"))
    return Table(schema, lists.batches.map(lambda batch: batch.rename_columns(schema.names)))
