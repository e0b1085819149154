"""The report's section on an `embed` output: a scatter plot of a sample, and the clusters."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from sklearn.manifold import TSNE

from kithgraph.graphs.hashing import hash_ids
from kithgraph.reports import charts
from kithgraph.reports.page import Chart, ReportTable
from kithgraph.runtime.blas import limit_blas_threads
from kithgraph.storage.stored import Stored

_SAMPLE_SIZE = 500
_MEMBERS_PER_CLUSTER = 5
_PALETTE = [matplotlib.colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]


def describe_embeddings(stored: Stored) -> tuple[str, list[Chart | ReportTable]]:
    """Return a summary phrase, a scatter plot and, if `stored` has clusters, a table of them."""
    facts, dimensions = stored.facts, stored.parameters["dimensions"]
    max_hash = 2.0**64 * _SAMPLE_SIZE / (facts["nodes"] - facts["isolated_nodes"])

    def sample_batch(batch: pa.RecordBatch) -> pa.Table:
        is_sampled = (hash_ids(batch["user_id"]) <= max_hash) & (batch["degree"].to_numpy() > 0)
        return pa.table(batch.filter(is_sampled))

    sample = pa.concat_tables(stored.table().batches.map(sample_batch).collect()).to_pandas()
    summary = f"embedded {facts['nodes']:,} nodes in {dimensions} dimensions"
    if "clusters" not in facts:
        return summary, [_plot_sample(sample)]
    summary += f" and {facts['clusters']:,} clusters"
    return summary, [_plot_sample(sample), _build_cluster_table(stored)]


def _plot_sample(sample: pd.DataFrame) -> Chart:
    """Plot the vectors of `sample` by t-SNE. The largest clusters get a colour and a label."""
    perplexity = min(15, len(sample) / 2)
    model = TSNE(perplexity=perplexity, init="random", max_iter=350, angle=0.8, random_state=0)
    with limit_blas_threads():
        points = model.fit_transform(np.stack(sample["embedding"]))
    has_clusters = "cluster" in sample
    clusters = sample["cluster"].to_numpy() if has_clusters else np.zeros(len(sample), int)

    def draw_points(axes: Axes) -> None:
        axes.set_axis_off()
        colors = [_PALETTE[cluster] if cluster < len(_PALETTE) else "black" for cluster in clusters]
        axes.scatter(points[:, 0], points[:, 1], s=10, c=colors, linewidths=0)
        for cluster in np.unique(clusters[clusters < len(_PALETTE)]) if has_clusters else []:
            members = points[clusters == cluster]
            central_index = np.abs(members - np.median(members, axis=0)).sum(axis=1).argmin()
            axes.annotate(
                str(cluster),
                members[central_index],
                xytext=(2, 2),
                textcoords="offset points",
                fontweight="bold",
                path_effects=[withStroke(linewidth=2.5, foreground="white")],
            )

    caption = f"The vectors of {len(sample):,} nodes, projected to two dimensions by t-SNE."
    if has_clusters:
        caption += " Colours and labels are clusters."
    if clusters.max() >= len(_PALETTE):
        caption += f" Those after the largest {len(_PALETTE)} are black."
    return charts.render_chart(draw_points, caption, height=4.4)


def _build_cluster_table(stored: Stored) -> ReportTable:
    """Return a table of each cluster's size and its members with the highest degrees."""

    def summarize_partition(
        batches: Iterator[pa.RecordBatch],
    ) -> Iterator[tuple[Counter[int], pd.DataFrame]]:
        sizes: Counter[int] = Counter()
        members = None
        for batch in batches:
            rows = batch.drop_columns("embedding").to_pandas()
            sizes.update(rows["cluster"].value_counts().to_dict())
            members = _select_top_members(pd.concat([members, rows]))
        yield sizes, members

    results = stored.table().batches.map_partitions(summarize_partition).collect()
    sizes = sum((partition_sizes for partition_sizes, _ in results), Counter())
    members = _select_top_members(pd.concat([members for _, members in results]))
    rows = [
        (int(cluster), sizes[cluster], ", ".join(map(_format_member, group.to_dict("records"))))
        for cluster, group in members.groupby("cluster")
    ]
    return ReportTable(("cluster", "nodes", "best-connected members (degree)"), rows)


def _select_top_members(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the `rows` with the highest degrees in each cluster, with ties to the smaller id."""
    ordered = rows.sort_values(["degree", "user_id"], ascending=[False, True])
    return ordered.groupby("cluster").head(_MEMBERS_PER_CLUSTER)


def _format_member(row: dict[str, Any]) -> str:
    side = f"{row['side']} " if "side" in row else ""
    return f"{side}{row['user_id']} ({row['degree']:,})"
