"""Scan SciPy sparse matrices and NetworkX graphs as edge lists. Neither library is imported."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kithgraph.errors import UserError
from kithgraph.tables.columns import Column
from kithgraph.tables.frames import scan_in_memory_table
from kithgraph.tables.rows import DeclaredProperties, Scan, quote_value
from kithgraph.tables.settings import InputReadOptions

log = logging.getLogger(__name__)

_WEIGHT = Column("weight", "number")


def scan_sparse_matrix(
    matrix: Any, columns: Sequence[Column], read_options: InputReadOptions, label: str
) -> Scan:
    """Return a scan of the nonzero entries of `matrix`: entry (i, j) is an edge from i to j.

    Values are weights, unless they are booleans. A matrix that is not square is bipartite.
    """
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise UserError(
            f"{label} has shape {matrix.shape} and type {matrix.dtype}. "
            "Pass a two-dimensional matrix of real numbers."
        )
    is_rectangular = matrix.shape[0] != matrix.shape[1]
    if is_rectangular and not read_options.has_edge_options:
        raise UserError(f"{label} has shape {matrix.shape}, but this input must be square.")
    entries = matrix.astype(np.float64, copy=True).tocoo()
    entries.sum_duplicates()
    entries.eliminate_zeros()  # A stored zero has the same value as an absent entry.
    is_weighted = matrix.dtype.kind != "b"
    is_laplacian = columns[0].name == "row"
    table = pa.table(
        [entries.row, entries.col, entries.data if is_weighted else np.ones(entries.nnz)],
        ["row", "col", "value"] if is_laplacian else ["src", "dst", "weight"],
    )
    declared = DeclaredProperties(None, is_rectangular, is_weighted)
    return _scan_edges(table, declared, columns, "SciPy matrix", label)


def scan_networkx_graph(
    graph: Any, columns: Sequence[Column], read_options: InputReadOptions, label: str
) -> Scan:
    """Return a scan of the edges of `graph`, with their attributes as columns.

    As in NetworkX, the attribute `weight` is the default weight, and an edge without one has 1.
    """
    edges = list(graph.edges(data=True))
    if isolated_count := sum(not degree for _, degree in graph.degree):
        log.warning("%s has %s nodes with no edge, which are omitted", label, f"{isolated_count:,}")
    is_undirected = not graph.is_directed()
    is_bipartite = read_options.has_edge_options and _is_bipartite(graph, read_options, label)
    if is_undirected and is_bipartite:
        edges = [_orient_bipartite_edge(graph, edge, label) for edge in edges]
    elif is_undirected and not (read_options.has_edge_options or _has_weight(columns)):
        # Only edge lists and similarities have an undirected form, unlike `fit`'s follows.
        edges += [(dst, src, attributes) for src, dst, attributes in edges if src != dst]

    sources, targets = [edge[0] for edge in edges], [edge[1] for edge in edges]
    if is_bipartite:
        arrays = {"src": _convert_nodes(sources, label), "dst": _convert_nodes(targets, label)}
    else:
        endpoints = _convert_nodes(sources + targets, label)
        arrays = {"src": endpoints[: len(edges)], "dst": endpoints[len(edges) :]}
    weight_name = next((c.selector for c in columns if c.name == "weight"), None) or "weight"
    attribute_names = dict.fromkeys(name for edge in edges for name in edge[2])
    for name in attribute_names:
        default = 1 if name == weight_name else None
        values = [edge[2].get(name, default) for edge in edges]
        arrays.setdefault(str(name), _convert_attribute(values))
    declared = DeclaredProperties(
        is_undirected and not is_bipartite, is_bipartite, "weight" in attribute_names
    )
    return _scan_edges(pa.table(arrays), declared, columns, "NetworkX graph", label)


def _scan_edges(
    edges: pa.Table,
    declared: DeclaredProperties,
    columns: Sequence[Column],
    format_name: str,
    label: str,
) -> Scan:
    """Return a scan of `columns` in `edges`, which includes the weights that are `declared`."""
    if declared.weighted and columns[0].name == "src" and not _has_weight(columns):
        columns = [*columns, _WEIGHT]
    scan = scan_in_memory_table(edges, columns, label)
    report = scan.report.model_copy(update={"format": format_name})
    return scan._replace(report=report, declared=declared)


def _has_weight(columns: Sequence[Column]) -> bool:
    return any(column.name == "weight" for column in columns)


def _is_bipartite(graph: Any, read_options: InputReadOptions, label: str) -> bool:
    """Return whether `read_options` or the node attribute `bipartite` make `graph` bipartite."""
    if graph.is_directed() or read_options.bipartite is False:
        return bool(read_options.bipartite)
    has_sides = all(side in (0, 1) for _, side in graph.nodes(data="bipartite"))
    if read_options.bipartite and not has_sides:
        raise UserError(
            f"{label} is undirected, so its edges do not show which side is src. Set each node's "
            "attribute `bipartite` to 0 for src or 1 for dst, or pass a directed graph."
        )
    return has_sides


def _orient_bipartite_edge(graph: Any, edge: tuple[Any, ...], label: str) -> tuple[Any, ...]:
    """Return `edge` with its node of side 0 first."""
    first, second, attributes = edge
    side = graph.nodes[first]["bipartite"]
    if side == graph.nodes[second]["bipartite"]:
        raise UserError(
            f"{label} has an edge between {quote_value(first)} and {quote_value(second)}, which "
            f"both have the attribute bipartite={side}. Remove it, or pass bipartite=False."
        )
    return (second, first, attributes) if side else edge


def _convert_nodes(nodes: list[Any], label: str) -> pa.Array:
    """Return `nodes` as an array. Raise UserError unless all are strings or all are integers."""
    is_text = bool(nodes) and isinstance(nodes[0], str)
    for node in nodes:
        is_integer = isinstance(node, int | np.integer) and -(2**63) <= int(node) < 2**63
        if not (isinstance(node, str) if is_text else is_integer) or isinstance(node, bool):
            raise UserError(
                f"{label} has the node {quote_value(node)}, of type {type(node).__name__}. Nodes "
                "must be all strings or all 64-bit integers.\nRelabel them, as with "
                "networkx.relabel_nodes(graph, repr)."
            )
    return pa.array(nodes, pa.string() if is_text else pa.int64())


def _convert_attribute(values: list[Any]) -> pa.Array:
    """Return the edge attribute `values` as an array, of strings if they share no Arrow type."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError):
        return pa.array([None if value is None else str(value) for value in values], pa.string())
