"""Join the suggestions and the follows of one task's users, and count acceptances and churn.

Both tables have `source` and `node`, of one id type, and may have `created_at`. A list is the
suggestions to one source at one time.
"""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.evaluation.outcomes import PartitionCounts, sum_by_group
from kithgraph.ranking.exposure import count_exposures
from kithgraph.storage.accounting import SkippedRows

_EARLIEST_TIME = -(2**62)
"""The time of an undated suggestion, in microseconds. It precedes every follow."""
_LATEST_TIME = 2**62
"""The time of an undated follow."""
_MICROSECONDS_PER_DAY = 86_400_000_000


def count_acceptances(
    suggestions: pa.Table, follows: pa.Table, is_bipartite: bool
) -> tuple[PartitionCounts, pa.RecordBatch]:
    """Return the counts of one partition, and the exposure of each node that occurs in it.

    In the grouping `churn`, a success is a suggestion that is not in the user's previous list.
    """
    sources, nodes = (
        pa.chunked_array([*suggestions[name].chunks, *follows[name].chunks], follows[name].type)
        for name in ("source", "node")
    )
    ids = sources.unique(), nodes.unique()
    sent = _to_indexed_frame(suggestions, *ids, _EARLIEST_TIME)
    # Sorting by rank makes the deduplication independent of the input order.
    sent = sent.sort_values([name for name in ("pair", "time", "rank") if name in sent])
    sent = sent.drop_duplicates(["pair", "time"])
    edges = _to_indexed_frame(follows, *ids, _LATEST_TIME)
    user_edges = edges[edges.source.isin(sent.source)]
    later_edges = _select_later_follows(user_edges, sent, "source")
    follow_times = _select_later_follows(later_edges, sent, "pair").groupby("pair").time.min()
    # A follow is credited to the last suggestion of its pair that does not come after it.
    is_before_follow = sent.time <= follow_times.reindex(sent.pair, fill_value=-(2**63)).to_numpy()
    is_accepted = ~sent.pair[is_before_follow].duplicated(keep="last")
    sent = sent.assign(
        suggestions=1,
        successes=is_accepted.reindex(sent.index, fill_value=False).astype(int),
        day=(sent.time // _MICROSECONDS_PER_DAY).where(sent.time != _EARLIEST_TIME),
    )
    groups = sum_by_group(sent, ["rank", "day"], ["suggestions", "successes"])
    groups["churn"] = _count_churn(sent[sent.day.notna()])
    totals = {
        "suggestions": len(sent),
        "acceptances": len(follow_times),
        "pairs": sent.pair.nunique(),
        "users": sent.source.nunique(),
        "accepting users": sent.source[sent.successes > 0].nunique(),
        "user follows": len(user_edges),
        "later follows": later_edges.pair.nunique(),
    }
    skipped = {
        ("suggestions", "repeats of a pair with the same created_at"): len(suggestions) - len(sent),
        ("follows", "follows by users who had no suggestion"): len(edges) - len(user_edges),
        ("follows", "follows from before the user's first suggestion"): (
            len(user_edges) - len(later_edges)
        ),
    }
    catalog = ids[1] if is_bipartite else pa.concat_arrays(ids)
    exposures = pa.concat_batches(
        [
            count_exposures(ids[1].take(sent.node.to_numpy())),
            pa.record_batch({"item": catalog, "exposure": np.zeros(len(catalog), np.int64)}),
        ]
    )
    return PartitionCounts(groups, pd.Series(totals), SkippedRows(skipped)), exposures


def _to_indexed_frame(
    table: pa.Table, source_ids: pa.Array, node_ids: pa.Array, default_time: int
) -> pd.DataFrame:
    """Return `table` with indices for ids, one integer for each `pair`, and an integer `time`."""
    sources = pc.index_in(table["source"], source_ids).to_numpy()
    nodes = pc.index_in(table["node"], node_ids).to_numpy()
    pairs = sources.astype(np.int64) * len(node_ids) + nodes
    rows = pd.DataFrame({"source": sources, "node": nodes, "pair": pairs, "time": default_time})
    if "created_at" in table.column_names:
        rows["time"] = table["created_at"].cast(pa.int64()).fill_null(default_time).to_numpy()
    if "rank" in table.column_names:
        rows["rank"] = table["rank"].to_numpy()
    return rows


def _select_later_follows(edges: pd.DataFrame, sent: pd.DataFrame, key: str) -> pd.DataFrame:
    """Return the `edges` that do not precede the first suggestion with their `key`, if any."""
    first_times = sent.groupby(key).time.min()
    return edges[edges.time >= first_times.reindex(edges[key], fill_value=2**63 - 1).to_numpy()]


def _count_churn(sent: pd.DataFrame) -> pd.DataFrame:
    """Count by day the suggestions of the lists that have a predecessor, and the new ones.

    `sent` is sorted by pair and time.
    """
    lists = sent.groupby(["source", "time"]).ngroup()
    is_first_list = lists == lists.groupby(sent.source).transform("min")
    is_retained = (sent.pair == sent.pair.shift(fill_value=-1)) & (lists.diff() == 1)
    compared = sent.assign(successes=(~is_retained).astype(int))[~is_first_list]
    return compared.groupby("day")[["suggestions", "successes"]].sum()
