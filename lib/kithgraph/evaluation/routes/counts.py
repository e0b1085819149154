"""Join the routes and the answers of one task's questions, and count the replies."""

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import logit

from kithgraph.evaluation.outcomes import PartitionCounts, sum_by_group
from kithgraph.ranking.exposure import count_exposures
from kithgraph.storage.accounting import SkippedRows

PAIR_COLUMNS = ["question_id", "user_id"]
_LEVELS_PER_LOGIT = 500
"""The resolution at which probabilities are quantized, before merging into equal-size bins."""


def count_replies(routes: pa.Table, answers: pa.Table) -> tuple[PartitionCounts, pa.RecordBatch]:
    """Return the counts of one partition of `routes` and `answers`, and each user's load.

    The groupings `level` and `predicted rank` count only the routes that have a probability, whose
    sum is the column `expected`.
    """
    # Sorting makes the deduplication of repeated pairs independent of the input order.
    sent = routes.to_pandas().sort_values(routes.column_names).drop_duplicates(PAIR_COLUMNS)
    with_user = answers.drop_null().to_pandas()
    relevant = with_user[with_user.question_id.isin(sent.question_id)]
    replies = relevant.drop_duplicates()
    sent = sent.merge(replies.assign(successes=1), how="left", on=PAIR_COLUMNS)
    sent = sent.fillna({"successes": 0}).assign(
        suggestions=1, expected=sent.get("probability", np.nan)
    )
    if "created_at" in sent:
        days = sent.created_at.dt.tz_convert(None).dt.floor("D")
        sent["week"] = days - pd.to_timedelta(days.dt.weekday, "D")
    if "probability" in sent:
        sent["level"] = np.floor(logit(sent.probability.clip(1e-9, 1 - 1e-9)) * _LEVELS_PER_LOGIT)
    if "rank" in sent:
        sent["predicted rank"] = sent["rank"].where(sent.expected.notna())
    groups = sum_by_group(
        sent,
        ["rank", "week", "level", "predicted rank", "explored"],
        ["suggestions", "successes", "expected"],
    )
    totals = {
        "suggestions": len(sent),
        "replies": sent.successes.sum(),
        "routed": sent.question_id.nunique(),
        "answered": replies.question_id.nunique(),
        "covered": sent.question_id[sent.successes > 0].nunique(),
        "answers": len(replies),
    }
    skipped = {
        ("routes", "repeated routes"): len(routes) - len(sent),
        ("answers", "answers with no user"): len(answers) - len(with_user),
        ("answers", "answers to questions that were not routed"): len(with_user) - len(relevant),
        ("answers", "repeated answers to one question"): len(relevant) - len(replies),
    }
    loads = count_exposures(pa.array(sent.user_id, routes["user_id"].type))
    return PartitionCounts(groups, pd.Series(totals), SkippedRows(skipped)), loads
