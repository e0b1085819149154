"""The `embed` command."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from kithgraph.embeddings.label_diffusion import MAX_CODE_LENGTH
from kithgraph.embeddings.settings import EmbedSettings
from kithgraph.embeddings.transitions import RowPartition, build_row_partitions
from kithgraph.embeddings.vectors import compute_vectors
from kithgraph.errors import UserError
from kithgraph.graphs.building import build_graph
from kithgraph.graphs.graph import Graph
from kithgraph.graphs.loading import load_graph
from kithgraph.graphs.node_batches import get_common_id_type
from kithgraph.result import Result
from kithgraph.runtime.progress import track_stage
from kithgraph.runtime.shared_scratch import get_shared_scratch
from kithgraph.runtime.table import Table
from kithgraph.runtime.tasks import parallelize
from kithgraph.tables.edges import read_laplacian, read_similarity, release_rows

_SCRATCH_BYTES_PER_ARC = 12


def run_embed(settings: EmbedSettings) -> Result:
    """Return a table of each node's id, vector and degree, and its side and cluster if any."""
    graph, dimensions = _load_input_graph(settings), settings.dimensions
    if settings.clusters and settings.clusters > graph.node_count:
        raise UserError(
            f"--clusters is {settings.clusters:,}, but there are only {graph.node_count:,} nodes."
        )
    arc_count = graph.edge_count * (1 if graph.undirected else 2)
    code_length = min(settings.clusters or 0, MAX_CODE_LENGTH)
    directory = get_shared_scratch()
    directory.check_free_space(
        _SCRATCH_BYTES_PER_ARC * arc_count + 2 * 4 * (dimensions + code_length) * graph.node_count,
        f"{graph.node_count:,} vectors of {dimensions} dimensions",
    )
    with track_stage("Partitioning the graph"):
        partitions = build_row_partitions(graph, max(dimensions, code_length))
    with track_stage("Computing vectors"):
        vectors = compute_vectors(graph, partitions, dimensions)
    isolated_count = graph.node_count - sum(partition.connected_count for partition in partitions)
    facts = {"nodes": graph.node_count, "isolated_nodes": isolated_count}
    fields = {"user_id": get_common_id_type(graph), "embedding": pa.list_(pa.float32())}
    clustering = None
    if settings.clusters:
        from kithgraph.embeddings.clustering import find_clusters  # scikit-learn is slow to load.

        with track_stage("Clustering"):
            clustering = find_clusters(graph, partitions, vectors, settings.clusters)
        facts["clusters"] = clustering.label_count
        fields["cluster"] = pa.int32()
    if graph.bipartite:
        fields["side"] = pa.string()
    schema = pa.schema(fields | {"degree": pa.int32()})

    def build_batches(partition: RowPartition) -> Iterator[pa.RecordBatch]:
        degrees = directory.load_value(partition.degrees)
        clusters = clustering.read_labels(partition.index) if clustering else np.empty(0)
        for nodes, rows, values in vectors.iter_batches(graph, partition):
            offsets = np.arange(0, values.size + 1, dimensions, dtype=np.int32)
            columns = {
                "user_id": nodes.ids,
                "embedding": pa.ListArray.from_arrays(offsets, values.ravel()),
                "cluster": clusters[rows],
                "side": pa.repeat(nodes.side, len(values)),
                "degree": degrees[rows],
            }
            yield pa.record_batch([columns[name] for name in schema.names], schema)

    return Result({"": Table(schema, parallelize(partitions).flat_map(build_batches))}, facts)


def _load_input_graph(settings: EmbedSettings) -> Graph:
    """Return the graph of --graph, --similarity or --laplacian, with only its positive edges."""
    [input_spec] = map(settings.get_input, settings.get_inputs())
    if input_spec.name == "graph":
        return load_graph(input_spec)
    if input_spec.name == "similarity":
        edges = read_similarity(input_spec, needs_weights=True)
    else:
        edges = read_laplacian(input_spec)
    graph = build_graph(
        edges,
        input_spec.name,
        duplicate_reduction="max",
        has_diagonal=input_spec.name == "laplacian",
    ).graph
    release_rows(edges, input_spec)
    return graph
