"""One version of `Proximity`'s inputs, fully mapped, with a pool of workspaces for its queries."""

import contextlib
import queue
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kithgraph.arrays.types import Int32Array
from kithgraph.errors import UserError
from kithgraph.graphs.loading import load_graph
from kithgraph.proximity.engine import QueryEngine
from kithgraph.proximity.explanations import ViaFinder
from kithgraph.proximity.filters.node_filters import read_node_filters
from kithgraph.proximity.prepared import PreparedRanker
from kithgraph.proximity.settings import QuerySettings
from kithgraph.ranking.filters.id_mismatches import MismatchIndex
from kithgraph.ranking.filters.rule_tables import RuleSet
from kithgraph.runtime.job_context import open_job_context
from kithgraph.runtime.machine import get_cpu_count
from kithgraph.runtime.result_resources import ResultResources

_WORKSPACES_PER_CPU = 2


class Workspace(NamedTuple):
    """The scratch memory of one running query."""

    engine: QueryEngine
    via_finder: ViaFinder


class Snapshot:
    """A graph, its fitted method and its rules. Queries open no file, so the inputs may change."""

    def __init__(self, settings: QuerySettings) -> None:
        with open_job_context() as job:
            job.has_private_cache = True
            self.resources = ResultResources(job)
            self.graph = load_graph(settings.get_input("graph"), uses_times=True)
            filters = read_node_filters(
                settings, self.graph, {"source": self.graph.ids.to_domain()}
            )
            self.rules_by_source = {
                name: _collect_nodes_by_source(name, rules)
                for name, rules in filters.items()
                if rules.keyed
            }
            ranker = PreparedRanker.fit(self.graph, settings, filters, expects_likes=True)
        self.calibration = ranker.method.calibration
        self.mapped_graph = self.graph.open()
        for ids in self.mapped_graph.ids, self.mapped_graph.target_ids:
            # An id shard is mapped by its first lookup, and its file may be gone later.
            shard_ends = ids.start + np.cumsum([shard.length for shard in ids.shards])
            ids.take(shard_ends - 1)
        self.mismatch_index = MismatchIndex(self.mapped_graph.target_ids)
        self._prototype_engine = ranker.create_engine()
        # Last in, first out: a slot's workspace is allocated only when all earlier ones are busy.
        self._workspace_slots: queue.LifoQueue[Workspace | None] = queue.LifoQueue()
        for _ in range(_WORKSPACES_PER_CPU * get_cpu_count()):
            self._workspace_slots.put(None)

    @contextlib.contextmanager
    def acquire_workspace(self) -> Iterator[Workspace]:
        """Yield a workspace for the caller's exclusive use, waiting if all are busy."""
        workspace = self._workspace_slots.get()
        try:
            if workspace is None:
                engine = self._prototype_engine.clone()
                workspace = Workspace(engine, ViaFinder(engine.graph, engine.masks))
            yield workspace
        finally:
            self._workspace_slots.put(workspace)


def _collect_nodes_by_source(input_name: str, rules: RuleSet) -> dict[str, Int32Array]:
    """Return the nodes of the keyed `rules`, by their `source` id as a string."""
    if "query_id" in rules.keyed:
        raise UserError(
            f"The table `{input_name}` has a `query_id`, and single queries have none. "
            f"Use `source`, or pass `{input_name}` to `query`."
        )
    rows = rules.keyed["source"].table.to_arrow().group_by("key").aggregate([("item", "list")])
    sources = rows["key"].cast(pa.string()).to_pylist()
    return dict(zip(sources, rows["item_list"].to_numpy(), strict=True))
