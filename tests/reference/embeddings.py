"""`embed`'s method with dense float64 matrices and exact SVDs, and greedy modularity merging."""

import itertools

import numpy as np


def compute_vectors(weights, initial_vectors):
    """Return the unit vectors of the graph whose dense, possibly asymmetric matrix is `weights`."""
    weights = np.maximum(weights, weights.T)
    degrees = np.count_nonzero(weights, axis=1)
    walk = weights / np.where(degrees > 0, weights.sum(axis=1), 1)[:, None]
    weighted_walk = walk / np.sqrt(degrees + 2 * degrees[degrees > 0].mean())
    vectors = _normalize_rows(walk @ initial_vectors)
    for _ in range(7):
        vectors = _normalize_rows(weighted_walk @ _take_root_of_spectrum(vectors))
    vectors = walk @ _take_root_of_spectrum(vectors)
    return _normalize_rows(_take_root_of_spectrum(vectors + walk @ vectors))


def merge_by_modularity(weights, cluster_count, resolution):
    """Return the sets that remain after merging, each time, the pair with the best modularity."""

    def compute_modularity(clusters):
        fractions = weights / weights.sum()
        return sum(
            fractions[np.ix_(list(nodes), list(nodes))].sum()
            - resolution * fractions[list(nodes)].sum() ** 2
            for nodes in clusters
        )

    clusters = {frozenset([node]) for node in range(len(weights))}
    while len(clusters) > cluster_count:
        candidates = (clusters - {a, b} | {a | b} for a, b in itertools.combinations(clusters, 2))
        clusters = max(candidates, key=compute_modularity)
    return clusters


def _take_root_of_spectrum(matrix):
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    return left * values / (values**2 + 1e-4 * values[0] ** 2) ** 0.25 @ right


def _normalize_rows(matrix):
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True).clip(1e-300)
