"""Read a table of questions, in tasks, into word counts or precomputed feature vectors."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.arrays.scipy_sparse import Sparse
from kithgraph.arrays.types import FloatArray
from kithgraph.errors import UserError
from kithgraph.experts.sites.text import TEXT_COLUMNS, WordCounts, count_words
from kithgraph.runtime.table import Table
from kithgraph.storage.file_listing import describe_source
from kithgraph.tables.columns import ASKER_ID, CREATED_AT, QUESTION_ID, Column
from kithgraph.tables.id_domains import IdDomain
from kithgraph.tables.reader import read_table
from kithgraph.tables.settings import InputSpec

_MICROSECONDS_PER_DAY = 86_400e6
QUESTION_COLUMNS = [
    QUESTION_ID,
    *(Column(name, "text", required=False) for name in TEXT_COLUMNS),
    Column("tags", "words", required=False),
    Column("features", "vector", required=False),
    CREATED_AT,
    ASKER_ID._replace(required=False),
]


def read_questions(
    input_spec: InputSpec, is_text: bool | None = None, user_domain: IdDomain | None = None
) -> Table:
    """Read questions with text if `is_text`, `features` if it is False, or either if it is None.

    An `is_text` other than None implies an existing model, and allows an empty table. `user_domain`
    has that model's users, to which `asker_id` refers.
    """
    id_domains = {"asker_id": user_domain} if user_domain else None
    table = read_table(input_spec, QUESTION_COLUMNS, id_domains, allow_empty=is_text is not None)
    has_text_column = has_text(table)
    has_vector_column = "features" in table.schema.names
    if (
        not {
            None: has_text_column or has_vector_column,
            True: has_text_column,
            False: has_vector_column,
        }[is_text]
        and table.count()
    ):
        required_columns = {
            None: "title, body, tags, text or features",
            True: "title, body, tags or text, which the model was fitted on",
            False: "features, which the model was fitted on",
        }
        raise UserError(
            f"{describe_source(input_spec.source)} has no column {required_columns[is_text]}.\n"
            "Name yours with --columns, as in --columns title=Subject."
        )
    return table


def has_text(questions: Table) -> bool:
    """Return whether `questions` has a text or tags column."""
    return any(name in questions.schema.names for name in (*TEXT_COLUMNS, "tags"))


def extract_word_counts(questions: pa.RecordBatch, is_text: bool) -> WordCounts:
    """Return word counts if `is_text`, otherwise `features` as counts of words "0", "1", etc."""
    if is_text:
        return count_words(questions)
    vectors = questions["features"]
    lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
    width = int(lengths.max(initial=0))
    check_vector_length(width, int(lengths[lengths > 0].min(initial=width)))
    values = np.zeros((len(vectors), width))
    values[lengths > 0] = np.asarray(pc.list_flatten(vectors)).reshape(-1, max(1, width))[:, :width]
    is_non_finite = ~np.isfinite(values).all(axis=1)
    if is_non_finite.any():
        question = questions["question_id"][int(is_non_finite.argmax())].as_py()
        raise UserError(f"The features of question {question!r} are not all finite numbers.")
    return WordCounts(pa.array(np.arange(width)).cast(pa.string()), Sparse(values))


def check_unique_question_ids(ids: pa.ChunkedArray, label: str) -> None:
    counts = pc.value_counts(ids)
    if len(counts) < len(ids):
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        raise UserError(
            f"{label} has question_id {repeated[0].as_py()!r} more than once. "
            "Keep one row for each question."
        )


def check_vector_length(expected: int, actual: int) -> None:
    """Raise UserError unless the length `actual` is `expected`, or 0 for missing vectors."""
    if actual not in (0, expected):
        raise UserError(
            f"Some features have {expected} numbers and others {actual}. "
            "Use one kind of vector for every question, in fit and in route."
        )


def get_created_days(rows: pa.RecordBatch | pa.Table) -> FloatArray:
    """Return created_at in days since 1970, with NaN where it is null or absent."""
    if "created_at" not in rows.schema.names:
        return np.full(len(rows), np.nan)
    return np.asarray(rows["created_at"].cast(pa.int64()), np.float64) / _MICROSECONDS_PER_DAY
