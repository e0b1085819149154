"""Count the users who are in no pair of a similarity table, while tasks write that table."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.arrays.bitmap import add_members, create_bitmap
from kithgraph.graphs.ids import ShardedIds
from kithgraph.runtime.shared_directory import SavedValue, SharedDirectory


@dataclass(frozen=True)
class UserCoverage:
    """A `TableObserver` of `src, dst` batches. Each task saves a bitmap of the users it saw."""

    ids: ShardedIds
    directory: SharedDirectory

    def observe_batches(
        self, batches: Iterator[pa.RecordBatch], summaries: list[Any]
    ) -> Iterator[pa.RecordBatch]:
        bitmap = create_bitmap(self.ids.start + len(self.ids))
        for batch in batches:
            for end in "src", "dst":
                # A top-k table repeats each `src` k times, and a lookup is a cache miss.
                run_ids = pc.run_end_encode(batch[end]).values
                add_members(bitmap, self.ids.lookup_indices(run_ids))
            yield batch
        summaries.append(self.directory.save_value(bitmap, "coverage"))

    def compute_facts(self, summaries: list[SavedValue]) -> dict[str, Any]:
        bitmap = create_bitmap(self.ids.start + len(self.ids))
        for saved in summaries:
            bitmap |= self.directory.load_value(saved)
        paired_count = int.from_bytes(bitmap.tobytes(), "little").bit_count()
        return {"users_without_weight": len(self.ids) - paired_count}
