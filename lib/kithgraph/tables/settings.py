"""The read options of every command that reads tables, set for all inputs or per input."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import field_validator, model_validator

from kithgraph.errors import UserError
from kithgraph.result import Result
from kithgraph.settings import Accepts, Settings, Source, format_flag, format_unknown_name

_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "\\x01": "\x01", "\\001": "\x01"}
_EDGE_LIST_INPUTS = {"edges", "follows", "graph", "test"}
"""The inputs to which the options of `EdgeReading` apply. `pairs` takes a src and a dst too."""


class ReadOptions(Settings):
    """Options for parsing a command's inputs, where the format cannot be inferred."""

    columns: Annotated[str | None, Accepts(Mapping[str, Any] | Sequence[str])] = None
    """Map canonical column names to the input's names, such as
    user_id=Owner,answers.question_id=Topic. The name none declares that an input lacks an optional
    column, as in exclude.source=none."""
    header: bool | None = None
    """Whether a text file's first row is a header. Detected by default."""
    delimiter: str | None = None
    """The field delimiter: a character, ::, tab or space. Detected by default."""
    quoting: Literal["double", "backslash", "none"] | None = None
    """How quotes in a field are escaped: doubled, with a backslash, or none if they are plain text.
    Detected by default."""
    encoding: str = "utf-8"
    """The encoding of text files that have no byte-order mark."""
    null_values: str | None = None
    """The strings that denote a missing id, such as NA,anonymous. They replace the default list; ''
    for none."""
    date_order: Literal["dmy", "mdy"] | None = None
    """The day and month order of 01/02/2024, if no other date in the column determines it."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of 1,234, if no other number in the column determines it."""
    skip_malformed: bool = False
    """Skip and count malformed rows instead of failing."""
    per_input: dict[str, dict[str, Any]] | None = None
    """Per-input option values, as set by --delimiter answers=tab."""

    @model_validator(mode="before")
    @classmethod
    def _extract_per_input_options(cls, raw_options: dict[str, Any]) -> dict[str, Any]:
        """Move the INPUT=VALUE entries of `raw_options` into `per_input`, and validate them."""
        values = dict(raw_options)
        per_input = {
            name: dict(input_options)
            for name, input_options in (raw_options.get("per_input") or {}).items()
        }
        for option in raw_options.keys() & cls.model_fields.keys() & PER_INPUT_OPTIONS:
            del values[option]
            for name, value in _parse_per_input_values(raw_options[option], cls):
                target = values if name is None else per_input.setdefault(name, {})
                should_append = option == "null_values" and option in target
                target[option] = f"{target[option]},{value}" if should_append else value
        for name, input_options in per_input.items():
            try:
                per_input[name] = EdgeReadOptions.from_options(input_options).model_dump(
                    include=set(input_options)
                )
            except UserError as error:
                raise ValueError(f"{name}: {error}") from None
        return values | {"per_input": per_input or None}

    @model_validator(mode="after")
    def _check_input_names(self) -> ReadOptions:
        """Raise ValueError if an option refers to an input that the command was not given."""
        prefixes = [column.rpartition(".")[0] for column in self._parse_column_mapping()]
        inputs = self.get_inputs()
        known_names = list(dict.fromkeys([*map(self.get_field_name, inputs), *inputs]))
        for name in filter(None, [*prefixes, *(self.per_input or {})]):
            if self.get_input_names() and name not in known_names:
                raise ValueError(format_unknown_name("input", name, known_names))
        return self

    @model_validator(mode="after")
    def _check_edge_options_address_edge_lists(self) -> ReadOptions:
        for name, options in (self.per_input or {}).items():
            inapplicable = options.keys() - ReadOptions.model_fields.keys()
            if name == "pairs":
                inapplicable -= {"src", "dst"}
            if inapplicable and name not in _EDGE_LIST_INPUTS:
                flag = format_flag(min(inapplicable))
                raise ValueError(f"{flag} applies only to edge lists, not to the input {name}.")
        return self

    @field_validator("columns", mode="before")
    @classmethod
    def _normalize_columns(cls, columns: Any) -> Any:
        """Convert a mapping or list of `columns` to the string form name=selector,..."""
        if isinstance(columns, Mapping):
            columns = list(_flatten_column_mapping(columns))
        if isinstance(columns, list | tuple):
            columns = ",".join(map(str, columns))
        if columns and not all("=" in pair for pair in str(columns).split(",")):
            raise ValueError("expected comma-separated pairs of the form canonical_name=your_name")
        return columns

    @field_validator("delimiter")
    @classmethod
    def _validate_delimiter(cls, delimiter: str | None) -> str | None:
        """Return `delimiter` with aliases such as tab resolved. Raise ValueError if invalid."""
        delimiter = _DELIMITERS.get(delimiter or "", delimiter)
        if delimiter in (None, "::") or (len(delimiter.encode()) == 1 and delimiter not in '\r\n"'):
            return delimiter
        raise ValueError("expected one ASCII character, ::, tab or space, optionally after INPUT=")

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "".encode(codecs.lookup(encoding).name)
        except LookupError:
            raise ValueError("not a known encoding; examples are cp1252 and utf-16") from None
        return encoding

    def get_input(self, name: str) -> InputSpec:
        """Return the source and the resolved read options of the input `name`."""
        source = self.get_inputs().get(name)
        if isinstance(source, Result) and source.resources:
            source.resources.retain_for_current_job()
        return InputSpec(name, source, self.resolve_read_options(name))

    def get_input_options(self, name: str) -> dict[str, Any]:
        """Return the options set for the input `name`. Those of exclude apply to exclude2 too."""
        per_input = self.per_input or {}
        return per_input.get(self.get_field_name(name), {}) | per_input.get(name, {})

    def resolve_read_options(self, name: str) -> InputReadOptions:
        """Return the shared read options, overridden by those set for the input `name`."""
        shared_options = self.model_dump(include=PER_INPUT_OPTIONS)
        input_options = self.get_input_options(name)
        mappings = [
            (*column.rpartition("."), selector)
            for column, selector in self._parse_column_mapping().items()
        ]
        return InputReadOptions(
            **shared_options | input_options,
            shared_column_mapping={
                column: selector for prefix, _, column, selector in mappings if not prefix
            },
            input_column_mapping={
                column: selector
                for input_name in (self.get_field_name(name), name)
                for prefix, _, column, selector in mappings
                if prefix == input_name
            }
            | {key: input_options[key] for key in ("src", "dst", "weight") if key in input_options}
            | ({"created_at": input_options["time"]} if "time" in input_options else {}),
            prefix=name if len(self.get_inputs()) > 1 else "",
            has_edge_options=isinstance(self, EdgeReadOptions),
            exclusive_options=self._find_exclusive_options(name),
        )

    def _find_exclusive_options(self, name: str) -> dict[str, Any]:
        """Return the options and column mappings that are set and apply only to input `name`."""
        other_inputs = self.get_inputs().keys() - {name}
        options = PER_INPUT_OPTIONS & type(self).model_fields.keys()
        if other_inputs:
            options -= ReadOptions.model_fields.keys()
        if other_inputs & _EDGE_LIST_INPUTS:
            options = set()
        exclusive = {option: getattr(self, option) for option in options if self.is_set(option)}
        shares_end_names = bool(other_inputs & {"pairs", *_EDGE_LIST_INPUTS})
        for key, selector in self._parse_column_mapping().items():
            prefix, _, column = key.rpartition(".")
            is_exclusive = prefix == name or not (prefix or shares_end_names)
            if is_exclusive and column in ("src", "dst", "weight"):
                exclusive[column] = selector
            if prefix == name and column == "created_at":
                exclusive["time"] = selector
        return exclusive | (self.per_input or {}).get(name, {})

    def _parse_column_mapping(self) -> dict[str, str]:
        """Parse --columns into a dict from [INPUT.]canonical_name to the input's column."""
        pairs = [pair.split("=", 1) for pair in self.columns.split(",")] if self.columns else []
        return {column.strip(): selector.strip() for column, selector in pairs}


class EdgeReadOptions(ReadOptions):
    """Options for parsing an edge list."""

    src: Annotated[str | None, Accepts(int)] = None
    """The source (follower) column, by name or 1-based position. If column names are numbers, write
    name:2 or position:2."""
    dst: Annotated[str | None, Accepts(int)] = None
    """The destination (followed node) column, by name or 1-based position."""
    weight: Annotated[str | None, Accepts(int)] = None
    """The edge weight column, by name or 1-based position; or none."""
    time: Annotated[str | None, Accepts(int)] = None
    """The edge time column, by name or 1-based position; or none. Defaults to created_at, if
    present. `similarity` and `generate` ignore times."""
    undirected: bool = False
    """Treat every edge as undirected."""
    bipartite: bool | None = None
    """Treat src and dst as different entity types, so user 1 is not item 1. Detected by default."""

    @field_validator("src", "dst", "weight", "time", mode="before")
    @classmethod
    def _convert_position_to_string(cls, selector: object) -> object:
        return str(selector) if isinstance(selector, int) else selector


PER_INPUT_OPTIONS = EdgeReadOptions.model_fields.keys() - {"columns", "per_input"}
"""The options that accept INPUT=VALUE. `columns` accepts INPUT.canonical_name=input_name."""


class InputReadOptions(EdgeReadOptions):
    """The resolved read options of one input, and their syntax in error messages."""

    shared_column_mapping: dict[str, str] = {}  # noqa: RUF012
    """The --columns mapping for every input that has the column."""
    input_column_mapping: dict[str, str] = {}  # noqa: RUF012
    prefix: str = ""
    """The input's name, if the command was given several."""
    has_edge_options: bool = False
    exclusive_options: dict[str, Any] = {}  # noqa: RUF012
    """The options that are set and that apply to no other input of the command."""

    @property
    def time_selector(self) -> str | None:
        """The name or position of an edge list's time column, or "none"; None for the default."""
        return (
            self.input_column_mapping.get("created_at")
            or self.time
            or self.shared_column_mapping.get("created_at")
        )

    def format_option(self, flag: str, value: str = "") -> str:
        """Return the command-line text that sets `flag` to `value` for this input only."""
        return f"--{flag} {'='.join(filter(None, [self.prefix, value]))}".rstrip()

    def format_columns_option(self, column: str) -> str:
        """Return the --columns text that selects `column`, or both endpoints, in this input."""
        names = ["src", "dst"] if column in ("src", "dst") else [column]
        prefix = self.prefix and f"{self.prefix}."
        return f"--columns {','.join(f'{prefix}{name}=NAME' for name in names)}"


class InputSpec(NamedTuple):
    """The name, source and read options of one input of a job."""

    name: str
    """The name of the input's setting, such as "answers"."""
    source: Source
    read_options: EdgeReadOptions

    @property
    def options(self) -> InputReadOptions:
        """`read_options`, resolved for this input."""
        read_options = self.read_options
        return (
            read_options
            if isinstance(read_options, InputReadOptions)
            else read_options.resolve_read_options(self.name)
        )


def _parse_per_input_values(
    option_value: Any, settings_class: type[Settings]
) -> Iterator[tuple[str | None, Any]]:
    """Yield (input name or None, value) pairs from `option_value`.

    It is VALUE, "INPUT=VALUE", {INPUT: VALUE} or a list of those.
    """
    for item in option_value if isinstance(option_value, list | tuple) else [option_value]:
        name, is_pair, value = item.partition("=") if isinstance(item, str) else ("", "", "")
        if isinstance(item, Mapping):
            yield from item.items()
        else:
            is_input = settings_class.get_field_name(name) in settings_class.get_input_names()
            yield (name, value) if is_pair and is_input else (None, item)


def _flatten_column_mapping(columns: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the nested mapping `columns` as strings of the form [INPUT.]name=selector."""
    for key, value in columns.items():
        if isinstance(value, Mapping):
            yield from _flatten_column_mapping(value, f"{key}.")
        else:
            yield f"{prefix}{key}={'none' if value is None else value}"
