"""Read the suggestions and the follows as tables of `source`, `node` and optional columns."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.errors import UserError
from kithgraph.evaluation.outcomes import RANK
from kithgraph.result import Result
from kithgraph.runtime.table import Table
from kithgraph.settings import Source
from kithgraph.storage.accounting import record_skipped_count
from kithgraph.storage.file_listing import as_path, describe_source, get_pinned_listing
from kithgraph.storage.manifest import read_manifest
from kithgraph.storage.resolver import resolve_location
from kithgraph.storage.stored import find_output
from kithgraph.tables.columns import CREATED_AT, Column
from kithgraph.tables.edges import read_edges
from kithgraph.tables.id_domains import IdDomain, unify_id_types
from kithgraph.tables.reader import read_table
from kithgraph.tables.settings import InputSpec

_SUGGESTION_COLUMNS = [
    Column("node", "id", blanks="refused"),
    Column("source", "id", required=False),
    Column("query_id", "id", required=False),
    RANK,
    CREATED_AT,
]


def read_suggestions(input_spec: InputSpec) -> Table:
    """Read the suggestions. A row's user is its `source`, or if it has none, its `query_id`."""
    _check_rankings_name_their_users(input_spec)
    table = read_table(input_spec, _SUGGESTION_COLUMNS).ensure_repeatable()
    user_columns = [name for name in ("source", "query_id") if name in table.schema.names]
    missing_user_error = UserError(
        f"{describe_source(input_spec.source)} has no `source` or `query_id`, for the user who "
        "received each suggestion.\nName the column with --columns suggestions.source=NAME."
    )
    if not user_columns:
        raise missing_user_error
    [table] = unify_id_types([table], [*user_columns, "node"])
    other_columns = [name for name in table.schema.names if name not in user_columns]
    schema = table.select(other_columns).schema.insert(
        0, table.schema.field("node").with_name("source")
    )

    def assign_users(batch: pa.RecordBatch) -> pa.RecordBatch:
        users = pc.coalesce(*(batch[name] for name in user_columns))
        return batch.select(other_columns).add_column(0, "source", users).filter(users.is_valid())

    suggestions = Table(schema, table.batches.map(assign_users))
    if not (row_count := suggestions.count()):
        raise missing_user_error
    record_skipped_count(input_spec.name, "suggestions with no user", table.count() - row_count)
    return suggestions


def _check_rankings_name_their_users(input_spec: InputSpec) -> None:
    """Raise UserError for an output of `quint` with no `source`, if its query_ids are not users."""
    options = input_spec.options
    if "source" in options.shared_column_mapping | options.input_column_mapping:
        return
    for facts, column_names in _iter_quint_outputs(input_spec.source):
        if facts.get("query_ids_are_sources") is False and "source" not in column_names:
            raise UserError(
                "--suggestions has rankings of --queries whose `query_id` is not the `source`, so "
                "their users are unknown.\nRun quint with --as-of, which writes `source`, or pass "
                "--columns suggestions.source=query_id if `query_id` is the user."
            )


def _iter_quint_outputs(source: Source) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Yield the facts and the `rankings` columns of each output of `quint` that `source` reads."""
    if isinstance(source, Result) and source.command == "quint":
        yield source.facts, source.tables["rankings"].schema.names
    elif (path := as_path(source)) is not None:
        location = resolve_location(path)
        files = get_pinned_listing(location).visible_files
        for directory in {file.path.rpartition("/rankings/")[0] for file in files} - {""}:
            manifest = read_manifest(location.with_path(directory))
            if manifest and manifest.command == "quint":
                yield manifest.facts, manifest.tables["rankings"].columns


def read_follows(input_spec: InputSpec, id_domain: IdDomain) -> tuple[Table, bool]:
    """Return the edges of positive weight, both ways if undirected, and whether it is bipartite."""
    source = input_spec.source
    output = source if isinstance(source, Result) else find_output(source)
    if output and output.command == "graph":
        raise UserError("--follows is a prepared graph. Pass the edge list that `graph` read.")
    edges = read_edges(
        input_spec, id_domain, allow_empty=True, uses_times=True, keeps_outlying_times=True
    )
    table = edges.table
    if "weight" in table.schema.names:
        table = table.filter(lambda batch: pc.greater(batch["weight"], 0))
        dropped_count = edges.table.count() - table.count()
        record_skipped_count(input_spec.name, "edges of weight 0 or less", dropped_count)
    time_names = [name for name in table.schema.names if name == "created_at"]
    follows = _rename_pair_columns(table.select(["src", "dst", *time_names]))
    if edges.symmetric and not edges.bipartite:
        reverse = _rename_pair_columns(table.select(["dst", "src", *time_names]))
        follows = Table(follows.schema, follows.batches.concat(reverse.batches))
    return follows, edges.bipartite


def _rename_pair_columns(table: Table) -> Table:
    """Return `table` with its first two columns named `source` and `node`."""
    names = ["source", "node", *table.schema.names[2:]]
    schema = pa.schema(zip(names, table.schema.types, strict=True))
    return Table(schema, table.batches.map(lambda batch: batch.rename_columns(names)))
