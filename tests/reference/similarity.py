"""Similarity and the Laplacian from their definitions, with Python sets and exact fractions."""

import math
from collections import defaultdict
from fractions import Fraction


class ReferenceSimilarity:
    def __init__(
        self,
        edges,
        measure="jaccard",
        sets="followees",
        users=None,
        sources=None,
        candidates=None,
        min_similarity=0,
        min_shared=0,
        min_degree=0,
        max_degree=None,
        max_popularity=None,
        undirected=False,
        weight=None,
    ):
        self.measure, self.min_similarity, self.min_shared = measure, min_similarity, min_shared
        self.links = defaultdict(Fraction)
        for a, b, *edge_weight in edges:
            for link in [(a, b), (b, a)][: (a != b) * (1 + undirected)]:
                self.links[link] += Fraction(edge_weight[0] if weight else 1)
        memberships = {
            link if sets == "followees" else link[::-1]: w for link, w in self.links.items()
        }
        postings = defaultdict(set)
        for user, item in memberships:
            postings[item].add(user)
        self.sets = defaultdict(dict)
        for user, item in memberships:
            if len(postings[item]) <= (max_popularity or math.inf):
                self.sets[user][item] = memberships[user, item]
        self.users = {
            user
            for edge in edges
            for user in edge[:2]
            if (users is None or user in users)
            and min_degree <= len(self.sets[user]) <= (max_degree or math.inf)
        }
        self.sources = self.users if sources is None else self.users & sources
        self.candidates = self.users if candidates is None else self.users & candidates

    def count_shared(self, a, b):
        return len(self.sets[a].keys() & self.sets[b].keys())

    def compute_weight(self, a, b):
        left, right, shared = set(self.sets[a]), set(self.sets[b]), self.count_shared(a, b)
        if not shared:
            return 0.0
        if self.measure == "weighted-jaccard":
            weight_pairs = [(self.sets[a].get(i, 0), self.sets[b].get(i, 0)) for i in left | right]
            return float(sum(map(min, weight_pairs)) / sum(map(max, weight_pairs)))
        if self.measure == "cosine":
            return math.sqrt(Fraction(shared**2, len(left) * len(right)))
        denominator_set = left | right if self.measure == "jaccard" else min(left, right, key=len)
        return shared / len(denominator_set)

    def list_linked_pairs(self):
        """Return each linked pair once as (source, candidate), smaller id first if both qualify."""
        orientations = [sorted([link, link[::-1]]) for link in self.links]
        requested = [
            [(a, b) for a, b in pairs if self.is_requested_pair(a, b)] for pairs in orientations
        ]
        return sorted({pairs[0] for pairs in requested if pairs})

    def is_requested_pair(self, a, b):
        """Return whether `a` is a source and `b` is a candidate."""
        return a in self.sources and b in self.candidates

    def compute_linked_rows(self):
        return self._filter_rows(
            (a, b, self.compute_weight(a, b)) for a, b in self.list_linked_pairs()
        )

    def compute_top_k_rows(self, k):
        rows = []
        for a in sorted(self.sources):
            scored = self._filter_rows(
                (a, b, self.compute_weight(a, b)) for b in self.candidates - {a}
            )
            rows += sorted(scored, key=lambda row: (-row[2], row[1]))[:k]
        return sorted(rows)

    def meets_thresholds(self, a, b, weight):
        return weight >= self.min_similarity and self.count_shared(a, b) >= self.min_shared

    def _filter_rows(self, rows):
        """Return the `rows` whose weight is positive and that meet the thresholds."""
        return [row for row in rows if row[2] > 0 and self.meets_thresholds(*row)]


def compute_reference_laplacian(rows, normalized):
    """Return `{(row, col): value}` for the Laplacian of `rows`, symmetrized by maximum weight."""
    weights = defaultdict(float)
    for a, b, weight in rows:
        if a != b and weight:
            weights[a, b] = weights[b, a] = max(weights[a, b], weight)
    degrees = defaultdict(float)
    for (a, _), weight in weights.items():
        degrees[a] += weight
    entries = {pair: -weight for pair, weight in weights.items()}
    entries |= {(a, a): degree for a, degree in degrees.items()}
    if normalized:
        return {(a, b): v / math.sqrt(degrees[a] * degrees[b]) for (a, b), v in entries.items()}
    return entries
