"""Ten days of a real graph, with a weekly `fit-quint` and a nightly `quint` under every rule."""

import numpy as np
import pandas as pd
import pytest

import kithgraph

DAY = pd.Timedelta(days=1)
TOP_K, MAX_EXPOSURE, COOLDOWN_DAYS = 5, 15, 3
PAIR = ["source", "node"]


@pytest.fixture(scope="module")
def messages(shared_data):
    edges = pd.read_parquet(shared_data / "dated" / "collegemsg.parquet")
    edges["created_at"] = pd.to_datetime(edges.created_at, utc=True)
    return edges.query("src != dst").sort_values("created_at").drop_duplicates(["src", "dst"])


def test_every_rule_holds_on_ten_nights(messages, tmp_path):
    first_night = messages.created_at.iloc[1_500].ceil("D")
    nights = [first_night + day * DAY for day in range(10)]
    graph, model, sent = (tmp_path / name for name in ("graph", "model", "sent"))
    # The data has no unfollows or blocks, so a sample of its edges and accounts stands in for them.
    unfollowed = messages[messages.created_at < first_night].sample(100, random_state=0)
    unfollows = unfollowed[["src", "dst"]].set_axis(PAIR, axis=1)
    suspended = pd.DataFrame({"node": unfollowed.dst.value_counts().index[:2]})
    edges = messages.drop(unfollowed.index)

    def publish_rankings(night, output_directory, **overrides):
        """Rank for the accounts that have joined by the end of the day that `night` begins."""
        next_day_edges = edges[edges.created_at < night + DAY]
        options = {
            "queries": np.union1d(next_day_edges.src, next_day_edges.dst),
            "exclude": [suspended, unfollows],
            "sent": sent,
            "cooldown": COOLDOWN_DAYS,
            "max_exposure": MAX_EXPOSURE,
            "popular_fallback": True,
            "top_k": TOP_K,
        }
        kithgraph.publish(
            "quint",
            output_directory,
            True,
            graph=graph,
            model=model,
            as_of=night,
            **options | overrides,
        )
        rankings = pd.read_parquet(output_directory / "rankings").drop(columns="via")
        statuses = pd.read_parquet(output_directory / "queries").set_index("query_id").status
        return rankings.sort_values(["source", "rank"], ignore_index=True), statuses

    history = []
    for day, night in enumerate(nights):
        known_edges = edges[edges.created_at < night]
        kithgraph.publish("graph", graph, True, edges=known_edges)
        if day % 7 == 0:
            kithgraph.publish("fit-quint", model, True, graph=graph)
        rankings, statuses = publish_rankings(night, sent / str(night.date()))
        history.append(rankings)

        assert set(rankings.created_at) == {night}
        assert rankings.node.value_counts().max() == MAX_EXPOSURE
        assert rankings.merge(unfollows).empty
        assert rankings.merge(suspended).empty
        assert rankings.merge(known_edges, left_on=PAIR, right_on=["src", "dst"]).empty
        lengths = rankings.source.value_counts().reindex(statuses.index, fill_value=0)
        assert (lengths == TOP_K).mean() > 0.95
        new_accounts = statuses.index.difference(np.union1d(known_edges.src, known_edges.dst))
        assert len(new_accounts) > 0
        assert set(statuses[new_accounts]) == {"popular"}
        assert set(lengths[new_accounts]) == {TOP_K}

    all_rankings = pd.concat(history)
    pair_groups = all_rankings.groupby(PAIR)
    assert pair_groups.created_at.diff().min() == COOLDOWN_DAYS * DAY
    assert (all_rankings.sent_count == pair_groups.cumcount()).all()

    retried, _ = publish_rankings(nights[-1], sent / str(nights[-1].date()))
    pd.testing.assert_frame_equal(retried, history[-1])

    # Without the older nights, the cooldown blocks the same pairs and nothing is demoted.
    recent = all_rankings[all_rankings.created_at > nights[-1] - COOLDOWN_DAYS * DAY]
    undemoted, _ = publish_rankings(nights[-1], tmp_path / "undemoted", sent=recent)
    ignored = pd.concat(history[:-1]).groupby(PAIR).size().loc[lambda counts: counts > 1]
    ignored_pairs = ignored.index.to_frame(index=False)
    assert 0 < len(retried.merge(ignored_pairs)) < len(undemoted.merge(ignored_pairs))
    priorities = retried.score * 0.5 ** (retried.sent_count - 1).clip(0)
    assert priorities.groupby(retried.source).is_monotonic_decreasing.all()
