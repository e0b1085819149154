"""Tests of follow recommendations: one-step scoring, filters and `via` explanations."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kithgraph.arrays.ragged import RaggedArray
from kithgraph.commands import COMMANDS
from kithgraph.errors import UserError
from kithgraph.proximity.explanations import ViaFinder
from kithgraph.proximity.online import Proximity
from kithgraph.ranking.filters.masks import ItemMasks
from tests.end_to_end.pipeline import ROOT, run_command
from tests.proximity.graphs import (
    compute_quint_tables,
    create_clustered_graph,
    create_random_graph,
    read_skipped_rows,
    to_edge_table,
    to_walk_graph,
)
from tests.reference import proximity as reference

GRAPH = create_clustered_graph(300)
EDGES = to_edge_table(GRAPH).drop_columns("weight")
THREE_QUERIES = pa.table({"query_id": ["a", "b", "c"], "source": [1, 1, 2]})


@pytest.fixture(scope="module")
def unfiltered_rankings():
    """Each user's 60 best suggestions, with no filter."""
    return compute_quint_tables(EDGES, top_k=60)["rankings"]


def group_nodes_by_query(rankings):
    """Return the ranked nodes of the frame `rankings`, as a list for each `query_id`."""
    return rankings.groupby("query_id").node.agg(list).to_dict()


def test_batch_kernel_matches_individual_queries():
    """Node 300 has only a follower, and 301 only a followee that is a sink."""
    edges = pa.concat_tables([EDGES, pa.table({"src": [5, 301], "dst": [300, 302]})])
    fast, slow = compute_quint_tables(edges), compute_quint_tables(edges, edits=True)
    assert set(fast["queries"].depth) == {1} and len(fast["rankings"]) > 6000
    for name in fast:
        for column, values in fast[name].items():
            expected = slow[name][column]
            if values.dtype == float:
                assert values.to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-9)
            else:
                assert pa.array(values) == pa.array(expected), column


def test_depth_one_scores_match_first_step_within_error_bound():
    feedback = {"positives": [[], [40], GRAPH[[3]].indices[:2]], "negatives": [[], [9], [70]]}
    queries = pa.table({"query_id": [1, 2, 3], "source": [1, 2, 3]} | feedback)
    tables = compute_quint_tables(EDGES, queries, edits=True)
    converged_tables = compute_quint_tables(EDGES, queries, tolerance=1e-14)
    for source, ranking in tables["rankings"].groupby("query_id"):
        edit = tables["edits"].query(f"query_id == {source}")
        f, g = ((rows.node, rows.value) for rows in (edit[edit.factor == k] for k in "fg"))
        transitions = reference.apply_edit(reference.build_transition_matrix(GRAPH), f, g)
        first_step = 0.01 * transitions[ranking.node, source] / 1.01
        assert ranking.score.to_numpy() == pytest.approx(first_step, rel=1e-9)
        exact = reference.compute_scores(transitions, source, 0.01)
        report = tables["queries"].iloc[source - 1]
        assert report.depth == 1
        assert 0 < np.abs(first_step - exact[ranking.node]).max() <= report.error_bound
        converged = converged_tables["rankings"].query(f"query_id == {source}")
        assert converged.score.to_numpy() == pytest.approx(exact[converged.node], abs=1e-11)


def test_exclusions_remove_nodes_and_preserve_other_scores(unfiltered_rankings, partitions):
    top_nodes = group_nodes_by_query(unfiltered_rankings)
    blocked_pairs = [
        (user, node)
        for user in range(300)
        for node in (top_nodes[user][0], GRAPH[[user]].indices[0])
    ]
    rows = [*blocked_pairs, *((None, node) for node in range(0, 300, 7))]
    exclude = pa.table(list(zip(*rows, strict=True)), ["source", "node"])
    actual = compute_quint_tables(EDGES, exclude=exclude)["rankings"]

    def is_allowed(user, node):
        return node % 7 > 0 and (user, node) not in blocked_pairs[2 * user : 2 * user + 2]

    expected = unfiltered_rankings[
        list(map(is_allowed, unfiltered_rankings.query_id, unfiltered_rankings.node))
    ]
    columns = ["query_id", "node", "score"]
    assert np.array_equal(actual[columns], expected.groupby("query_id").head(20)[columns])
    links = GRAPH.toarray() > 0
    for row in actual.itertuples():
        expected_via = np.flatnonzero(links[row.query_id] & links[:, row.node])
        expected_via = [node for node in expected_via if is_allowed(row.query_id, node)]
        assert (list(row.via), row.via_count) == (expected_via[:3], len(expected_via))


def test_walk_depth_increases_when_exclusions_leave_under_top_k(unfiltered_rankings):
    near_nodes = (
        compute_quint_tables(EDGES, THREE_QUERIES, top_k=200)["rankings"]
        .query("query_id == 'a'")
        .node
    )
    tables = compute_quint_tables(
        EDGES, THREE_QUERIES, exclude=pa.table({"query_id": ["a"] * 200, "node": near_nodes})
    )
    assert tables["queries"].depth.fillna(0).tolist() == [0, 1, 1]
    actual = group_nodes_by_query(tables["rankings"])
    assert len(actual["a"]) == 20 and not set(actual["a"]) & set(near_nodes)
    assert actual["b"] == group_nodes_by_query(unfiltered_rankings)[1][:20]


def test_candidates_are_keyed_by_query_id():
    candidates = pa.table({"query_id": ["a", "a", "b", "b"], "node": [100, 200, 200, 250]})
    tables = compute_quint_tables(EDGES, THREE_QUERIES, candidates=candidates)
    assert {q: set(n) for q, n in group_nodes_by_query(tables["rankings"]).items()} == {
        "a": {100, 200},
        "b": {200, 250},
    }
    assert tables["queries"].status.tolist() == ["ok", "ok", "no_candidates"]


def test_keyed_and_global_candidates_are_merged_minus_exclusions():
    candidates = pa.table({"source": ["1", "1", None], "node": [100, 200, 250]})
    actual = compute_quint_tables(
        EDGES, THREE_QUERIES, candidates=candidates, exclude=pa.table({"node": [200]})
    )
    assert {q: set(n) for q, n in group_nodes_by_query(actual["rankings"]).items()} == {
        "a": {100, 250},
        "b": {100, 250},
        "c": {250},
    }


def test_keyed_exclusions_apply_to_new_source():
    queries = pa.table({"query_id": [1], "source": [999], "positives": [[40, 41]]})
    tables = compute_quint_tables(EDGES, queries)
    [nodes] = group_nodes_by_query(tables["rankings"]).values()
    assert tables["queries"].status.tolist() == ["new_source"]
    assert np.mean(np.array(nodes[:10]) // 30 == 1) > 0.8
    blocked = compute_quint_tables(
        EDGES, queries, exclude=pa.table({"source": [999], "node": nodes[:1]})
    )
    assert group_nodes_by_query(blocked["rankings"])[1][:19] == nodes[1:]


def test_single_query_applies_exclusions_and_candidates(unfiltered_rankings):
    top_nodes = group_nodes_by_query(unfiltered_rankings)[1]
    proximity = Proximity(EDGES, exclude=pa.table({"source": [1, None], "node": top_nodes[:2]}))
    assert proximity.query(1, exclude=[top_nodes[2], "nobody"]).nodes == top_nodes[3:23]
    assert proximity.query(1, candidates=top_nodes[:4]).nodes == top_nodes[2:4]
    assert proximity.query(1, candidates=[]).status == "no_candidates"
    assert proximity.query("new", [40]).status == "new_source"
    with pytest.raises(UserError, match="single queries have none"):
        Proximity(EDGES, exclude=pa.table({"query_id": [1], "node": [2]}))


def test_mistyped_exclusions_are_rejected_and_empty_table_is_accepted():
    with pytest.raises(UserError, match="No `node` of --exclude"):
        compute_quint_tables(
            EDGES, THREE_QUERIES, method="rwr", exclude=pa.table({"node": ["ann"]})
        )
    with pytest.raises(UserError, match="No `source` of --exclude"):
        compute_quint_tables(
            EDGES, THREE_QUERIES, method="rwr", exclude=pa.table({"source": ["ann"], "node": [1]})
        )
    empty_table = pa.schema({"source": pa.int64(), "node": pa.int64()}).empty_table()
    assert (
        len(
            compute_quint_tables(EDGES, THREE_QUERIES, method="rwr", exclude=empty_table)[
                "rankings"
            ]
        )
        == 60
    )


def test_manifest_counts_all_skipped_rows(tmp_path):
    labels = [(20, 1), (20, 1), (21, 1), (21, 0), (999, 1), (22, 0)]
    rows = [*((1, 1, *label) for label in labels), (2, 999, 20, 0), (2, 999, 21, 0)]
    command = COMMANDS["quint"]
    settings = command.settings_class(
        graph=EDGES,
        method="rwr",
        queries=pa.table(list(zip(*rows, strict=True)), ["query_id", "source", "node", "label"]),
        exclude=pa.table({"source": [1, 1, 7], "node": [5, 999, 5]}),
        candidates=pa.table({"query_id": [1, 1, 8, 9], "node": [5, 6, 5, 5]}),
    )
    command.publish(settings, str(tmp_path / "out"))
    assert read_skipped_rows(tmp_path / "out") == {
        "queries": {
            "rows of queries that could not be answered": 2,
            "rows whose label is unknown, repeated or in conflict": 4,
        },
        "exclude": {"rows whose node is not in the graph": 1, "rows that apply to no query": 1},
        "candidates": {"rows that apply to no query": 2},
    }


@given(seed=st.integers(0, 10**6), queries=st.sampled_from([1, 40]))
def test_via_is_the_intersection_of_followees_and_followers(seed, queries):
    graph, rng = create_random_graph(300, 3000, seed), np.random.default_rng(seed)
    links, sources = graph.toarray() > 0, rng.integers(300, size=queries, dtype=np.int32)
    ranked = RaggedArray.from_rows([np.r_[0:3, rng.integers(3, 300, 5)] for _ in sources])
    excluded = RaggedArray.from_rows([np.unique(rng.integers(20, size=5)) for _ in sources])
    finder = ViaFinder(to_walk_graph(graph), ItemMasks())
    via, counts = finder.find(sources, excluded, ranked)
    for row, (query, node) in enumerate(zip(ranked.entry_rows, ranked.values, strict=True)):
        expected_via = np.flatnonzero(links[sources[query]] & links[:, node])
        expected_via = np.setdiff1d(expected_via, excluded.get_row(query))
        assert (via.get_row(row).tolist(), counts[row]) == (
            expected_via[:3].tolist(),
            len(expected_via),
        )


def test_suggestions_guide_commands_produce_filtered_rankings(tmp_path):
    guide = (ROOT / "docs" / "suggestions.md").read_text()
    run_command(
        "bash", "-ec", "\n".join(re.findall(r"^```sh\n(.*?)^```", guide, re.M | re.S)), cwd=tmp_path
    )
    first_rows, rows = (
        pq.read_table(tmp_path / f"out/sent/2027-01-0{day}/rankings").to_pandas() for day in (4, 5)
    )
    assert rows.merge(first_rows, on=["query_id", "node"]).empty
    assert first_rows.node.value_counts().max() == 15
    via_rows = rows.explode("via")
    assert rows.query_id.nunique() > 250 and rows.via_count.max() > 1
    assert 7 not in {*rows.node, *via_rows.via}
    assert not {13, 25} & {
        *via_rows.query("query_id == 1").node,
        *via_rows.query("query_id == 1").via,
    }
    assert (tmp_path / "out/evaluation/report.html").exists()
