"""Convert columns from their source types to the canonical type of each column kind."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.errors import UserError
from kithgraph.tables import dates, ids
from kithgraph.tables.columns import Column
from kithgraph.tables.numbers import NUMPY_SCALAR, parse_numbers
from kithgraph.tables.rows import MALFORMED, NO_ID, RowBlock, make_malformed_row_error, quote_value
from kithgraph.tables.settings import InputReadOptions
from kithgraph.tables.type_inference import NULL_WORDS, ColumnFormat

_SEPARATORS = {
    r"""^['"].*['"]$""": r"""['"](\s*[,;|]\s*|\s+)['"]""",
    r"^<.*>$": r">\s*<",
    r"[|\x02]": r"\s*[|\x02]\s*",
    "": r"\s*[,;]\s*",
}
"""The item separator of a list, keyed by a pattern for the list. The first match applies."""
_QUOTED_ITEM = r'"((?:[^"\\]|\\.)*)"'
_COMMA_ITEM = rf"""(?s)\s*(?:{_QUOTED_ITEM}|([^\s"',][^",]*?))\s*,"""
"""One list item and its comma. PostgreSQL quotes only the items that need it."""
_EXPECTED = {
    "id": "a 64-bit integer with all its digits, as the other ids are",
    "ids": "a list of ids",
    "number": "a finite number",
    "time": "a date or time, such as 2024-01-31T09:30:00",
    "vector": "a list of finite numbers",
}


class ConversionTarget(NamedTuple):
    """A requested column and its inferred format, which determine the output type."""

    column: Column
    column_format: ColumnFormat

    @property
    def skips_rows(self) -> bool:
        """Whether rows will be skipped because this column holds a null word instead of an id."""
        return bool(self.column_format.null_ids) and self.column.blanks != "kept"

    @property
    def type(self) -> pa.DataType:
        id_type = pa.string() if self.column_format.text_ids else pa.int64()
        return {
            "id": id_type,
            "ids": pa.list_(id_type),
            "number": pa.float64(),
            "text": pa.string(),
            "time": dates.TIMESTAMP_TYPE,
            "words": pa.list_(pa.string()),
            "vector": pa.list_(pa.float64()),
        }[self.column.kind]


def normalize_block(
    block: RowBlock, columns: Mapping[str, Column], untyped_columns: Collection[str]
) -> RowBlock:
    """Return the `columns` of `block` with basic Arrow types, trimmed text and blanks as null.

    This step needs no information from other blocks.
    """
    names = [name for name in block.batch.schema.names if name in columns]
    arrays = {
        name: _normalize_column(block.batch[name], columns[name], name in untyped_columns)
        for name in names
    }
    return block._replace(batch=pa.record_batch(arrays))


def convert_block(
    block: RowBlock, targets: list[ConversionTarget], read_options: InputReadOptions
) -> RowBlock:
    """Convert the normalized `block` to the types of `targets`.

    A row with an invalid value is malformed: it raises UserError, or is skipped and counted under
    `read_options.skip_malformed`.
    """
    row_count = len(block.batch)
    raw_values = {}
    arrays = {}
    invalid_masks = {}
    has_no_id = np.zeros(row_count, bool)
    is_malformed = np.zeros(row_count, bool)
    for target in targets:
        column, name = target.column, target.column.name
        values = block.batch[name] if name in block.batch.schema.names else pa.nulls(row_count)
        raw_values[name] = _replace_with_null(values, target.column_format.null_ids)
        if column.blanks != "kept" and raw_values[name].null_count > values.null_count:
            has_no_id |= np.asarray(pc.and_(values.is_valid(), raw_values[name].is_null()))
        arrays[name] = _convert_column(raw_values[name], target, block.location.file)
        if column.ignore_option and read_options.skip_malformed:
            continue
        if (is_invalid := _find_invalid_values(raw_values[name], arrays[name], column)) is not None:
            invalid_masks[column] = np.asarray(is_invalid)
            is_malformed |= invalid_masks[column]
    batch = pa.record_batch(arrays)
    if not invalid_masks:
        return block._replace(batch=batch)
    is_malformed &= ~has_no_id
    if is_malformed.any() and not read_options.skip_malformed:
        row = int(is_malformed.argmax())
        column = next(column for column, is_invalid in invalid_masks.items() if is_invalid[row])
        cause = _describe_invalid_value(
            raw_values[column.name][row], arrays[column.name][row], column
        )
        if column.ignore_option:
            raise UserError(
                f"{block.location.describe_row(row)}: {cause}.\nCorrect it, or pass "
                f"{read_options.format_option('skip-malformed')} to read it as blank."
                f"{column.ignore_hint}"
            )
        raise make_malformed_row_error(block.location.describe_row(row), cause, read_options)
    skipped_counts = Counter({MALFORMED: int(is_malformed.sum()), NO_ID: int(has_no_id.sum())})
    return RowBlock(
        batch.filter(~(is_malformed | has_no_id)), block.location, block.skipped + skipped_counts
    )


def convert_values(
    values: pa.Array, column: Column, column_format: ColumnFormat
) -> pa.Array | None:
    """Return `values` in the canonical type of `column`, or None if one of them is invalid."""
    raw_values = _normalize_column(values, column, is_untyped=False)
    converted = _convert_column(raw_values, ConversionTarget(column, column_format), column.name)
    return converted if converted.null_count == raw_values.null_count else None


def _normalize_column(values: pa.Array, column: Column, is_untyped: bool) -> pa.Array:
    """Return `values` in a basic Arrow type, with text trimmed and blanks replaced by null."""
    values = _to_basic_type(values)
    rejects_nan = column.minimum is not None or (column.kind, column.blanks) == (
        "number",
        "refused",
    )
    if pa.types.is_floating(values.type) and not rejects_nan:
        return pc.if_else(pc.is_nan(values), None, values)  # NaN is the missing value in pandas.
    if not pa.types.is_string(values.type) or column.kind == "text":
        return values
    if column.kind == "id":
        if column.blanks == "wildcard":
            values = pc.if_else(pc.equal(pc.utf8_trim_whitespace(values), ""), None, values)
        if is_untyped and (values := ids.try_cast_to_integers(values)).type == pa.string():
            return ids.try_cast_to_integers(
                _replace_with_null(pc.utf8_trim_whitespace(values), [""])
            )
        return values
    text = _replace_with_null(pc.utf8_trim_whitespace(values), ["", "\\N"])
    if column.kind == "ids":
        return _split_lists(text, space_separated_pattern=r"^[-\d\s.]*$")
    if column.kind == "words" or rejects_nan:
        return text
    return _replace_with_null(text, NULL_WORDS)


def _to_basic_type(values: pa.Array) -> pa.Array:
    """Convert dictionary, extension, binary, large and view arrays to plain Arrow types."""
    data_type, types = values.type, pa.types
    if types.is_dictionary(data_type):
        return _to_basic_type(values.dictionary_decode())
    if isinstance(data_type, pa.BaseExtensionType):
        return _to_basic_type(values.storage)
    if data_type == pa.binary(16):
        return ids.format_uuids(values)
    if types.is_large_string(data_type) or types.is_string_view(data_type):
        return values.cast(pa.string())
    if (
        types.is_binary(data_type)
        or types.is_large_binary(data_type)
        or types.is_binary_view(data_type)
    ):
        with contextlib.suppress(pa.ArrowInvalid):
            return values.cast(pa.string())
    if (
        types.is_list(data_type)
        or types.is_large_list(data_type)
        or types.is_fixed_size_list(data_type)
    ):
        return _map_list_items(values, _to_basic_type)
    return values


def _replace_with_null(values: pa.Array, words: Collection[str]) -> pa.Array:
    """Return `values` with null for each value whose string form is in `words`."""
    if not words:
        return values
    text = _convert_texts(values, ColumnFormat())
    return pc.if_else(pc.is_in(text, pa.array(words)), None, values)


def _convert_column(values: pa.Array, target: ConversionTarget, file: str) -> pa.Array:
    """Convert `values` to `target.type`; null if invalid. Raise UserError on a type mismatch."""
    if values.null_count == len(values):
        return pa.nulls(len(values), target.type)
    try:
        return _CONVERTERS[target.column.kind](values, target.column_format)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid, pa.ArrowTypeError):
        raise UserError(
            f"{file}: column {target.column.name} holds {values.type}, which cannot be read as "
            f"{target.type}. Convert it, or choose another column.{target.column.ignore_hint}"
        ) from None


def _convert_ids(values: pa.Array, column_format: ColumnFormat) -> pa.Array:
    """Convert `values` to int64 or string ids, as `column_format` specifies; null if invalid."""
    if pa.types.is_string(values.type) and column_format.grouped_ids:
        grouped = ids.cast_exact_integers(parse_numbers(values, column_format.decimal_comma))
        return pc.coalesce(grouped, ids.parse_canonical_integers(values))
    if pa.types.is_string(values.type) and column_format.text_ids:
        return ids.normalize_integers(values) if column_format.normalizes_integers else values
    if pa.types.is_string(values.type):
        return ids.parse_integers(values)
    if pa.types.is_temporal(values.type) or pa.types.is_boolean(values.type):
        raise pa.ArrowTypeError
    integers = ids.cast_exact_integers(values)
    return integers.cast(pa.string()) if column_format.text_ids else integers


def _convert_numbers(values: pa.Array, column_format: ColumnFormat) -> pa.Array:
    """Convert `values` to float64; null where a value is not a finite number."""
    if pa.types.is_string(values.type):
        values = parse_numbers(values, column_format.decimal_comma)
    values = values.cast(pa.float64(), safe=False)
    is_finite = pc.is_finite(values)
    return pc.if_else(is_finite, values, None) if is_finite.false_count else values


def _convert_id_lists(values: pa.Array, column_format: ColumnFormat) -> pa.Array:
    """Convert `values` to lists of ids; null for a list with an invalid id."""
    if not pa.types.is_list(values.type):  # One id per row.
        singleton_lists = pa.ListArray.from_arrays(
            np.arange(len(values) + 1, dtype=np.int32), values
        )
        values = pc.if_else(values.is_valid(), singleton_lists, None)
    return _mask_lists_with_nulls(
        _map_list_items(values, lambda items: _convert_ids(items, column_format))
    )


def _convert_word_lists(values: pa.Array, _: ColumnFormat) -> pa.Array:
    """Convert `values` to lists of strings, splitting delimited text into items."""
    if not pa.types.is_list(values.type):
        values = _split_lists(values.cast(pa.string()))
    return _map_list_items(values, lambda words: words.cast(pa.string()))


def _convert_vectors(values: pa.Array, column_format: ColumnFormat) -> pa.Array:
    """Convert `values` to lists of float64; null for a list with an invalid number."""
    if pa.types.is_string(values.type):
        values = _split_lists(values, space_separated_pattern="")
    if not pa.types.is_list(values.type):
        raise pa.ArrowTypeError
    return _mask_lists_with_nulls(
        _map_list_items(values, lambda items: _convert_numbers(items, column_format))
    )


def _convert_times(values: pa.Array, column_format: ColumnFormat) -> pa.Array:
    return dates.parse_times(
        values, column_format.day_first, column_format.epoch_sizes, column_format.allows_periods
    )


def _convert_texts(values: pa.Array, _: ColumnFormat) -> pa.Array:
    """Convert `values` to strings, joining list items with spaces."""
    if pa.types.is_list(values.type):
        return pc.binary_join(values.cast(pa.list_(pa.string())), " ")
    return values.cast(pa.string())


_CONVERTERS: dict[str, Callable[[pa.Array, ColumnFormat], pa.Array]] = {
    "id": _convert_ids,
    "ids": _convert_id_lists,
    "number": _convert_numbers,
    "text": _convert_texts,
    "time": _convert_times,
    "words": _convert_word_lists,
    "vector": _convert_vectors,
}


def _split_lists(text: pa.Array, space_separated_pattern: str | None = None) -> pa.Array:
    """Parse `text` as lists written a,b or |a|b| or <a><b>, or as Python and NumPy print them.

    Spaces separate items only in lists that match `space_separated_pattern`, so `new york` is one
    tag.
    """
    text = pc.replace_substring_regex(text, NUMPY_SCALAR, r"\1")
    text = pc.replace_substring_regex(text, r"(?s)^[\[({]\s*(.*?)\s*[\])}]$", r"\1")
    spaced = [] if space_separated_pattern is None else [(space_separated_pattern, r"[\s,;|\x02]+")]
    marked = _mark_quoted_items(text)
    for pattern, separator in [*spaced, *_SEPARATORS.items()]:
        is_next = pc.and_(marked.is_null(), pc.match_substring_regex(text, f"(?s){pattern}"))
        newly_marked = pc.replace_substring_regex(
            pc.if_else(is_next, text, None), separator, "\x1f"
        )
        marked = pc.coalesce(marked, newly_marked)
    marked = pc.replace_substring_regex(marked, r"""(?s)^[<'"](.*)[>'"]$""", r"\1")
    marked = pc.utf8_trim(marked, "\x1f")
    lists = pc.split_pattern(marked, "\x1f")
    lists = pc.if_else(pc.equal(marked, ""), pa.scalar([], lists.type), lists)
    return _map_list_items(lists, lambda items: pc.utf8_trim(items, "'\""))


def _mark_quoted_items(text: pa.Array) -> pa.Array:
    """Put \\x1f after each item of lists such as `"a, b",c`; null for lists in other syntaxes."""
    with_quotes = pc.if_else(pc.match_substring(text, '"'), text, None)
    terminated = pc.binary_join_element_wise(with_quotes, ",", "")
    is_valid = pc.match_substring_regex(terminated, f"^(?:{_COMMA_ITEM})+$")
    valid_lists = pc.if_else(is_valid, terminated, None)
    marked = pc.replace_substring_regex(valid_lists, _COMMA_ITEM, "\\1\\2\x1f")
    return pc.replace_substring_regex(marked, r'\\(["\\])', r"\1")


def _map_list_items(lists: pa.Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply `function` to the flattened items of `lists`, and keep the list boundaries."""
    offsets = np.zeros(len(lists) + 1, np.int32)
    np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy(), out=offsets[1:])
    return pa.ListArray.from_arrays(offsets, function(lists.flatten()), mask=lists.is_null())


def _mask_lists_with_nulls(lists: pa.Array) -> pa.Array:
    """Return `lists` with null in place of each list that contains a null."""
    if not lists.values.null_count:
        return lists
    has_null_item = np.zeros(len(lists), bool)
    has_null_item[pc.list_parent_indices(lists).filter(lists.values.is_null()).to_numpy()] = True
    return pc.if_else(has_null_item, None, lists)


def _find_invalid_values(raw_values: pa.Array, values: pa.Array, column: Column) -> pa.Array | None:
    """Return a mask of values that failed conversion or violate the constraints of `column`.

    Return None if `values` has no null and `column` has no minimum.
    """
    is_invalid = None
    if values.null_count:
        is_invalid = values.is_null()
        if column.blanks != "refused":
            is_invalid = pc.and_(is_invalid, raw_values.is_valid())
    if column.minimum is not None:
        is_low = pc.less(values, column.minimum).fill_null(False)
        is_invalid = is_low if is_invalid is None else pc.or_(is_invalid, is_low)
    return is_invalid


def _describe_invalid_value(raw_value: pa.Scalar, value: pa.Scalar, column: Column) -> str:
    """Return why `raw_value`, which converted to `value`, is invalid for `column`."""
    if not raw_value.is_valid:
        return f"{column.name} is blank"
    if value.is_valid:
        too_low = f"below {column.minimum}" if column.minimum else "negative"
        return f"{column.name} {quote_value(raw_value.as_py())} is {too_low}"
    return f"{column.name} {quote_value(raw_value.as_py())} is not {_EXPECTED[column.kind]}"
