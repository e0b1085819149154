"""A user's program for `mypy --strict`, which also fails if an expected error is not reported."""

from pathlib import Path

import polars
from pyspark.sql import DataFrame
from typing_extensions import assert_type

import kithgraph
from kithgraph import Proximity, Result, similarity


def call_correctly(frame: DataFrame, table: polars.DataFrame) -> None:
    graph = kithgraph.graph(frame, undirected=True, src=1, delimiter=[";", "edges=tab"])
    assert_type(similarity(graph, top_k=3, sources=["ana"]), DataFrame)
    assert_type(similarity(table, output_type="polars", header={"graph": False}), polars.DataFrame)
    assert_type(kithgraph.quint(Path("graph"), [7])["rankings"], DataFrame)
    assert_type(kithgraph.quint(graph, output_type="polars")["rankings"], polars.DataFrame)
    estimate: Result = similarity(graph, estimate=True)
    stored = kithgraph.publish("graph", out="out", edges=frame, overwrite=bool(estimate.facts))
    assert_type(Proximity(stored, top_k=5).query("ana").scores, list[float])
    kithgraph.evaluate_quint(graph, methods=["margin"])


def call_incorrectly() -> None:
    similarity("edges.csv", topk=3)  # type: ignore[call-overload]
    similarity("edges.csv", top_k="3")  # type: ignore[call-overload]
    similarity("edges.csv", measure="jacard")  # type: ignore[call-overload]
    similarity("edges.csv", output_type="numpy")  # type: ignore[call-overload]
    similarity(42)  # type: ignore[call-overload]
    kithgraph.route("model")  # type: ignore[call-overload]
    kithgraph.publish("graph", out="out", edges="edges.csv", top_k=3)  # type: ignore[call-overload]
    kithgraph.similarty("edges.csv")  # type: ignore[attr-defined]
    Proximity("graph", topk=3)  # type: ignore[call-arg]
    Proximity("graph", top_k="3")  # type: ignore[arg-type]
    kithgraph.Router("model", topk=3)  # type: ignore[call-arg]
