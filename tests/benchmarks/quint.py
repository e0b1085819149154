"""The figures of docs/benchmarks/quint.md: python -m tests.benchmarks.quint [CASE...]

`latency` times the prepared graphs that KITHGRAPH_BENCH_GRAPHS lists, separated by commas, or else
R-MAT graphs of its own.
"""

import json
import os
import sys
import time

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kithgraph.commands import COMMANDS
from kithgraph.evaluation.quint import protocols
from kithgraph.evaluation.quint.ground_truth import read_groups
from kithgraph.evaluation.quint.scorers import ScorerFactory, TunedSettings
from kithgraph.graphs.loading import load_graph
from kithgraph.proximity.engine import QueryEngine, fit_method
from kithgraph.proximity.graph import Query, open_walk_graph
from kithgraph.proximity.matrices import build_weight_matrix, compute_series_order, normalize_rows
from kithgraph.proximity.online import Proximity
from kithgraph.proximity.settings import QuerySettings
from kithgraph.ranking.filters.masks import ItemMasks
from kithgraph.ranking.significance import estimate_mean
from kithgraph.runtime.jars import get_graphframes_packages
from kithgraph.tables.settings import EdgeReadOptions, InputSpec
from tests.benchmarks.harness import (
    DATA,
    KITHGRAPH,
    PYTHON,
    ROOT,
    create_workspace,
    format_speedup,
    print_row,
    time_command,
)
from tests.proximity import graphs as small

PEERS = ROOT / "tests" / "benchmarks" / "quint_peers.py"
SLASHDOT = DATA / "graphs" / "soc-Slashdot0902.txt.gz"
PEER_TIMEOUT_SECONDS = float(os.environ.get("KITHGRAPH_BENCH_PEER_SECONDS", 900))
PEER_RESTART = 0.5
TWITTER = DATA / "twitter"
GRAPHS = {
    "Slashdot": ("soc-Slashdot0902.txt.gz", {}),
    "Wiki-Vote": ("Wiki-Vote.txt", {}),
    "Advogato": ("out.advogato", {"src": 1, "dst": 2}),
    "Bitcoin OTC": ("soc-sign-bitcoinotc.csv", {"src": 1, "dst": 2}),
    "hamsterster": ("soc-hamsterster.edges", {"undirected": True}),
    "Enron": ("email-Enron.txt.gz", {}),
    "OpenFlights": ("openflights-routes.dat", {"src": 3, "dst": 5}),
    "GrQc": ("ca-GrQc.txt", {}),
    "Last.fm Asia": ("lastfm_asia_edges.csv", {"undirected": True}),
}


def benchmark_link_prediction(workspace):
    """Print MAP at 1,000 on revealed links for rwr and margin: three splits of 200 queries."""
    gains = []
    for name, (file, read_options) in GRAPHS.items():
        full_graph = _load_query_graph(DATA / "graphs" / file, **read_options)
        precisions = {"rwr": [], "margin": []}
        for seed in (101, 102, 103):
            rng = np.random.default_rng(seed)
            users = protocols.sample_users(full_graph, 200, rng)
            train = protocols.hide_edges(full_graph, users, 1 / 2, True, rng)
            cases = list(protocols.generate_revealed_link_cases(full_graph, train, users, rng))
            for method, method_precisions in precisions.items():
                engine = _build_engine(train, method=method, top_k=1000)
                method_precisions += [
                    _compute_average_precision(engine.run_query(*q).top.nodes, hits)
                    for q, hits, _ in cases
                ]
        baseline, measured = (
            np.array(method_precisions) for method_precisions in precisions.values()
        )
        gains.append(measured.mean() / baseline.mean())
        error = estimate_mean(measured - gains[-1] * baseline)[1] / baseline.mean()
        print_row(
            name,
            f"{baseline.mean():.3f}",
            f"{measured.mean():.3f}",
            f"{gains[-1]:.2f} ± {error:.2f}",
        )
    print_row("Mean", "", "", f"{np.mean(gains):.2f}")


def benchmark_astro_split(workspace):
    """Print each method's MAP on the QUINT authors' split and queries."""
    hidden = pq.read_table(DATA / "astro" / "test.parquet").to_pandas().groupby("src").dst.agg(set)
    queries = pq.read_table(DATA / "astro" / "queries.parquet").to_pylist()
    for method in (
        "rwr",
        "margin",
        "localized",
    ):
        graph = Proximity(DATA / "astro" / "train.parquet", method=method, top_k=10_000)
        precisions = [
            _compute_average_precision(
                graph.query(q["source"], q["positives"], q["negatives"]).nodes,
                list(hidden[q["source"]] - {*q["positives"], *q["negatives"]}),
            )
            for q in queries
        ]
        print_row(method, "{:.3f} ± {:.3f}".format(*estimate_mean(precisions)))


def benchmark_twitter_lists(workspace):
    """Print MAP at 200 on Twitter lists, for all owners and for each half of them."""
    stored_graph = load_graph(
        InputSpec("edges", str(TWITTER / "follows.parquet"), EdgeReadOptions())
    )
    graph = open_walk_graph(stored_graph)
    rng = np.random.default_rng(101)
    groups_input = InputSpec("groups", str(TWITTER / "lists.parquet"), EdgeReadOptions())
    groups = read_groups(groups_input, stored_graph.open(), graph)
    engine = _build_engine(graph, top_k=200, keep_neighbours=True)
    cosine = ScorerFactory(graph).build_scorers(TunedSettings({}, 0.5, 0.05, None), True)[
        "follower-cosine"
    ]
    precisions, owners = [], []
    for query, hits, _ in protocols.generate_group_cases(graph, groups, rng):
        owners.append(query.source)
        others = np.setdiff1d(graph.get_followees(query.source), np.append(*query[1:]))
        by_cosine = others[np.argsort(-cosine(query)[others], kind="stable")][:200]
        precisions.append(
            [
                _compute_average_precision(n, hits)
                for n in (by_cosine, engine.run_query(*query).top.nodes)
            ]
        )
    half = np.unique(owners, return_inverse=True)[1] % 2
    for is_in in half >= 0, half == 0, half == 1:
        baseline, measured = np.array(precisions)[is_in].T
        gain = measured.mean() / baseline.mean()
        error = estimate_mean(measured - gain * baseline)[1] / baseline.mean()
        print_row(
            len(measured),
            f"{baseline.mean():.3f}",
            f"{measured.mean():.3f}",
            f"{gain:.3f} ± {error:.3f}",
        )


def benchmark_node_features(workspace):
    """Print recall at 20 on ten random tenths of Last.fm Asia, without and with the countries."""
    edges = pd.read_csv(DATA / "graphs" / "lastfm_asia_edges.csv", names=["src", "dst"])
    countries = pd.read_csv(
        DATA / "graphs" / "lastfm_asia_target.csv", header=0, names=["node", "country"]
    )
    country_by_node = countries.set_index("node").country

    def measure_split(seed, features):
        is_hidden = np.random.default_rng(seed).random(len(edges)) < 0.1
        hidden = edges[is_hidden].to_numpy()
        hidden = pd.DataFrame(np.vstack([hidden, hidden[:, ::-1]]), columns=["query_id", "node"])
        options = {"graph": edges[~is_hidden], "undirected": True, "node_features": features}
        out = _publish_command("quint", workspace / "quint", **options)
        rankings = pd.read_parquet(out / "rankings")
        hits = hidden.merge(rankings, how="left")
        is_local = rankings.query_id.map(country_by_node) == rankings.node.map(country_by_node)
        return hits["rank"].notna().groupby(hits.query_id).mean().mean(), is_local.mean()

    recalls = []
    for name, features in ("Without", None), ("With", countries):
        split_recalls, local_fractions = np.array(
            [measure_split(seed, features) for seed in range(101, 111)]
        ).T
        recalls.append(split_recalls)
        print_row(name, f"{split_recalls.mean():.3f}", f"{local_fractions.mean():.0%}")
    print_row("Gain", "{:+.4f} ± {:.4f}".format(*estimate_mean(recalls[1] - recalls[0])), "")


def benchmark_implicit_on_twitter(workspace):
    _compare_with_implicit(workspace, pq.read_table(TWITTER / "follows.parquet"))


def benchmark_implicit_on_rmat(workspace):
    edges = duckdb.sql(
        f"SELECT DISTINCT * FROM '{_generate_rmat(workspace, 20)}/*.parquet' ORDER BY ALL"
    )
    _compare_with_implicit(workspace, pa.table(edges))


def _compare_with_implicit(workspace, edges):
    """Print time and recall at 20 of quint and `implicit`, with a tenth of `edges` hidden."""
    is_hidden = np.random.default_rng(101).random(len(edges)) < 0.1
    train = workspace / "train.parquet"
    test = workspace / "test.parquet"
    pq.write_table(edges.filter(~is_hidden), train)
    pq.write_table(edges.filter(is_hidden), test)

    def compute_recall(rankings):
        return duckdb.sql(f"""
            SELECT round(avg(hits / least(hidden, 20)), 3) FROM (
                SELECT count(node) AS hits, count(*) AS hidden FROM '{test}'
                LEFT JOIN '{rankings}' ON query_id = src AND node = dst GROUP BY src)
        """).fetchall()[0][0]

    measured = time_command(*KITHGRAPH, "quint", "--graph", train, "--out", workspace / "ours")
    print_row(
        "kithgraph",
        measured,
        compute_recall(workspace / "ours/rankings/*.parquet"),
        _read_facts(workspace / "ours")["depth"],
    )
    peer = time_command(
        *PYTHON, PEERS, "implicit", train, workspace / "peer.parquet", timeout=PEER_TIMEOUT_SECONDS
    )
    print_row(
        "implicit",
        peer,
        compute_recall(workspace / "peer.parquet") if peer.finished else "",
        format_speedup(measured, peer),
    )


def benchmark_negative_labels(workspace):
    """Print a planted community's node count in the top 20, without and with 3 negatives in it."""
    for size, degree in [(40, 8), (200, 20), (1000, 10)]:
        community_counts = []
        for seed in range(100, 120):
            graph = small.create_two_communities(size, degree, seed)
            source = 2 * size
            non_neighbours = np.setdiff1d(np.arange(size), graph[[source]].indices)
            negatives = np.random.default_rng(seed).choice(non_neighbours, 3, replace=False)
            engine = small.create_engine(graph)
            tops = [small.run_query(engine, source, [], n).top.nodes for n in ([], negatives)]
            community_counts.append([(top < size).sum() for top in tops])
        print_row(size, degree, *(f"{mean:.1f}" for mean in np.mean(community_counts, axis=0)))


def benchmark_accuracy(workspace):
    """Print recall at 20 against power iteration on each query's edited graph."""
    rmat = _load_query_graph(_generate_rmat(workspace, 20), undirected=True)
    for name, graph in [("Slashdot", _load_query_graph(SLASHDOT)), ("R-MAT 20", rmat)]:
        engine = _build_engine(graph)
        c = 1 - engine.method.calibration.restart_probability
        matrix = normalize_rows(build_weight_matrix(graph)).T
        fields = []
        for queries in _generate_hard_queries(graph):
            answers = [engine.run_query(*query) for query in queries]
            sources = [query.source for query in queries]
            columns = np.arange(len(queries))
            visits = np.zeros((graph.node_count, len(queries)))
            for _ in range(compute_series_order(c, 1e-6)):
                at_source = visits[sources, columns]
                visits = c * (matrix @ visits)
                visits[sources, columns] += 1
                for k, answer in enumerate(answers):
                    visits[answer.edit.f.nodes, k] += c * at_source[k] * answer.edit.f.values
            exact = [
                protocols.select_top_nodes(graph, q, visits[:, k], 20)
                for k, q in enumerate(queries)
            ]
            recalls = [
                np.isin(top, a.top.nodes).mean() for top, a in zip(exact, answers, strict=True)
            ]
            fields.append(f"{np.mean(recalls):.3f}")
        print_row(name, engine.method.calibration.depth, *fields)


def benchmark_networkit(workspace, count=2000):
    edges = _generate_rmat(workspace, 20)
    queries = _generate_queries(workspace, edges, count, undirected=True)
    measured = _time_quint(edges, queries, workspace / "ours", "--undirected")
    peer = time_command(
        *PYTHON,
        PEERS,
        "networkit",
        edges,
        queries,
        PEER_RESTART,
        workspace / "peer",
        timeout=PEER_TIMEOUT_SECONDS,
    )
    print_row(
        f"{count:,} queries, R-MAT 20", measured, "NetworKit", peer, format_speedup(measured, peer)
    )


def benchmark_graphframes(workspace):
    edges = workspace / "slashdot.parquet"
    columns = {"src": "BIGINT", "dst": "BIGINT"}
    duckdb.read_csv(str(SLASHDOT), skiprows=4, sep="\t", columns=columns).write_parquet(str(edges))
    queries = _generate_queries(workspace, edges, 1000, positives=0, negatives=0)
    measured = _time_quint(edges, queries, workspace / "ours")
    submit = "spark-submit --master local[*] --driver-memory 16g --conf spark.ui.enabled=false"
    arguments = "graphframes", edges, queries, PEER_RESTART
    peer = time_command(
        *submit.split(),
        "--packages",
        get_graphframes_packages(),
        PEERS,
        *arguments,
        workspace / "peer",
        timeout=PEER_TIMEOUT_SECONDS,
    )
    print_row(
        "1,000 sources, Slashdot", measured, "GraphFrames", peer, format_speedup(measured, peer)
    )


def benchmark_latency(workspace):
    """Print single-query latency on one core, and recall at 20 against a tolerance of 1e-11."""
    graph_paths = [path for path in os.environ.get("KITHGRAPH_BENCH_GRAPHS", "").split(",") if path]
    for path in graph_paths or [
        _publish_command("graph", workspace / f"graph{s}", edges=_generate_rmat(workspace, s))
        for s in (16, 20)
    ]:
        rows = pq.read_table(_generate_queries(workspace, path, 1000)).to_pylist()
        queries = [(query["source"], query["positives"], query["negatives"]) for query in rows]
        open_ms, graph = _time_call_ms(Proximity, path)
        times, answers = zip(
            *(_time_call_ms(graph.query, *query) for query in queries), strict=True
        )
        tight = Proximity(path, tolerance=1e-11)
        recalls = [
            np.isin(tight.query(*query).nodes, answer.nodes).mean()
            for query, answer in zip(queries[:50], answers, strict=False)
        ]
        fields = (
            f"{milliseconds:,.1f} ms" for milliseconds in (*np.percentile(times, [50, 99]), open_ms)
        )
        ok = sum(answer.status == "ok" for answer in answers)
        print_row(
            f"{_load_query_graph(path).edge_count:,}",
            *fields,
            f"{np.mean(recalls):.3f}",
            graph.calibration.depth,
            ok,
        )


def benchmark_million_queries(workspace):
    graph = _publish_command("graph", workspace / "slashdot", edges=SLASHDOT)
    for count in (100_000, 1_000_000):
        options = "--tolerance", 1e-3, "--conf", "spark.driver.maxResultSize=1m"
        queries = _generate_queries(workspace, graph, count, positives=2, negatives=0)
        run = _time_quint(graph, queries, workspace / f"answers{count}", *options)
        ok = _read_facts(workspace / f"answers{count}")["statuses"]["ok"]
        print_row(
            f"{count:,}", f"{ok:,}", run, f"{run.driver_gb:.2f} GB", f"{run.memory_gb:.2f} GB"
        )


def _generate_hard_queries(graph, count=16):
    """Yield query batches: ordinary, with hub sources, with hub labels, and with 400 labels."""
    rng = np.random.default_rng(1)
    degrees = np.diff(graph.out.offsets)
    users = np.flatnonzero(degrees)
    hubs = np.argsort(-degrees)[:100]
    for sources, labels, size in [
        (users, users, 5),
        (hubs, users, 5),
        (users, hubs, 5),
        (users, users, 200),
    ]:
        yield [
            Query(int(source), *np.sort(rng.choice(labels, (2, size), False).astype(np.int32)))
            for source in rng.choice(sources, count, replace=False)
        ]


def _compute_average_precision(ranking, relevant):
    hits = np.isin(ranking, relevant)
    return (hits.cumsum() / np.arange(1, len(hits) + 1))[hits].sum() / len(relevant)


def _load_query_graph(source, **read_options):
    return open_walk_graph(
        load_graph(InputSpec("edges", str(source), EdgeReadOptions(**read_options)))
    )


def _build_engine(graph, **options):
    settings = QuerySettings(graph=None, **options)
    return QueryEngine(graph, settings, fit_method(graph, settings), ItemMasks())


def _publish_command(name, out, **options):
    COMMANDS[name].publish(COMMANDS[name].settings_class(**options), str(out), overwrite=True)
    return out


def _generate_rmat(workspace, scale):
    time_command(
        *KITHGRAPH, "generate", "graph", "--scale", scale, "--out", workspace / f"rmat{scale}"
    )
    return workspace / f"rmat{scale}"


def _generate_queries(workspace, graph, count, **options):
    return _publish_command(
        "generate queries", workspace / "queries", graph=graph, count=count, **options
    )


def _time_quint(graph, queries, out, *options):
    return time_command(
        *KITHGRAPH, "quint", "--graph", graph, "--queries", queries, "--out", out, *options
    )


def _read_facts(out):
    return json.loads((out / "_manifest.json").read_text())["facts"]


def _time_call_ms(function, *arguments):
    """Return the milliseconds that `function(*arguments)` takes, and its result."""
    started = time.perf_counter()
    result = function(*arguments)
    return 1000 * (time.perf_counter() - started), result


CASES = {
    "quality": benchmark_link_prediction,
    "astro": benchmark_astro_split,
    "lists": benchmark_twitter_lists,
    "features": benchmark_node_features,
    "communities": benchmark_negative_labels,
    "accuracy": benchmark_accuracy,
    "twitter": benchmark_implicit_on_twitter,
    "rmat": benchmark_implicit_on_rmat,
    "networkit": benchmark_networkit,
    "graphframes": benchmark_graphframes,
    "latency": benchmark_latency,
    "million": benchmark_million_queries,
}

if __name__ == "__main__":
    for name, run_case in CASES.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            with create_workspace() as workspace:
                run_case(workspace)
