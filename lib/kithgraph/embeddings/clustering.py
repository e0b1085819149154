"""Communities: k-means splits the nodes into many subclusters, which modularity then merges.

k-means alone prefers clusters of equal size, so it splits large communities and joins small ones.
"""

import logging
from collections.abc import Iterator

import numpy as np
from sklearn.cluster import KMeans

from kithgraph.arrays.types import Float32Array, Float64Array, Int32Array, Int64Array
from kithgraph.embeddings.label_diffusion import NodeLabels, refine_clusters
from kithgraph.embeddings.transitions import RowPartition
from kithgraph.embeddings.vectors import NodeVectors, compute_gram_power, normalize_rows
from kithgraph.graphs.graph import Graph
from kithgraph.graphs.hashing import Hashes, hash_ids
from kithgraph.grmc.low_rank import multiply_transposed
from kithgraph.runtime.blas import limit_blas_threads
from kithgraph.runtime.shared_directory import SavedValue
from kithgraph.runtime.sharing import broadcast, collect
from kithgraph.runtime.tasks import parallelize

log = logging.getLogger(__name__)

_MAX_SAMPLE_VALUES, _MAX_SAMPLE_ROWS = 1 << 23, 1 << 16
_SUBCLUSTERS_PER_CLUSTER, _MIN_SUBCLUSTER_COUNT, _MAX_SUBCLUSTER_COUNT = 7, 128, 2048
_KMEANS_ITERATION_COUNT = 15
_EMPHASIS_EXPONENT = 1.5
"""k-means sees the vectors times this power of their Gram matrix, which damps fine detail."""
_RESOLUTION = 0.8
"""Of modularity. At 1, a large community is often left in two parts."""
_MAX_CENTROID_COSINE = 1 - 1e-5
"""Between closer centroids, rounding errors would decide a node's subcluster."""


def find_clusters(
    graph: Graph, partitions: list[RowPartition], vectors: NodeVectors, cluster_count: int
) -> NodeLabels:
    """Partition the nodes into `cluster_count` clusters, numbered by descending size."""
    max_count = max(_SUBCLUSTERS_PER_CLUSTER * cluster_count, _MIN_SUBCLUSTER_COUNT)
    subclusters, sizes = _assign_subclusters(
        graph, partitions, vectors, min(max_count, _MAX_SUBCLUSTER_COUNT)
    )
    weights = _sum_subcluster_weights(subclusters, partitions)
    clusters = subclusters._replace(mapping=merge_subclusters(weights, sizes, cluster_count))
    if clusters.label_count < cluster_count:
        log.warning(
            "--clusters is %s, but the nodes have only %s distinct vectors.",
            cluster_count,
            clusters.label_count,
        )
    return refine_clusters(clusters, partitions)


def merge_subclusters(weights: Float64Array, sizes: Int64Array, cluster_count: int) -> Int32Array:
    """Return each subcluster's cluster, by greedily merging the pair that adds the most modularity.

    `weights` has the symmetric edge weights between subclusters, and `sizes` their node counts.
    """
    volumes = weights.sum(axis=1)
    gains = weights - _RESOLUTION * np.outer(volumes, volumes / volumes.sum())
    np.fill_diagonal(gains, -np.inf)
    gains[sizes == 0] = gains[:, sizes == 0] = -np.inf
    roots = np.arange(len(sizes))
    for _ in range(np.count_nonzero(sizes) - cluster_count):
        target, source = np.unravel_index(gains.argmax(), gains.shape)
        gains[target] = gains[:, target] = gains[target] + gains[source]
        gains[source] = gains[:, source] = -np.inf
        roots[roots == source] = target
    parents = np.zeros(len(sizes), np.int32)
    parents[sizes > 0] = np.unique(roots[sizes > 0], return_inverse=True)[1]
    return parents


def _assign_subclusters(
    graph: Graph, partitions: list[RowPartition], vectors: NodeVectors, max_count: int
) -> tuple[NodeLabels, Int64Array]:
    """Return each node's nearest of up to `max_count` centroids, and each centroid's node count."""
    directory = vectors.matrix.directory
    sample = _sample_vectors(graph, partitions, vectors)
    emphasis = compute_gram_power(multiply_transposed(sample, sample), _EMPHASIS_EXPONENT)
    emphasized = vectors._replace(transform=vectors.transform @ emphasis)
    shared_centroids = broadcast(_fit_centroids(normalize_rows(sample @ emphasis), max_count))

    def assign_partition(partition: RowPartition) -> tuple[SavedValue, Int64Array]:
        centroids = shared_centroids.open()
        biases = np.sum(centroids**2, axis=1) / 2
        labels = np.empty(len(partition.nodes), np.int32)
        for batch in emphasized.iter_batches(graph, partition):
            labels[batch.rows] = np.argmax(batch.vectors @ centroids.T - biases, axis=1)
        return directory.save_value(labels, "subclusters"), np.bincount(labels, None, max_count)

    shards, sizes = zip(*parallelize(partitions).map(assign_partition).collect(), strict=True)
    identity = np.arange(max_count, dtype=np.int32)
    return NodeLabels(directory, list(shards), identity), np.sum(sizes, axis=0)


def _sample_vectors(
    graph: Graph, partitions: list[RowPartition], vectors: NodeVectors
) -> Float32Array:
    """Return a bounded sample of the nonzero vectors, selected and ordered by their ids' hashes."""
    sample_size = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // len(vectors.transform))
    max_hash = 2.0**64 * sample_size / sum(partition.connected_count for partition in partitions)

    def sample_partition(partition: RowPartition) -> Iterator[tuple[Hashes, Float32Array]]:
        for batch in vectors.iter_batches(graph, partition):
            hashes = hash_ids(batch.nodes.ids)
            is_sampled = (hashes <= max_hash) & batch.vectors.any(axis=1)
            yield hashes[is_sampled], batch.vectors[is_sampled]

    hashes, rows = zip(*collect(parallelize(partitions).flat_map(sample_partition)), strict=True)
    return np.concatenate(rows)[np.argsort(np.concatenate(hashes), kind="stable")]


@limit_blas_threads()
def _fit_centroids(sample: Float32Array, max_count: int) -> Float32Array:
    """Return up to `max_count` k-means centroids, starting from the first distinct rows."""
    initial, count = np.zeros((max_count, sample.shape[1]), np.float32), 0
    for row in sample:
        if (initial[:count] @ row).max(initial=0) < _MAX_CENTROID_COSINE:
            initial[count] = row
            count += 1
        if count == max_count:
            break
    model = KMeans(count, init=initial[:count], n_init=1, max_iter=_KMEANS_ITERATION_COUNT)
    return np.asarray(model.fit(sample).cluster_centers_)


def _sum_subcluster_weights(
    subclusters: NodeLabels, partitions: list[RowPartition]
) -> Float64Array:
    """Return the symmetric weights between `subclusters`. A node's weights sum to its degree."""
    directory, subcluster_count = subclusters.directory, subclusters.label_count

    def sum_partition(partition: RowPartition) -> tuple[int, Float64Array]:
        row_keys = subclusters.read_labels(partition.index) * subcluster_count
        degrees = directory.load_value(partition.degrees)
        weights = np.zeros(subcluster_count**2)
        for index in range(len(subclusters.shards)):
            column_keys = subclusters.read_labels(index)
            for rows, columns, values in partition.iter_entries(directory, index):
                np.add.at(weights, row_keys[rows] + column_keys[columns], values * degrees[rows])
        return 0, weights

    shuffled = parallelize(partitions).map(sum_partition).shuffle(1)
    [total] = shuffled.map_partitions(lambda parts: [sum(parts)]).collect()
    shuffled.release()
    weights = np.reshape(total, (subcluster_count, subcluster_count))
    # Rounding keeps ties between merges independent of the order in which tasks summed.
    return np.asarray(np.round(weights + weights.T, 3))
