"""Item neighbours, recency and path features, against dense references."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse.csgraph import connected_components

from kithgraph.arrays.scipy_sparse import to_adjacency
from kithgraph.graphs.loading import load_graph
from kithgraph.proximity.accumulator import SparseAccumulator
from kithgraph.proximity.candidates.connectivity import label_components
from kithgraph.proximity.candidates.search_inputs import SearchBudget, SourceProfile
from kithgraph.proximity.features.link_features import FIRST_SCORE, compute_candidate_features
from kithgraph.proximity.graph import SparseVector
from kithgraph.proximity.precomputed import index_graph
from kithgraph.proximity.settings import QuerySettings
from tests.proximity.graphs import create_random_graph

NODE_COUNT = 48
"""Few enough that every item's neighbours are stored."""
EXHAUSTIVE_BUDGET = SearchBudget(False, 100_000, 200, 200)


def open_indexed_graph(edges, **options):
    """Return the `WalkGraph` of the frame `edges`, with everything precomputed."""
    graph = load_graph(QuerySettings(graph=edges, **options).get_input("graph"), uses_times=True)
    return index_graph(graph, uses_times=graph.times is not None).open()


def compute_features(graph, source, held_out=(), budget=EXHAUSTIVE_BUDGET):
    """Return the candidates of `source` without its `held_out` followees, and their features."""
    held_out = np.array(held_out, np.int32)
    followees = SparseVector.from_nodes(np.setdiff1d(graph.get_followees(source), held_out))
    profile = SourceProfile(source, followees, graph.get_followers(source).copy(), 0.5, held_out)
    slots = SparseAccumulator(graph.node_count).slots
    return compute_candidate_features(graph, slots, profile, budget)


def create_links(seed):
    """Return a random boolean adjacency whose nodes all have both kinds of edge."""
    links = np.random.default_rng(seed).random((NODE_COUNT, NODE_COUNT)) < np.linspace(
        0.02, 0.5, NODE_COUNT
    )
    links |= np.roll(np.eye(NODE_COUNT, dtype=bool), 1, axis=1)
    np.fill_diagonal(links, False)
    return links


def to_frame(links):
    return pd.DataFrame(np.argwhere(links), columns=["src", "dst"])


def scale_by_root(scores):
    return np.sqrt(scores / scores.max(1, keepdims=True))


def scale_by_logarithm(scores):
    return np.log2(1 + 31 * scores / scores.max(1, keepdims=True)) / 5


@pytest.mark.parametrize("seed", range(5))
def test_component_labels_match_scipy(seed):
    graph = create_random_graph(200, 150, seed)
    _, expected = connected_components(graph, directed=False)
    labels = label_components(to_adjacency(graph, False))
    assert ((labels[:, None] == labels) == (expected[:, None] == expected)).all()


@pytest.mark.parametrize("held_out_count", [0, 4])
def test_item_scores_are_those_of_the_graph_without_held_out_edges(partitions, held_out_count):
    links, user = create_links(0), 3
    graph = open_indexed_graph(to_frame(links), bipartite=True)
    held_out_items = np.flatnonzero(links[user])[::2][:held_out_count]
    nodes, features = compute_features(graph, user, NODE_COUNT + held_out_items)
    items = nodes - NODE_COUNT

    links[user, held_out_items] = False
    unit_columns = links / np.sqrt(links.sum(0))
    all_cosines = unit_columns.T @ unit_columns - np.eye(NODE_COUNT)
    cosines = all_cosines[links[user]][:, items]
    scores = [cosines.sum(0), (cosines**2).sum(0), cosines.max(0), (cosines > 0).sum(0)]
    assert set(held_out_items) <= set(items)
    assert features[FIRST_SCORE + 3 : FIRST_SCORE + 7] == pytest.approx(
        scale_by_root(np.array(scores)), abs=1e-4
    )
    cohesions = all_cosines[links[user]].sum(0)
    weights = [np.ones(NODE_COUNT), (1 + links.sum(0)) ** -0.5, 1 / (0.3 + cohesions)]
    neighbour_sums = np.array(weights)[:, links[user]] @ cosines
    assert features[-6:-3] == pytest.approx(scale_by_logarithm(neighbour_sums), abs=2e-3)
    is_checked = np.isin(items, held_out_items) | (held_out_count == 0)
    expected_log_totals = np.log(0.1 + all_cosines.sum(0)[items[is_checked]])
    assert features[-1, is_checked] == pytest.approx(expected_log_totals, abs=1e-4)


def test_similar_user_features_match_dense_reference():
    links, user = create_links(2), 3
    graph = open_indexed_graph(to_frame(links), bipartite=True)
    nodes, features = compute_features(graph, user)

    overlaps = links @ (links[user] / np.sqrt(1 + links.sum(0)))
    overlaps[user] = 0
    degrees = 5 + links.sum(1)
    cosines = overlaps / np.sqrt(degrees)
    weights = [cosines**2, cosines**4, overlaps / degrees, cosines, cosines**2 / degrees]
    expected = np.array([*weights, overlaps > 0]) @ links[:, nodes - NODE_COUNT]
    assert features[-12:-6] == pytest.approx(scale_by_logarithm(expected), abs=2e-3)


@pytest.mark.parametrize("extra_follower_count", [0, 2100])
def test_recency_features_match_dense_reference(partitions, extra_follower_count):
    """The extra followers make one candidate a hub, whose row is binary-searched."""
    links, source = np.pad(create_links(1), (0, extra_follower_count)), 40
    hub = np.flatnonzero(~links[source, :NODE_COUNT])[-1]
    links[NODE_COUNT:, hub] = True
    days = np.random.default_rng(1).integers(10, size=links.shape)
    edges = to_frame(links).assign(created_at=pd.to_datetime(19_000 + days[links], unit="D"))
    nodes, features = compute_features(open_indexed_graph(edges), source)

    ages = (days[links] > np.arange(10)[:, None]).mean(1)[days]
    short_decays, long_decays = (links * np.exp(-ages / scale) for scale in (0.04, 0.25))
    inverse_degrees = 1 / (5 + links.sum(1))
    first_edges = np.array(
        [
            links[source] * inverse_degrees,
            short_decays[source] * inverse_degrees**0.5,
            long_decays[source] * inverse_degrees**0.5,
            long_decays[:, source] * inverse_degrees**0.5,
        ]
    )
    assert hub in nodes
    for first_row, last_edges in (FIRST_SCORE + 7, links), (FIRST_SCORE + 15, long_decays):
        expected = scale_by_logarithm(first_edges @ last_edges[:, nodes])
        assert features[first_row : first_row + 4] == pytest.approx(expected, abs=2e-3)
    recent_in_degrees = np.log(0.05 + short_decays.sum(0))[nodes]
    assert features[FIRST_SCORE + 19] == pytest.approx(recent_in_degrees, abs=1e-4)
    assert features[-1] == pytest.approx(long_decays[nodes, source], abs=1e-5)
