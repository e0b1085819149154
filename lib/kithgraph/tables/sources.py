"""Select the scanner for each type of input source."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from kithgraph.errors import UserError
from kithgraph.result import Result
from kithgraph.runtime.table import Table
from kithgraph.storage.catalog import read_catalog_frame
from kithgraph.storage.file_listing import as_path, describe_source, list_table_files
from kithgraph.storage.location import Location
from kithgraph.storage.resolver import resolve_location
from kithgraph.tables import parquet
from kithgraph.tables.columns import Column, list_missing_guarded_columns, match_columns
from kithgraph.tables.frames import scan_in_memory_table, scan_spark_frame, scan_table
from kithgraph.tables.graph_objects import scan_networkx_graph, scan_sparse_matrix
from kithgraph.tables.python_ids import is_id_list, scan_id_list
from kithgraph.tables.rows import Scan
from kithgraph.tables.settings import InputReadOptions
from kithgraph.tables.text.scanning import scan_text


def scan_source(source: Any, columns: Sequence[Column], read_options: InputReadOptions) -> Scan:
    """Return a scan of `columns` in `source`: a path, a catalog table or a Python object."""
    label = describe_source(source)
    if isinstance(source, Location):
        return _scan_files(source, columns, read_options)
    if (path := as_path(source)) is not None:
        return _scan_files(resolve_location(path), columns, read_options)
    if isinstance(source, str):
        source = read_catalog_frame(source)
    if hasattr(type(source), "triplets"):  # A GraphFrame.
        source = source.edges
    if isinstance(source, Result):
        names = {name: table.schema.names for name, table in source.tables.items()}
        source = source.tables[_select_result_table(columns, names, label)]
    if isinstance(source, Table):
        return scan_table(source, columns, label)
    if hasattr(type(source), "mapInArrow"):
        return scan_spark_frame(source, columns, label)
    if hasattr(type(source), "tocoo"):
        return scan_sparse_matrix(source, columns, read_options, label)
    if hasattr(type(source), "is_multigraph"):
        return scan_networkx_graph(source, columns, read_options, label)
    if is_id_list(source):
        return scan_id_list(source, columns, label)
    return scan_in_memory_table(source, columns, label)


def _scan_files(
    location: Location, columns: Sequence[Column], read_options: InputReadOptions
) -> Scan:
    """Return a scan of `columns` in the Parquet or text files at `location`."""
    path = location.path
    try:
        files = list_table_files(location, functools.partial(_select_result_table, columns))
        paths = [file.path for file in files]
        path_by_is_parquet = location.run_batch(
            lambda: {_is_parquet(location.with_path(p)): p for p in paths}
        )
        if len(path_by_is_parquet) > 1:
            raise UserError(
                f"{path} mixes Parquet with other files, such as {path_by_is_parquet[False]}.\n"
                f"Choose with a glob, such as '{path}/*.parquet'."
            )
        if True in path_by_is_parquet:
            return parquet.scan_parquet(location, paths, columns)
        scan = scan_text(location, files, columns, read_options)
        _check_no_partition_key(
            list_missing_guarded_columns(columns, scan.report.columns), paths, path
        )
        return scan
    except PermissionError as error:
        raise UserError(f"{error.filename} is not readable. Check its permissions.") from None


def _check_no_partition_key(missing: Sequence[Column], paths: Sequence[str], root: str) -> None:
    """Raise UserError if partition directories of text files may hold a `missing` column."""
    names = sorted({name for path in paths for name in parquet.find_partitions(path, root)})
    if missing and names:
        column = missing[0]
        raise UserError(
            f"{root} has no column {column.name!r} in its files, and is partitioned by "
            f"{', '.join(names)}. Partition directories are columns only for Parquet.\n"
            f"Save it as Parquet, or pass {column.option.removesuffix('NAME')}none if none of them "
            f"is {column.name}."
        )


def _is_parquet(file: Location) -> bool:
    return file.path.endswith(".parquet") or file.read_bytes(4) == parquet.MAGIC


def _select_result_table(
    columns: Sequence[Column], tables: Mapping[str, list[str]], label: str
) -> str:
    """Return the name of the table that has all required `columns` and matches the most.

    `tables` maps each table of a result to its column names. Raise UserError unless one is best.
    """
    if "" in tables:
        return ""
    required = {column.name for column in columns if column.required}
    positions_by_table = {name: match_columns(columns, names) for name, names in tables.items()}
    match_counts = {
        name: len(positions)
        for name, positions in positions_by_table.items()
        if required <= positions.keys()
    }
    best = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    if len(best) != 1:
        raise UserError(
            f"{label} has {len(best) or 'no'} tables with the columns "
            f"{', '.join(sorted(required))}.\n"
            f"Pass another input, or one of its tables: {', '.join(tables) or 'none'}."
        )
    return best[0]
