"""Convert a model of format 1 or 2 to the current format, so that its routes stay the same."""

import numpy as np
import pyarrow as pa

from kithgraph.experts.features.embedding_features import UNPROJECTED_EMBEDDINGS
from kithgraph.experts.features.history import HistoryConfig
from kithgraph.experts.model import RoutingParameters

FORMAT_2_PARAMETERS = RoutingParameters(HistoryConfig(embeddings=UNPROJECTED_EMBEDDINGS))
FORMAT_1_PARAMETERS = RoutingParameters(
    HistoryConfig(np.iinfo(np.int32).max, UNPROJECTED_EMBEDDINGS),
    reference_user_count=0,
    active_within_days=None,
)
"""Format 1 was trained on every posting, scored by raw logits, and routed to inactive users."""

_PAST_QUESTIONS = pa.schema(
    {
        "number": pa.int64(),
        "time": pa.float64(),
        "asker": pa.int32(),
        "words": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)
_PAST_ANSWERS = pa.schema(
    {"question": pa.int32(), "user": pa.int32(), "score": pa.float64(), "time": pa.float64()}
)


def migrate_format_1_tables(tables: dict[str, pa.Table]) -> dict[str, pa.Table]:
    """Add the required tables and columns that format 1 lacks.

    Only a model with a second stage stored its history. Any other gets an empty one.
    """
    questions = tables.get("past_questions", _PAST_QUESTIONS.empty_table())
    answers = tables.get("past_answers", _PAST_ANSWERS.empty_table())
    last_answer = np.full(len(tables["users"]), -np.inf)
    np.maximum.at(last_answer, answers["user"].to_numpy(), answers["time"].to_numpy())
    return tables | {
        "users": tables["users"].append_column("last_answer", pa.array(last_answer)),
        "past_questions": questions.append_column("question_id", questions["number"]),
        "past_answers": answers,
    }
