import base64
import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import kithgraph
from kithgraph.commands import COMMANDS
from kithgraph.errors import UserError
from kithgraph.ranking.significance import compute_wilson_interval
from kithgraph.reports.pipeline import publish_report

START = pd.Timestamp("2027-01-01", tz="UTC")
ONE_SUGGESTION = pd.DataFrame({"query_id": [1], "node": [2], "created_at": [START]})


def evaluate(suggestions, follows, **options):
    inputs = {"suggestions": suggestions, "follows": follows}
    return COMMANDS["evaluate suggestions"].compute(inputs | options)


def get_metrics(result):
    return result.tables["metrics"].to_arrow().to_pandas().set_index(["protocol", "metric"]).value


def compute_gini(values):
    values = np.array(values)
    return np.abs(values[:, None] - values).mean() / (2 * values.mean())


def test_metrics_match_a_row_by_row_reference(partitions):
    rng = np.random.default_rng(0)
    lists = {
        (user, day): rng.permutation(12)[:4].tolist()
        for user in range(8, 48)
        for day in range(5)
        if rng.random() < 0.8
    }
    suggestions = pd.DataFrame(
        [
            (user, rank, node, START + pd.Timedelta(days=day))
            for (user, day), nodes in lists.items()
            for rank, node in enumerate(nodes, 1)
        ],
        columns=["query_id", "rank", "node", "created_at"],
    )
    follows = pd.DataFrame({"src": rng.integers(5, 50, 300), "dst": rng.integers(0, 15, 300)})
    follow_days = rng.integers(-4, 12, 300) / 2
    accepted = {}
    for day, user, node in sorted(zip(follow_days, follows.src, follows.dst, strict=True)):
        sent_days = [d for d in range(5) if d <= day and node in lists.get((user, d), ())]
        if sent_days:
            last_day = sent_days[-1]
            accepted.setdefault((user, node), (last_day, lists[user, last_day].index(node) + 1))
    is_new = []
    for (user, day), nodes in lists.items():
        if earlier_lists := [lists[user, d] for d in range(day) if (user, d) in lists]:
            is_new += [node not in earlier_lists[-1] for node in nodes]
    exposures = Counter(suggestions.node)
    accounts = {*suggestions.query_id, *exposures, *follows.src, *follows.dst}

    follows["created_at"] = START + pd.to_timedelta(follow_days, "D")
    repeated = pd.concat([suggestions, suggestions[:7]]).sample(frac=1, random_state=0)
    actual = get_metrics(evaluate(repeated, follows.astype({"src": str})))
    overall = actual["suggestions"]
    assert overall["acceptance rate"] == len(accepted) / len(suggestions) > 0
    assert overall["pairs accepted"] == len(accepted) / len(
        suggestions.drop_duplicates(["query_id", "node"])
    )
    assert overall["churn"] == np.mean(is_new)
    assert overall["coverage"] == len(exposures) / len(accounts)
    assert overall["largest exposure"] == max(exposures.values())
    assert overall["exposure gini"] == pytest.approx(compute_gini([exposures[a] for a in accounts]))
    assert overall["exposure gini of suggested nodes"] == pytest.approx(
        compute_gini(list(exposures.values()))
    )
    days, ranks = map(Counter, zip(*accepted.values(), strict=True))
    assert actual["suggestions/rank 2", "acceptance rate"] == ranks[2] / len(lists)
    assert actual["suggestions/day 2027-01-03", "acceptance rate"] == days[2] / sum(
        4 * (day == 2) for _, day in lists
    )


@pytest.mark.parametrize(
    ("text", "options", "expected_count", "expected_warning"),
    [
        ("src,dst\n1,2\n1,2\n", {}, 1, None),
        ("src,dst,created_at\n1,2,2027-01-01\n", {}, 1, None),
        ("src,dst,created_at\n1,2,\n1,3,2027-01-02\n", {}, 1, None),
        ("src,dst,when\n1,2,2026-12-31\n", {"time": "follows=when"}, 0, "precedes"),
        ("src,dst,created_at\n1,2,2001-01-01\n" + "1,3,2027-01-02\n" * 9, {}, 0, "already had"),
        ("src,dst\n2,1\n", {}, 0, "same ids"),
        ("src,dst\n2,1\n", {"undirected": True}, 1, None),
        ("user,item\n2,1\n", {"undirected": True}, 0, "same ids"),
        ("src,dst,w\n1,2,-1\n1,3,1\n", {"weight": "w"}, 0, "already had"),
        ("src,dst\n", {}, 0, "same ids"),
    ],
)
def test_follow_variants(tmp_path, text, options, expected_count, expected_warning):
    (path := tmp_path / "follows.csv").write_text(text)
    facts = evaluate(ONE_SUGGESTION, path, **options).facts
    assert facts["acceptances"] == expected_count
    assert expected_warning in facts["warning"] if expected_warning else "warning" not in facts


def test_source_takes_precedence_over_query_id():
    suggestions = pd.DataFrame({"query_id": ["q", "3"], "source": ["1", None], "node": [2, 4]})
    facts = evaluate(suggestions, pd.DataFrame({"src": [1, 3], "dst": [2, 4]})).facts
    assert facts["acceptance_rate"] == 1
    assert "churn" not in facts


def test_bipartite_coverage_counts_only_items():
    facts = evaluate(ONE_SUGGESTION, pd.DataFrame({"user": [1, 7], "item": [2, 3]})).facts
    assert facts["coverage"] == 0.5


def test_refuses_inputs_without_users_or_edges():
    follows = pd.DataFrame({"src": [1], "dst": [2]})
    with pytest.raises(UserError, match=r"suggestions\.source=NAME"):
        evaluate(ONE_SUGGESTION.rename(columns={"query_id": "who"}), follows)
    with pytest.raises(UserError, match="prepared graph"):
        evaluate(ONE_SUGGESTION, kithgraph.graph(follows))


def test_query_id_is_not_mistaken_for_the_user(tmp_path):
    edges = pd.DataFrame({"src": [1, 2], "dst": [2, 3]})
    follows, queries = edges.assign(dst=3), pd.DataFrame({"query_id": [2], "source": [1]})
    options = {"graph": edges, "queries": queries, "method": "rwr"}
    kithgraph.publish("quint", tmp_path / "run", **options)
    for suggestions in kithgraph.quint(**options), tmp_path, tmp_path / "run" / "rankings":
        with pytest.raises(UserError, match="--as-of"):
            evaluate(suggestions, follows)
    assert evaluate(tmp_path, follows, columns="suggestions.source=query_id").facts["users"] == 1
    for change in {"as_of": "2027-01-01"}, {"queries": queries.assign(query_id="1")}:
        assert evaluate(kithgraph.quint(**options | change), follows).facts["acceptances"] == 1


def test_directory_of_runs_and_pipeline_report(tmp_path):
    edges = pd.DataFrame(np.random.default_rng(0).integers(0, 30, (150, 2)), columns=["src", "dst"])
    for day, top_k in (1, 1), (2, 4):
        options = {"method": "rwr", "top_k": top_k, "as_of": f"2027-01-0{day}"}
        run = kithgraph.publish("quint", tmp_path / "sent" / str(day), graph=edges, **options)
    rankings = run.table("rankings").to_arrow().to_pandas()
    follows = rankings[rankings["rank"] == 1].rename(columns={"query_id": "src", "node": "dst"})
    evaluation = kithgraph.publish(
        "evaluate suggestions",
        tmp_path / "score",
        suggestions=tmp_path / "sent",
        follows=follows[["src", "dst"]],
    )
    assert evaluation.facts["acceptance_rate"] == len(follows) / (len(follows) + len(rankings))
    assert evaluation.facts["churn"] == (rankings["rank"] > 1).mean()
    publish_report({"quint": run, "score": evaluation}, str(tmp_path / "report"))
    page = (tmp_path / "report" / "report.html").read_text()
    assert f"a churn of {evaluation.facts['churn']:.1%}" in page
    assert f"the first has {rankings.node.value_counts().max()}." in page


def test_rank_chart_has_whole_ranks_and_starts_at_zero():
    suggestions = pd.DataFrame({"query_id": np.arange(400) // 2, "rank": [1, 2] * 200})
    suggestions["node"] = -suggestions["rank"]
    follows = suggestions[:300].rename(columns={"query_id": "src", "node": "dst"})
    page = evaluate(suggestions, follows).files["report.html"].read_text()
    svg = base64.b64decode(re.search(r'base64,([^"]+)', page)[1]).decode()
    assert re.findall(r">([^<>]+)</text>", svg)[:4] == ["1", "2", "rank", "0%"]


def test_wilson_interval_matches_scipy():
    for success_count in 0, 12, 71:
        expected = binomtest(success_count, 71).proportion_ci(method="wilson")
        assert compute_wilson_interval(success_count, 71) == pytest.approx(expected, abs=1e-6)
