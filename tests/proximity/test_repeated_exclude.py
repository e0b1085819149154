"""`--exclude` takes several tables, from the command line, a pipeline or Python."""

import json
from pathlib import Path

import pandas as pd
import pytest

import kithgraph
from kithgraph.cli.pipeline import read_pipeline, run_pipeline
from kithgraph.errors import UserError
from tests.end_to_end.pipeline import KITHGRAPH, run_command
from tests.proximity.test_rule_inputs import (
    INTEGER_IDS,
    OPTIONS,
    STRING_IDS,
    build_clique,
    find_blocked_pairs,
    list_pairs_with_node,
)

BLOCKED_PAIRS = {(1, 2), (2, 4), *list_pairs_with_node(5)}
COLUMNS = "exclude2.source=src,exclude2.node=dst"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_clique(INTEGER_IDS).to_pandas().to_csv("edges.csv", index=False)
    Path("blocks").write_text("source,node\n1,2\ndeleted,3\n")
    Path("unfollows.csv").write_text("src,dst\n2,4\n1,2\n")
    Path("suspended.csv").write_text("node\n5\n")


def read_blocked_pairs(output_directory):
    rankings = pd.read_parquet(f"{output_directory}/rankings")
    all_pairs = {pair for node in INTEGER_IDS for pair in list_pairs_with_node(node)}
    return all_pairs - set(zip(rankings.query_id, rankings.node, strict=True))


def test_command_applies_and_fingerprints_every_table(tmp_path):
    arguments = f"""quint --graph edges.csv --method rwr --keep-neighbours --columns {COLUMNS}
        --exclude blocks --exclude unfollows.csv --exclude suspended.csv --out out""".split()
    run_command(*KITHGRAPH, *arguments, cwd=tmp_path)
    assert read_blocked_pairs("out") == BLOCKED_PAIRS
    manifest = json.loads(Path("out/_manifest.json").read_text())
    assert list(manifest["inputs"]) == ["graph", "exclude1", "exclude2", "exclude3"]


def test_pipeline_takes_a_list():
    Path("nightly.toml").write_text(
        f"""out = "out"
        [steps.quint]
        graph = "edges.csv"
        method = "rwr"
        keep_neighbours = true
        columns = "{COLUMNS}"
        exclude = ["blocks", "${{table}}", "suspended.csv"]"""
    )
    run_pipeline(read_pipeline("nightly.toml", None, {}, {"table": "unfollows.csv"}), False)
    assert read_blocked_pairs("out/quint") == BLOCKED_PAIRS


def test_python_takes_paths_tables_and_id_lists_together():
    tables = [Path("blocks"), pd.read_csv("unfollows.csv"), [5]]
    assert find_blocked_pairs(exclude=tables, columns=COLUMNS) == BLOCKED_PAIRS
    assert find_blocked_pairs(exclude=["blocks"]) == {(1, 2)}
    assert find_blocked_pairs(STRING_IDS, exclude=["bob"]) == list_pairs_with_node(
        "bob", STRING_IDS
    )
    proximity = kithgraph.Proximity("edges.csv", exclude=tables, columns=COLUMNS, **OPTIONS)
    assert sorted(proximity.query(2).nodes) == [1, 3]


def test_options_of_exclude_apply_to_every_table():
    tables = [pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"a": [2], "c": [4]})]
    columns = "exclude.source=a,exclude.node=b,exclude2.node=c"
    assert find_blocked_pairs(exclude=tables, columns=columns) == {(1, 2), (2, 4)}


@pytest.mark.parametrize(
    ("second_table", "message"),
    [
        ("missing.csv", "missing.csv does not exist"),
        ("unfollows.csv", "--columns exclude2.node=NAME"),
        (pd.DataFrame({"node": ["ann"]}), "No `node` of --exclude2"),
    ],
)
def test_error_names_the_table(second_table, message):
    with pytest.raises(UserError, match=message):
        find_blocked_pairs(exclude=["suspended.csv", second_table])
