"""`output_type`, and how a `Result` is displayed."""

import importlib.util

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import kithgraph
from kithgraph.runtime.table import Table
from kithgraph.runtime.tasks import parallelize

FRAME_CLASSES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.Table}
SCRIPT = "<script>alert(1)</script>"

pytestmark = pytest.mark.usefixtures("forbid_spark")


@pytest.mark.parametrize("output_type", FRAME_CLASSES)
@pytest.mark.parametrize("ids", [[2**62 + 1, -2, 3], ["007", "7", "8"]])
def test_tables_and_results_are_chained_with_their_id_types(output_type, ids):
    first, second, third = ids
    frame_class = FRAME_CLASSES[output_type]
    columns = {"src": [first, first, second], "dst": [second, third, third]}
    edges = pa.table(columns) if output_type == "arrow" else frame_class(columns)
    graph = kithgraph.graph(edges, output_type=output_type)
    similar = kithgraph.similarity(graph, top_k=1, output_type=output_type)
    components = kithgraph.components(similar, output_type=output_type)
    assert {type(graph[""]), type(similar), type(components)} == {frame_class}
    assert sorted(pa.table(components)["user_id"].to_pylist()) == sorted([first, second])


def test_pandas_integers_stay_exact_beside_nulls():
    large = 2**62 + 1
    rows = pa.table({"id": [large, None], "via": [[large, None], None]})
    frame = kithgraph.Result({"": Table.from_arrow(rows)}).with_output_type("pandas")[""]
    assert frame["id"].dtype == "Int64"
    assert frame["id"].tolist() == [large, pd.NA]
    assert frame["via"][0].tolist() == [large, None]


def test_invalid_output_type_is_refused_before_the_job_runs(monkeypatch):
    with pytest.raises(kithgraph.UserError, match="expected one of 'spark', 'pandas'"):
        kithgraph.similarity("missing.csv", output_type="numpy")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(kithgraph.UserError, match="pip install polars"):
        kithgraph.similarity("missing.csv", output_type="polars")


def test_displaying_a_lazy_result_runs_no_task():
    batches = parallelize([0]).map(lambda _: pytest.fail("a task ran"))
    table = Table(pa.schema({"node": pa.int64(), SCRIPT: pa.int64()}), batches)
    facts = {"nodes": 3, "note": SCRIPT, "shards": {"out": [1]}}
    result = kithgraph.Result({"rankings": table}, facts, command="quint")
    assert str(result).splitlines() == [
        "Result of `quint`",
        f"  ['rankings']: a lazy table of node, {SCRIPT}",
        "  nodes: 3",
        f"  note: {SCRIPT}",
    ]
    assert "<script" not in result._repr_html_()
    assert "<td>nodes</td><td>3</td>" in result._repr_html_()


def test_notebook_shows_the_first_collected_rows_escaped():
    edges = pd.DataFrame({"src": [SCRIPT] * 20, "dst": [f"user{i:02}" for i in range(20)]})
    page = kithgraph.graph(edges, output_type="arrow")._repr_html_()
    assert "21 rows of id, followees, followers" in page
    assert "<td>&lt;script&gt;alert(1)&lt;/script&gt;</td><td>20</td>" in page
    assert page.count("<td>user") == 4


def test_unknown_table_names_the_tables():
    site = kithgraph.generate_community(users=10, questions=10, answers=10, output_type="arrow")
    with pytest.raises(KeyError, match=r"no table 'follow'.*'follows'"):
        site["follow"]
