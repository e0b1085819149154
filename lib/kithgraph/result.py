"""The result type that every command returns."""

from __future__ import annotations

import html
import importlib.util
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, cast, get_args

from typing_extensions import TypeVar

from kithgraph.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

    from kithgraph.runtime.directory_store import DirectoryStore
    from kithgraph.runtime.result_resources import ResultResources
    from kithgraph.runtime.table import Table

OutputType = Literal["spark", "pandas", "polars", "arrow"]
FrameT = TypeVar("FrameT", default=Any, covariant=True)

_MAX_DISPLAYED_ROWS = 5
_MAX_DISPLAYED_FACTS = 12
_MAX_VALUE_LENGTH = 80


class TableObserver(Protocol):
    """Computes facts about a lazy table while it is written, so that it is computed only once."""

    def observe_batches(
        self, batches: Iterator[pa.RecordBatch], summaries: list[Any]
    ) -> Iterator[pa.RecordBatch]:
        """In a task, yield `batches` unchanged, and append a small summary to `summaries`."""

    def compute_facts(self, summaries: list[Any]) -> dict[str, Any]:
        """On the driver, return the facts from the `summaries` of all tasks."""


@dataclass(frozen=True, repr=False)
class Result(Generic[FrameT]):
    """The tables, facts and files of an output, before they are written."""

    tables: dict[str, Table]
    """By subdirectory name; "" is the output directory itself."""
    facts: dict[str, Any] = field(default_factory=dict)
    """JSON values for the manifest and the summary."""
    files: Mapping[str, Path | DirectoryStore] = field(default_factory=dict)
    """Scratch files of the driver or of tasks, by their path inside the output."""
    requires_directory: bool = False
    """Whether later jobs read the Parquet files, which `--out table:NAME` must then keep too."""
    observers: Mapping[str, TableObserver] = field(default_factory=dict, compare=False)
    """By table name. Their facts are added to the manifest when the result is published."""
    command: str | None = None
    """The name of the command that computed it, which `Command` sets."""
    resources: ResultResources | None = field(default=None, compare=False)
    """For a result returned to Python, the handle that keeps its scratch files."""
    output_type: OutputType = "spark"
    """The type of `result[name]`."""
    collected_rows: Mapping[str, pa.Table] = field(default_factory=dict, compare=False)
    """The rows of each table, unless `output_type` is "spark"."""

    def with_output_type(self, output_type: OutputType) -> Result:
        """Return this result with tables of `output_type`. All but "spark" collect the rows now."""
        tables = {} if output_type == "spark" else self.tables
        rows = {name: table.to_arrow() for name, table in tables.items()}
        return replace(self, output_type=output_type, collected_rows=rows)

    def __getitem__(self, name: str) -> FrameT:
        """Return the table `name`, as the `output_type` that the function was called with."""
        if name not in self.tables:
            raise KeyError(f"The result has no table {name!r}. Its tables: {list(self.tables)}")
        if self.output_type == "spark":
            return cast(FrameT, self.tables[name].to_dataframe())
        return cast(FrameT, _convert_rows(self.collected_rows[name], self.output_type))

    def __repr__(self) -> str:
        """Return a summary of the tables and facts. It runs no task."""
        lines = [f"  {name}: {value}" for name, value in self._list_summary_rows()]
        return "\n".join([f"Result of `{self.command}`", *lines])

    def _repr_html_(self) -> str:
        """Return the summary and the first collected rows as HTML. It runs no task."""
        tables = [_format_html_table(f"Result of {self.command}", [], self._list_summary_rows())]
        for name, rows in self.collected_rows.items():
            columns = (column.to_pylist() for column in rows[:_MAX_DISPLAYED_ROWS].columns)
            values = [map(_format_value, row) for row in zip(*columns, strict=True)]
            tables.append(_format_html_table(f"result[{name!r}]", rows.column_names, values))
        return "\n".join(tables)

    def _list_summary_rows(self) -> list[tuple[str, str]]:
        """Return a (name, description) pair for each table, scalar fact and report."""
        rows = []
        for name, table in self.tables.items():
            collected = self.collected_rows.get(name)
            size = "a lazy table" if collected is None else f"{len(collected):,} rows"
            rows.append((f"[{name!r}]", f"{size} of {', '.join(table.schema.names)}"))
        facts = [
            (name, " ".join(value.split()) if isinstance(value, str) else _format_value(value))
            for name, value in self.facts.items()
            if isinstance(value, int | float | str)
        ]
        rows += facts[:_MAX_DISPLAYED_FACTS]
        if "report.html" in self.files:
            rows.append(("report", str(self.files["report.html"])))
        return rows


def check_output_type(output_type: str) -> None:
    """Raise `UserError` if `output_type` is unknown, or its library is not installed."""
    if output_type not in get_args(OutputType):
        choices = ", ".join(map(repr, get_args(OutputType)))
        raise UserError(f"output_type = {output_type!r}: expected one of {choices}.")
    if output_type == "polars" and importlib.util.find_spec("polars") is None:
        raise UserError("output_type = 'polars' requires Polars. Run `pip install polars`.")


def _convert_rows(rows: pa.Table, output_type: OutputType) -> Any:
    """Return `rows` as a table of `output_type`. Integers stay integers even beside nulls."""
    import pyarrow as pa

    if output_type == "polars":
        return importlib.import_module("polars").from_arrow(rows)
    if output_type == "arrow":
        return rows
    frame = rows.to_pandas(integer_object_nulls=True)
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if column.null_count and pa.types.is_integer(column.type):
            frame[name] = frame[name].astype("Int64")
    return frame


def _format_value(value: object) -> str:
    """Return `value` as text of at most `_MAX_VALUE_LENGTH` characters."""
    if isinstance(value, float):
        return f"{value:.4g}"
    text = reprlib.repr(value) if isinstance(value, list | dict) else str(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 1]}…"


def _format_html_table(caption: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Return an HTML table with all text escaped. Its class turns off a notebook's MathJax."""

    def format_row(tag: str, values: Iterable[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(value)}</{tag}>' for value in values)}</tr>"

    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(caption)}</caption>'
        f"<thead>{format_row('th', header)}</thead>"
        f"<tbody>{''.join(format_row('td', row) for row in rows)}</tbody></table>"
    )
