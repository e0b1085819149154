"""Partition work into balanced tasks, and estimate its cost before running it.

Work is measured in *reads*: edges that a kernel reads from a set or a posting list. On a large
graph it is estimated from a sample of each block's edges.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kithgraph.arrays.types import Float64Array, Int32Array, Int64Array
from kithgraph.follow_similarity.comparison import SetComparison
from kithgraph.follow_similarity.selection import NodeBuckets, SetStatistics
from kithgraph.follow_similarity.sets import UserSets
from kithgraph.graphs.hashing import hash_ids
from kithgraph.graphs.node_sets import ALL_NODES, NodeSet
from kithgraph.runtime import sizing
from kithgraph.runtime.blocks import Blocks, split_range
from kithgraph.runtime.table import Table
from kithgraph.runtime.tasks import parallelize

_READS_PER_TASK = 6e9
_READS_PER_ROW = 200
"""The cost, in reads, of building and writing one output row."""
_SAMPLE_EDGES_PER_BLOCK = 1 << 17
_PARQUET_BYTES_PER_ROW = 12


class SimilarityPlan(NamedTuple):
    """The cost estimate of one mode of `similarity`, and the function that executes it."""

    cost: dict[str, int]
    run: Callable[[], tuple[Table, dict[str, Any]]]
    """Returns the output table, and any facts measured during execution."""


class EdgeSample(NamedTuple):
    """Edges sampled from a block of sets, by ascending item. Each represents `stride` edges."""

    rows: Int64Array
    items: Int32Array
    stride: int


def build_similarity_schema(id_type: pa.DataType) -> pa.Schema:
    return pa.schema({"src": id_type, "dst": id_type, "weight": pa.float64()})


def _distribute_node_ranges(
    comparison: SetComparison, node_buckets: NodeBuckets
) -> Blocks[list[range]]:
    """Return a list of node ranges for each task. Each range's sets fit in task memory."""
    node_ranges = node_buckets.split_ranges(comparison.task_bytes / 8)
    task_count = sizing.get_task_count(int(node_buckets.bytes.sum()), comparison.task_bytes // 2)
    return parallelize(
        node_ranges[task_range.start : task_range.stop]
        for task_range in split_range(len(node_ranges), task_count)
    )


def read_set_blocks(
    comparison: SetComparison, node_buckets: NodeBuckets, node_filter: NodeSet = ALL_NODES
) -> Blocks[UserSets]:
    """Return distributed blocks with the sets of the users in `node_filter`, in node order."""
    node_ranges = _distribute_node_ranges(comparison, node_buckets).flat_map(iter)
    return node_ranges.map(
        lambda node_range: comparison.read_sets(comparison.select_users(node_range, node_filter))
    )


def sample_edges(sets: UserSets) -> EdgeSample:
    """Return a deterministic stratified sample of the edges of `sets`."""
    edge_count = len(sets.items.indices)
    stride = edge_count // _SAMPLE_EDGES_PER_BLOCK + 1
    starts = np.arange(0, edge_count - stride + 1, stride)
    positions = starts + np.random.default_rng(0).integers(0, stride, len(starts))
    rows = np.searchsorted(sets.items.offsets, positions, side="right") - 1
    order = np.argsort(items := sets.items.indices[positions])
    return EdgeSample(rows[order], items[order], stride)


def hash_nodes(nodes: Int32Array, modulus: int) -> Int64Array:
    """Return a hash of each node modulo `modulus`, which is the same in every task."""
    return (hash_ids(pa.array(nodes.astype(np.int64))) % np.uint64(modulus)).astype(np.int64)


def balance_tasks(
    bounds: Int64Array,
    read_counts: Float64Array,
    row_counts: Float64Array,
    cost_per_read: float = 1,
    max_task_count: float = np.inf,
) -> tuple[list[range], dict[str, int]]:
    """Split the positions into task ranges of equal work. Return the ranges and the total cost.

    `read_counts[i]` and `row_counts[i]` are assumed uniform over `bounds[i]:bounds[i + 1]`. Tasks
    grow beyond the usual work if there would be more than about `max_task_count`.
    """
    cumulative_work = np.concatenate(
        ([0], np.cumsum(cost_per_read * read_counts + _READS_PER_ROW * row_counts + 1))
    )
    work_per_task = max(_READS_PER_TASK, cumulative_work[-1] / max_task_count)
    task_count = sizing.get_task_count(cumulative_work[-1], work_per_task)
    task_bounds = np.interp(
        np.linspace(0, cumulative_work[-1], task_count + 1), cumulative_work, bounds
    ).round()
    cost = {
        "reads": round(read_counts.sum()),
        "rows_at_most": round(row_counts.sum()),
        "tasks": task_count,
    }
    return [range(int(start), int(stop)) for start, stop in itertools.pairwise(task_bounds)], cost


def build_cost_estimate(
    comparison: SetComparison, statistics: SetStatistics, plan: SimilarityPlan
) -> dict[str, Any]:
    """Return the cost of `plan`, with its memory and disk requirements and the largest hubs."""
    return {
        "users": statistics.user_count,
        **plan.cost,
        "set_bytes": int(statistics.node_buckets.bytes.sum()),
        "task_bytes": comparison.task_bytes,
        "output_bytes": plan.cost["rows_at_most"] * _PARQUET_BYTES_PER_ROW,
        "hubs": statistics.hubs,
    }


def format_cost_estimate(estimate: dict[str, Any]) -> str:
    """Format `estimate` as four lines: work, memory, disk and hubs."""
    gigabytes = {
        key: f"{estimate[f'{key}_bytes'] / 1e9:,.2f} GB" for key in ("set", "task", "output")
    }
    hubs = ", ".join(f"{hub[:80]!r} (in {count:,} sets)" for hub, count in estimate["hubs"].items())
    return (
        "Work: up to about {reads:,} edge reads and {rows_at_most:,} rows, "
        "for {users:,} users in {tasks:,} tasks\n"
        "Memory: {set} of sets, read by tasks of at most {task} each\n"
        "Disk: about {output} of output\n"
    ).format(**estimate, **gigabytes) + f"Heaviest hubs: {hubs}"
