"""`Proximity` as a server uses it: on several threads, with inputs that are overwritten."""

import gc
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import kithgraph
from kithgraph.errors import UserError
from kithgraph.proximity import snapshot
from kithgraph.proximity.engine import QueryEngine
from kithgraph.proximity.online import Proximity
from kithgraph.runtime import backend_selection, sizing
from kithgraph.runtime.scratch import get_process_scratch

TIMEOUT_SECONDS = 60


def create_edges(seed):
    """Return random edges whose node indices differ from seed to seed."""
    return pd.DataFrame(
        np.random.default_rng(seed).integers(-seed, 60, (400, 2)), columns=["src", "dst"]
    )


def publish_graph(path, seed):
    kithgraph.publish("graph", path, True, edges=create_edges(seed))


def compute_expected(seed, *query):
    return Proximity(create_edges(seed), method="rwr").query(*query)


def split_into_shards(monkeypatch):
    monkeypatch.setattr(sizing, "get_task_memory", lambda: 8192)
    monkeypatch.setattr(backend_selection, "should_use_threads", lambda task_count: True)


@pytest.fixture
def graph_path(tmp_path):
    publish_graph(tmp_path / "graph", seed=1)
    return tmp_path / "graph"


def test_top_k_applies_to_one_query():
    proximity = Proximity(create_edges(1), method="rwr", top_k=5)
    expected = Proximity(create_edges(1), method="rwr", top_k=30).query(3)
    assert proximity.query(3, top_k=np.int64(30)) == expected
    assert len(expected.nodes) == 30
    assert len(proximity.query(3).nodes) == 5
    for top_k in 0, -1, 2.5, "many":
        with pytest.raises(UserError, match="top_k = "):
            proximity.query(3, top_k=top_k)


def test_overwritten_graph_is_served_until_reload(tmp_path, monkeypatch):
    split_into_shards(monkeypatch)
    publish_graph(path := tmp_path / "graph", seed=1)
    proximity = Proximity(path, method="rwr")
    assert len(proximity._reloader.current.graph.ids.shards) > 1
    assert not proximity.reload()
    publish_graph(path, seed=2)
    monkeypatch.undo()
    assert proximity.query(3) == compute_expected(1, 3)
    with pytest.raises(UserError, match="reload"):
        proximity.learned_network(3)
    assert proximity.reload()
    assert proximity.query(3) == compute_expected(2, 3)


def test_reload_reads_the_model_and_the_rules(graph_path, tmp_path):
    model_path, exclude_path = tmp_path / "model", tmp_path / "exclude.csv"
    kithgraph.publish("fit-quint", model_path, graph=graph_path)
    exclude_path.write_text("source,node\n")
    options = {"model": model_path, "exclude": exclude_path}
    proximity = Proximity(graph_path, **options)
    first_answer = proximity.query(3)
    kithgraph.publish("fit-quint", model_path, True, graph=graph_path, seed=1)
    assert proximity.query(3) == first_answer
    assert proximity.reload()
    assert proximity.query(3) == Proximity(graph_path, **options).query(3) != first_answer
    top_node = proximity.query(3).nodes[0]
    exclude_path.write_text(f"source,node\n3,{top_node}\n")
    assert proximity.reload()
    assert top_node not in proximity.query(3).nodes


def test_failed_reload_keeps_the_previous_version(graph_path):
    proximity = Proximity(graph_path, method="rwr")
    shutil.rmtree(graph_path)
    with pytest.raises(UserError, match="does not exist"):
        proximity.reload()
    assert proximity.query(3) == compute_expected(1, 3)


@pytest.mark.parametrize("function_name", ["read_node_filters", "get_cpu_count"])
def test_reload_restarts_if_the_graph_is_overwritten(graph_path, monkeypatch, function_name):
    """The first function runs before the shards are mapped, and the second one after."""
    proximity = Proximity(graph_path, method="rwr")
    original_function, pending_seeds = getattr(snapshot, function_name), [3]

    def overwrite_graph_and_call(*arguments):
        if pending_seeds:
            publish_graph(graph_path, pending_seeds.pop())
        return original_function(*arguments)

    monkeypatch.setattr(snapshot, function_name, overwrite_graph_and_call)
    publish_graph(graph_path, seed=2)
    assert proximity.reload()
    assert proximity.query(3) == compute_expected(3, 3)
    publish_graph(graph_path, seed=4)
    pending_seeds += [5, 6, 7]
    with pytest.raises(UserError, match="changed during each of 3 attempts"):
        proximity.reload()
    assert proximity.query(3) == compute_expected(3, 3)


def test_queries_see_one_version_during_reloads(graph_path):
    proximity, is_finished = Proximity(graph_path, method="rwr"), threading.Event()

    def query_until_finished(source):
        answers = [proximity.query(source)]
        while not is_finished.wait(0.002):
            answers.append(proximity.query(source))
        return [*answers, proximity.query(source)]

    with ThreadPoolExecutor(3) as executor:
        futures = {source: executor.submit(query_until_finished, source) for source in (3, 4, 5)}
        try:
            for seed in 2, 1, 2:
                publish_graph(graph_path, seed)
                proximity.reload()
        finally:
            is_finished.set()
    for source, future in futures.items():
        versions = [compute_expected(seed, source) for seed in (1, 2)]
        assert all(answer in versions for answer in future.result())
        assert future.result()[-1] == versions[1]


def test_queries_run_concurrently_in_a_bounded_number_of_workspaces(monkeypatch):
    monkeypatch.setattr(snapshot, "get_cpu_count", lambda: 1)
    proximity = Proximity(create_edges(1), method="rwr")
    expected = [proximity.query(source) for source in range(6)]
    barrier, engines, run_query = threading.Barrier(2), set(), QueryEngine.run_query

    def run_query_in_pairs(engine, *arguments, **options):
        engines.add(engine)
        barrier.wait(TIMEOUT_SECONDS)
        return run_query(engine, *arguments, **options)

    monkeypatch.setattr(QueryEngine, "run_query", run_query_in_pairs)
    with ThreadPoolExecutor(6) as executor:
        assert list(executor.map(proximity.query, range(6))) == expected
    assert len(engines) == 2


def test_reload_frees_the_scratch_files_of_the_previous_version(monkeypatch):
    def count_scratch_files():
        gc.collect()
        return len(list(get_process_scratch().rglob("*")))

    split_into_shards(monkeypatch)
    proximity = Proximity(create_edges(1), method="rwr")
    file_count = count_scratch_files()
    assert proximity.reload()
    assert count_scratch_files() == file_count
