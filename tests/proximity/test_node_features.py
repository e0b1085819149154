"""`--node-features`: the encoding, the pair features against a reference, and the gain."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from kithgraph.commands import COMMANDS
from kithgraph.errors import UserError
from kithgraph.graphs.loading import load_graph
from kithgraph.proximity.features.node_features import MISSING_FLAG, fill_node_features
from kithgraph.proximity.graph import open_walk_graph
from kithgraph.proximity.node_table import shards
from kithgraph.proximity.online import Proximity
from kithgraph.proximity.settings import QuerySettings, QuintSettings
from tests.proximity.graphs import compute_quint_tables

NODE_COUNT = 30
RING = pd.DataFrame({"src": range(NODE_COUNT), "dst": np.roll(range(NODE_COUNT), 1)})


def load_features(features, edges=RING, trained_columns=(), **options):
    """Return the fitted columns of `features`, and the graph of `edges` with their values."""
    settings = QuerySettings(graph=edges, node_features=features, **options)
    graph = load_graph(settings.get_input("graph"))
    values = shards.load_node_values(settings.get_input("node_features"), graph, trained_columns)
    return values.columns, values.attach_to(open_walk_graph(graph))


def create_feature_rows():
    """Return rows of every type in random order, with nulls, and none for the last ten nodes."""
    rng = np.random.default_rng(0)
    return [
        {"node": node}
        | {
            name: value if rng.random() < 0.8 else None
            for name, value in {
                "activity": rng.lognormal(),
                "country": int(rng.integers(3)),
                "embedding": rng.normal(size=3).tolist(),
                "language": str(rng.choice(["NA", "de", "ja"])),
                "verified": bool(rng.integers(2)),
            }.items()
        }
        for node in rng.permutation(NODE_COUNT - 10).tolist()
    ]


def compute_expected_features(rows, columns, source, followees, node):
    """Return the features of one pair, computed from the raw `rows`."""

    def compute_cosine(left, right):
        if left is None or right is None:
            return 0
        return np.dot(left, right) / np.linalg.norm(left) / np.linalg.norm(right)

    features = []
    for name, feature_type, _, center, scale in columns:
        values = {row["node"]: row[name] for row in rows if row[name] is not None}
        known = [followee for followee in followees if followee in values]
        flag = MISSING_FLAG * (node not in values)
        if feature_type in ("number", "integer", "boolean"):
            scaled = {n: np.arcsinh((value - center) / scale) for n, value in values.items()}
            own = scaled.get(source, np.mean([scaled[n] for n in known] or [0]))
            features += [scaled.get(node, 0), own, abs(scaled.get(node, 0) - own), flag]
        if feature_type in ("integer", "boolean", "category"):
            fractions = [
                np.mean([values[n] == values.get(other) for n in known] or [0])
                for other in (node, source)
            ]
            features += [node in values and values[node] == values.get(source), *fractions, flag]
        if feature_type == "vector":
            units = [values[n] / np.linalg.norm(values[n]) for n in known]
            mean = np.mean(units, axis=0) if known else None
            cosines = [compute_cosine(values.get(node), v) for v in (values.get(source), mean)]
            features += [*cosines, np.linalg.norm(mean) if known else 0, flag]
    return features


def test_pair_features_match_a_reference(partitions, monkeypatch):
    monkeypatch.setattr(shards, "get_rows_per_task", lambda: 70)  # The last shard has no rows.
    rows = create_feature_rows()
    columns, graph = load_features(pa.Table.from_pylist(rows))
    assert [c.type for c in columns] == ["number", "integer", "vector", "category", "boolean"]
    assert columns[0].center == np.median([r["activity"] for r in rows if r["activity"]])
    nodes = np.arange(NODE_COUNT, dtype=np.int32)
    for source in range(-1, NODE_COUNT):
        followees = nodes[:0] if source % 7 == 0 else nodes[source % 3 :: 3].copy()
        features = np.empty((28, NODE_COUNT), np.float32)
        fill_node_features(graph, source, followees, nodes, features)
        expected = [compute_expected_features(rows, columns, source, followees, n) for n in nodes]
        np.testing.assert_allclose(features.T, expected, atol=1e-5)


def test_csv_gives_the_values_of_a_typed_table(tmp_path):
    rows = create_feature_rows()
    pd.DataFrame(rows).to_csv(tmp_path / "features.csv")
    columns, graph = load_features(str(tmp_path / "features.csv"))
    expected_columns, expected_graph = load_features(pa.Table.from_pylist(rows))
    assert columns == expected_columns
    np.testing.assert_array_equal(graph.node_values, expected_graph.node_values)


def test_side_selects_the_id_space_of_a_bipartite_graph():
    edges = pd.DataFrame({"src": [1, 2], "dst": ["1", "book"]})
    features = pd.DataFrame(
        {"node": ["1", "1", "book"], "side": ["src", "dst", None], "price": [0.5, 1.5, 2.5]}
    )
    _, graph = load_features(features, edges, bipartite=True)
    np.testing.assert_allclose(np.sinh(graph.node_values[:, 0]), [-1, np.nan, 0, 1], atol=1e-6)
    with pytest.raises(UserError, match="side 'user' is neither src nor dst"):
        load_features(features.assign(side="user"), edges, bipartite=True)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "has 0 columns"),
        ({f"c{i}": [1, 2] for i in range(33)}, "needs 1 to 32"),
        ({"node": [77, 78], "age": [1, 2]}, "No `node` of --node-features"),
        ({"v": [[1.0], [1.0, 2.0]]}, "length 2 and 1"),
        ({"v": [[1.0] * 4097, None]}, "limit is 4,096"),
        ({"age": [1.5, np.inf]}, "not a finite number"),
        ({"joined": pd.to_datetime(["2020-01-01", "2021-01-01"])}, "joined holds timestamp"),
    ],
)
def test_invalid_tables_are_refused(columns, message):
    with pytest.raises(UserError, match=message):
        load_features(pd.DataFrame({"node": [1, 2]} | columns))


def test_other_methods_refuse_node_features():
    with pytest.raises(UserError, match="margin"):
        Proximity(RING, node_features=pd.DataFrame({"node": [1], "age": [2]}), method="rwr")


def test_trained_columns_keep_their_scales_and_must_match():
    features = pd.DataFrame({"node": [1, 2], "age": [1.5, 3.5], "v": [[1.0, 0.0], [0.0, 1.0]]})
    columns, _ = load_features(features)
    _, graph = load_features(features.assign(age=[4, 5]), trained_columns=columns)
    np.testing.assert_allclose(np.sinh(graph.node_values[1:3, 0]), [1.5, 2.5], rtol=1e-6)
    with pytest.raises(UserError, match="trained on age, v"):
        load_features(features.drop(columns="v"), trained_columns=columns)
    with pytest.raises(UserError, match="trained on length 2"):
        load_features(features.assign(v=[[1.0], [2.0]]), trained_columns=columns)


def create_planted_graph():
    """Return each node's group, and the visible and hidden edges, 60% of them within a group."""
    rng = np.random.default_rng(0)
    groups = rng.integers(20, size=600)
    links = rng.random((600, 600)) < np.where(groups[:, None] == groups, 0.2, 0.007)
    np.fill_diagonal(links, False)
    edges = pd.DataFrame(np.argwhere(links), columns=["src", "dst"])
    is_hidden = rng.random(len(edges)) < 0.2
    return groups, edges[~is_hidden], edges[is_hidden]


def count_hits(rankings, hidden):
    return len(hidden.merge(rankings, left_on=["src", "dst"], right_on=["query_id", "node"]))


def test_item_vectors_improve_recall_on_a_dated_bipartite_graph():
    groups, edges, hidden = create_planted_graph()
    edges = edges.assign(created_at=np.random.default_rng(1).integers(2000, 2010, len(edges)))
    features = pd.DataFrame({"node": range(600), "topic": list(np.eye(20)[groups])})
    rankings, baseline = (
        compute_quint_tables(edges, bipartite=True, node_features=table)["rankings"]
        for table in (features, None)
    )
    assert count_hits(rankings, hidden) > 1.2 * count_hits(baseline, hidden)


def test_features_improve_recall_and_nodes_without_a_row_are_ranked(tmp_path):
    groups, edges, hidden = create_planted_graph()
    features = pd.DataFrame({"node": range(600), "group": groups})[30:]
    extra_rows = pd.DataFrame({"node": [30, 900, 901], "group": 0})
    settings = QuintSettings(graph=edges, node_features=pd.concat([features, extra_rows]))
    COMMANDS["quint"].publish(settings, str(tmp_path / "with"))
    COMMANDS["quint"].publish(QuintSettings(graph=edges), str(tmp_path / "without"))
    rankings, baseline = (pd.read_parquet(tmp_path / n / "rankings") for n in ("with", "without"))
    assert count_hits(rankings, hidden) > 1.2 * count_hits(baseline, hidden)
    assert set(range(30)) <= set(rankings.query_id)
    assert rankings.node[rankings.node < 30].nunique() > 20
    manifest = json.loads((tmp_path / "with" / "_manifest.json").read_text())
    assert manifest["reading"]["node_features"]["skipped"] == {
        "rows whose node is not in the graph": 2,
        "rows that repeat a node": 1,
    }
    answer = Proximity(edges, node_features=features).query(-5, np.flatnonzero(groups == 3)[-4:])
    assert np.mean(groups[answer.nodes[:5]] == 3) > 0.5
