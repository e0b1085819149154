"""Ranking metrics. Those that take scores are expectations over all orders of tied scores."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import BoolArray, Float64Array, FloatArray, IntArray

TARGET_METRICS = ("MRR", "nDCG", "Precision@1", "Accu", "Recall@10")
"""The metrics of a ranking that has one target item."""
RELEVANCE_METRICS = ("MAP", "HLU", "AUC", "Precision@20", "Recall@5", "MPR", "Recall@20", "nDCG@20")
"""The metrics of a ranking that has a set of relevant items."""

_UTILITY_HALF_LIFE = 5


class TiedRanks(NamedTuple):
    """The ranks of items: each is uniform from `higher_count + 1` to `higher_count + tie_count`."""

    higher_count: IntArray
    """The number of items with a higher score."""
    tie_count: IntArray
    """The number of items with an equal score, including the item itself."""

    @staticmethod
    def from_lists(list_indices: IntArray, scores: FloatArray) -> "TiedRanks":
        """Rank each of `scores` among those that have the same value in `list_indices`."""
        distinct_scores, score_indices = np.unique(-scores, return_inverse=True)
        list_keys = list_indices.astype(np.int64) * len(distinct_scores)
        keys = list_keys + score_indices
        sorted_keys = np.sort(keys)
        tie_starts = np.searchsorted(sorted_keys, keys)
        tie_stops = np.searchsorted(sorted_keys, keys, side="right")
        list_starts = np.searchsorted(sorted_keys, list_keys)
        return TiedRanks(tie_starts - list_starts, tie_stops - tie_starts)

    @staticmethod
    def from_rows(score_rows: FloatArray, target_scores: FloatArray) -> "TiedRanks":
        """Rank `target_scores[i]` within `score_rows[i]`. A NaN target gets rank 1."""
        targets = target_scores[:, None]
        higher_count = np.sum(score_rows > targets, axis=1)
        return TiedRanks(higher_count, np.sum(score_rows == targets, axis=1).clip(1))

    def compute_expectation(self, rank_function: Callable[[IntArray], FloatArray]) -> FloatArray:
        """Return each item's expected `rank_function(rank)`, with ranks counted from 1."""
        max_ranks = self.higher_count + self.tie_count
        values = rank_function(np.arange(1, max_ranks.max(initial=0) + 1))
        cumulative = np.append(0, np.cumsum(values))
        return np.asarray((cumulative[max_ranks] - cumulative[self.higher_count]) / self.tie_count)

    def compute_reciprocal_ranks(self) -> FloatArray:
        """Return each item's expected 1 / rank."""
        return self.compute_expectation(lambda rank: 1 / rank)

    def compute_discounts(self) -> FloatArray:
        """Return each item's expected 1 / log2(max(rank, 2)): the GRMC paper's nDCG discount."""
        return self.compute_expectation(lambda rank: 1 / np.log2(rank.clip(2)))


def compute_target_metrics(
    target_ranks: TiedRanks, list_lengths: IntArray, ndcg: FloatArray
) -> dict[str, FloatArray]:
    """Return `TARGET_METRICS` for each list, from its target's rank, its length and its `ndcg`."""
    mean_ranks = target_ranks.compute_expectation(lambda rank: rank)
    values = (
        target_ranks.compute_reciprocal_ranks(),
        ndcg,
        target_ranks.compute_expectation(lambda rank: rank == 1),
        (list_lengths - mean_ranks) / np.maximum(list_lengths - 1, 1),
        target_ranks.compute_expectation(lambda rank: rank <= 10),
    )
    return dict(zip(TARGET_METRICS, values, strict=True))


def compute_ndcg(list_indices: IntArray, scores: FloatArray, gains: FloatArray) -> FloatArray:
    """Return each list's nDCG, with the GRMC paper's discount; 1 if all its `gains` are 0."""
    discounts = TiedRanks.from_lists(list_indices, scores).compute_discounts()
    ideal_discounts = TiedRanks.from_lists(list_indices, gains).compute_discounts()
    dcg = np.bincount(list_indices, gains * discounts)
    ideal_dcg = np.bincount(list_indices, gains * ideal_discounts)
    return np.asarray(np.divide(dcg, ideal_dcg, out=np.ones(len(dcg)), where=ideal_dcg > 0))


def compute_dcg(
    list_indices: IntArray, positions: IntArray, gains: FloatArray, list_count: int
) -> FloatArray:
    """Return each list's Σ gain / log2(position + 2), where `positions` count from 0."""
    return np.bincount(list_indices, gains / np.log2(positions + 2), list_count)


def compute_average_precision(is_relevant: BoolArray, relevant_count: int) -> Float64Array:
    """Return the average precision of each ranking along the last axis of `is_relevant`.

    `relevant_count` includes the relevant items that a truncated ranking lacks.
    """
    ranks = np.arange(1, is_relevant.shape[-1] + 1)
    precisions = is_relevant * is_relevant.cumsum(-1) / ranks
    return np.asarray(precisions.sum(-1) / relevant_count)


def compute_relevance_metrics(scores: Float64Array, is_relevant: BoolArray) -> Float64Array:
    """Return `RELEVANCE_METRICS`, each in [0, 1], of a ranking with at least one relevant item."""
    item_count, relevant_count = len(scores), int(is_relevant.sum())

    # One entry for each group of tied scores that has a relevant item.
    sorted_keys = np.sort(-scores)
    group_keys, hit_counts = np.unique(-scores[is_relevant], return_counts=True)
    higher_counts = np.searchsorted(sorted_keys, group_keys)
    tie_counts = np.searchsorted(sorted_keys, group_keys, side="right") - higher_counts
    higher_hits = hit_counts.cumsum() - hit_counts
    other_hit_rates = (hit_counts - 1) / np.maximum(1, tie_counts - 1)

    # One entry for each rank that those groups cover.
    groups = np.repeat(np.arange(len(group_keys)), tie_counts)
    positions = np.arange(len(groups)) - (tie_counts.cumsum() - tie_counts)[groups]
    ranks = higher_counts[groups] + positions + 1
    hit_rates = (hit_counts / tie_counts)[groups]
    earlier_hits = higher_hits[groups] + positions * other_hit_rates[groups]

    is_top = ranks <= 20
    top_ranks, top_hit_rates = ranks[is_top], hit_rates[is_top]
    mean_rank = hit_rates @ ranks / relevant_count
    ideal_utility = _compute_utilities(np.arange(1, relevant_count + 1)).sum()
    ideal_dcg = (1 / np.log2(np.arange(min(relevant_count, 20)) + 2)).sum()
    return np.array(
        [
            hit_rates @ ((earlier_hits + 1) / ranks) / relevant_count,
            hit_rates @ _compute_utilities(ranks) / ideal_utility,
            1 - (mean_rank - (relevant_count + 1) / 2) / max(1, item_count - relevant_count),
            top_hit_rates.sum() / 20,
            top_hit_rates[top_ranks <= 5].sum() / relevant_count,
            (mean_rank - 1) / max(1, item_count - 1),
            top_hit_rates.sum() / min(relevant_count, 20),
            (top_hit_rates / np.log2(top_ranks + 1)).sum() / ideal_dcg,
        ]
    )


def _compute_utilities(ranks: IntArray) -> Float64Array:
    """Return the half-life utility of `ranks`: 1 at rank 1, and 1/2 at `_UTILITY_HALF_LIFE`."""
    exponents = (1 - ranks) / (_UTILITY_HALF_LIFE - 1)
    return np.asarray(np.exp2(np.maximum(exponents, -500)))  # Underflow is slow.
