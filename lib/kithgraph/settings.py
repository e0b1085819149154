"""The base class with which a command declares its inputs and settings.

Each command has one `Settings` subclass. Its options, pipeline keys, Python keywords and reference
page are all generated from that class, so settings modules must be quick to import.
"""

import difflib
import inspect
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from kithgraph.errors import UserError

S = TypeVar("S", bound="Settings")

_SOURCE_VALIDATOR = AfterValidator(
    lambda source: os.fspath(source) if isinstance(source, os.PathLike) else source
)

Source = Annotated[Any, _SOURCE_VALIDATOR]
"""An input: a path, or from Python a Spark, pandas or Arrow table, or an earlier result."""


_PATH_PATTERN = re.compile(r"/|^table:|\.(csv|tsv|txt|jsonl?|parquet|gz|bz2|xz|zst|zip)$")


class SourceList(tuple[Any, ...]):
    """The tables of a repeatable input, as opposed to one table that is a list of ids."""


@dataclass(frozen=True, init=False)
class SettingCondition:
    """When a setting applies, as metadata of its field: `Annotated[int, Requires("max_load")]`.

    The condition tests other settings: whether any of `names` is set, or with `values`, whether it
    has one of them. A setting that is set while its condition fails is rejected.
    """

    names: tuple[str, ...]
    values: tuple[object, ...]
    exempt: tuple[object, ...]
    """Values of the declaring setting that only turn it off, and are always accepted."""
    is_negated: ClassVar[bool]

    def __init__(
        self, *names: str, values: tuple[object, ...] = (), exempt: tuple[object, ...] = ()
    ) -> None:
        vars(self).update(names=names, values=values, exempt=exempt)

    def is_met(self, settings: "Settings") -> bool:
        """Return whether the other fields of `settings` satisfy the condition."""
        if self.values:
            matches = (getattr(settings, name) in self.values for name in self.names)
        else:
            matches = (settings.is_set(name) for name in self.names)
        return any(matches) != self.is_negated

    def format_clause(self) -> str:
        """Return the condition as it follows a verb: "only with --method taylor"."""
        options = [format_flag(name) for name in self.names]
        if self.values == (False,):
            options = [format_flag(f"no_{name}") for name in self.names]
        elif self.values:
            options = [f"{flag} {'|'.join(map(str, self.values))}" for flag in options]
        return f"only {'without' if self.is_negated else 'with'} {' or '.join(options)}"


class Requires(SettingCondition):
    """The setting applies only if the condition holds."""

    is_negated = False


class Excludes(SettingCondition):
    """The setting applies only if the condition does not hold."""

    is_negated = True


@dataclass(frozen=True)
class Accepts:
    """Metadata of a field whose validator converts values of other types: `Accepts(int)`."""

    annotation: Any


class Settings(BaseModel):
    """Validated, immutable settings. Each attribute's docstring is its `--help` text."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        defer_build=True,
    )
    accumulating_inputs: ClassVar[frozenset[str]] = frozenset()
    """The inputs that consist of earlier outputs of the same command. They may be empty."""
    repeatable_inputs: ClassVar[frozenset[str]] = frozenset()
    """The inputs that may be several tables, which are then named as in exclude1 and exclude2."""

    @classmethod
    def from_options(cls: type[S], options: Mapping[str, Any]) -> S:
        """Validate `options`, or raise a `UserError` that names each invalid one."""
        try:
            return cls(**options)
        except ValidationError as error:
            raise UserError(
                "\n".join(cls._format_error(details) for details in error.errors())
            ) from None

    @classmethod
    def get_conditions(cls, name: str) -> list[SettingCondition]:
        """Return the conditions of the field `name` that test settings which this class has."""
        return [
            condition
            for condition in cls.model_fields[name].metadata
            if isinstance(condition, SettingCondition)
            and cls.model_fields.keys() >= {*condition.names}
        ]

    @classmethod
    def list_option_names(cls) -> list[str]:
        """Return the fields that users set: inputs first, and own fields before inherited ones."""
        names = dict.fromkeys(
            name for owner in cls.__mro__ for name in inspect.get_annotations(owner)
        )
        option_names = [name for name in names if name in cls.model_fields and name != "per_input"]
        input_names = cls.get_input_names()
        return sorted(option_names, key=lambda name: name not in input_names)

    @classmethod
    def describe_option(cls, name: str) -> str:
        """Return the help text of the field `name` on one line, with its conditions."""
        text = " ".join((cls.model_fields[name].description or "").split())
        clauses = [condition.format_clause() for condition in cls.get_conditions(name)]
        return f"{text} Applies {', and '.join(clauses)}." if clauses else text

    @classmethod
    def list_bounds(cls, name: str) -> list[str]:
        """Return each numeric bound of the field `name` as text, such as "≥ 1"."""
        return [
            f"{sign} {getattr(bound, attribute)}"
            for bound in cls.model_fields[name].metadata
            for attribute, sign in {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}.items()
            if hasattr(bound, attribute)
        ]

    def is_set(self, name: str) -> bool:
        """Return whether `name` differs from its default. Stored parameters include defaults."""
        value, default = getattr(self, name), type(self).model_fields[name].default
        return value is not None if default is None else bool(value != default)

    @model_validator(mode="after")
    def _check_conditions(self: S) -> S:
        """Raise `ValueError` for each field that is set while its condition fails."""
        errors = []
        for name in type(self).model_fields:
            for condition in self.get_conditions(name):
                value = getattr(self, name)
                if not self.is_set(name) or condition.is_met(self) or value in condition.exempt:
                    continue
                flag = format_flag(f"no_{name}" if value is False else name)
                errors.append(f"{flag} applies {condition.format_clause()}. Omit {flag}.")
        if errors:
            raise ValueError("\n".join(errors))
        return self

    @classmethod
    def get_input_names(cls) -> list[str]:
        """Return the names of the fields declared as `Source` or `Source | None`."""
        return [
            name
            for name, field in cls.model_fields.items()
            if _SOURCE_VALIDATOR in field.metadata or field.annotation == Source | None
        ]

    def get_inputs(self) -> dict[str, Any]:
        """Return the tables of all inputs that are set, by name."""
        return {
            name: source
            for field_name in self.get_input_names()
            for name, source in self.get_sources(field_name).items()
        }

    def get_sources(self, field_name: str) -> dict[str, Any]:
        """Return the tables of the input `field_name`, by name. It is empty if that is not set."""
        value = getattr(self, field_name)
        if field_name not in self.repeatable_inputs or not _is_source_list(value):
            return {} if value is None else {field_name: value}
        sources = [os.fspath(s) if isinstance(s, os.PathLike) else s for s in value]
        if len(sources) == 1:
            return {field_name: sources[0]}
        return {f"{field_name}{number}": source for number, source in enumerate(sources, 1)}

    @classmethod
    def get_field_name(cls, input_name: str) -> str:
        """Return the field that holds the table `input_name`: exclude, for exclude2."""
        stem = input_name.rstrip("0123456789")
        return stem if stem in cls.repeatable_inputs else input_name

    def get_parameters(self) -> dict[str, Any]:
        """Return all fields except the inputs, as JSON values."""
        return self.model_dump(mode="json", exclude=set(self.get_input_names()))

    @classmethod
    def _format_error(cls, details: Mapping[str, Any]) -> str:
        """Return the user-facing message for the pydantic error `details`."""
        message: str = details["msg"].removeprefix("Value error, ")
        if not details["loc"]:
            return message
        name = str(details["loc"][0])
        if details["type"] == "extra_forbidden":
            return format_unknown_name("setting", name, list(cls.model_fields))
        if details["type"] == "missing":
            return f"{name} is required."
        return f"{name} = {details['input']!r}: {message}."


def _is_source_list(value: Any) -> bool:
    """Return whether `value` is a `SourceList`, or a list or tuple that holds a table or a path."""

    def is_source(item: Any) -> bool:
        if isinstance(item, str):
            return bool(_PATH_PATTERN.search(item)) or os.path.exists(item)  # noqa: PTH110
        return not (item is None or isinstance(item, numbers.Number))

    is_sequence = isinstance(value, list | tuple)
    return isinstance(value, SourceList) or (is_sequence and any(map(is_source, value)))


def format_flag(name: str) -> str:
    """Return the command-line flag of the setting `name`."""
    return "--" + name.replace("_", "-")


def format_unknown_name(kind: str, name: str, known_names: list[str]) -> str:
    """Return an error message for the unknown `name`, suggesting one of `known_names`."""
    close_matches = difflib.get_close_matches(name, known_names, n=1)
    remedy = (
        f"Did you mean {close_matches[0]!r}?"
        if close_matches
        else f"Choose from: {', '.join(known_names)}."
    )
    return f"Unknown {kind} {name!r}. {remedy}"
