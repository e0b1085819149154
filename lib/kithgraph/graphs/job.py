"""The `graph` command: write a node table, and the shards that other jobs read."""

from collections.abc import Iterator

import pyarrow as pa

from kithgraph.graphs.graph import Graph
from kithgraph.graphs.grouping import estimate_id_bytes, get_bytes_per_task, get_rows_per_task
from kithgraph.graphs.loading import prepare_graph
from kithgraph.graphs.node_batches import get_common_id_type, iter_node_batches
from kithgraph.graphs.settings import GraphSettings
from kithgraph.graphs.stored_format import ARRAYS_DIRECTORY, list_graph_shards, list_shard_files
from kithgraph.result import Result
from kithgraph.runtime.table import Table
from kithgraph.runtime.tasks import parallelize_range


def run_graph(settings: GraphSettings) -> Result:
    """Prepare the edge list in `settings`, and return its node table and shard files."""
    graph, counts = prepare_graph(settings.get_input("edges"), uses_times=True)
    listing = list_graph_shards(graph)
    graph_flags = {
        "undirected": graph.undirected and not graph.bipartite,
        "bipartite": graph.bipartite,
    }
    return Result(
        {"": build_node_table(graph)},
        facts={**counts, **graph_flags, "shards": listing},
        files={
            f"{ARRAYS_DIRECTORY}/{file}": graph.ids.directory.store / file
            for file in list_shard_files(listing)
        },
    )


def build_node_table(graph: Graph) -> Table:
    """Return a table of each node's id and degrees, and its side if `graph` is bipartite."""
    columns = {"id": get_common_id_type(graph), "followees": pa.int64(), "followers": pa.int64()}
    schema = pa.schema(columns | ({"side": pa.string()} if graph.bipartite else {}))
    rows_per_task = get_rows_per_task()
    side_ids = [graph.ids, graph.target_ids] if graph.bipartite else [graph.ids]
    id_bytes = max(map(estimate_id_bytes, side_ids))
    batch_row_count = min(rows_per_task // 8, get_bytes_per_task() // (2 * id_bytes)) + 1

    def build_batches(span: range) -> Iterator[pa.RecordBatch]:
        """Yield the table's rows for the node indices in `span`."""
        for nodes, ids, side in iter_node_batches(graph, span, batch_row_count):
            batch = {
                "id": ids,
                "followees": graph.out.read_degrees(nodes) * (side != "dst"),
                "followers": graph.into.read_degrees(nodes) * (side != "src"),
                "side": pa.repeat(side, len(nodes)),
            }
            yield pa.record_batch(batch).select(schema.names)

    return Table(
        schema, parallelize_range(graph.node_count, 2 * rows_per_task).flat_map(build_batches)
    )
