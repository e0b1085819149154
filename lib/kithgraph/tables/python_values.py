"""Python values that stand for one field of a table, such as the arguments of a single query."""

import contextlib
import datetime
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from kithgraph.errors import UserError
from kithgraph.tables.columns import Column
from kithgraph.tables.conversion import convert_values
from kithgraph.tables.rows import quote_value
from kithgraph.tables.type_inference import ColumnFormat, collect_evidence

_EXPECTED = {
    "text": "a string",
    "words": "a list of strings, or a delimited string",
    "vector": "a list of finite numbers",
    "time": "a datetime, or an unambiguous date such as 2024-01-31T09:30:00",
}


def convert_value(value: Any, column: Column) -> pa.Array:
    """Return `value` as an array of one item, converted as a field of `column` would be.

    None, NaN and NaT become null. Raise UserError, which names `column`, for an invalid value.
    """
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        value = list(value)
    elif isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").astype(datetime.datetime)
    with contextlib.suppress(pa.ArrowException, UserError, UnicodeError, OverflowError):
        values = pa.array([value], from_pandas=True)
        evidence = collect_evidence(values, column, is_untyped=False)
        column_format = ColumnFormat(day_first="dmy" in evidence)
        converted = convert_values(values, column, column_format)
        if converted is not None and "either" not in evidence:
            return converted
    raise UserError(f"`{column.name}` is {quote_value(value)}. Pass {_EXPECTED[column.kind]}.")
