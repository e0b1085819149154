"""Graph jobs give the same result after a change of their input that should not matter."""

import numpy as np
import pandas as pd
import pytest

from kithgraph.commands import COMMANDS
from tests.follow_similarity.helpers import generate_skewed_edges

pytestmark = pytest.mark.parametrize("seed", range(2))

NODE_COUNT = 120
JOBS = {
    "graph": ("graph", {}),
    "linked pairs": ("similarity", {}),
    "weighted pairs": ("similarity", {"measure": "weighted-jaccard", "weight": "weight"}),
    "top k": ("similarity", {"top_k": 3}),
    "top k of followers": ("similarity", {"top_k": 3, "sets": "followers", "measure": "cosine"}),
    "approximate top k": ("similarity", {"top_k": 3, "approximate": True}),
    "laplacian": ("laplacian", {}),
    "normalized laplacian": ("laplacian", {"normalized": True}),
    "components": ("components", {}),
    "expertsrank": ("expertsrank", {}),
}
ID_COLUMNS = ["id", "src", "dst", "row", "col", "user_id", "component"]


def generate_edges(seed):
    """Return weighted, directed edges with hubs, sinks and two components."""
    edges = pd.DataFrame(generate_skewed_edges(seed, NODE_COUNT, 500), columns=["src", "dst"]) + 7
    edges = pd.concat([edges, pd.DataFrame({"src": [200, 201, 200], "dst": [202, 202, 201]})])
    edges = edges.query("src != dst").drop_duplicates().reset_index(drop=True)
    return edges.assign(weight=1.0 + (edges.src + edges.dst) % 5)


def run_job(job_name, edges, **extra_options):
    """Run the job `JOBS[job_name]` on `edges`, and return its rows as a DataFrame."""
    command, options = JOBS[job_name]
    if command == "expertsrank":
        posts = pd.DataFrame({"asker_id": edges.src, "user_id": edges.dst})
        posts["question_id"] = np.arange(len(posts))
        inputs = {"questions": posts.drop(columns="user_id"), "answers": posts}
    else:
        inputs = {{"graph": "edges", "similarity": "graph"}.get(command, "similarity"): edges}
    result = COMMANDS[command].compute(inputs | options | extra_options)
    return result.tables[""].to_arrow().to_pandas()


def map_ids(table, mapping):
    return table.assign(**{name: table[name].map(mapping) for name in ID_COLUMNS if name in table})


def remove_id_order(rows):
    """Remove what is documented to follow id order: ties, pair orientation and component names."""
    if "rank" in rows:
        return rows[["src", "rank", "weight"]]
    if "src" in rows:
        return rows.assign(src=np.minimum(rows.src, rows.dst), dst=np.maximum(rows.src, rows.dst))
    if "component" in rows:
        return rows.assign(component=rows.groupby("component").user_id.transform("min"))
    return rows


def assert_same_rows(actual, expected):
    assert len(expected)
    actual, expected = (
        rows.sort_values(list(rows)).reset_index(drop=True) for rows in (actual, expected)
    )
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("id_format", [int, "user {}".format], ids=["integers", "strings"])
@pytest.mark.parametrize("job_name", JOBS)
def test_relabelling_ids_only_relabels_the_result(job_name, id_format, seed):
    edges = generate_edges(seed)
    new_ids = dict(enumerate(map(id_format, np.random.default_rng(seed).permutation(300) - 100)))
    rows = run_job(job_name, map_ids(edges, new_ids))
    restored = map_ids(rows, {new_id: old_id for old_id, new_id in new_ids.items()})
    assert_same_rows(remove_id_order(restored), remove_id_order(run_job(job_name, edges)))


@pytest.mark.parametrize("job_name", JOBS)
def test_row_order_does_not_change_the_result(job_name, seed):
    edges = generate_edges(seed)
    shuffled = edges.sample(frac=1, random_state=seed, ignore_index=True)
    assert_same_rows(run_job(job_name, shuffled), run_job(job_name, edges))


@pytest.mark.parametrize("job_name", [name for name in JOBS if name != "expertsrank"])
def test_listing_both_arcs_equals_an_undirected_graph(job_name, seed):
    edges = generate_edges(seed).query("src < dst").reset_index(drop=True)
    reverse_edges = edges.rename(columns={"src": "dst", "dst": "src"})
    both_arcs = pd.concat([edges, reverse_edges], ignore_index=True)
    options = {"undirected": True} if JOBS[job_name][0] in ("graph", "similarity") else {}
    expected = run_job(job_name, edges, **options)
    assert_same_rows(run_job(job_name, both_arcs), expected)
    assert_same_rows(run_job(job_name, both_arcs, **options), expected)


@pytest.mark.parametrize("job_name", JOBS)
def test_unrelated_component_does_not_change_other_rows(job_name, seed):
    edges = map_ids(generate_edges(seed), lambda node: 2 * node)
    unrelated = map_ids(generate_edges(seed + 10), lambda node: 2 * node - 1)
    rows = run_job(job_name, pd.concat([unrelated, edges], ignore_index=True))
    rows = rows[rows.iloc[:, 0] % 2 == 0]
    if job_name == "expertsrank":  # Scores sum to 1, so only their ratios can stay.
        rows = rows.assign(score=rows.score / rows.score.sum())
    assert_same_rows(rows, run_job(job_name, edges))


@pytest.mark.parametrize("job_name", ["linked pairs", "top k", "approximate top k"])
def test_excluding_an_unrelated_user_does_not_change_other_rows(job_name, seed):
    edges = generate_edges(seed)
    users = pd.DataFrame({"user_id": np.setdiff1d(edges[["src", "dst"]], [200])})
    expected = run_job(job_name, edges).query("src != 200 and dst != 200")
    assert_same_rows(run_job(job_name, edges, users=users), expected)


def test_approximate_recall_does_not_depend_on_the_neighbour_id(seed):
    """All sets have the same size, so ranks and partial counts are mostly ties."""
    user_count, rng = 5000, np.random.default_rng(seed)
    groups = rng.permutation(user_count) % 100
    rare_items = 100 + 60 * groups[:, None] + rng.random((user_count, 60)).argsort()[:, :6]
    common_items = rng.random((user_count, 100)).argsort()[:, :14]
    items = user_count + np.hstack([rare_items, common_items])
    edges = pd.DataFrame({"src": np.arange(user_count).repeat(20), "dst": items.ravel()})
    exact = run_job("top k", edges)
    approximate = run_job("top k", edges, approximate=True, budget=400)
    # Ties go to the smaller id, so compare only neighbours that beat the k-th weight.
    exact = exact[exact.weight > exact.groupby("src").weight.transform("min")]
    is_recalled = (exact.src * user_count + exact.dst).isin(
        approximate.src * user_count + approximate.dst
    )
    recall_by_id_range = is_recalled.groupby(exact.dst // 1000).mean()
    assert recall_by_id_range.max() < 0.95  # The budget binds.
    assert recall_by_id_range.max() - recall_by_id_range.min() < 0.05
