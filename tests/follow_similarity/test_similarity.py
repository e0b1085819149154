import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kithgraph.commands import COMMANDS
from kithgraph.errors import UserError
from kithgraph.follow_similarity import inverted_index, planning, search_budgets
from kithgraph.runtime import backend_selection
from tests.follow_similarity.helpers import (
    build_table,
    compute_similarity_rows,
    generate_skewed_edges,
    get_sorted_rows,
    limit_task_memory,
    run_similarity,
)
from tests.reference.similarity import ReferenceSimilarity

edge_lists = st.builds(
    generate_skewed_edges, st.integers(0, 10**6), st.integers(3, 150), st.integers(20, 500)
)
memory_sizes = st.sampled_from([1 << 30, 12_000])
option_sets = st.fixed_dictionaries(
    {},
    optional={
        "measure": st.sampled_from(["jaccard", "cosine", "overlap"]),
        "sets": st.just("followers"),
        "undirected": st.just(True),
        "min_similarity": st.sampled_from([1e-12, 0.1, 1 / 3, 0.5, 1]),
        "min_shared": st.integers(1, 3),
        "min_degree": st.integers(1, 3),
        "max_degree": st.integers(2, 20),
        "max_popularity": st.integers(1, 20),
        "users": st.just(set(range(-7, 150, 2))),
        "sources": st.sampled_from([set(range(-7, 150, 3)), set(range(-7, 0))]),
        "candidates": st.just(set(range(-7, 60))),
    },
)
# 1 and 2 share one of three followees; 2 and 3 are linked and share none.
SMALL_EDGES = [(1, 2), (1, 3), (2, 3), (2, 4), (3, 5)]


def build_reference(edges, options):
    """Return the reference for `edges` and `options`; reject invalid Hypothesis examples."""
    ids = {end for edge in edges for end in edge[:2]}
    assume(any(edge[0] != edge[1] for edge in edges))
    assume(all(ids & options.get(name, ids) for name in ("users", "sources", "candidates")))
    return ReferenceSimilarity(edges, **options)


@settings(max_examples=50)
@given(edge_lists, option_sets, memory_sizes)
def test_linked_pairs_match_reference(edges, options, memory):
    reference = build_reference(edges, options)
    with limit_task_memory(memory):
        assert compute_similarity_rows(edges, **options) == reference.compute_linked_rows()
    friendship_options = options | {"measure": "jaccard", "min_similarity": 0, "min_shared": 0}
    friends = compute_similarity_rows(edges, friendship=True, **friendship_options)
    assert friends == [(a, b, 1.0) for a, b in reference.list_linked_pairs()]


@pytest.mark.parametrize("density_scale", [1000, 1, 0], ids=["scanned", "mixed", "pruned"])
@settings(max_examples=30)
@given(
    edge_lists,
    option_sets,
    memory_sizes,
    st.sampled_from([1, 3, 20, 1000]),
    st.sampled_from([1, 5, 64]),
)
def test_top_k_matches_reference(density_scale, edges, options, memory, k, hub_count):
    reference = build_reference(edges, options)
    compute_fractions = inverted_index._compute_band_fractions
    with limit_task_memory(memory) as patch:
        patch.setattr(inverted_index, "MAX_HUB_COUNT", hub_count)
        patch.setattr(
            inverted_index,
            "_compute_band_fractions",
            lambda *args: density_scale * compute_fractions(*args),
        )
        patch.setattr(inverted_index, "_INITIAL_BAND_WIDTHS", (1, 3))
        result = run_similarity(edges, top_k=k, **options)
        rows = result.tables[""].to_arrow().to_pylist()
    assert sorted(
        (row["src"], row["dst"], row["weight"]) for row in rows
    ) == reference.compute_top_k_rows(k)
    assert all(row["shared"] == reference.count_shared(row["src"], row["dst"]) for row in rows)


@settings(max_examples=30)
@given(edge_lists, option_sets, memory_sizes, st.sampled_from([1, 3, 50]), st.integers(0, 8))
def test_approximate_top_k_with_ample_budget_matches_reference(
    edges, options, memory, k, max_rare_popularity
):
    reference = build_reference(edges, options)
    with limit_task_memory(memory) as patch:
        patch.setattr(search_budgets, "_MAX_RARE_POPULARITY", max_rare_popularity)
        rows = compute_similarity_rows(edges, top_k=k, approximate=True, budget=10**9, **options)
    assert rows == reference.compute_top_k_rows(k)


@pytest.mark.parametrize("measure", ["jaccard", "cosine", "overlap"])
def test_top_k_scans_bands_with_multiple_chunks(measure):
    edges = np.random.default_rng(0).integers(0, [700, 90], (4000, 2)).tolist()
    reference = ReferenceSimilarity(edges, measure=measure)
    assert compute_similarity_rows(edges, top_k=3, measure=measure) == reference.compute_top_k_rows(
        3
    )


@pytest.mark.parametrize("rename", [int, "user {}".format], ids=["integers", "strings"])
def test_all_modes_match_reference_across_partitions(partitions, rename):
    edges = [(rename(a), rename(b)) for a, b in generate_skewed_edges(1)]
    reference = ReferenceSimilarity(edges)
    graph = COMMANDS["graph"].compute({"edges": build_table(edges)})
    pairs = [(a, b) for (a, _), (_, b) in zip(edges, reversed(edges), strict=True)]
    pairs.append((edges[0][0], rename(10**6)))

    def compute_rows(**options):
        return get_sorted_rows(COMMANDS["similarity"].compute({"graph": graph, **options}))

    assert compute_rows() == reference.compute_linked_rows()
    assert compute_rows(top_k=4) == reference.compute_top_k_rows(4)
    assert compute_rows(pairs=build_table(pairs)) == sorted(
        (a, b, reference.compute_weight(a, b)) for a, b in pairs
    )


@given(edge_lists, option_sets, memory_sizes)
def test_input_pairs_keep_zero_weights_and_apply_filters(edges, options, memory):
    reference = build_reference(edges, options)
    pairs = [(a, b) for (a, _), (_, b) in zip(edges, reversed(edges), strict=True)][:150]
    scored = sorted(
        (a, b, reference.compute_weight(a, b), reference.count_shared(a, b)) for a, b in pairs
    )
    expected = [
        row
        for row in scored
        if reference.is_requested_pair(*row[:2]) and reference.meets_thresholds(*row[:3])
    ]
    with limit_task_memory(memory):
        rows = run_similarity(edges, pairs=build_table(pairs), **options).tables[""].to_arrow()
    assert sorted(tuple(row.values()) for row in rows.to_pylist()) == expected


@settings(max_examples=15)
@given(edge_lists, option_sets, memory_sizes)
def test_weighted_jaccard_matches_reference(edges, options, memory):
    """Multiples of 0.25 sum exactly in floating point, so ties also match."""
    pairs, edges = edges[:99], [(a, b, 0.25 + i % 7) for i, (a, b) in enumerate(edges)]
    options = options | {"measure": "weighted-jaccard", "weight": "weight"}
    reference = build_reference(edges, options)
    scored = sorted(
        (a, b, reference.compute_weight(a, b))
        for a, b in pairs
        if reference.is_requested_pair(a, b)
    )
    with limit_task_memory(memory):
        assert compute_similarity_rows(edges, **options) == reference.compute_linked_rows()
        assert compute_similarity_rows(edges, top_k=3, **options) == reference.compute_top_k_rows(3)
        pair_rows = compute_similarity_rows(edges, pairs=build_table(pairs), **options)
    assert pair_rows == [row for row in scored if reference.meets_thresholds(*row)]


def test_missing_unused_and_overflowing_weights_are_reported():
    with pytest.raises(UserError, match="--weight"):
        run_similarity(SMALL_EDGES, measure="weighted-jaccard")
    weighted = [(a, b, 2.0) for a, b in SMALL_EDGES]
    assert "not used" in run_similarity(weighted, weight="weight").facts["edge_weights"]
    huge = [(a, b, 1e308) for a, b in SMALL_EDGES]
    with pytest.raises(UserError, match="Scale the weights down"):
        compute_similarity_rows(huge, weight="weight", measure="weighted-jaccard")


@pytest.mark.parametrize("sets", ["followees", "followers"])
@pytest.mark.parametrize("item", [int, "item {}".format])
def test_bipartite_graph_compares_nodes_within_one_side(sets, item):
    edges = [(a, item(b % 20)) for a, b in generate_skewed_edges(7, nodes=40, draws=200)]
    reference = ReferenceSimilarity([(("src", a), ("dst", b)) for a, b in edges], sets=sets)
    expected = [(a[1], b[1], weight) for a, b, weight in reference.compute_top_k_rows(3)]
    with limit_task_memory(8000):
        assert compute_similarity_rows(edges, bipartite=True, sets=sets, top_k=3) == expected
    source = expected[0][0]
    rows = compute_similarity_rows(edges, bipartite=True, sets=sets, top_k=3, sources={source})
    assert rows == [row for row in expected if row[0] == source]
    with pytest.raises(UserError, match="Pass --top-k"):
        run_similarity(edges, bipartite=True)


@pytest.mark.parametrize("mode", [{}, {"top_k": 3}])
def test_sources_limit_reads_to_their_neighbourhood(mode):
    other_edges = [(a + 1000, b + 1000) for a, b in generate_skewed_edges(8)]
    isolated_result, combined_result = (
        run_similarity(edges, sources={1}, **mode)
        for edges in (SMALL_EDGES, SMALL_EDGES + other_edges)
    )
    assert get_sorted_rows(combined_result) == [(1, 2, 1 / 3)]
    for cost in "reads", "set_bytes", "users":
        assert combined_result.facts["estimate"][cost] == isolated_result.facts["estimate"][cost]


def test_ranks_start_at_one_and_ties_go_to_the_smaller_id():
    star = [(user, 0) for user in (4, 2, 3, 1)]
    rows = run_similarity(star, top_k=2).tables[""].to_arrow().to_pylist()
    assert [(r["rank"], r["dst"]) for r in rows if r["src"] == 2] == [(1, 1), (2, 3)]


@pytest.mark.parametrize(
    ("min_similarity", "expected_count"), [(0, 1), (1e-12, 1), (1 / 3, 1), (0.34, 0), (1, 0)]
)
@pytest.mark.parametrize("mode", [{}, {"top_k": 1}])
def test_min_similarity_is_inclusive(min_similarity, expected_count, mode):
    rows = compute_similarity_rows(SMALL_EDGES, min_similarity=min_similarity, **mode)
    assert rows[:1] == [(1, 2, 1 / 3)][:expected_count]


def test_min_shared_applies_before_the_top_k():
    """User 2 is nearest to 1, by one shared followee. User 3 shares two, in a larger set."""
    edges = [(1, 10), (1, 11), (2, 10), *((3, item) for item in range(10, 20))]
    assert compute_similarity_rows(edges, top_k=1)[0] == (1, 2, 0.5)
    assert compute_similarity_rows(edges, top_k=1, min_shared=2) == [(1, 3, 0.2), (3, 1, 0.2)]


def test_min_similarity_prunes_work():
    def estimate_reads(min_similarity):
        return run_similarity(generate_skewed_edges(3), min_similarity=min_similarity).facts[
            "estimate"
        ]["reads"]

    assert estimate_reads(0.8) < estimate_reads(0) / 2


@pytest.mark.parametrize("mode", [{}, {"top_k": 3}, {"top_k": 3, "min_degree": 9}])
def test_no_overlap_gives_an_empty_table_with_the_full_schema(mode):
    rows = run_similarity([("a", "b"), ("b", "c")], **mode).tables[""].to_arrow()
    assert len(rows) == 0
    assert rows.schema.types[:3] == [pa.string(), pa.string(), pa.float64()]


def test_only_followers_are_scored_and_the_top_k_estimate_is_a_direct_count():
    edges = {(f"user {a}", f"topic {b % 9}") for a, b in generate_skewed_edges(4)}
    result = run_similarity(edges, top_k=3)
    assert all(a[:4] == b[:4] == "user" for a, b, _ in get_sorted_rows(result))
    expected_reads = sum(topic == other for _, topic in edges for _, other in edges)
    assert (
        run_similarity(edges, top_k=3, estimate=True).facts["estimate"]["reads"] == expected_reads
    )


def test_the_linked_estimate_is_a_direct_count():
    edges = generate_skewed_edges(5)
    reference = ReferenceSimilarity(edges)
    cost = run_similarity(edges, estimate=True).facts["estimate"]
    smaller = [min(len(reference.sets[a]), len(reference.sets[b])) for a, b in reference.links]
    assert (cost["rows_at_most"], cost["reads"]) == (len(smaller), sum(smaller))


@pytest.mark.parametrize("mode", [{}, {"top_k": 3}])
def test_hub_results_are_exact_and_tasks_are_balanced(monkeypatch, mode):
    users = range(2, 400)
    edges = [(u, 0) for u in users] + [(1, u) for u in (0, *users)]
    edges += np.random.default_rng(0).integers(2, 400, (800, 2)).tolist()
    reference = ReferenceSimilarity(edges)
    assert compute_similarity_rows(edges, **mode) == (
        reference.compute_top_k_rows(3) if mode else reference.compute_linked_rows()
    )
    monkeypatch.setattr(planning, "_READS_PER_TASK", 20_000)
    monkeypatch.setattr(backend_selection, "should_use_threads", lambda tasks: True)
    result = run_similarity(edges, **mode)
    rows = result.tables[""].batches.map_partitions(lambda part: [sum(map(len, part))]).collect()
    assert len(rows) > 8
    assert max(rows) <= len(users)  # One user's own links to a window stay together.
    assert next(iter(result.facts["estimate"]["hubs"].items())) == ("0", 399)


def test_ids_match_across_types_and_mismatch_error_names_inputs():
    assert compute_similarity_rows(SMALL_EDGES, users={"1", "2"}) == [(1, 2, 1 / 3)]
    with pytest.raises(UserError, match=r"user_id of --users .* src and dst of --graph"):
        run_similarity(SMALL_EDGES, users={"alice"})
    with pytest.raises(UserError, match=r"--pairs .* --graph"):
        run_similarity(SMALL_EDGES, pairs=build_table([("alice", "bob")]))


def test_modes_are_mutually_exclusive():
    with pytest.raises(UserError, match="--friendship applies only without --top-k"):
        run_similarity(SMALL_EDGES, top_k=2, friendship=True)
