"""Lists of ids, SciPy matrices and NetworkX graphs as inputs."""

from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import kithgraph
from kithgraph import UserError
from kithgraph.tables.columns import Column
from kithgraph.tables.edges import read_edges
from kithgraph.tables.reader import read_table
from kithgraph.tables.settings import EdgeReadOptions, InputSpec, ReadOptions

FOLLOWS = pd.DataFrame(
    {"src": ["ana", "ana", "bo", "bo", "data/c.csv"], "dst": ["x", "y", "x", "z", "x"]}
)


def read_edge_list(source, **options):
    """Return the sorted rows of `source`, and whether it is undirected and bipartite."""
    edges = read_edges(InputSpec("edges", source, EdgeReadOptions(**options)), uses_times=True)
    rows = sorted(tuple(row.values()) for row in edges.table.to_arrow().to_pylist())
    return rows, edges.symmetric, edges.bipartite


def find_sources(sources, graph=FOLLOWS):
    rows = kithgraph.similarity(graph, top_k=1, sources=sources, output_type="arrow")
    return sorted(rows["src"].to_pylist())


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        set,
        np.array,
        pd.Series,
        pd.Index,
        pd.Categorical,
        pl.Series,
        pa.array,
        lambda ids: pa.chunked_array([ids]),
        lambda ids: dict.fromkeys(ids).keys(),
        lambda ids: pd.Series(ids, index=pd.Index([5, 3], name="row"), name="user_id"),
    ],
)
def test_list_of_ids_is_a_one_column_input(convert):
    assert find_sources(convert(["bo", "ana"])) == ["ana", "bo"]


def test_ids_that_look_like_paths_are_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("ana", "data/c.csv"):
        (tmp_path / name).write_text("user_id\nbo\n")
    assert find_sources(["ana"]) == ["ana"]
    assert find_sources(["data/c.csv"]) == ["data/c.csv"]
    assert find_sources("data/c.csv") == ["bo"]


def test_excluded_ids_that_look_like_paths_need_a_set():
    def rank_nodes(exclude):
        proximity = kithgraph.Proximity(FOLLOWS, method="rwr", undirected=True, exclude=exclude)
        return set(proximity.query("ana").nodes)

    assert rank_nodes(["bo"]) == {"data/c.csv", "z"}
    assert rank_nodes({"data/c.csv"}) == {"bo", "z"}
    with pytest.raises(UserError, match="If the list holds ids, pass them as a set"):
        rank_nodes(["bo", "data/c.csv"])


def test_integer_ids_in_a_list_keep_every_digit():
    large = 2**62 + 1
    graph = pd.DataFrame({"src": [large, large - 1, 7], "dst": [1, 1, 1]})
    assert find_sources([large, None], graph) == [large]
    assert find_sources([str(large), 7], graph) == [7, large]
    assert find_sources(range(8), graph) == [7]
    assert find_sources([], graph) == []


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([Path("users.csv")], "of type PosixPath, which is not an id"),
        (["users.csv"], "No user_id of --sources"),
        ([["ana"]], "holds list"),
        ([True], "holds bool"),
    ],
)
def test_list_of_other_values_is_refused(sources, message):
    with pytest.raises(UserError, match=message):
        find_sources(sources)


def test_list_is_refused_where_several_columns_are_required():
    with pytest.raises(UserError, match=r"needs src, dst.*glob"):
        kithgraph.graph(["a.csv", "b.csv"])


def test_list_of_sources_is_a_query_table():
    rankings = kithgraph.rwr(
        FOLLOWS, ["ana", "ana"], undirected=True, candidates=["bo", "z"], output_type="arrow"
    )["rankings"]
    assert rankings.select(["query_id", "node"]).to_pydict() == {
        "query_id": ["ana", "ana"],
        "node": ["bo", "z"],
    }


@pytest.mark.parametrize("matrix_format", ["coo", "csr", "csc", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("matrix_class", [sparse.coo_array, sparse.coo_matrix])
def test_matrix_entries_are_weighted_edges(matrix_class, matrix_format):
    matrix = matrix_class([[0, 2, 0], [0, 0, -3], [0, 0, 0]]).asformat(matrix_format)
    assert read_edge_list(matrix) == ([(0, 1, 2.0), (1, 2, -3.0)], False, False)


def test_matrix_duplicates_are_summed_and_zeros_dropped_in_a_copy():
    values, rows, columns = [1.0, 2.0, 0.0, 4.0, -4.0], [0, 0, 1, 2, 2], [1, 1, 2, 0, 0]
    matrix = sparse.coo_array((values, (rows, columns)), shape=(3, 3))
    assert read_edge_list(matrix)[0] == [(0, 1, 3.0)]
    assert matrix.data.tolist() == values


def test_matrix_weights_are_optional():
    matrix = sparse.csr_array([[0, 2], [0, 0]])
    assert read_edge_list(matrix, weight="none")[0] == [(0, 1)]
    assert read_edge_list(matrix > 0)[0] == [(0, 1)]


def test_rectangular_matrix_is_bipartite():
    matrix = sparse.csr_array([[True, False, True], [True, False, False]])
    assert read_edge_list(matrix) == ([(0, 0), (0, 2), (1, 0)], False, True)
    similar = kithgraph.similarity(matrix, top_k=1, output_type="pandas")
    assert similar["weight"].tolist() == [0.5, 0.5]
    with pytest.raises(UserError, match="must be square"):
        kithgraph.laplacian(matrix)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[0, 1j], [0, 0]], "real numbers"),
        ([1, 0], "two-dimensional"),
        ([[0, np.nan], [0, 0]], "weight"),
        ([[0, 0], [0, 0]], "is empty"),
    ],
)
def test_invalid_matrix_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        kithgraph.graph(sparse.coo_array(np.array(values)))


@pytest.mark.parametrize("graph_class", [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph])
def test_networkx_direction_and_weights(graph_class):
    graph = graph_class([("007", "7", {"weight": 0, "cost": 5}), ("7", "NA", {"note": object()})])
    is_undirected = not graph.is_directed()
    assert read_edge_list(graph) == ([("007", "7", 0), ("7", "NA", 1)], is_undirected, False)
    assert read_edge_list(graph, weight="cost")[0] == [("007", "7", 5), ("7", "NA", 1)]
    assert read_edge_list(graph, weight="none")[0] == [("007", "7"), ("7", "NA")]


def test_networkx_parallel_edges_are_merged_and_isolated_nodes_reported(caplog):
    graph = nx.MultiDiGraph([(1, 2, {"weight": 2}), (1, 2, {"weight": 1}), (3, 2, {"weight": 6})])
    graph.add_node((0, 0))
    similar = kithgraph.similarity(graph, top_k=1, measure="weighted-jaccard", output_type="arrow")
    assert similar["weight"].to_pylist() == [0.5, 0.5]
    assert "1 nodes with no edge" in caplog.text


def test_undirected_networkx_graph_matches_networkx():
    graph = nx.karate_club_graph()
    rows = kithgraph.similarity(graph, output_type="pandas")
    expected = [score for *_, score in nx.jaccard_coefficient(graph, rows[["src", "dst"]].values)]
    assert len(rows) > 60
    assert rows["weight"].tolist() == pytest.approx(expected)
    entries = kithgraph.laplacian(graph, output_type="pandas")
    laplacian = sparse.coo_array((entries["value"], (entries["row"], entries["col"])))
    assert np.array_equal(laplacian.toarray(), nx.laplacian_matrix(graph).toarray())


def test_undirected_networkx_graph_has_both_directions_as_a_plain_table():
    columns = [Column("src", "id"), Column("dst", "id")]
    rows = read_table(InputSpec("follows", nx.Graph([(1, 2)]), ReadOptions()), columns)
    assert rows.to_arrow().to_pydict() == {"src": [1, 2], "dst": [2, 1]}


def test_networkx_bipartite_attribute_orients_edges():
    graph = nx.Graph([("film", 1), (2, "book"), ("film", 2)])
    with pytest.raises(UserError, match="which side is src"):
        read_edge_list(graph, bipartite=True)
    nx.set_node_attributes(graph, {node: isinstance(node, str) for node in graph}, "bipartite")
    assert read_edge_list(graph) == ([(1, "film"), (2, "book"), (2, "film")], False, True)
    graph.add_edge(1, 2)
    with pytest.raises(UserError, match="between 1 and 2"):
        read_edge_list(graph)


@pytest.mark.parametrize("edge", [((0, 0), (0, 1)), (1, "1"), (0.5, 1), (2**70, 1), (True, 2)])
def test_networkx_nodes_that_are_not_ids_are_refused(edge):
    with pytest.raises(UserError, match="all strings or all 64-bit integers"):
        kithgraph.graph(nx.DiGraph([edge]))
