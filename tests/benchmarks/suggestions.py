"""python -m tests.benchmarks.suggestions [future] [published] [stability] [executors]

`quint` runs as a whole process with default settings. The baselines are independent SciPy code.
"""

import sys

import numpy as np
import pandas as pd
from scipy import sparse

from tests.benchmarks.harness import (
    DATA,
    KITHGRAPH,
    PYTHON,
    ROOT,
    build_cluster_options,
    create_workspace,
    format_speedup,
    print_row,
    time_command,
)
from tests.benchmarks.scaled_graphs import write_scaled_graph

TOP_K = 20
SOURCES_PER_BLOCK = 500
PEERS = ROOT / "tests" / "benchmarks" / "quint_peers.py"


def benchmark_future_links(workspace):
    """Print Recall@20 of the last tenth of each dated graph's edges."""
    for name, edges, is_undirected in _load_dated_graphs():
        train, test = _split_by_time(edges)
        train.to_parquet(path := workspace / f"{name}.parquet", index=False)
        options = ["--undirected"] if is_undirected else []
        timing, rankings = _run_quint(path, workspace / name, *options)
        if is_undirected:
            train, test = _add_reverse_edges(train), _add_reverse_edges(test)
        known_nodes = np.union1d(train.src, train.dst)
        test = test[test.src.isin(known_nodes) & test.dst.isin(known_nodes)]
        baselines = [
            f"{baseline} {_compute_recall(baseline_rankings, test):.4f}"
            for baseline, baseline_rankings in _rank_with_baselines(train, test.src.unique())
        ]
        print_row(name, f"{_compute_recall(rankings, test):.4f}", timing, *baselines)


def benchmark_published_splits(workspace):
    """Print Recall@20 on LightGCN's splits, and the time beside implicit's ALS."""
    for name in "gowalla", "yelp2018":
        train_path = DATA / "recommendation" / name / "train.parquet"
        test = pd.read_parquet(train_path.with_name("test.parquet"))
        _run_quint(train_path, workspace / f"{name}-warm-up", "--bipartite")
        timing, rankings = _run_quint(train_path, workspace / name, "--bipartite")
        peer_output = workspace / f"{name}-als.parquet"
        peer_timing = time_command(*PYTHON, PEERS, "als", train_path, peer_output)
        print_row(
            name,
            f"{_compute_recall(rankings, test):.4f}",
            timing,
            f"ALS {_compute_recall(pd.read_parquet(peer_output), test):.4f}",
            peer_timing,
            format_speedup(timing, peer_timing),
        )


def benchmark_stability(workspace):
    """Print the fraction of suggestions that change when one model ranks 0.5% more edges."""
    wiki_vote = pd.read_csv(
        DATA / "graphs" / "Wiki-Vote.txt", sep="\t", comment="#", names=["src", "dst"]
    )
    twitter = pd.read_parquet(DATA / "twitter" / "follows.parquet")
    facebook = pd.read_parquet(DATA / "dated" / "facebook.parquet")
    for name, edges, options in (
        ("Twitter", twitter.sample(frac=1, random_state=0), []),
        ("Wiki-Vote", wiki_vote.sample(frac=1, random_state=0), []),
        ("Facebook", facebook.sort_values("created_at", kind="stable"), ["--undirected"]),
    ):
        earlier, later, model = (workspace / f"{name}-{part}" for part in ("a", "b", "model"))
        edges[: int(0.995 * len(edges))].to_parquet(earlier, index=False)
        edges.to_parquet(later, index=False)
        time_command(*KITHGRAPH, "fit-quint", "--graph", earlier, *options, "--out", model)
        before, after = (
            _run_quint(path, f"{path}-out", "--model", model, *options)[1]
            for path in (earlier, later)
        )
        after = after[after.query_id.isin(before.query_id)]
        print_row(name, f"{1 - len(before.merge(after)) / len(after):.1%}")


def benchmark_executors(workspace):
    """Time `graph`, `fit-quint` and `quint` on copies of Twitter, on two separate executors."""
    for copy_count in 8, 64:
        with create_workspace() as directory:
            graph, model = directory / "graph", directory / "model"
            steps = {
                "graph": [
                    "--edges",
                    write_scaled_graph("Twitter", copy_count, directory / "edges"),
                    "--out",
                    graph,
                ],
                "fit-quint": ["--graph", graph, "--out", model],
                "quint": ["--graph", graph, "--model", model, "--out", directory / "out"],
            }
            for name, options in steps.items():
                timing = time_command(*KITHGRAPH, name, *options, *build_cluster_options(workspace))
                print_row(
                    f"{copy_count} copies",
                    name,
                    timing,
                    f"driver {timing.driver_resident_gb:.2f} GB",
                    f"worker {timing.worker_resident_gb:.2f} GB",
                )


def _load_dated_graphs():
    """Yield each graph's name, its `src, dst, created_at` edges, and whether it is undirected."""
    for name in "collegemsg", "digg", "facebook":
        yield name, pd.read_parquet(DATA / "dated" / f"{name}.parquet"), name == "facebook"
    columns = ["src", "dst", "rating", "created_at"]
    ratings = pd.read_csv(DATA / "graphs" / "soc-sign-bitcoinotc.csv", names=columns)
    ratings["created_at"] = pd.to_datetime(ratings.created_at.astype(int), unit="s")
    yield "bitcoin-otc", ratings.drop(columns="rating"), False


def _split_by_time(edges):
    """Return the edges before the time that is nearest to 90% of them, and the others."""
    counts = edges.created_at.value_counts().sort_index()
    earlier_fractions = (counts.cumsum() - counts) / len(edges)
    is_earlier = edges.created_at < (earlier_fractions - 0.9).abs().idxmin()
    return edges[is_earlier], edges[~is_earlier]


def _add_reverse_edges(edges):
    return pd.concat([edges, edges.rename(columns={"src": "dst", "dst": "src"})])


def _run_quint(edges_path, output_directory, *options):
    """Return the timing and the rankings of `quint` for every user."""
    command = [*KITHGRAPH, "quint", "--graph", edges_path, *options, "--out", output_directory]
    timing = time_command(*command)
    return timing, pd.read_parquet(f"{output_directory}/rankings", columns=["query_id", "node"])


def _compute_recall(rankings, test):
    """Return the mean, over the sources in `test`, of the fraction of their edges in `rankings`."""
    hits = test.merge(rankings, left_on=["src", "dst"], right_on=["query_id", "node"])
    return (hits.src.value_counts() / test.src.value_counts()).fillna(0).mean()


def _rank_with_baselines(train, sources):
    """Yield each baseline's name, and its top 20 for `sources` as `query_id, node` rows."""
    shape = (max(train.src.max(), train.dst.max()) + 1,) * 2
    ages = 1 - train.created_at.rank(pct=True).to_numpy()
    links, recent_links, decayed_links = (
        sparse.csr_array((weights, (train.src, train.dst)), shape)
        for weights in (np.ones(len(train)), np.exp(-ages / 0.04), np.exp(-ages / 0.25))
    )
    degrees = links.sum(1)[:, None]
    popularity = recent_links.sum(0)

    def create_path_scorer(first_steps, second_steps):
        second_steps = sparse.csr_array(second_steps)
        return lambda rows: (first_steps[rows] @ second_steps).toarray()

    scorers = {
        "two-step paths": create_path_scorer(links, links),
        "Adamic-Adar": create_path_scorer(links, links / np.log(degrees + 2)),
        "decayed resource allocation": create_path_scorer(
            decayed_links, decayed_links / np.maximum(degrees, 1)
        ),
        "recent popularity": lambda rows: np.tile(popularity, (len(rows), 1)),
    }
    for name, score_rows in scorers.items():
        blocks = []
        for rows in np.array_split(sources, 1 + len(sources) // SOURCES_PER_BLOCK):
            scores = score_rows(rows) + 1e-9 * popularity  # Popular nodes fill short lists.
            scores[links[rows].nonzero()] = scores[np.arange(len(rows)), rows] = -1
            top_nodes = np.argpartition(scores, -TOP_K)[:, -TOP_K:]
            blocks.append(pd.DataFrame({"query_id": rows.repeat(TOP_K), "node": top_nodes.ravel()}))
        yield name, pd.concat(blocks)


CASES = {
    "future": benchmark_future_links,
    "published": benchmark_published_splits,
    "stability": benchmark_stability,
    "executors": benchmark_executors,
}

if __name__ == "__main__":
    for case_name, run_case in CASES.items():
        if case_name in sys.argv[1:] or not sys.argv[1:]:
            with create_workspace() as directory:
                run_case(directory)
