import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import adjusted_rand_score

import kithgraph
from kithgraph.embeddings.clustering import merge_subclusters
from kithgraph.embeddings.label_diffusion import NodeLabels, refine_clusters
from kithgraph.embeddings.transitions import build_row_partitions
from kithgraph.embeddings.vectors import _fill_uniform, compute_vectors
from kithgraph.graphs.building import build_graph
from kithgraph.graphs.hashing import hash_ids
from kithgraph.reports.embeddings import describe_embeddings
from kithgraph.runtime import backend_selection
from kithgraph.runtime.table import Table
from tests.reference import embeddings as reference

COMMUNITY_SIZES = [240, 120, 60, 30]
COMMUNITIES = np.repeat(range(len(COMMUNITY_SIZES)), COMMUNITY_SIZES)
IDS = np.random.default_rng(0).permutation(10_000)[: len(COMMUNITIES)]


def generate_edges():
    """Return directed, weighted edges with planted COMMUNITIES. Every tenth node is a sink."""
    rng = np.random.default_rng(1)
    sizes = np.array(COMMUNITY_SIZES)[COMMUNITIES]
    probabilities = np.where(COMMUNITIES[:, None] == COMMUNITIES, 8 / sizes, 0.001)
    src, dst = np.nonzero(rng.random(probabilities.shape) < probabilities)
    edges = pd.DataFrame({"src": IDS[src], "dst": IDS[dst], "weight": rng.uniform(1, 3, len(src))})
    return edges[(src != dst) & (src % 10 != 0)]


def to_edges(pairs):
    return pd.DataFrame(list(pairs), columns=["src", "dst"])


def embed(*inputs, dimensions=16, **options):
    table = kithgraph.embed(*inputs, dimensions=dimensions, output_type="pandas", **options)
    return table.set_index("user_id")


def get_vectors(table, ids=IDS):
    return np.stack(table.embedding[ids])


EDGES = generate_edges()


@pytest.fixture
def small_tasks(spark_settings, monkeypatch):
    """Limit task memory, so that there are several node ranges, each with several chunks."""
    spark_settings["spark.kithgraph.taskMemory"] = "192k"
    monkeypatch.setattr(backend_selection, "should_use_threads", lambda task_count: True)


def assert_matches_reference(table, is_weighted):
    weights, index = np.zeros((len(IDS), len(IDS))), pd.Index(IDS)
    positions = index.get_indexer(EDGES.src), index.get_indexer(EDGES.dst)
    weights[positions] = EDGES.weight if is_weighted else 1
    initial_vectors = np.empty((len(IDS), 16), np.float32)
    _fill_uniform(hash_ids(pa.array(IDS)), initial_vectors)
    expected = reference.compute_vectors(weights, initial_vectors)
    np.testing.assert_allclose(get_vectors(table), expected, atol=1e-4)
    assert table.degree[IDS].tolist() == np.count_nonzero(weights + weights.T, axis=1).tolist()


@pytest.mark.parametrize("weight", ["weight", "none"])
def test_vectors_match_reference(weight):
    assert_matches_reference(embed(EDGES, weight=weight), is_weighted=weight != "none")


def test_clusters_recover_communities_of_unequal_size_in_descending_order(partitions):
    table = embed(EDGES, weight="weight", clusters=4)
    assert_matches_reference(table, is_weighted=True)
    assert np.mean(table.cluster[IDS] == COMMUNITIES) > 0.98


def test_result_does_not_depend_on_task_memory(request):
    expected = embed(EDGES, dimensions=64, clusters=7)
    request.getfixturevalue("small_tasks")
    table = embed(EDGES, dimensions=64, clusters=7)
    np.testing.assert_allclose(get_vectors(table), get_vectors(expected), atol=1e-5)
    assert table.cluster.equals(expected.cluster)
    assert sorted(table.cluster.unique()) == list(range(7))


def test_shards_fit_task_memory_and_only_the_last_pass_is_kept(small_tasks, monkeypatch):
    monkeypatch.setattr("kithgraph.runtime.shared_directory._MAX_INLINE_BYTES", 0)
    graph = build_graph(Table.from_arrow(pa.table(EDGES[["src", "dst"]].to_dict("list"))), "").graph
    partitions = build_row_partitions(graph, 64)
    directory = compute_vectors(graph, partitions, 64).matrix.directory.store.disk_path
    shard_sizes = [path.stat().st_size for path in directory.glob("vectors-*")]
    assert sum(shard_sizes) == graph.node_count * 64 * 4
    assert max(shard_sizes) <= (192 << 10) / 3


def test_result_does_not_depend_on_row_order_direction_or_weight_scale():
    expected = get_vectors(embed(EDGES, weight="weight"))
    reversed_edges = EDGES.rename(columns={"src": "dst", "dst": "src"})
    for edges in (
        reversed_edges.sample(frac=1, random_state=0),
        EDGES.assign(weight=EDGES.weight * 5e307),
        EDGES.assign(weight=EDGES.weight * 1e-300),
    ):
        np.testing.assert_allclose(get_vectors(embed(edges, weight="weight")), expected, atol=1e-5)
    undirected = get_vectors(embed(EDGES, undirected=True))
    np.testing.assert_allclose(undirected, get_vectors(embed(EDGES)), atol=1e-5)


def test_similarity_and_its_laplacian_give_the_vectors_of_the_weighted_graph():
    laplacian = kithgraph.laplacian(EDGES, output_type="arrow")
    assert_matches_reference(embed(similarity=EDGES), is_weighted=True)
    assert_matches_reference(embed(laplacian=laplacian), is_weighted=True)


def test_self_loops_are_reported_as_skipped_but_a_laplacians_diagonal_is_not(caplog):
    entries = {"row": [1, 1, 2, 2, 3], "col": [1, 2, 1, 2, 3], "value": [1, -1, -1, 1, 0]}
    assert embed(laplacian=pa.table(entries)).degree.to_dict() == {1: 1, 2: 1, 3: 0}
    assert "skipped" not in caplog.text
    embed(similarity=pa.table({"src": [1, 1], "dst": [1, 2], "weight": [1.0, 1.0]}))
    assert "skipped 1 self-loops" in caplog.text


@pytest.mark.parametrize("dimensions", [4, 128])
def test_small_change_with_added_nodes_keeps_vectors_and_signs(dimensions):
    added = to_edges((new_id, IDS[i]) for new_id in (-2, -1) for i in range(0, 100, 20))
    before = get_vectors(embed(EDGES, dimensions=dimensions))
    changed = pd.concat([EDGES.sample(frac=0.99, random_state=0)[["src", "dst"]], added])
    products = before * get_vectors(embed(changed, dimensions=dimensions))
    assert np.median(products.sum(axis=1)) > 0.98
    assert (products.sum(axis=0) / (before**2).sum(axis=0)).min() > 0.9


@pytest.mark.parametrize("component_size", [2, 3, 12])
def test_small_components_do_not_use_up_dimensions(component_size):
    starts = range(20_000, 20_000 + len(IDS), component_size)
    cliques = [itertools.combinations(range(start, start + component_size), 2) for start in starts]
    edges = pd.concat([EDGES[["src", "dst"]], to_edges(itertools.chain(*cliques))])
    table = embed(edges, dimensions=8, clusters=8)
    vectors, expected = get_vectors(table), get_vectors(embed(EDGES, dimensions=8))
    assert np.corrcoef((vectors @ vectors.T).ravel(), (expected @ expected.T).ravel())[0, 1] > 0.9
    assert adjusted_rand_score(COMMUNITIES, table.cluster[IDS]) > 0.9


@pytest.mark.parametrize(
    "pairs",
    [
        [(1, 2)],
        [(0, leaf) for leaf in range(1, 30)],
        [(node, node + 1) for node in range(40)],
        [(2 * pair, 2 * pair + 1) for pair in range(50)],
        itertools.combinations("abcdef", 2),
    ],
    ids=["edge", "star", "path", "pairs", "clique"],
)
def test_degenerate_graphs_give_unit_vectors(pairs):
    table = embed(to_edges(pairs), dimensions=128, clusters=2)
    np.testing.assert_allclose(np.linalg.norm(np.stack(table.embedding), axis=1), 1, atol=1e-5)
    assert set(table.cluster) <= {0, 1}


def test_nodes_without_positive_edges_get_zero_vectors(small_tasks, tmp_path):
    isolated = [(node, node, 1.0) for node in range(20_000, 21_600)] + [(-1, -2, 0), (-3, -4, -1)]
    edges = pd.concat([EDGES, pd.DataFrame(isolated, columns=EDGES.columns)])
    options = {"weight": "weight", "dimensions": 16, "clusters": 4}
    stored = kithgraph.publish("embed", tmp_path / "out", graph=edges, **options)
    assert stored.facts == {"nodes": len(IDS) + 1604, "isolated_nodes": 1604, "clusters": 4}
    table = stored.table().to_arrow().to_pandas().set_index("user_id")
    assert_matches_reference(table, is_weighted=True)
    assert not np.stack(table.drop(IDS).embedding).any()
    assert adjusted_rand_score(COMMUNITIES, table.cluster[IDS]) > 0.95


def test_bipartite_sides_share_clusters_and_use_every_dimension():
    edges = EDGES[["src", "dst"]].astype({"dst": str}).assign(dst=lambda e: "item " + e.dst)
    table = kithgraph.embed(edges, bipartite=True, dimensions=8, clusters=4, output_type="arrow")
    assert table.schema.names == ["user_id", "embedding", "cluster", "side", "degree"]
    assert table.schema.field("embedding").type == pa.list_(pa.float32())
    rows = table.to_pandas()
    assert rows.side.value_counts().to_dict() == edges.nunique().to_dict()
    positions = pd.Index(IDS).get_indexer(rows.user_id.str.removeprefix("item ").astype(int))
    assert adjusted_rand_score(COMMUNITIES[positions], rows.cluster) > 0.9
    singular_values = np.linalg.svd(np.stack(rows.embedding[rows.side == "src"]))[1]
    assert singular_values[-1] > 0.2 * singular_values[0]


@pytest.mark.filterwarnings("error::UserWarning")
def test_report_lists_cluster_sizes_and_best_connected_members(tmp_path):
    star = [("hub", leaf) for leaf in "abcdef"]
    edges = to_edges([*star, ("e", "f"), ("x", "y"), ("y", "z"), ("x", "z")])
    stored = kithgraph.publish("embed", tmp_path / "clusters", graph=edges, clusters=2)
    summary, [chart, table] = describe_embeddings(stored)
    assert summary == "embedded 10 nodes in 128 dimensions and 2 clusters"
    assert chart.caption.startswith("The vectors of 10 nodes")
    assert table.rows == [
        (0, 7, "hub (6), e (2), f (2), a (1), b (1)"),
        (1, 3, "x (2), y (2), z (2)"),
    ]
    stored = kithgraph.publish("embed", tmp_path / "edge", graph=edges[:1])
    _, [chart] = describe_embeddings(stored)
    assert chart.caption.startswith("The vectors of 2 nodes")


def test_merging_matches_reference_and_skips_empty_subclusters():
    weights = np.random.default_rng(0).random((12, 12)) ** 6
    weights += weights.T
    parents = merge_subclusters(np.pad(weights, (0, 1)), np.append(np.arange(1, 13), 0), 3)[:12]
    clusters = {frozenset(np.flatnonzero(parents == cluster).tolist()) for cluster in range(3)}
    assert clusters == reference.merge_by_modularity(weights, 3, resolution=0.8)


def test_more_clusters_than_code_length_are_recovered():
    cliques = [itertools.combinations(range(start, start + 6), 2) for start in range(0, 900, 6)]
    ring = [(start, (start + 7) % 900) for start in range(0, 900, 6)]
    table = embed(to_edges(itertools.chain(ring, *cliques)), dimensions=128, clusters=150)
    assert table.cluster.nunique() == 150
    assert adjusted_rand_score(table.index // 6, table.cluster) > 0.95


def test_refinement_moves_mislabelled_nodes_but_empties_no_cluster():
    graph = build_graph(Table.from_arrow(pa.table(EDGES[["src", "dst"]].to_dict("list"))), "").graph
    expected = COMMUNITIES[np.argsort(IDS)]
    labels = expected.astype(np.int32)
    labels[::15] = (labels[::15] + 1) % 4
    labels[[1, 2, 3]] = expected[[1, 2, 3]] = 4  # Three unrelated nodes.
    directory = graph.ids.directory
    clusters = NodeLabels(directory, [directory.save_value(labels)], np.arange(5, dtype=np.int32))
    refined = refine_clusters(clusters, build_row_partitions(graph, 5)).read_labels(0)
    assert np.mean(refined == expected) > 0.99
    assert np.flatnonzero(refined == 4).tolist() == [1, 2, 3]


def test_fewer_distinct_vectors_than_clusters_is_reported(caplog):
    star = to_edges((0, leaf) for leaf in range(1, 30))
    assert embed(star, clusters=5).cluster.nunique() <= 2
    assert "--clusters is 5, but" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"graph": EDGES, "similarity": EDGES}, "exactly one of"),
        ({"similarity": EDGES, "undirected": True}, "--undirected applies only with --graph"),
        ({"graph": EDGES, "clusters": 451}, "only 450 nodes"),
        ({"similarity": EDGES.assign(weight=0.0)}, "no edges"),
        ({"laplacian": EDGES.set_axis(["row", "col", "value"], axis=1)}, "not a Laplacian"),
    ],
)
def test_invalid_input_is_rejected(options, message):
    with pytest.raises(kithgraph.UserError, match=message):
        embed(**options)
