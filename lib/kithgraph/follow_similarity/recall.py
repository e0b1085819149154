"""Measure the recall of approximate search on a sample, and raise the budgets that fall short."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kithgraph.arrays.types import Float64Array, Int32Array, Int64Array
from kithgraph.follow_similarity.planning import hash_nodes
from kithgraph.follow_similarity.search_budgets import (
    SIZE_CLASS_NAMES,
    SearchBudgets,
    classify_sizes,
)
from kithgraph.follow_similarity.selection import NodeBuckets
from kithgraph.follow_similarity.sharded_index import ShardedIndex
from kithgraph.runtime.progress import track_stage
from kithgraph.runtime.tasks import parallelize

log = logging.getLogger(__name__)

_TARGET_RECALL = 0.9
_MARGIN_IN_STANDARD_ERRORS = 3
_SAMPLE_SIZE_PER_CLASS = 400
_BUDGET_SCALES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
"""Tried in order. A class that misses the target at the last one is searched exactly."""
_MAX_RAISED_COST = 0.8
"""So is a class whose raised budget costs more than this fraction of its exact search's reads."""


class _ClassRecall(NamedTuple):
    """The recall of one size class, at the budget that was chosen for it."""

    scale: float
    recall: float
    sample_size: int
    row_count: float
    """The estimated number of the class's exact rows, which weights it in the overall recall."""


def calibrate_budgets(
    index: ShardedIndex,
    budgets: SearchBudgets,
    node_buckets: NodeBuckets,
    class_counts: Int64Array,
    class_reads: Int64Array,
) -> tuple[SearchBudgets, dict[str, Any]]:
    """Return `budgets` with a scale at which each class reaches the target, and the recall facts.

    `class_counts` has each size class's number of sources, and `class_reads` the reads of their
    exact search before pruning. A fixed budget is only measured.
    """
    max_sample_size = max(100, index.comparison.rows_per_batch // index.k)
    sample_size = min(_SAMPLE_SIZE_PER_CLASS, max_sample_size)

    def calibrate_class(size_class: int) -> _ClassRecall:
        modulus = max(1, int(class_counts[size_class]) // sample_size)
        users = _sample_sources(index, node_buckets, size_class, modulus)
        return _choose_scale(
            index, budgets, users, int(class_counts[size_class]), int(class_reads[size_class])
        )

    with track_stage("Measuring recall"):
        results = parallelize(range(len(class_counts))).map(calibrate_class).collect()
    facts = _build_recall_facts(results, class_counts)
    log.info("Recall of the exact top %d: %s", index.k, facts["recall_summary"])
    return budgets._replace(scales=tuple(result.scale for result in results)), facts


def build_exact_recall_facts(class_counts: Int64Array) -> dict[str, Any]:
    """Return the recall facts of a job that searches every class exactly."""
    results = [_ClassRecall(np.inf, 1.0, int(count), float(count)) for count in class_counts]
    return _build_recall_facts(results, class_counts)


def _build_recall_facts(results: list[_ClassRecall], class_counts: Int64Array) -> dict[str, Any]:
    """Return the recall of all sources and of each non-empty class, as manifest facts."""
    row_count = sum(result.row_count for result in results)
    hit_count = sum(result.recall * result.row_count for result in results)
    classes = {
        name: {
            "users": int(count),
            "recall": result.recall,
            "budget_scale": None if result.scale == np.inf else result.scale,
        }
        for name, count, result in zip(SIZE_CLASS_NAMES, class_counts, results, strict=True)
        if count
    }
    return {
        "recall": hit_count / row_count if row_count else 1.0,
        "recall_sample": sum(result.sample_size for result in results),
        "recall_by_size": classes,
        "recall_summary": ", ".join(
            f"{facts['recall']:.3f} for sets of {name}" for name, facts in classes.items()
        ),
    }


def _sample_sources(
    index: ShardedIndex, node_buckets: NodeBuckets, size_class: int, modulus: int
) -> Int32Array:
    """Return about one in `modulus` of the sources in `size_class`, ascending."""
    comparison, user_arrays = index.comparison, [np.empty(0, np.int32)]
    for node_range in node_buckets.split_ranges(comparison.task_bytes / 8):
        users = comparison.select_users(node_range, comparison.sources)
        users = users[hash_nodes(users, modulus) == 0]
        sizes = comparison.sizes.take(users)
        user_arrays.append(users[(sizes > 0) & (classify_sizes(sizes) == size_class)])
    return np.concatenate(user_arrays)


def _choose_scale(
    index: ShardedIndex,
    budgets: SearchBudgets,
    users: Int32Array,
    class_count: int,
    exact_reads: int,
) -> _ClassRecall:
    """Return the first scale at which the sample `users` shows that its class meets the target."""
    min_weights, exact_counts = np.full(len(users), np.inf), np.zeros(len(users))
    for rows in index.find_neighbours(users):
        positions = np.searchsorted(users, rows.src)
        np.minimum.at(min_weights, positions, rows.weight)
        exact_counts += np.bincount(positions, minlength=len(users))
    if not exact_counts.any():
        return _ClassRecall(1.0, 1.0, len(users), 0.0)
    sampled_fraction = len(users) / class_count
    row_count = float(exact_counts.sum() / sampled_fraction)
    for scale in _BUDGET_SCALES:
        scaled_budgets = budgets._replace(scales=(scale,) * len(budgets.scales))
        scaled_index = replace(index, budgets=scaled_budgets)
        hit_counts, read_count = _count_hits(scaled_index, users, min_weights)
        if scale > 1 and read_count / sampled_fraction > _MAX_RAISED_COST * exact_reads:
            break
        recall = float(hit_counts.sum() / exact_counts.sum())
        # The standard error of a ratio, for a sample drawn without replacement.
        variance = np.sum((hit_counts - recall * exact_counts) ** 2) * (1 - sampled_fraction)
        margin = _MARGIN_IN_STANDARD_ERRORS * np.sqrt(variance) / exact_counts.sum()
        if recall - margin >= _TARGET_RECALL or budgets.fixed_budget:
            return _ClassRecall(scale, recall, len(users), row_count)
    return _ClassRecall(np.inf, 1.0, len(users), row_count)


def _count_hits(
    index: ShardedIndex, users: Int32Array, min_weights: Float64Array
) -> tuple[Float64Array, int]:
    """Return how many of each user's neighbours reach its `min_weights`, and the reads it took."""
    hit_counts, read_count = np.zeros(len(users)), 0
    for rows in index.find_neighbours(users):
        positions = np.searchsorted(users, rows.src)
        hit_counts += np.bincount(positions, rows.weight >= min_weights[positions], len(users))
        read_count += rows.read_count
    return hit_counts, read_count
