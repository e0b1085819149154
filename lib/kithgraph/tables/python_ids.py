"""Ids that are passed as Python values: as a one-column input, or to a single query."""

import decimal
import math
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa

from kithgraph.errors import UserError
from kithgraph.tables import ids
from kithgraph.tables.columns import Column
from kithgraph.tables.frames import scan_in_memory_table
from kithgraph.tables.rows import Scan, quote_value


def is_id_list(source: Any) -> bool:
    """Return whether `source` is a list, set, array or Series, as opposed to a table."""
    if isinstance(source, pa.Array | pa.ChunkedArray):
        return not pa.types.is_struct(source.type)
    if len(getattr(source, "shape", ())) == 1:
        # The named index of a pandas Series holds further columns.
        return not (hasattr(source, "iloc") and any(source.index.names))
    return isinstance(source, Sequence | Set) and not isinstance(source, str | bytes)


def scan_id_list(values: Any, columns: Sequence[Column], label: str) -> Scan:
    """Return a scan of `values` as the only required column. A query's id is its source."""
    names = [column.name for column in columns if column.required]
    if len(names) != 1 and names != ["query_id", "source"]:
        raise UserError(
            f"{label} has one column, but this input needs {', '.join(names)}. "
            "Pass a table with those columns, or one path, which may be a glob."
        )
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values if hasattr(values, "iloc") else list(values), from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):  # Such as [7, "alice"].
            values = convert_ids(values, pa.string(), names[-1])
    return scan_in_memory_table(pa.table(dict.fromkeys(names, values)), columns, label)


def convert_ids(values: Any, id_type: pa.DataType, parameter: str) -> pa.Array:
    """Return `values` as strings in the canonical form of `id_type` ids; null if missing.

    `values` is one id, an iterable of ids, or a table with one column. Errors name `parameter`.
    """
    texts = [_format_id(value, parameter) for value in _list_values(values, parameter)]
    id_array = pa.array(texts, pa.string())
    has_strings = any(text and not text.isdecimal() for text in texts)
    if has_strings and pa.types.is_integer(id_type):
        return ids.normalize_integers(id_array)
    return id_array


def _list_values(values: Any, parameter: str) -> Iterable[Any]:
    """Return `values`, which is a scalar, an iterable or a one-column table, as an iterable."""
    if isinstance(values, pa.Table | pa.RecordBatch) or len(getattr(values, "shape", ())) == 2:
        if values.shape[1] != 1:
            raise UserError(
                f"`{parameter}` is a table with {values.shape[1]} columns. Pass the column of ids."
            )
        is_arrow = isinstance(values, pa.Table | pa.RecordBatch)
        column: Iterable[Any] = values[0] if is_arrow else getattr(values, "iloc", values)[:, 0]
        return column
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping):
        return values
    return [values]


def _format_id(value: Any, parameter: str) -> str | None:
    """Return the id `value` as a string, or None if it is null. Raise UserError for a non-id."""
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, str | int | np.integer | uuid.UUID) and not isinstance(value, bool):
        return str(value)
    pandas_null = getattr(sys.modules.get("pandas"), "NA", None)  # pandas is slow to import.
    if value is None or value is pandas_null:
        return None
    if isinstance(value, float | np.floating | decimal.Decimal):
        if math.isnan(value):
            return None
        if (
            math.isfinite(value)
            and (integer := ids.cast_exact_integers(pa.array([value]))[0]).is_valid
        ):
            return str(integer.as_py())
    raise UserError(
        f"`{parameter}` holds {quote_value(value)}, of type {type(value).__name__}, "
        "which is not an id. Pass integers or strings, or a list of them."
    )
