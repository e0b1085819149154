"""Read edge lists, similarity tables and Laplacians."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.errors import UserError
from kithgraph.result import Result
from kithgraph.runtime.table import Table
from kithgraph.storage.accounting import InputReport
from kithgraph.storage.file_listing import describe_source
from kithgraph.tables.columns import CREATED_AT, GEPHI_TYPE, Column, is_user_and_item
from kithgraph.tables.edge_checks import check_self_loops_are_unambiguous
from kithgraph.tables.id_domains import IdDomain, unify_id_types
from kithgraph.tables.reader import apply_read_options, read_scan, read_table, record_input_details
from kithgraph.tables.rows import Scan
from kithgraph.tables.settings import InputReadOptions, InputSpec
from kithgraph.tables.sources import scan_source
from kithgraph.tables.time_outliers import find_and_clear_outlying_times

_ENDPOINTS = [Column("src", "id", blanks="refused"), Column("dst", "id", blanks="refused")]
_WEIGHT = Column("weight", "number", blanks="refused")
_LAPLACIAN_COLUMNS = [
    Column("row", "id", blanks="refused"),
    Column("col", "id", blanks="refused"),
    Column("value", "number", blanks="refused"),
]


class EdgeList(NamedTuple):
    """An edge list as read from the input, including self-loops and duplicate edges."""

    table: Table
    """Non-null src and dst of one type, an optional weight of any sign, and an optional created_at,
    which is null where it is blank or an outlier."""
    symmetric: bool
    """Whether an option or the file declares the edges undirected."""
    bipartite: bool
    """Whether src and dst are different entity types, whose id types may then differ."""


def read_edges(
    input_spec: InputSpec,
    id_domain: IdDomain | None = None,
    *,
    target_domain: IdDomain | None = None,
    allow_empty: bool = False,
    uses_times: bool = False,
    keeps_outlying_times: bool = False,
) -> EdgeList:
    """Read the edge list `input_spec`, with weights if an option or the format declares them.

    `id_domain` holds the ids that both endpoints refer to, if they are already known. With
    `target_domain`, which holds those of `dst`, the edges are bipartite. The time column is read
    only with `uses_times`, and its outliers become null unless `keeps_outlying_times`.
    """
    read_options = input_spec.options
    src, dst, weight = (
        _apply_edge_option(c, read_options)
        for c in apply_read_options([*_ENDPOINTS, _WEIGHT], read_options)
    )
    columns = [src, dst, GEPHI_TYPE] + [weight] * (weight.selector not in (None, "none"))
    if uses_times and read_options.time_selector != "none":
        columns.append(_make_time_column(read_options))
    scan = scan_source(input_spec.source, columns, read_options)
    _check_time_is_not_an_endpoint(scan.report, read_options, describe_source(input_spec.source))
    if scan.declared.weighted and weight.selector is None:
        columns.append(weight)
    bipartite = True if target_domain else read_options.bipartite
    if bipartite is None:
        endpoint_names = [scan.report.columns[end] for end in ("src", "dst")]
        bipartite = scan.declared.bipartite or is_user_and_item(endpoint_names)
    scan = scan._replace(declared=scan.declared._replace(bipartite=bipartite))
    id_domains = {"src": id_domain, "dst": target_domain or id_domain} if id_domain else None
    table, report = read_scan(
        scan, columns, input_spec, allow_empty=allow_empty, id_domains=id_domains
    )

    has_times = CREATED_AT.name in table.schema.names
    if has_times and not _has_typed_times(scan):
        table = _cache_converted_rows(table, input_spec)
    table = table if bipartite else _unify_endpoint_types(table)
    if not bipartite and read_options.bipartite is None:
        check_self_loops_are_unambiguous(
            table, report, read_options, describe_source(input_spec.source)
        )
    symmetric = read_options.undirected or bool(scan.declared.symmetric)
    if GEPHI_TYPE.name in table.schema.names:
        table, symmetric = _apply_gephi_edge_types(table, symmetric, report)
    if "weight" in report.columns and "weight" not in table.schema.names:
        report.unused_columns.append(report.columns.pop("weight"))
    report.direction = "bipartite" if bipartite else "undirected" if symmetric else "directed"
    record_input_details(input_spec.name, report)
    if has_times and not keeps_outlying_times:
        table = find_and_clear_outlying_times(table, input_spec.name)
    return EdgeList(table, symmetric, bipartite)


def read_similarity(
    input_spec: InputSpec,
    id_domain: IdDomain | None = None,
    *,
    needs_weights: bool = False,
    allow_empty: bool = False,
) -> Table:
    """Read a similarity table: src and dst of one id type, and weight if the input has it."""
    columns = [*_ENDPOINTS, _WEIGHT._replace(required=needs_weights, minimum=0)]
    id_domains = dict.fromkeys(["src", "dst"], id_domain) if id_domain else None
    return _unify_endpoint_types(
        read_table(input_spec, columns, id_domains, allow_empty=allow_empty)
    )


def read_laplacian(
    input_spec: InputSpec, id_domain: IdDomain | None = None, *, allow_empty: bool = False
) -> Table:
    """Read a Laplacian as weighted edges: W is −L off the diagonal, which becomes self-loops."""
    id_domains = dict.fromkeys(["row", "col"], id_domain) if id_domain else None
    table = read_table(input_spec, _LAPLACIAN_COLUMNS, id_domains, allow_empty=allow_empty)
    [table] = unify_id_types([table], ["row", "col"])
    id_type = table.schema.field("row").type
    label = describe_source(input_spec.source)
    schema = pa.schema({"src": id_type, "dst": id_type, "weight": pa.float64()})

    def convert_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = batch["row"], batch["col"], pc.negate(batch["value"])
        edges = pa.record_batch(list(columns), schema.names).cast(schema)
        if pc.and_(
            pc.less(edges["weight"], 0), pc.not_equal(edges["src"], edges["dst"])
        ).true_count:
            raise UserError(
                f"{label} has positive values off its diagonal, so it is not a Laplacian. "
                "Pass a table of similarities as --similarity."
            )
        return edges.set_column(2, "weight", pc.abs(edges["weight"]))

    return Table(schema, table.batches.map(convert_batch))


def _apply_edge_option(column: Column, read_options: InputReadOptions) -> Column:
    """Return `column` with the selector from --src, --dst or --weight.

    A --columns mapping for this specific input takes precedence.
    """
    if not read_options.has_edge_options:
        return column
    flags = ["weight"] if column.name == "weight" else ["src", "dst"]
    column = column._replace(
        option=" and ".join(read_options.format_option(flag, "N") for flag in flags)
    )
    selector = read_options.input_column_mapping.get(column.name) or getattr(
        read_options, column.name
    )
    return column._replace(selector=selector, is_shared_selector=False) if selector else column


def _make_time_column(read_options: InputReadOptions) -> Column:
    """Return the column created_at, as --time or --columns selects it."""
    return CREATED_AT._replace(
        selector=read_options.time_selector,
        option=read_options.format_option("time", "N"),
        allows_periods=True,
        ignore_option=read_options.format_option("time", "none"),
    )


def _check_time_is_not_an_endpoint(
    report: InputReport, read_options: InputReadOptions, label: str
) -> None:
    name = report.columns.get(CREATED_AT.name)
    if name in (report.columns["src"], report.columns["dst"]):
        raise UserError(
            f"{label}: the column {name!r} is both the time and an endpoint of the edges.\n"
            f"Pass {read_options.format_option('src', 'N')} and "
            f"{read_options.format_option('dst', 'N')}, or "
            f"{read_options.format_option('time', 'none')}."
        )


def _has_typed_times(scan: Scan) -> bool:
    """Return whether `scan` stores created_at as timestamps, which need no parsing."""
    fields = [field for sample in scan.samples or [] for field in sample.schema]
    time_types = [field.type for field in fields if field.name == CREATED_AT.name]
    return bool(time_types) and all(map(pa.types.is_temporal, time_types))


def _cache_converted_rows(table: Table, input_spec: InputSpec) -> Table:
    """Return `table` cached, so that its times are parsed once and not in every later pass."""
    cached_table = table.cache()
    release_rows(table, input_spec)
    return cached_table


def release_rows(table: Table, input_spec: InputSpec) -> None:
    """Free what reading `input_spec` stored for `table`, unless the caller owns those rows."""
    if not isinstance(input_spec.source, Result | Table):
        table.batches.release()


def _unify_endpoint_types(table: Table) -> Table:
    return unify_id_types([table], ["src", "dst"])[0]


def _apply_gephi_edge_types(
    table: Table, symmetric: bool, report: InputReport
) -> tuple[Table, bool]:
    """Return `table` without Gephi's Type column, and whether the graph is undirected.

    In a graph with both edge types, each undirected edge is emitted once per direction.
    """
    schema = table.schema.remove(table.schema.get_field_index(GEPHI_TYPE.name))

    def select_undirected(batch: pa.RecordBatch) -> pa.RecordBatch:
        edge_types = batch[GEPHI_TYPE.name]
        return batch.filter(
            pc.match_substring_regex(edge_types, r"(?i)^\s*(undirected|mutual)\s*$")
        )

    def add_reverse_edges(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        rows = batch.select(schema.names)
        if symmetric or not undirected_count:
            return [rows]
        src, dst, *values = select_undirected(batch).select(schema.names).columns
        backward = pa.record_batch([dst, src, *values], schema).filter(pc.not_equal(src, dst))
        return [rows, backward] if len(backward) else [rows]

    undirected_count = sum(table.batches.map(lambda batch: len(select_undirected(batch))).collect())
    symmetric = symmetric or 0 < undirected_count == report.used
    if not undirected_count:
        report.unused_columns.append(report.columns.pop(GEPHI_TYPE.name, GEPHI_TYPE.name))
    return Table(schema, table.batches.flat_map(add_reverse_edges)), symmetric
