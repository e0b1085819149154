"""Refuse a rule whose ids miss their targets only because they are spelt differently.

An id that is simply unknown is normal, since accounts are deleted. Two cases are errors:

- An unknown id that equals a known one after `_normalize_ids`: `ANN` for `ann`, `u476` for 476.
- Ids that are all integers where no known id is one, or the reverse.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.errors import UserError
from kithgraph.graphs.grouping import cogroup_tables, get_rows_per_task
from kithgraph.graphs.hashing import hash_ids
from kithgraph.graphs.ids import IdIndex, ShardedIds
from kithgraph.runtime import sizing
from kithgraph.runtime.table import Table
from kithgraph.tables.id_domains import IdDomain
from kithgraph.tables.ids import as_id_type, parse_canonical_integers
from kithgraph.tables.rows import quote_value
from kithgraph.tables.settings import ReadOptions
from kithgraph.tables.type_inference import NULL_ID_MARKERS, NULL_WORDS

_KEYED_IDS = pa.schema({"key": pa.string(), "id": pa.string()})


def check_rule_ids(
    settings: ReadOptions,
    input_name: str,
    table: Table,
    column_name: str,
    domain: IdDomain,
    *,
    checks_type: bool = True,
) -> None:
    """Raise UserError if a column of `table` misspells ids of `domain`. It may be absent.

    With `checks_type`, its ids must also not all be of a type that no id of `domain` has. Only
    `--skip-malformed INPUT` disables the check; the option for all inputs does not.
    """
    if column_name not in table.schema.names:
        return
    is_integer = pa.types.is_integer(domain.type)
    if is_integer and table.schema.field(column_name).type == domain.type:
        return
    if settings.get_input_options(input_name).get("skip_malformed"):
        return
    rule = IdDomain.from_table(input_name, table, column_name)
    remedy = (
        f"Give both the same ids, or pass --skip-malformed {input_name} to count such ids as "
        "unknown."
    )
    if mismatches := _find_mismatches(rule, domain):
        rule_id, known_id = map(quote_value, min(mismatches))
        raise UserError(
            f"The `{column_name}` {rule_id} of --{input_name} is not an id of {domain.label}, but "
            f"{known_id} is.\n{remedy}"
        )
    if checks_type:
        check_id_types(rule, column_name, domain, remedy)


def check_id_types(
    rule: IdDomain, column_name: str, domain: IdDomain, remedy: str = "Give both the same ids."
) -> None:
    """Raise UserError if `rule` has only integers and `domain` has none, or the reverse.

    The label of `rule` is the name of its input.
    """
    rule_examples = _find_type_examples(rule)
    if len(rule_examples) != 1:
        return
    known_examples = _find_type_examples(domain)
    if known_examples and known_examples.keys().isdisjoint(rule_examples):
        [(rule_type, rule_id)] = rule_examples.items()
        [(known_type, known_id)] = known_examples.items()
        raise UserError(
            f"No `{column_name}` of --{rule.label} ({rule_type}, such as {quote_value(rule_id)}) "
            f"is an id of {domain.label} ({known_type}, such as {quote_value(known_id)}).\n"
            f"{remedy}"
        )


class MismatchIndex:
    """The check of `check_rule_ids` for single queries, in the calling process.

    For string ids it holds 8 bytes for each id, from the first query that has an unknown one.
    """

    def __init__(self, known_ids: ShardedIds | IdIndex, owner_name: str = "graph") -> None:
        self._known_ids = known_ids
        self._owner_name = owner_name
        self._key_hashes: np.ndarray | None = None

    def check_unknown_ids(self, unknown_ids: pa.Array, parameter: str) -> None:
        """Raise UserError if one of the strings `unknown_ids` misspells a known id."""
        is_null_word = pc.is_in(unknown_ids, pa.array([*NULL_ID_MARKERS, *NULL_WORDS]))
        unknown_ids = unknown_ids.filter(pc.invert(is_null_word)).drop_null()
        is_integer = pa.types.is_integer(self._known_ids.type)
        keys = _normalize_ids(unknown_ids, is_integer)
        if is_integer:
            is_misspelt = self._known_ids.lookup_indices(keys) >= 0
        else:
            known_hashes, key_hashes = self._get_key_hashes(), hash_ids(keys)
            indices = np.searchsorted(known_hashes, key_hashes) % len(known_hashes)
            is_misspelt = known_hashes[indices] == key_hashes
        if is_misspelt.any():
            misspelt_id = quote_value(unknown_ids[int(is_misspelt.argmax())].as_py())
            difference = "its digits alone" if is_integer else "another letter case or spacing"
            raise UserError(
                f"`{parameter}` holds {misspelt_id}, which is not an id of the {self._owner_name}, "
                f"but would be with {difference}. Pass the {self._owner_name}'s own ids."
            )

    def _get_key_hashes(self) -> np.ndarray:
        if self._key_hashes is None:
            known_ids = self._known_ids
            id_arrays = (
                [known_ids.take(np.arange(len(known_ids)))]
                if isinstance(known_ids, IdIndex)
                else map(known_ids.read_shard, range(len(known_ids.shards)))
            )
            parts = [hash_ids(_normalize_ids(id_array, False)) for id_array in id_arrays]
            self._key_hashes = np.sort(np.concatenate(parts))
        return self._key_hashes


def _find_mismatches(rule: IdDomain, domain: IdDomain) -> list[tuple[str, str]]:
    """Return an unknown id of `rule` and the id of `domain` that it misspells, for each task."""
    is_integer = pa.types.is_integer(domain.type)

    def add_keys(id_array: pa.Array) -> pa.RecordBatch:
        texts = id_array.unique().cast(pa.string())
        return pa.record_batch([_normalize_ids(texts, is_integer), texts], schema=_KEYED_IDS)

    id_blocks = rule.read_ids(), domain.read_ids()
    id_count = sum(sum(blocks.map(len).collect()) for blocks in id_blocks)
    rule_ids, known_ids = (Table(_KEYED_IDS, blocks.map(add_keys)) for blocks in id_blocks)
    partition_count = sizing.get_task_count(id_count, get_rows_per_task() // 4 + 1)
    partitions = cogroup_tables([rule_ids, known_ids], "key", partition_count)
    mismatches = partitions.flat_map(lambda sides: _find_first_mismatch(*sides)).collect()
    partitions.release()
    return mismatches


def _find_first_mismatch(rule_ids: pa.Table, known_ids: pa.Table) -> list[tuple[str, str]]:
    is_known = pc.is_in(rule_ids["id"], known_ids["id"].combine_chunks())
    unknown_ids = rule_ids.filter(pc.invert(is_known))
    indices = pc.index_in(unknown_ids["key"], known_ids["key"].combine_chunks())
    pairs = pa.table({"rule": unknown_ids["id"], "known": known_ids["id"].take(indices)})
    return [(pair["rule"], pair["known"]) for pair in pairs.drop_null()[:1].to_pylist()]


def _normalize_ids(texts: pa.Array, is_integer: bool) -> pa.Array:
    """Return one key for `u476` and 476 if `is_integer`, or else for `ANN` and `ann`."""
    if not is_integer:
        return pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    digits = pc.replace_substring_regex(texts, r"^\D*0*(\d+)\D*$", r"\1")
    return pc.if_else(parse_canonical_integers(texts).is_valid(), texts, digits)


def _find_type_examples(domain: IdDomain) -> dict[str, str]:
    """Return one id of `domain` for each of "integers" and "strings" that occurs in it."""

    def find_examples(id_array: pa.Array) -> list[tuple[str, str]]:
        is_integer = as_id_type(id_array, pa.int64()).is_valid()
        subsets = {
            "integers": id_array.filter(is_integer),
            "strings": id_array.filter(pc.invert(is_integer)),
        }
        return [(name, subset[0].as_py()) for name, subset in subsets.items() if len(subset)]

    examples = domain.read_ids().flat_map(find_examples)
    return dict(examples.map_partitions(lambda pairs: dict(pairs).items()).collect())
