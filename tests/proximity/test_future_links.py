"""A dated graph trains on its latest periods, and its suggestions use recency."""

import numpy as np
import pandas as pd
import pytest

from kithgraph.graphs.loading import load_graph
from kithgraph.proximity.online import Proximity
from kithgraph.proximity.settings import QuerySettings
from kithgraph.proximity.training_data import prepare_training
from tests.proximity.graphs import compute_quint_tables

USER_COUNT = 600


def create_dated_edges(period_count=12, bipartite=False, seed=0):
    """Return follows of ten targets that are replaced one at a time, over `period_count` years."""
    rng = np.random.default_rng(seed)
    progress = np.sort(rng.random(8000))
    targets = (60 * progress + 10 * rng.random(len(progress))).astype(int)
    edges = pd.DataFrame({"src": rng.integers(USER_COUNT, size=len(progress)), "dst": targets})
    edges["dst"] += 0 if bipartite else USER_COUNT
    edges["created_at"] = 2000 + (period_count * progress).astype(int)
    return edges.drop_duplicates(["src", "dst"], ignore_index=True)


def compute_recall(edges, **options):
    """Return the fraction of the last year's edges that are in a top 5 from the earlier years."""
    is_later = edges.created_at == edges.created_at.max()
    train = edges[~is_later].reset_index(drop=True)
    test = edges[is_later & edges.dst.isin(train.dst)]
    rankings = compute_quint_tables(train, top_k=5, **options)["rankings"]
    return len(test.merge(rankings, left_on=["src", "dst"], right_on=["query_id", "node"])) / len(
        test
    )


@pytest.mark.parametrize("bipartite", [False, True])
def test_times_improve_recall_of_future_links(bipartite):
    edges = create_dated_edges(24, bipartite)
    undated_recall = compute_recall(edges, bipartite=bipartite, time="none")
    assert compute_recall(edges, bipartite=bipartite) > max(0.3, 2 * undated_recall)


def test_small_graph_trains_on_four_consecutive_periods():
    edges = create_dated_edges(8)
    graph = load_graph(QuerySettings(graph=edges).get_input("graph"), uses_times=True)
    _, holdout = prepare_training(graph)
    edge_counts = [(p.graph.edge_count, p.later_graph.edge_count) for p in holdout.list_periods()]
    assert edge_counts == [
        ((edges.created_at < year).sum(), (edges.created_at <= year).sum())
        for year in (2007, 2006, 2005, 2004)
    ]


def test_only_the_order_of_times_matters():
    edges = create_dated_edges()
    in_days = edges.assign(created_at=pd.to_datetime(17_000 + edges.created_at, unit="D"))
    expected = compute_quint_tables(edges)["rankings"]
    actual = compute_quint_tables(in_days.sample(frac=1, random_state=0))["rankings"]
    assert actual.node.tolist() == expected.node.tolist()


@pytest.mark.parametrize("period_count", [1, 2])
def test_graph_with_too_few_distinct_times_is_trained_as_undated(period_count):
    edges = create_dated_edges(period_count)
    expected = compute_quint_tables(edges, time="none")["rankings"]
    assert compute_quint_tables(edges)["rankings"].node.tolist() == expected.node.tolist()


def test_trending_nodes_are_not_suggested_across_components():
    island = pd.DataFrame({"src": [-1, -2, -2], "dst": [-3, -3, -4], "created_at": 2011})
    rankings = compute_quint_tables(pd.concat([create_dated_edges(), island]))["rankings"]
    assert ((rankings.query_id < 0) == (rankings.node < 0)).all()
    assert -4 in rankings[rankings.query_id == -1].node.tolist()


def test_single_queries_match_the_batch_and_accept_feedback():
    edges = create_dated_edges()
    rankings = compute_quint_tables(edges)["rankings"]
    proximity = Proximity(edges)
    suggested = proximity.query(7).nodes
    assert suggested == rankings[rankings.query_id == 7].node.tolist()
    with_feedback = proximity.query(7, positives=suggested[1:2], negatives=suggested[:1])
    assert with_feedback.preferences_met == 1
    new_account = proximity.query(10**6, positives=suggested[:2])
    assert new_account.status == "new_source"
    assert len(new_account.nodes) == 20
