"""One peer of `embed`, from Parquet edges to Parquet vectors:

python -m tests.benchmarks.embeddings_peers NAME EDGES OUTPUT_FILE
"""

import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

DIMENSIONS = 128


def read_adjacency(path):
    """Return the ids, and the undirected float32 adjacency matrix, of a Parquet edge list."""
    edges = pq.read_table(path)
    indices, ids = pd.factorize(np.append(edges["src"], edges["dst"]), sort=True)
    entries = np.ones(len(edges), np.float32), tuple(indices.reshape(2, -1))
    matrix = sparse.csr_matrix(entries, shape=(len(ids), len(ids)))
    return ids, matrix.maximum(matrix.T).tocsr()


def run_truncated_svd(adjacency):
    from sklearn.decomposition import TruncatedSVD
    from sklearn.preprocessing import normalize

    scaling = sparse.diags(np.asarray(adjacency.sum(axis=1)).ravel() ** -0.5)
    model = TruncatedSVD(DIMENSIONS, random_state=0).fit(scaling @ adjacency @ scaling)
    return normalize(model.components_.T)


def run_spectral(adjacency):
    from sknetwork.embedding import Spectral

    return Spectral(DIMENSIONS).fit_transform(adjacency)


def run_random_projection(adjacency):
    from sknetwork.embedding import RandomProjection

    return RandomProjection(DIMENSIONS, random_state=0).fit_transform(adjacency)


def run_prone(adjacency):
    from nodevectors import ProNE

    return ProNE(DIMENSIONS, verbose=False).fit_transform(adjacency)


PEERS = {
    "scikit-learn-svd": run_truncated_svd,
    "scikit-network-projection": run_random_projection,
    "scikit-network-spectral": run_spectral,
    "nodevectors-prone": run_prone,
}

if __name__ == "__main__":
    name, edges_path, output_path = sys.argv[1:]
    ids, adjacency = read_adjacency(edges_path)
    values = PEERS[name](adjacency).astype(np.float32).ravel()
    embedding = pa.FixedSizeListArray.from_arrays(values, DIMENSIONS)
    pq.write_table(pa.table({"user_id": ids, "embedding": embedding}), output_path)
