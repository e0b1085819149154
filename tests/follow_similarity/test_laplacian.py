import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from scipy.sparse.csgraph import laplacian as scipy_laplacian

import kithgraph
from kithgraph.commands import COMMANDS
from kithgraph.errors import UserError
from tests.follow_similarity.helpers import (
    build_table,
    generate_skewed_edges,
    get_sorted_rows,
    limit_task_memory,
    run_similarity,
)
from tests.reference.similarity import compute_reference_laplacian


def run_laplacian(similarity, normalized=False):
    return COMMANDS["laplacian"].compute({"similarity": similarity, "normalized": normalized})


def assert_matches_reference(result, rows, normalized):
    entries, expected = get_sorted_rows(result), compute_reference_laplacian(rows, normalized)
    assert len(entries) == len(expected)
    assert {(a, b): value for a, b, value in entries} == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("normalized", "rename"), [(False, int), (True, str)])
def test_input_is_symmetrized_by_max_weight(partitions, normalized, rename):
    weights = np.random.default_rng(0).integers(0, 5, 900) / 4
    rows = [
        (rename(a), rename(b), w)
        for (a, b), w in zip(generate_skewed_edges(1), weights, strict=True)
    ]
    assert_matches_reference(run_laplacian(build_table(rows), normalized), rows, normalized)


@pytest.mark.parametrize("mode", [{}, {"top_k": 3}])
def test_accepts_similarity_result(partitions, mode):
    similarity = run_similarity(generate_skewed_edges(2), **mode)
    assert_matches_reference(
        run_laplacian(similarity), get_sorted_rows(similarity), normalized=False
    )


@pytest.mark.parametrize("rename", [int, str])
def test_sharded_degrees_match_reference(rename):
    rows = [(rename(a), rename(b), 1 + i % 3) for i, (a, b) in enumerate(generate_skewed_edges(3))]
    with limit_task_memory(20_000):
        assert_matches_reference(run_laplacian(build_table(rows), True), rows, normalized=True)


def test_no_pairs_gives_empty_table_and_only_self_loops_raises():
    for empty in run_similarity([("a", "b"), ("b", "c")]), build_table([("a", "b", 0.0)]):
        entries = run_laplacian(empty).tables[""].to_arrow()
        assert (len(entries), entries.schema.types) == (0, [pa.string()] * 2 + [pa.float64()])
    with pytest.raises(UserError, match="no pair"):
        run_laplacian(build_table([(1, 1, 0.5)]))


def test_slashdot_equals_scipy(shared_data):
    path = shared_data / "graphs" / "soc-Slashdot0902.txt.gz"
    with gzip.open(path) as file:
        src, dst = np.loadtxt(file, dtype=np.int64).T
    follows = sp.csr_array(((src != dst) * 1.0, (src, dst)), (82168, 82168))
    follows.eliminate_zeros()
    a, b = sp.triu(follows + follows.T).nonzero()
    shared, sizes = follows[a].multiply(follows[b]).sum(axis=1), follows.sum(axis=1)
    expected = sp.csr_array((shared / (sizes[a] + sizes[b] - shared), (a, b)), follows.shape)

    def to_matrix(result):
        rows, columns, values = map(pa.ChunkedArray.to_numpy, result.tables[""].to_arrow().columns)
        return sp.csr_array((values, (rows, columns)), follows.shape)

    similarity = COMMANDS["similarity"].compute({"graph": path})
    assert abs(to_matrix(similarity) - expected).max() < 1e-12
    for normalized in False, True:
        expected_laplacian = scipy_laplacian(expected + expected.T, normed=normalized)
        assert (
            abs(to_matrix(run_laplacian(similarity, normalized)) - expected_laplacian).max() < 1e-9
        )


def test_reads_csv_with_renamed_columns_or_only_header(tmp_path):
    def compute_entries(text, **options):
        (path := tmp_path / f"{len(text)}.csv").write_text(text)
        return get_sorted_rows(COMMANDS["laplacian"].compute({"similarity": path, **options}))

    renamed = compute_entries("node1,node2,similarity\n1,2,0.5\n", columns="weight=similarity")
    assert renamed == [(1, 1, 0.5), (1, 2, -0.5), (2, 1, -0.5), (2, 2, 0.5)]
    assert compute_entries("src,dst,weight\n") == []


@pytest.mark.parametrize("normalized", [False, True])
def test_ids_with_only_self_pairs_or_zero_weights_have_no_entries(normalized):
    rows = [(0, 0, 1.0), (1, 2, 0.0), (2, 4, 0.5), (4, 2, 0.25), (3, 3, 1.0), (4, 9, 0.0)]
    result = run_laplacian(build_table(rows), normalized)
    assert_matches_reference(result, rows, normalized)
    assert result.facts == {"nodes": 2, "users_without_weight": 4}


@pytest.mark.parametrize("options", [{}, {"top_k": 2, "min_similarity": 0.3}])
def test_similarity_and_laplacian_count_users_without_weight(options, partitions, tmp_path, caplog):
    edges = generate_skewed_edges(0)
    similarity = kithgraph.publish(
        "similarity", tmp_path / "out", graph=build_table(edges), **options
    )
    rows = pq.read_table(tmp_path / "out").to_pydict()
    expected = len(np.unique(edges)) - len({*rows["src"], *rows["dst"]})
    assert similarity.facts["users_without_weight"] == expected > 0
    assert run_laplacian(similarity).facts["users_without_weight"] == expected
    assert f"{expected} of {len(np.unique(edges))} users have no weight" in caplog.text


def test_degree_overflow_raises():
    with pytest.raises(UserError, match="add up past"):
        run_laplacian(build_table([(1, 2, 1e308), (1, 3, 1e308)]))
