"""The commands as Python functions, whose parameters are the fields of their settings classes."""

from __future__ import annotations

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kithgraph.api.signatures import (
    DocumentedParameter,
    build_parameters,
    declare_signature,
    replace_flags_with_keywords,
)
from kithgraph.commands import COMMANDS, Command
from kithgraph.errors import UserError
from kithgraph.result import OutputType, Result, check_output_type
from kithgraph.settings import Requires, format_unknown_name

if TYPE_CHECKING:
    from kithgraph.storage.stored import Stored

_OUTPUT_TYPE = DocumentedParameter(
    inspect.Parameter(
        "output_type", inspect.Parameter.KEYWORD_ONLY, default="spark", annotation=OutputType
    ),
    "The type of the returned tables: a lazy Spark DataFrame, or a pandas DataFrame, Polars "
    "DataFrame or Arrow table in this process's memory, which needs no JVM for local inputs.",
)


def build_function(name: str) -> Callable[..., Any]:
    """Return the public function `name`, with its signature and docstring."""
    if name == "rwr":
        return _build_rwr()
    if name == "similarity_graph":
        return _build_similarity_graph()
    command = next(c for c in COMMANDS.values() if c.function_name == name)
    description = inspect.cleandoc(command.settings_class.__doc__ or "").partition("Example:")[0]
    returned = "a table" if command.table_columns else "a `Result`"
    details = f"of `{command.table_columns}`" if command.table_columns else command.result_contents
    summary = replace_flags_with_keywords(description) + textwrap.fill(
        f"Returns {returned} {details}".strip() + ".", 92
    )
    return _define_function(
        name,
        lambda options: _compute_command(command, **options),
        [*list_parameters(command), _OUTPUT_TYPE],
        summary,
        Any if command.table_columns else Result,
    )


def list_parameters(command: Command) -> list[DocumentedParameter]:
    """Return the settings of `command` as parameters. Its required inputs are positional."""
    settings_class = command.settings_class
    required_inputs = [
        name
        for name in settings_class.get_input_names()
        if settings_class.model_fields[name].is_required()
    ]
    return build_parameters(settings_class, [*required_inputs, *command.positional_inputs])


def publish(
    command: str,
    /,
    out: str | os.PathLike[str],
    overwrite: bool = False,
    partition: Mapping[str, object] | Sequence[str] = (),
    **options: Any,
) -> Stored | Result:
    """Run `command` and write its result to `out`, as the command line does.

    With `estimate`, return a `Result` with only `facts`, and write nothing.

    Args:
        command: The command's name on the command line, such as "graph" or "evaluate quint".
        out: The output directory, or table:NAME.
        overwrite: Replace another job's result in `out`.
        partition: The partition of a catalog table to write, such as {"day": "2027-01-05"}.
        options: The parameters of the command's own function, except `output_type`.
    """
    from kithgraph.storage.catalog import with_partition

    if command not in COMMANDS:
        raise UserError(format_unknown_name("command", command, list(COMMANDS)))
    definition = COMMANDS[command]
    return definition.publish(
        definition.settings_class.from_options(options),
        with_partition(os.fspath(out), partition),
        overwrite,
    )


def _build_rwr() -> Callable[..., Any]:
    """Return `quint` with the method rwr, and without the settings of the other methods."""
    command = COMMANDS["quint"]

    def is_applicable(name: str) -> bool:
        return name != "method" and not any(
            isinstance(condition, Requires)
            and condition.names == ("method",)
            and "rwr" not in condition.values
            for condition in command.settings_class.get_conditions(name)
        )

    def compute_rwr(options: dict[str, Any]) -> Any:
        if "method" in options:
            raise UserError("`rwr` has no `method`. Call `quint` to choose one.")
        return _compute_command(command, method="rwr", **options)

    parameters = [p for p in list_parameters(command) if is_applicable(p.parameter.name)]
    return _define_function(
        "rwr",
        compute_rwr,
        [*parameters, _OUTPUT_TYPE],
        "Rank nodes by random walk with restart: `quint` without the feedback.",
        Result,
    )


def _build_similarity_graph() -> Callable[..., Any]:
    """Return `similarity` with a GraphFrame as its result."""
    command = COMMANDS["similarity"]

    def compute_graph_frame(options: dict[str, Any]) -> Any:
        from kithgraph.graph_algorithms.graph_frames import build_graph_frame
        from kithgraph.runtime.jars import require_graphframes

        if options.get("estimate"):
            return command.compute(options)
        require_graphframes()
        return build_graph_frame(command.compute(options)[""])

    return _define_function(
        "similarity_graph",
        compute_graph_frame,
        list_parameters(command),
        "Return the result of `similarity` as a GraphFrame.",
        Any,
    )


def _define_function(
    name: str,
    run: Callable[[dict[str, Any]], Any],
    parameters: Sequence[DocumentedParameter],
    summary: str,
    return_annotation: Any,
) -> Callable[..., Any]:
    """Return the function `name`, which passes its arguments to `run` by name.

    Keywords are left to the settings class, whose `UserError` suggests the closest name.
    """
    positional = inspect.Signature(
        [p for p, _ in parameters if p.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
    )

    def call_command(*arguments: Any, **options: Any) -> Any:
        inputs = {key: options.pop(key) for key in positional.parameters if key in options}
        try:
            bound_inputs = positional.bind(*arguments, **inputs).arguments
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        return run(bound_inputs | options)

    call_command.__name__ = call_command.__qualname__ = name
    call_command.__module__ = "kithgraph"
    declare_signature(call_command, parameters, summary, return_annotation)
    return call_command


def _compute_command(command: Command, /, output_type: OutputType = "spark", **options: Any) -> Any:
    """Run `command` with `options`, and return its only table or its `Result` as `output_type`."""
    check_output_type(output_type)
    result = command.compute(options).with_output_type(output_type)
    return result[""] if command.table_columns and result.tables else result
