"""How unevenly recommendations are spread over the items, or users, that they name."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.arrays.types import Float64Array, Int64Array
from kithgraph.graphs.grouping import get_rows_per_task, reduce_by_key, sum_by_key
from kithgraph.runtime import sizing
from kithgraph.runtime.blocks import Blocks

_HISTOGRAM_SCHEMA = pa.schema({"exposure": pa.int64(), "item_count": pa.int64()})


class ExposureHistogram(NamedTuple):
    """The number of items with each exposure. n recommendations give at most √(2n) + 1 entries."""

    exposures: Int64Array
    """The distinct numbers of times that an item was recommended, in descending order."""
    item_counts: Int64Array

    @property
    def item_count(self) -> int:
        return int(self.item_counts.sum())

    def drop_unexposed(self) -> "ExposureHistogram":
        """Return the histogram of the items that were recommended at least once."""
        is_exposed = self.exposures > 0
        return ExposureHistogram(self.exposures[is_exposed], self.item_counts[is_exposed])

    def compute_concentration_curve(self) -> tuple[Float64Array, Float64Array]:
        """Return the vertices (x, y): the top x of the items have y of the recommendations."""
        items = np.append(0, self.item_counts.cumsum())
        recommendations = np.append(0, (self.exposures * self.item_counts).cumsum())
        return items / items[-1], recommendations / recommendations[-1]

    def compute_gini(self) -> float:
        """Return the Gini coefficient: 0 for equal exposures, and near 1 if one item has all."""
        x, y = self.compute_concentration_curve()
        return max(0.0, float(np.diff(x) @ (y[:-1] + y[1:])) - 1)

    def count_top_items(self, percent: int) -> int:
        """Return `percent` of the number of items, rounded up."""
        return math.ceil(self.item_count * percent / 100)

    def compute_top_fraction(self, percent: int) -> float:
        """Return the fraction of the recommendations that the top `percent` of the items have."""
        item_fraction = self.count_top_items(percent) / self.item_count
        return float(np.interp(item_fraction, *self.compute_concentration_curve()))


def count_exposures(items: pa.Array | pa.ChunkedArray) -> pa.RecordBatch:
    """Return `item, exposure` rows: how often each id occurs in `items`."""
    return pa.record_batch(pc.value_counts(items).flatten(), names=["item", "exposure"])


def build_exposure_histogram(batches: Blocks[pa.RecordBatch], row_count: int) -> ExposureHistogram:
    """Sum about `row_count` rows of `item, exposure` by item in tasks, and return the histogram."""
    task_count = sizing.get_task_count(row_count, get_rows_per_task() // 2 + 1)
    totals = reduce_by_key(batches, "item", task_count)
    partial_histograms = totals.map(
        lambda batch: pa.record_batch(batch["exposure"].value_counts().flatten(), _HISTOGRAM_SCHEMA)
    ).collect()
    totals.release()
    rows = sum_by_key(pa.Table.from_batches(partial_histograms, _HISTOGRAM_SCHEMA), "exposure")
    return ExposureHistogram(*map(np.array, rows.sort_by([("exposure", "descending")]).columns))
