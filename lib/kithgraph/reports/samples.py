"""Sample rows of a stored result, formatted for a report."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.experts.settings import RouteSettings
from kithgraph.reports.page import ReportTable
from kithgraph.storage.stored import Stored
from kithgraph.tables.columns import Column
from kithgraph.tables.reader import read_table

_SAMPLED_TABLES = {
    "similarity": ("", "Similar users"),
    "route": ("", "Routed questions"),
    "quint": ("rankings", "Closest to each query's source"),
}
_HIDDEN_COLUMNS = "because", "explored", "created_at", "topic_match"
_SAMPLE_ROW_COUNT, _MAX_RANK = 6, 2


def build_sample_tables(stored: Stored) -> Iterator[ReportTable]:
    """Yield a table of the first rows of `stored`, if its command is in `_SAMPLED_TABLES`.

    Rankings are limited to the ranks up to `_MAX_RANK`.
    """
    if stored.command not in _SAMPLED_TABLES:
        return
    name, caption = _SAMPLED_TABLES[stored.command]
    table = stored.table(name)
    if "rank" in table.schema.names:
        table = table.filter(lambda batch: pc.less_equal(batch["rank"], _MAX_RANK))
    head = table.head(_SAMPLE_ROW_COUNT)
    if stored.command == "route":
        head = _replace_ids_with_titles(
            head.select([n for n in head.column_names if n not in _HIDDEN_COLUMNS]), stored
        )
    rows = [[_format_field(field) for field in row.values()] for row in head.to_pylist()]
    yield ReportTable(head.column_names, rows, caption)


def _replace_ids_with_titles(routes: pa.Table, stored: Stored) -> pa.Table:
    """Replace `question_id` in `routes` with the title, if the routed questions have titles."""
    route_options = {
        key: value for key, value in stored.parameters.items() if key in RouteSettings.model_fields
    }
    source = stored.manifest.inputs["questions"].source
    settings = RouteSettings.model_construct(**route_options, model=None, questions=source)
    columns = [Column("question_id", "id"), Column("title", "text", required=False)]
    questions = read_table(settings.get_input("questions"), columns, allow_empty=True)
    if "title" not in questions.schema.names or not len(routes):
        return routes
    question_ids = routes["question_id"].combine_chunks()
    matches = questions.filter(lambda batch: pc.is_in(batch["question_id"], question_ids))
    matched_rows = matches.head(len(question_ids.unique()))
    titles = {row["question_id"]: row["title"] for row in matched_rows.to_pylist()}
    return routes.set_column(
        0, "question", [[titles.get(question_id) for question_id in question_ids.to_pylist()]]
    )


def _format_field(field: Any) -> Any:
    """Convert `field` to text unless it is a float, so that ids get no thousands separators."""
    if isinstance(field, list):
        return ", ".join(map(str, field))
    return field if isinstance(field, float) else str(field)
