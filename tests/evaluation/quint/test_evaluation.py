import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import optimize, sparse
from sklearn.metrics.pairwise import cosine_similarity

from kithgraph.arrays.scipy_sparse import from_scipy
from kithgraph.commands import COMMANDS
from kithgraph.errors import UserError
from kithgraph.evaluation.quint import protocols, supervised_walks
from kithgraph.evaluation.quint.dense_walk import solve_dense_walk
from kithgraph.evaluation.quint.ground_truth import OwnedGroup
from kithgraph.evaluation.quint.scorers import ScorerFactory, TunedSettings
from kithgraph.proximity.graph import Query
from kithgraph.proximity.matrices import build_weight_matrix
from kithgraph.ranking.metrics import RELEVANCE_METRICS
from tests.proximity.graphs import (
    create_engine,
    create_random_graph,
    create_two_communities,
    read_skipped_rows,
    run_query,
    to_edge_table,
    to_walk_graph,
)
from tests.reference import proximity as reference


def build_train_test_split(**graph_options):
    """Return a random graph, its training graph, the test users and their revealed-link cases."""
    full_graph = to_walk_graph(create_random_graph(200, 3000, **graph_options))
    rng = np.random.default_rng(0)
    users = protocols.sample_users(full_graph, 30, rng)
    train = protocols.hide_edges(full_graph, users, 1 / 2, True, rng)
    return (
        full_graph,
        train,
        users,
        list(protocols.generate_revealed_link_cases(full_graph, train, users, rng)),
    )


def test_hidden_edges_are_removed_and_labels_are_correct():
    full_graph, train, users, revealed = build_train_test_split(weighted=True)
    before, after = build_weight_matrix(full_graph).toarray(), build_weight_matrix(train).toarray()
    assert ((after == before) | (after == 0)).all()
    assert (build_weight_matrix(train.transpose()).toarray() == after.T).all()
    feedback_cases = list(
        protocols.generate_feedback_cases(full_graph, train, users, ScorerFactory(train).score_rwr)
    )
    for (source, positives, negatives), relevant, _ in revealed + feedback_cases:
        hidden = [*positives, *relevant]
        assert len(set(hidden)) == len(hidden) >= len(full_graph.get_followees(source)) // 2
        assert before[source, hidden].all() and not before[source, negatives].any()
        assert not after[source, hidden].any() and not after[hidden, source].any()
    assert {len(case.query.negatives) for case in revealed} == {5}
    assert {len(case.query.positives) + len(case.query.negatives) for case in feedback_cases} == {
        10
    }


@pytest.mark.parametrize("max_dense_edges", [0, 1000])
def test_baselines_match_reference_formulas(monkeypatch, max_dense_edges):
    monkeypatch.setattr("kithgraph.evaluation.quint.scorers._MAX_DENSE_WALK_EDGES", max_dense_edges)
    graph = create_random_graph()
    scorers = ScorerFactory(to_walk_graph(graph)).build_scorers(
        TunedSettings({}, 0.3, 0.05, np.zeros(3)), True
    )
    links, transitions = graph.toarray(), reference.build_transition_matrix(graph)
    non_neighbour = np.flatnonzero(links[3] == 0)[-1]
    with_positive = graph.tolil()
    with_positive[3, non_neighbour] = 1
    leaky = reference.build_transition_matrix(with_positive)
    near = reference.compute_visits(transitions, 8, 0.5)
    nearest = np.argsort(-near)[:5]
    leaky[:, nearest] *= 1 - near[nearest] / near[8]
    expected = {
        "rwr": reference.compute_visits(transitions, 3, 0.5),
        "rwr-tuned": reference.compute_visits(transitions, 3, 0.3),
        "supervised-walks": reference.compute_visits(transitions, 3, 0.5),
        "add-positives": reference.compute_visits(
            reference.build_transition_matrix(with_positive), 3, 0.5
        ),
        "prosin": reference.compute_visits(leaky, 3, 0.5),
        "popularity": links.sum(0),
        "resource-allocation": links[3] / links.sum(1).clip(1) @ links,
        "common-neighbours": links[3] @ links,
        "adamic-adar": links[3] / np.log(np.maximum(2, (links + links.T > 0).sum(0))) @ links,
        "follower-cosine": links[3] * cosine_similarity(links.T)[non_neighbour],
        "katz": sum(np.linalg.matrix_power(0.05 * links, k) for k in range(5))[3],
    }
    assert scorers.keys() == expected.keys()
    query = Query(3, np.array([non_neighbour], np.int32), np.array([8], np.int32))
    for name, scorer in scorers.items():
        assert scorer(query) == pytest.approx(expected[name], abs=1e-5), name


def test_dense_walk_matches_direct_solve_on_edited_graph():
    graph = create_random_graph(weighted=True)
    feedback = graph[[3]].indices[-1:], graph[[3]].indices[:2]
    edit = run_query(create_engine(graph, method="localized", loss_width=0.05), 3, *feedback).edit
    assert edit.f.values.min() < 0 < edit.f.values.max()
    transitions = reference.build_transition_matrix(graph)
    visits = solve_dense_walk(
        from_scipy(sparse.csr_array(transitions.T)), np.full(60, 0.5), 3, edit
    )
    expected = reference.compute_visits(reference.apply_edit(transitions, edit.f, edit.g), 3, 0.5)
    assert visits == pytest.approx(expected, abs=1e-12)


def test_supervised_walks_gradient_matches_finite_differences():
    _, train, _, cases = build_train_test_split()
    loss, model = supervised_walks.build_objective(train, cases, 0.5), np.array([0.4, -0.3, 0.2])
    numeric = optimize.approx_fprime(model, lambda model: loss(model)[0], 1e-6)
    assert loss(model)[1] == pytest.approx(numeric, rel=1e-2, abs=1e-4)


def run_evaluation(graph, **options):
    return COMMANDS["evaluate quint"].compute({"graph": graph, **options})


def test_every_protocol_is_measured_and_reported(partitions):
    name = "<b>${}$</b>".format
    topics = pa.table({"node": list(map(name, range(120))), "topic": np.arange(120) // 60})
    graph = create_two_communities(60, 14, 0)
    groups = [
        {"owner": name(n), "members": list(map(name, graph[[n]].indices[:5]))} for n in range(9)
    ]
    groups = pa.Table.from_pylist(groups)
    result = run_evaluation(
        to_edge_table(graph, name), topics=topics, groups=groups, query_count=12
    )
    metrics = result.tables["metrics"].to_arrow().to_pandas()
    assert metrics.groupby("protocol").size().to_dict() == dict.fromkeys(
        ["revealed links", "feedback", "suggestions", "topic", "topic, negatives only"],
        12 * len(RELEVANCE_METRICS),
    ) | {"groups": 13 * len(RELEVANCE_METRICS)}
    assert metrics.value.between(0, 1).all() and metrics.standard_error.between(0, 1).all()
    topic_auc = metrics.query("protocol == 'topic' and metric == 'AUC'").set_index("method").value
    assert topic_auc.drop("popularity").min() > 0.8
    assert topic_auc["popularity"] == pytest.approx(0.5, abs=0.1)
    page = result.files["report.html"].read_text()
    assert result.facts["summary"] in page
    assert "&lt;b&gt;" in page and "<b>$" not in page
    assert page.count("data:image/svg+xml") == 9


def test_supplied_test_edges_are_the_ground_truth(tmp_path):
    """Each clique lacks one edge, which every method should rank first."""
    cliques = [(a, b) for a in range(60) for b in range(60) if a != b and a // 6 == b // 6]
    missing = [(first, first + 1) for first in range(0, 60, 6)]
    graph, test = (
        pa.table(list(zip(*edges, strict=True)), ["src", "dst"])
        for edges in (sorted(set(cliques) - set(missing)), [*missing, (0, 1), (0, 2), (0, 999)])
    )
    command = COMMANDS["evaluate quint"]
    stored = command.publish(command.settings_class(graph=graph, test=test), str(tmp_path / "out"))
    assert stored.facts["summary"].startswith("On suggestions")
    assert stored.facts["protocols"]["suggestions"]["queries"] == 7
    metrics = pq.read_table(tmp_path / "out" / "metrics").to_pandas()
    personalized = metrics.query("protocol == 'suggestions' and method != 'popularity'")
    assert set(personalized.query("metric == 'MAP'").value) == {1}
    assert read_skipped_rows(tmp_path / "out")["test"] == {
        "edges with an end that is not in the graph": 1,
        "self-loops, repeats and edges of the graph": 2,
    }
    with pytest.raises(UserError, match="leave the test edges out of --graph"):
        run_evaluation(graph, test=graph)


def test_groups_are_split_by_owner_with_correct_labels():
    full_graph, rng = to_walk_graph(create_random_graph(200, 3000)), np.random.default_rng(0)
    groups = [OwnedGroup(n // 2, full_graph.get_followees(n // 2)[n % 2 :: 2]) for n in range(24)]
    validation, test = protocols.split_by_owner(groups, 100, rng)
    assert (len(validation), len(test)) == (8, 16)
    assert not {group.owner for group in validation} & {group.owner for group in test}
    for (owner, members), case in zip(
        test, protocols.generate_group_cases(full_graph, test, rng), strict=True
    ):
        assert sorted([*case.query.positives, *case.relevant]) == list(members)
        assert (
            len(set(case.query.negatives) & set(full_graph.get_followees(owner)) - set(members))
            == 3
        )
        assert case.compute_metrics(full_graph, np.isin(np.arange(200), members) * 1.0)[0] == 1


def test_directed_triangle_raises_and_undirected_is_evaluated():
    triangle = pa.table({"src": [0, 1, 2], "dst": [1, 2, 0]})
    with pytest.raises(UserError, match="too sparse"):
        run_evaluation(triangle)
    assert len(run_evaluation(triangle, undirected=True).tables["metrics"].to_arrow()) >= 60
