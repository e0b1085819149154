"""python -m tests.benchmarks.embeddings [blogcatalog] [countries] [peers] [executors] [COPIES ...]

COPIES replaces the numbers of copies of Twitter: 8 for `peers`, and 8 and 64 for `executors`.
"""

import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from sklearn.cluster import SpectralClustering
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import normalized_mutual_info_score
from sklearn.model_selection import ShuffleSplit
from sklearn.multiclass import OneVsRestClassifier

import kithgraph
from tests.benchmarks.embeddings_peers import PEERS, read_adjacency
from tests.benchmarks.harness import (
    DATA,
    KITHGRAPH,
    PYTHON,
    build_cluster_options,
    create_workspace,
    format_speedup,
    print_row,
    time_command,
)
from tests.benchmarks.scaled_graphs import scramble_ids, write_scaled_graph

PEER_TIMEOUT_SECONDS = 180


def benchmark_blogcatalog(workspace, _copy_counts):
    edges, labels = (DATA / "blogcatalog" / f"{name}.parquet" for name in ("edges", "labels"))
    kithgraph.publish("embed", workspace / "out", graph=edges)
    scores = compute_micro_f1(workspace / "out", pd.read_parquet(labels), split_count=10)
    print_row("BlogCatalog, Micro-F1", f"{scores.mean():.2f} ± {scores.std(ddof=1) / 10**0.5:.2f}")


def benchmark_countries(workspace, _copy_counts):
    """Compare the NMI of 18 clusters with Last.fm Asia's countries, for each input of `embed`."""
    import igraph
    import leidenalg

    edges = pd.read_csv(DATA / "graphs" / "lastfm_asia_edges.csv", names=["src", "dst"])
    countries = pd.read_csv(DATA / "graphs" / "lastfm_asia_target.csv", index_col="id").target
    edges.to_parquet(workspace / "edges.parquet")
    ids, adjacency = read_adjacency(workspace / "edges.parquet")

    def print_scores(name, clusterings):
        scores = [normalized_mutual_info_score(countries[ids], labels) for labels in clusterings]
        print_row(name, f"{np.mean(scores):.3f}", f"{min(scores):.3f} to {max(scores):.3f}")

    def cluster_nodes(id_offset=0, **inputs):
        table = kithgraph.embed(**inputs, clusters=18, output_type="pandas")
        return table.set_index("user_id").cluster.reindex(ids + id_offset, fill_value=-1)

    print_scores("embed --graph", [cluster_nodes(graph=edges)])
    offsets = range(10_000, 110_000, 10_000)  # The ids' hashes seed `embed`.
    print_scores("embed --graph, other ids", [cluster_nodes(n, graph=edges + n) for n in offsets])
    for name, options in {"linked pairs": {}, "top 20": {"top_k": 20}}.items():
        similarity = kithgraph.similarity(edges, undirected=True, output_type="arrow", **options)
        print_scores(f"embed --similarity, {name}", [cluster_nodes(similarity=similarity)])
    graph, objective = igraph.Graph(edges.to_numpy().tolist()), leidenalg.ModularityVertexPartition
    partitions = (leidenalg.find_partition(graph, objective, seed=seed) for seed in range(10))
    print_scores("Leiden", [partition.membership for partition in partitions])
    for method in "kmeans", "cluster_qr":
        options = {"affinity": "precomputed", "assign_labels": method}
        models = (SpectralClustering(18, random_state=seed, **options) for seed in range(3))
        print_scores(
            f"SpectralClustering, {method}",
            [m.fit_predict(adjacency.astype(float)) for m in models],
        )


def benchmark_peers(workspace, copy_counts):
    """Time whole processes, and score how their vectors predict the 100 largest Twitter lists."""
    edges = write_scaled_graph("Twitter", (copy_counts or [8])[0], workspace / "edges")
    lists = pd.read_parquet(DATA / "twitter" / "lists.parquet").members
    members = lists[lists.map(len).nlargest(100).index].explode()
    labels = pd.DataFrame({"node": scramble_ids(members.to_numpy(int)), "label": members.index})
    compile_kernels(workspace)
    timing = time_command(*KITHGRAPH, "embed", "--graph", edges, "--out", workspace / "out")
    score = compute_micro_f1(workspace / "out", labels, split_count=3).mean()
    print_row("embed", timing, "", f"{timing.memory_gb:.1f} GB", f"Micro-F1 {score:.1f}")
    for name in PEERS:
        output = workspace / f"{name}.parquet"
        command = *PYTHON, "-m", "tests.benchmarks.embeddings_peers", name, edges, output
        peer = time_command(*command, timeout=PEER_TIMEOUT_SECONDS)
        score = compute_micro_f1(output, labels, split_count=3).mean() if peer.finished else np.nan
        speedup = format_speedup(timing, peer)
        print_row(name, peer, speedup, f"{peer.memory_gb:.1f} GB", f"Micro-F1 {score:.1f}")


def benchmark_executors(workspace, copy_counts):
    """Time `embed --clusters` on two executors, with each Python process's peak resident size."""
    compile_kernels(workspace)
    for copy_count in copy_counts or [8, 64]:
        with create_workspace() as directory:
            edges = write_scaled_graph("Twitter", copy_count, directory / "edges")
            options = "--graph", edges, "--clusters", 20, "--out", directory / "out"
            timing = time_command(*KITHGRAPH, "embed", *options, *build_cluster_options(workspace))
        print_row(
            f"{copy_count} copies",
            timing,
            f"driver {1000 * timing.driver_resident_gb:,.0f} MB",
            f"worker {1000 * timing.worker_resident_gb:,.0f} MB",
        )


def compile_kernels(workspace):
    edges = DATA / "dated" / "digg.parquet"
    time_command(*KITHGRAPH, "embed", "--graph", edges, "--clusters", 2, "--out", workspace / "jit")


def compute_micro_f1(path, labels, split_count):
    """Return the Micro-F1, in percent, of the vectors at `path` for each random 90/10 split.

    One-vs-rest logistic regression predicts as many of the `node, label` rows as a node has.
    """
    targets = pd.crosstab(labels.node, labels.label) > 0
    table = pq.read_table(path, filters=[("user_id", "in", targets.index.tolist())]).to_pandas()
    vectors, targets = np.stack(table.embedding), targets.loc[table.user_id].to_numpy()
    scores = []
    for train, test in ShuffleSplit(split_count, test_size=0.1, random_state=0).split(vectors):
        model = OneVsRestClassifier(LogisticRegression(solver="liblinear"))
        probabilities = model.fit(vectors[train], targets[train]).predict_proba(vectors[test])
        is_predicted = (-probabilities).argsort().argsort() < targets[test].sum(1, keepdims=True)
        scores.append(100 * (is_predicted & targets[test]).sum() / targets[test].sum())
    return np.array(scores)


CASES = {
    "blogcatalog": benchmark_blogcatalog,
    "countries": benchmark_countries,
    "peers": benchmark_peers,
    "executors": benchmark_executors,
}

if __name__ == "__main__":
    copy_counts = [int(argument) for argument in sys.argv[1:] if argument.isdigit()]
    for name in [name for name in CASES if name in sys.argv] or CASES:
        with create_workspace() as workspace:
            CASES[name](workspace, copy_counts)
