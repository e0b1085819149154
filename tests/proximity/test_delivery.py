"""`quint`'s delivery rules: --as-of, --sent, --max-exposure and --popular-fallback."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import kithgraph
from kithgraph.errors import UserError
from kithgraph.proximity.settings import QuintSettings
from tests.proximity.graphs import (
    compute_quint_tables,
    create_clustered_graph,
    create_random_graph,
    read_skipped_rows,
    to_edge_table,
)
from tests.reference import proximity as reference

SMALL_EDGES = to_edge_table(create_random_graph(40, 300))
MIDNIGHT = pd.Timestamp("2027-01-15", tz="UTC")
DAY = pd.Timedelta(days=1)


@pytest.fixture(scope="module")
def one_step_options(tmp_path_factory):
    """The graph and model of a run at depth 1, whose queries take the compiled loop."""
    directory = tmp_path_factory.mktemp("delivery")
    graph, model = directory / "graph", directory / "model"
    kithgraph.publish("graph", graph, edges=to_edge_table(create_clustered_graph(300)))
    kithgraph.publish("fit-quint", model, graph=graph)
    options = {"graph": graph, "model": model}
    assert set(compute_quint_tables(**options)["queries"].depth) == {1}
    return options


def compute_rankings(graph=SMALL_EDGES, queries=None, **options):
    """Return the rankings of `quint`, by default of `rwr` on `SMALL_EDGES`."""
    method = {} if "model" in options else {"method": "rwr"}
    return compute_quint_tables(graph, queries, **method | options)["rankings"]


def get_lists(rankings):
    return rankings.groupby("query_id").node.agg(list).to_dict()


def create_sent(rows, key="query_id"):
    """Return a `--sent` table from (key, node, days before `MIDNIGHT`) `rows`."""
    rows = [(key_value, node, MIDNIGHT - age * DAY) for key_value, node, age in rows]
    return pd.DataFrame(rows, columns=[key, "node", "created_at"])


@pytest.mark.parametrize(
    "as_of",
    [
        "2027-01-15",
        "20270115",
        "15.01.2027",
        "2027-01-15T01:00+01:00",
        "2027-01-15T00",
        int(MIDNIGHT.timestamp()),
        datetime.date(2027, 1, 15),
        datetime.datetime(2027, 1, 15),
        MIDNIGHT.tz_convert("Asia/Tokyo"),
    ],
)
def test_as_of_is_parsed_as_utc(as_of):
    settings = QuintSettings.from_options({"graph": "", "as_of": as_of})
    assert settings.get_parameters()["as_of"] == "2027-01-15T00:00:00Z"


@pytest.mark.parametrize("as_of", ["yesterday", "", "01/02/2027", "2027", 7, "2027-02-30"])
def test_invalid_or_ambiguous_as_of_is_refused(as_of):
    with pytest.raises(UserError, match="expected a time such as"):
        QuintSettings.from_options({"graph": "", "as_of": as_of})


def test_as_of_adds_created_at_and_the_source_of_a_query_table():
    queries = pa.table({"query_id": ["a", "b"], "source": [3, 1]})
    plain = compute_quint_tables(SMALL_EDGES, queries, method="rwr")["rankings"]
    dated = compute_quint_tables(SMALL_EDGES, queries, method="rwr", as_of="2027-01-15")["rankings"]
    pd.testing.assert_frame_equal(dated.drop(columns=["created_at", "source"]), plain)
    assert set(dated.created_at) == {MIDNIGHT}
    assert set(zip(dated.query_id, dated.source, strict=True)) == {("a", 3), ("b", 1)}


@pytest.mark.parametrize("depth", [1, None])
def test_cooldown_ranks_like_an_exclusion_but_leaves_via(one_step_options, depth):
    options = one_step_options if depth else {}
    first = compute_rankings(**options, top_k=5, as_of=MIDNIGHT - DAY)
    second = compute_rankings(**options, top_k=5, as_of=MIDNIGHT, sent=first.drop(columns="via"))
    excluded = compute_rankings(**options, top_k=5, exclude=first[["query_id", "node"]])
    pd.testing.assert_frame_equal(second[excluded.columns], excluded)
    assert second.merge(first, on=["query_id", "node"]).empty

    followees = [(row.query_id, node, 1) for row in first.itertuples() for node in row.via]
    with_sent_followees = compute_rankings(
        **options, top_k=5, as_of=MIDNIGHT, sent=create_sent(followees)
    )
    assert len(followees) > 100
    assert list(map(list, with_sent_followees.via)) == list(map(list, first.via))


@pytest.mark.parametrize(
    ("age", "options", "is_blocked"),
    [
        (6.999, {}, True),
        (7, {}, False),
        (0.4, {"cooldown": 0.5}, True),
        (0.5, {"cooldown": 0.5}, False),
        (0.001, {"cooldown": 0}, False),
        (0, {}, False),
        (-1, {}, False),
    ],
)
def test_only_rows_within_the_cooldown_before_as_of_block(age, options, is_blocked):
    expected = get_lists(compute_rankings())[3]
    sent = create_sent([(3, expected[0], age)])
    sent["created_at"] = sent.created_at.dt.tz_convert("America/New_York")
    actual = get_lists(compute_rankings(sent=sent, as_of=MIDNIGHT, **options))[3]
    assert actual[:5] == expected[is_blocked:][:5]


@pytest.mark.parametrize("depth", [1, None])
def test_nodes_sent_on_several_days_rank_lower_and_keep_their_scores(one_step_options, depth):
    options = one_step_options if depth else {}
    deep = compute_rankings(**options, top_k=15).query("query_id == 3")
    first, second, third = deep.node[:3]
    rows = [(3, first, 8 + i) for i in range(9)] + [(3, second, 8), (3, second, 30)]
    rows += [(3, third, 8.1), (3, third, 8.1), (3, third, 8.2)]
    actual = compute_rankings(**options, top_k=5, sent=create_sent(rows), as_of=MIDNIGHT)
    actual = actual.query("query_id == 3")
    deep = deep.assign(
        sent_count=[9, 2, 1] + 12 * [0], priority=deep.score * ([2**-8, 0.5] + 13 * [1])
    )
    expected = deep.sort_values("priority", ascending=False, kind="stable")[:5]
    assert first not in set(actual.node)
    for name in "node", "score", "sent_count":
        assert actual[name].tolist() == pytest.approx(expected[name].tolist())


@pytest.mark.parametrize("to_id", [int, "user {}".format])
def test_sent_directory_serves_retries_and_backfills(tmp_path, to_id):
    edges = tmp_path / "edges.parquet"
    to_edge_table(create_random_graph(40, 300), to_id).to_pandas().to_parquet(edges)

    def publish(day):
        out = tmp_path / "sent" / f"day={day}"
        options = {"method": "rwr", "top_k": 3, "sent": out.parent, "as_of": f"2027-01-0{day}"}
        kithgraph.publish("quint", out, True, graph=edges, edits=True, **options)
        return pd.read_parquet(out / "rankings").drop(columns="via")

    first, second = publish(1), publish(2)
    assert len(second) > 90
    assert second.merge(first, on=["query_id", "node"]).empty
    pd.testing.assert_frame_equal(publish(1), first)
    assert read_skipped_rows(tmp_path / "sent" / "day=1")["sent"] == {
        "rows that are not before --as-of": len(second)
    }


def test_sent_follows_the_source_when_query_ids_change():
    def rank(sources, **options):
        queries = pa.table({"query_id": [0, 1], "source": sources, "positives": [[5], []]})
        return compute_rankings(queries=queries, method="localized", top_k=3, **options)

    first = rank([3, 4], as_of=MIDNIGHT - DAY)
    second = rank([4, 3], as_of=MIDNIGHT, sent=first)
    assert len(second) == 6
    assert second.merge(first, on=["source", "node"]).empty
    assert get_lists(rank([6, 7], as_of=MIDNIGHT, sent=first)) == get_lists(rank([6, 7]))


def test_sent_of_all_users_follows_the_source_into_a_query_table():
    first = compute_rankings(top_k=3, as_of=MIDNIGHT - DAY)
    queries = pa.table({"query_id": [0, 1], "source": [3, 4]})
    actual = compute_rankings(queries=queries, top_k=3, as_of=MIDNIGHT, sent=first)
    expected = get_lists(compute_rankings(top_k=3, as_of=MIDNIGHT, sent=first))
    assert get_lists(actual) == {0: expected[3], 1: expected[4]}


def test_sent_and_cap_tell_users_from_items_in_a_bipartite_graph():
    options = {"bipartite": True, "top_k": 3, "max_exposure": 5, "popular_fallback": True}
    queries = pa.table({"query_id": range(45), "source": range(45)})
    first = compute_rankings(queries=queries, as_of=MIDNIGHT - DAY, **options)
    second = compute_rankings(queries=queries, as_of=MIDNIGHT, sent=first, **options)
    assert second.merge(first, on=["query_id", "node"]).empty
    assert second.merge(
        SMALL_EDGES.to_pandas(), left_on=["source", "node"], right_on=["src", "dst"]
    ).empty
    assert second.node.value_counts().max() == 5
    assert len(second) == 45 * 3


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (pd.DataFrame({"query_id": [3], "node": [1]}), "rows without a created_at"),
        (create_sent([(3, 1, 1), (3, 2, np.nan)]), "rows without a created_at"),
        (create_sent([(3, 1, 1)], key="viewer"), "no column 'query_id' and no column 'source'"),
        (create_sent([("u3", 1, 1)]), "The `query_id` 'u3' of --sent"),
        (create_sent([(3, "u1", 1)]), "The `node` 'u1' of --sent"),
        ("missing-directory", "does not exist"),
    ],
)
def test_unusable_sent_is_refused(sent, message):
    with pytest.raises(UserError, match=message):
        compute_rankings(sent=sent, as_of=MIDNIGHT)


def test_sent_directory_with_an_undated_output_is_refused(tmp_path):
    options = {"graph": SMALL_EDGES, "method": "rwr"}
    kithgraph.publish("quint", tmp_path / "undated", **options)
    kithgraph.publish("quint", tmp_path / "dated", as_of=MIDNIGHT - DAY, **options)
    with pytest.raises(UserError, match="writes it only with --as-of"):
        compute_rankings(sent=tmp_path, as_of=MIDNIGHT)


def test_sent_needs_as_of_and_cooldown_needs_sent():
    with pytest.raises(UserError, match="Pass --as-of"):
        compute_rankings(sent="sent")
    with pytest.raises(UserError, match="--cooldown applies only with --sent"):
        compute_rankings(cooldown=3)


def test_empty_sent_changes_no_ranking(tmp_path):
    for sent in tmp_path, create_sent([(3, 1, 1)])[:0]:
        assert get_lists(compute_rankings(sent=sent, as_of=MIDNIGHT)) == get_lists(
            compute_rankings()
        )


@pytest.mark.parametrize(("depth", "max_exposure"), [(1, 6), (1, 5), (None, 6), (None, 2)])
def test_cap_skips_only_full_nodes_and_refills(one_step_options, depth, max_exposure):
    options = one_step_options if depth else {"graph": SMALL_EDGES, "method": "rwr"}
    deep = compute_rankings(**options, top_k=100)
    tables = compute_quint_tables(**options, top_k=5, max_exposure=max_exposure)
    capped = tables["rankings"]
    exposures = capped.node.value_counts()
    assert exposures.max() == max_exposure < deep[deep["rank"] <= 5].node.value_counts().max()
    assert not capped.duplicated(["query_id", "node"]).any()
    assert capped.groupby("query_id").score.is_monotonic_decreasing.all()

    lists, statuses = get_lists(capped), tables["queries"].set_index("query_id").status
    for query_id, nodes in get_lists(deep).items():
        ranked = lists.get(query_id, [])
        next_best = [n for n in nodes if n in ranked or exposures.get(n, 0) < max_exposure]
        assert ranked[: len(next_best)] == next_best[:5]
        assert (statuses[query_id] == "capped") == (len(ranked) < min(5, len(nodes)))


def test_cap_that_no_node_reaches_changes_nothing(one_step_options):
    expected = compute_quint_tables(**one_step_options)
    for name, table in compute_quint_tables(**one_step_options, max_exposure=10**6).items():
        pd.testing.assert_frame_equal(table, expected[name])


def test_all_rules_are_independent_of_partitioning(one_step_options, partitions, monkeypatch):
    queries = pa.table({"query_id": range(330), "source": range(330)})
    options = one_step_options | {"top_k": 5, "max_exposure": 10, "popular_fallback": True}
    sent_rows = [
        (q, q // 30 * 30 + n, age) for q in range(330) for n, age in [(0, 1), (1, 8), (1, 9)]
    ]
    options |= {"sent": create_sent(sent_rows), "as_of": MIDNIGHT}
    actual = compute_quint_tables(queries=queries, **options)
    assert actual["rankings"].node.value_counts().max() == 10
    monkeypatch.setattr("kithgraph.runtime.sizing.get_task_count", lambda *_: 1)
    monkeypatch.setattr("kithgraph.runtime.backend_selection.should_use_spark", lambda: False)
    monkeypatch.setattr("kithgraph.proximity.job._MAX_BATCH_SIZE", 50)
    for name, table in compute_quint_tables(queries=queries[::-1], **options).items():
        pd.testing.assert_frame_equal(actual[name], table)


def test_edits_reproduce_scores_under_all_rules():
    graph = create_random_graph(40, 300)
    queries = pa.table({"query_id": range(20), "source": range(20), "positives": [[30]] * 20})
    options = {"restart_probability": 0.4, "edits": True, "top_k": 4, "max_exposure": 3}
    sent = create_sent([(q, n, age) for q in range(20) for n, age in [(1, 1), (2, 8), (2, 9)]])
    tables = compute_quint_tables(SMALL_EDGES, queries, sent=sent, as_of=MIDNIGHT, **options)
    assert len(tables["rankings"]) == 80
    for source, ranking in tables["rankings"].groupby("query_id"):
        edit = tables["edits"][tables["edits"].query_id == source]
        f, g = ((rows.node, rows.value) for rows in (edit[edit.factor == k] for k in "fg"))
        transitions = reference.apply_edit(reference.build_transition_matrix(graph), f, g)
        exact = reference.compute_scores(transitions, source, 0.6)
        assert ranking.score.to_numpy() == pytest.approx(exact[ranking.node], abs=1e-9)


def test_fallback_ranks_recently_popular_nodes_within_the_rules():
    followers = {"old": range(30), "new": range(40, 46), "newer": range(40, 50), "rare": [31]}
    edges = pd.DataFrame(
        [(f"user {i}", node) for node, users in followers.items() for i in users],
        columns=["src", "dst"],
    )
    edges["created_at"] = MIDNIGHT + pd.to_timedelta(np.roll(np.arange(len(edges)), -1), "h")
    queries = pd.DataFrame({"query_id": ["ann", "newer", "user 1", "bob"]})
    queries = queries.assign(
        source=queries.query_id, negatives=[[], [], [], ["new"]], positives=None
    )

    def rank(**options):
        return get_lists(
            compute_rankings(edges, queries, popular_fallback=True, top_k=3, **options)
        )

    assert compute_rankings(edges, queries).empty
    assert rank() == {
        "ann": ["newer", "new", "old"],
        "newer": ["new", "old", "rare"],
        "bob": ["newer", "old", "rare"],
    }
    assert rank(time="none")["ann"] == ["old", "newer", "new"]
    assert rank(exclude=pd.DataFrame({"node": ["new"]}))["ann"] == ["newer", "old", "rare"]
    assert rank(candidates=pd.DataFrame({"node": ["rare", "new"]}))["ann"] == ["new", "rare"]
    keyed_candidates = pd.DataFrame({"source": "ann", "node": ["rare", "old"]})
    assert rank(candidates=keyed_candidates) == {"ann": ["old", "rare"]}
    sent = create_sent([("ann", "new", 1), ("ann", "newer", 8), ("ann", "newer", 9)])
    assert rank(sent=sent, as_of=MIDNIGHT)["ann"] == ["old", "rare", "newer"]
    tables = compute_quint_tables(edges, queries, method="rwr", popular_fallback=True)
    assert tables["queries"].status.tolist() == ["popular", "popular", "popular", "ok"]


def test_many_new_accounts_get_full_lists_under_a_cap(one_step_options):
    queries = pa.table({"query_id": range(250), "source": range(1000, 1250)})
    tables = compute_quint_tables(
        queries=queries, **one_step_options, top_k=2, max_exposure=2, popular_fallback=True
    )
    assert set(tables["queries"].status) == {"popular"}
    assert len(tables["rankings"]) == 500
    assert tables["rankings"].node.value_counts().max() == 2


@pytest.mark.parametrize("with_edits", [False, True])
def test_long_cooldown_predicts_more_links_instead_of_walking(one_step_options, with_edits):
    first = compute_rankings(**one_step_options, top_k=100, queries=[3, 4, 5], as_of=MIDNIGHT - DAY)
    sent = first[(first.query_id != 4) | (first["rank"] < 5)].drop(columns="via")
    options = one_step_options | {"queries": [3, 4, 5], "top_k": 40, "edits": with_edits}
    tables = compute_quint_tables(**options, sent=sent, as_of=MIDNIGHT)
    assert tables["queries"].depth.tolist() == [1, 1, 1]
    assert len(tables["rankings"]) == 120
    assert tables["rankings"].merge(sent, on=["query_id", "node"]).empty
    if with_edits:
        scores = tables["rankings"].merge(tables["edits"].query("factor == 'f'"))
        assert scores.score.tolist() == pytest.approx((scores.value * 0.01 / 1.01).tolist())
        assert len(scores) == 120
