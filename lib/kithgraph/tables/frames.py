"""Scan Python objects: Spark, pandas, Polars and Arrow tables, and results of earlier jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from kithgraph.errors import UserError
from kithgraph.runtime.table import Table, distribute_rows
from kithgraph.tables.columns import Column, resolve_columns
from kithgraph.tables.rows import BlockLocation, RowBlock, Scan, make_input_report

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def scan_spark_frame(frame: "DataFrame", columns: Sequence[Column], label: str) -> Scan:
    """Return a scan of `columns` in the Spark DataFrame `frame`."""
    positions = resolve_columns(columns, frame.columns, label)
    by_position = frame.toDF(*(f"c{i}" for i in range(len(frame.columns))))
    selected_frame = by_position.select(
        [_to_arrow_compatible_column(by_position, i).alias(n) for n, i in positions.items()]
    )
    scan = scan_table(
        Table.from_dataframe(selected_frame), [Column(name, "text") for name in positions], label
    )
    return scan._replace(report=make_input_report("Spark table", positions, frame.columns))


def scan_table(table: Table, columns: Sequence[Column], label: str) -> Scan:
    """Return a scan of `columns` in the lazy, partitioned `table`."""
    positions = resolve_columns(columns, table.schema.names, label)

    def select_columns(batch: pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch(
            {canonical_name: batch.column(i) for canonical_name, i in positions.items()}
        )

    return Scan(
        table.batches.map(lambda batch: RowBlock(select_columns(batch), BlockLocation(label))),
        make_input_report("earlier result", positions, table.schema.names),
        [select_columns(pa.RecordBatch.from_pylist([], table.schema))],
    )


def scan_in_memory_table(source: Any, columns: Sequence[Column], label: str) -> Scan:
    """Return a scan of `columns` in `source`, a pandas, Polars or Arrow table on the driver."""
    if hasattr(source, "iloc"):
        index_level_count = source.index.nlevels if any(source.index.names) else 0
        if index_level_count:
            source = source.reset_index(allow_duplicates=True)
        names = [str(name) for name in source.columns]
        positions = resolve_columns(columns, names, label, names[:index_level_count])
        table = pa.table(
            {
                canonical_name: _convert_pandas_series(source.iloc[:, i])
                for canonical_name, i in positions.items()
            }
        )
    else:
        try:
            source_table = pa.table(source)
        except (TypeError, ValueError):
            raise UserError(
                f"{label} is not a table. Pass a path, or a Spark, pandas, Polars or Arrow table."
            ) from None
        names = source_table.column_names
        positions = resolve_columns(columns, names, label, get_index_names(source_table.schema))
        table = pa.table(
            {canonical_name: source_table.column(i) for canonical_name, i in positions.items()}
        )
    rows = distribute_rows(table).map(
        lambda chunk: RowBlock(chunk[1], BlockLocation(label, chunk[0]))
    )
    sample = pa.RecordBatch.from_pylist([], table.schema)
    return Scan(rows, make_input_report("table in memory", positions, names), [sample], len(table))


def get_index_names(schema: pa.Schema) -> list[str]:
    """Return the columns of `schema` in which pandas saved an index."""
    index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in index_columns if isinstance(name, str)]


def _convert_pandas_series(series: Any) -> pa.Array:
    """Convert `series` to an Arrow array, as strings if its values have mixed types."""
    try:
        return pa.array(series)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # Such as [7, "alice"].
        return pa.array(series.astype("string"))


def _to_arrow_compatible_column(frame: "DataFrame", position: int) -> Any:
    """Return the column of `frame` at `position`, with Spark ML vectors converted to arrays."""
    if frame.schema[position].dataType.simpleString() != "vector":
        return frame[position]
    from pyspark.ml.functions import vector_to_array

    return vector_to_array(frame[position])
