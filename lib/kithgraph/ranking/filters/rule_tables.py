"""Read tables of rules, and split their rows into global and keyed rules.

The rows stay in tasks, and the driver receives their counts.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.arrays.types import Int32Array, Int64Array
from kithgraph.errors import UserError
from kithgraph.graphs.node_sets import NodeSet
from kithgraph.runtime.blocks import Blocks
from kithgraph.runtime.table import Table
from kithgraph.runtime.tasks import parallelize
from kithgraph.storage.input_versions import is_empty_accumulating_input
from kithgraph.tables.columns import Column
from kithgraph.tables.id_domains import IdDomain, unify_id_types
from kithgraph.tables.reader import read_table
from kithgraph.tables.settings import ReadOptions

_UNKNOWN_SCOPE, _GLOBAL_SCOPE, _FIRST_KEY_SCOPE = range(3)
"""A keyed row's scope is `_FIRST_KEY_SCOPE` plus the index of its key column."""


class KeyedRules(NamedTuple):
    """The rules that select their queries by one key column."""

    table: Table
    """The columns `key` and `item`, which is an index, and any extra columns."""
    row_count: int


class RuleSet(NamedTuple):
    """The rows of one rule table, with item indices instead of ids."""

    global_items: Blocks[Int32Array]
    """The items of the rows that have no key, with repeats."""
    global_count: int
    keyed: dict[str, KeyedRules]
    """By key column. A column that no row uses has no entry."""
    unknown_count: int
    """The number of rows that were dropped because their item is unknown."""

    @property
    def has_only_unknown_items(self) -> bool:
        """Whether the table has rows, and all of them were dropped."""
        return self.unknown_count > 0 and not (self.global_count or self.keyed)

    def build_global_set(self, item_count: int) -> NodeSet:
        """Store the global items as a bitmap of `item_count` bits, which tasks build."""
        empty_block = parallelize([np.empty(0, np.int32)])
        return NodeSet.from_blocks(self.global_items.concat(empty_block), item_count)

    def collect_global_items(self) -> Int32Array:
        """Return the distinct global items on the driver. Each task sends an item at most once."""
        task_items = self.global_items.map_partitions(lambda blocks: [_merge_items(blocks)])
        return _merge_items(task_items.collect())

    def release(self) -> None:
        """Free the cached rows, which the global and the keyed rules share."""
        self.global_items.release()


def read_rule_table(
    settings: ReadOptions,
    input_name: str,
    columns: Sequence[Column],
    id_domains: Mapping[str, IdDomain],
    *,
    allow_empty: bool = True,
    check_table: Callable[[str, Table], None] | None = None,
) -> Table | None:
    """Read all tables of the input `input_name` as one, with ids spelt as those of `id_domains`.

    `check_table` receives each table with its name. Return None if the input is not set, or is a
    directory or table of earlier outputs that holds none yet.
    """
    tables = []
    for name, source in settings.get_sources(input_name).items():
        if name in settings.accumulating_inputs and is_empty_accumulating_input(source):
            continue
        input_spec = settings.get_input(name)
        try:
            table = read_table(input_spec, columns, id_domains, allow_empty=allow_empty)
        except UserError as error:
            if isinstance(source, str) and type(getattr(settings, input_name)) in (list, tuple):
                raise UserError(
                    f"{error}\n{source!r} in the list `{input_name}` was read as a path. "
                    "If the list holds ids, pass them as a set."
                ) from None
            raise
        if check_table:
            table = table.ensure_repeatable()
            check_table(name, table)
        tables.append(table)
    return functools.reduce(_concatenate_tables, tables) if tables else None


def _concatenate_tables(*tables: Table) -> Table:
    """Return the rows of `tables`, whose columns are ids. A column that a table lacks is null."""
    for name in {name for table in tables for name in table.schema.names}:
        tables = tuple(unify_id_types(tables, [name]))
    schema = pa.unify_schemas([table.schema for table in tables])

    def add_missing_columns(batch: pa.RecordBatch) -> pa.RecordBatch:
        nulls = {field.name: pa.nulls(len(batch), field.type) for field in schema}
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        return pa.record_batch(nulls | columns, schema=schema)

    batches = [table.batches.map(add_missing_columns) for table in tables]
    return Table(schema, functools.reduce(lambda first, second: first.concat(second), batches))


def split_rules(
    table: Table,
    item_column: str,
    find_items: Callable[[pa.Array], Int32Array],
    key_columns: Sequence[str] = (),
    extra_columns: Sequence[str] = (),
) -> RuleSet:
    """Split the rows of `table` by their first non-null key. A row that has none is global.

    `find_items` maps the ids of `item_column` to indices, which are negative for unknown ids. Keyed
    rules keep their `extra_columns`. Key and extra columns that `table` lacks are ignored.
    """
    key_columns = [name for name in key_columns if name in table.schema.names]
    extra_columns = [name for name in extra_columns if name in table.schema.names]
    key_scopes = {name: _FIRST_KEY_SCOPE + index for index, name in enumerate(key_columns)}
    scope_count = _FIRST_KEY_SCOPE + len(key_columns)

    def assign_scopes(batch: pa.RecordBatch) -> pa.RecordBatch:
        items = find_items(batch[item_column])
        has_key = [np.asarray(batch[name].is_valid()) for name in key_columns]
        scopes = np.select(
            [items < 0, *has_key], [_UNKNOWN_SCOPE, *key_scopes.values()], _GLOBAL_SCOPE
        )
        columns = {name: batch[name] for name in (*key_columns, *extra_columns)}
        return pa.record_batch(columns | {"item": items, "scope": scopes.astype(np.int8)})

    def count_scopes(batch: pa.RecordBatch) -> Int64Array:
        return np.bincount(batch["scope"].to_numpy(), minlength=scope_count)

    rows = table.batches.map(assign_scopes).cache()
    row_counts = sum(rows.map(count_scopes).collect(), np.zeros(scope_count, np.int64)).tolist()

    def select_scope(scope: int) -> Blocks[pa.RecordBatch]:
        return rows.map(lambda batch: batch.filter(pc.equal(batch["scope"], scope)))

    def select_keyed_rules(key_column: str, scope: int) -> KeyedRules:
        key_field = table.schema.field(key_column).with_name("key")
        extra_fields = map(table.schema.field, extra_columns)
        schema = pa.schema([key_field, ("item", pa.int32()), *extra_fields])
        names = [key_column, "item", *extra_columns]
        batches = select_scope(scope).map(lambda b: b.select(names).rename_columns(schema.names))
        return KeyedRules(Table(schema, batches), row_counts[scope])

    return RuleSet(
        global_items=select_scope(_GLOBAL_SCOPE).map(lambda batch: batch["item"].to_numpy()),
        global_count=row_counts[_GLOBAL_SCOPE],
        keyed={
            name: select_keyed_rules(name, scope)
            for name, scope in key_scopes.items()
            if row_counts[scope]
        },
        unknown_count=row_counts[_UNKNOWN_SCOPE],
    )


def _merge_items(blocks: Iterable[Int32Array]) -> Int32Array:
    """Return the distinct items of `blocks`, in ascending order."""
    return np.unique(np.concatenate([np.empty(0, np.int32), *blocks]))
