import numpy as np
import pandas as pd
import pytest

from kithgraph.follow_similarity import recall, search_budgets, top_k_plan
from tests.follow_similarity.helpers import generate_skewed_edges, limit_task_memory, run_similarity
from tests.reference.similarity import ReferenceSimilarity

SIZE_CLASSES = {"1-8": (1, 8), "9-32": (9, 32), "33-128": (33, 128), "129+": (129, np.inf)}


def generate_sets_of_all_classes(user_count=600):
    """Return edges whose set sizes span every class, and whose items' popularity is skewed."""
    rng = np.random.default_rng(0)
    users = rng.permutation(user_count).repeat((400 ** rng.random(user_count)).astype(int))
    items = user_count + (3000 * rng.random(len(users)) ** 3).astype(int)
    return sorted(set(zip(users.tolist(), items.tolist(), strict=True)))


def read_rows(result):
    return result.tables[""].to_arrow().to_pandas().sort_values(["src", "rank"], ignore_index=True)


def compute_recall_by_size(edges, rows, exact_rows):
    """Return the recall of each size class, and of all users under the key `all`."""
    sizes = pd.Series([src for src, _ in edges]).value_counts()
    is_hit = rows.weight >= rows.src.map(exact_rows.groupby("src").weight.min())
    return {
        name: (is_hit & rows.src.map(sizes).between(*bounds)).sum()
        / exact_rows.src.map(sizes).between(*bounds).sum()
        for name, bounds in (SIZE_CLASSES | {"all": (1, np.inf)}).items()
    }


def assert_facts_match(facts, recalls):
    reported = {name: entry["recall"] for name, entry in facts["recall_by_size"].items()}
    assert reported | {"all": facts["recall"]} == pytest.approx(recalls)


@pytest.mark.parametrize("measure", ["jaccard", "cosine", "overlap"])
@pytest.mark.parametrize("memory", [1 << 30, 30_000])
def test_weights_are_exact_and_flagged_lists_match_reference(measure, memory):
    edges = generate_skewed_edges(6, nodes=200, draws=3000)
    reference = ReferenceSimilarity(edges, measure=measure, min_shared=2)
    with limit_task_memory(memory):
        options = {"measure": measure, "min_shared": 2, "approximate": True, "budget": 100}
        rows = read_rows(run_similarity(edges, top_k=5, **options))
    assert not rows.duplicated(["src", "dst"]).any()
    for src, dst, weight, _, shared, _ in rows.itertuples(index=False):
        assert src != dst
        assert weight == reference.compute_weight(src, dst)
        assert shared == reference.count_shared(src, dst) >= 2
    by_weight = rows.sort_values(["src", "weight", "dst"], ascending=[True, False, True])
    assert list(by_weight["rank"]) == list(by_weight.groupby("src").cumcount() + 1)

    output_rows = set(zip(rows.src, rows.dst, rows.weight, strict=True))
    inexact_users = {src for src, _, _ in output_rows ^ set(reference.compute_top_k_rows(5))}
    flagged_users = set(rows.src[rows.exact])
    assert inexact_users
    assert flagged_users
    assert not inexact_users & flagged_users


def test_fixed_budget_is_not_raised_and_its_recall_is_reported_by_size(partitions):
    edges = generate_sets_of_all_classes()
    result = run_similarity(edges, top_k=5, approximate=True, budget=100)
    recalls = compute_recall_by_size(
        edges, read_rows(result), read_rows(run_similarity(edges, top_k=5))
    )
    assert_facts_match(result.facts, recalls)
    assert 0 < recalls["129+"] < 0.9
    assert f"{recalls['129+']:.3f} for sets of 129+" in result.facts["recall_summary"]


@pytest.mark.parametrize(
    ("scales", "max_cost", "expected_scales"),
    [((1, 16, 256), np.inf, [16, 256]), ((1,), np.inf, [None]), ((1, 16, 256), 0.8, [None])],
    ids=["raised", "exact at the last scale", "exact where that is cheaper"],
)
def test_class_below_target_recall_gets_a_larger_budget(
    monkeypatch, scales, max_cost, expected_scales
):
    monkeypatch.setattr(recall, "_MAX_RAISED_COST", max_cost)
    monkeypatch.setattr(top_k_plan, "_MAX_EXACT_READS_PER_EDGE", 0)
    monkeypatch.setattr(search_budgets, "_READS_PER_ITEM", 1)
    monkeypatch.setattr(search_budgets, "_MAX_RARE_POPULARITY", 10)
    monkeypatch.setattr(recall, "_BUDGET_SCALES", scales)
    edges = generate_sets_of_all_classes()
    result = run_similarity(edges, top_k=5, approximate=True)
    rows = read_rows(result)
    recalls = compute_recall_by_size(edges, rows, read_rows(run_similarity(edges, top_k=5)))
    assert_facts_match(result.facts, recalls)
    assert min(recalls.values()) >= 0.9
    assert not rows.exact.all()
    classes = result.facts["recall_by_size"]
    assert classes["1-8"]["budget_scale"] == 1
    assert classes["129+"]["budget_scale"] in expected_scales


def test_cheap_graph_is_searched_exactly():
    edges = generate_skewed_edges(6, nodes=200, draws=3000)
    result = run_similarity(edges, top_k=5, approximate=True)
    assert read_rows(result).equals(read_rows(run_similarity(edges, top_k=5)).assign(exact=True))
    assert result.facts["recall"] == 1
