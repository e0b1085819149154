"""Pipeline files: several commands, run in order in one Spark application.

Step `name` writes to `<out>/name`, and a later step refers to that output as "@name".
"""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import click
import tomli

from kithgraph.cli.show import format_summary, format_text_table
from kithgraph.commands import COMMANDS, Command
from kithgraph.errors import UserError
from kithgraph.precompile import compile_in_background
from kithgraph.reports.pipeline import publish_report
from kithgraph.reports.samples import build_sample_tables
from kithgraph.result import Result
from kithgraph.settings import Settings, SourceList, format_unknown_name
from kithgraph.storage.catalog import CatalogTable, request_metastore, with_partition
from kithgraph.storage.file_listing import CATALOG_PREFIX
from kithgraph.storage.manifest import DamagedOutputError
from kithgraph.storage.stored import Stored, find_output

log = logging.getLogger(__name__)

_REPORT_STEP_NAME = "report"
_VARIABLE_PATTERN = re.compile(r"(\$)?\$\{([\w-]+)\}")
"""${NAME}, or the escape $${NAME} for a literal. Spark's own ${env:NAME} does not match."""


class _PipelineFile(Settings):
    out: str | None = None
    master: str | None = None
    conf: dict[str, str | int | float | bool] = {}  # noqa: RUF012
    steps: dict[str, dict[str, Any]]


class PipelineStep(NamedTuple):
    """One command of a pipeline, with its settings and output path."""

    name: str
    command: Command
    settings: Settings
    out: str


class Pipeline(NamedTuple):
    """A pipeline file in which every key and reference has been checked."""

    out: str
    master: str | None
    conf: dict[str, str]
    steps: list[PipelineStep]


class _PipelineVariables:
    """The values of --set. They are substituted after parsing, so they cannot inject TOML."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values
        self.unused = set(values)

    def substitute(self, template: Any) -> Any:
        """Return the string, list or dict `template` with each ${NAME} replaced."""
        if isinstance(template, dict):
            return {key: self.substitute(value) for key, value in template.items()}
        if isinstance(template, list):
            return [self.substitute(value) for value in template]
        return (
            _VARIABLE_PATTERN.sub(self._expand_match, template)
            if isinstance(template, str)
            else template
        )

    def _expand_match(self, match: re.Match[str]) -> str:
        """Return the replacement for one ${NAME}, URL-quoted inside a catalog table's filter."""
        if match[1]:
            return match[0][1:]
        if not self._values.get(name := match[2]):  # An empty value would name a parent directory.
            raise UserError(f"{match[0]} has no value. Give one with --set {name}=VALUE.")
        self.unused.discard(name)
        is_filter = match.string.startswith(CATALOG_PREFIX) and re.search(
            r"/\w+[<>=]", match.string[: match.start()]
        )
        return quote(self._values[name], safe="") if is_filter else self._values[name]


def read_pipeline(
    path: str, out: str | None, partition: Mapping[str, str], variable_values: Mapping[str, str]
) -> Pipeline:
    """Parse and validate the pipeline file `path`. `out`, if set, overrides the file's."""
    variables = _PipelineVariables(variable_values)
    try:
        file = _PipelineFile.from_options(tomli.loads(Path(path).read_text(encoding="utf-8-sig")))
        out = with_partition((out or variables.substitute(file.out) or "").rstrip("/"), partition)
        if not out or not file.steps:
            raise UserError("It needs `out` (or --out), and at least one [steps.NAME] table.")
        steps: dict[str, PipelineStep] = {}
        for name, step_table in file.steps.items():
            steps[name] = _parse_step(name, step_table, out, steps, variables)
        conf = {
            key: str(v).lower() if isinstance(v, bool) else str(v) for key, v in file.conf.items()
        }
        pipeline = Pipeline(
            out, variables.substitute(file.master), variables.substitute(conf), [*steps.values()]
        )
    except (UserError, OSError, UnicodeError, tomli.TOMLDecodeError) as error:
        raise UserError(f"{path}: {getattr(error, 'strerror', error)}") from None
    for name in sorted(variables.unused):
        log.warning("--set %s has no effect: nothing in %s needs ${%s}", name, path, name)
    return pipeline


def run_pipeline(pipeline: Pipeline, overwrite: bool) -> None:
    """Run the steps that are not up to date, write the report, and print sample rows."""
    for step in pipeline.steps:
        step.command.request_jars()
        for source in (step.out, *step.settings.get_inputs().values()):
            request_metastore(source)
    outputs: dict[str, Stored] = {}
    with compile_in_background([step.command.name for step in pipeline.steps]):
        for name, command, settings, out in pipeline.steps:
            log.info("Step %s", name)
            output = command.publish(
                settings, out, overwrite or _has_same_settings(out, command, settings)
            )
            if isinstance(output, Result):
                click.echo(output.facts["summary"])
                log.info("Step %s is an estimate, so the pipeline stops there", name)
                return
            outputs[name] = output
    report = publish_report(outputs, _join_output_path(pipeline.out, _REPORT_STEP_NAME))
    for stored in outputs.values():
        click.echo(format_summary(stored))
    for preview in (
        preview for stored in outputs.values() for preview in build_sample_tables(stored)
    ):
        click.echo(f"\n{preview.caption}\n{format_text_table(preview.header, preview.rows)}")
    click.echo()
    if not CatalogTable.from_source(pipeline.out):
        click.echo(f"Parquet: {report.path.removesuffix(_REPORT_STEP_NAME)}")
    click.echo(f"Report:  {report.uri('report.html')}")


def _parse_step(
    name: str,
    step_table: dict[str, Any],
    out: str,
    earlier_steps: Mapping[str, PipelineStep],
    variables: _PipelineVariables,
) -> PipelineStep:
    """Validate the TOML `step_table` of the step `name`, resolving variables and references."""
    templates = {key.replace("-", "_"): value for key, value in step_table.items()}
    try:
        options = variables.substitute(templates)
        command_name = str(options.pop("command", name))
        if name == _REPORT_STEP_NAME or not name.replace("-", "_").isidentifier():
            raise UserError(
                f"Name it with letters, digits, - and _, and not {_REPORT_STEP_NAME!r}."
            )
        if command_name not in COMMANDS:
            raise UserError(format_unknown_name("command", command_name, list(COMMANDS)))
        command = COMMANDS[command_name]
        out = with_partition(
            str(options.pop("out", _join_output_path(out, name))), options.pop("partition", {})
        )
        for key in options.keys() & command.settings_class.get_input_names():
            if key in command.settings_class.repeatable_inputs and isinstance(options[key], list):
                pairs = zip(templates[key], options[key], strict=True)
                options[key] = SourceList(_resolve_input(*pair, earlier_steps) for pair in pairs)
            else:
                options[key] = _resolve_input(templates[key], options[key], earlier_steps)
        return PipelineStep(name, command, command.settings_class.from_options(options), out)
    except UserError as error:
        raise UserError(f"step {name!r}: {error}") from None


def _resolve_input(template: Any, value: Any, earlier_steps: Mapping[str, PipelineStep]) -> str:
    """Return the path `value`, or the output's path if its `template` is "@step[/table]"."""
    if not str(template).startswith("@"):
        return str(value)
    step, _, table = value[1:].partition("/")
    if step not in earlier_steps:
        raise UserError(format_unknown_name("earlier step", step, list(earlier_steps)))
    return _join_output_path(earlier_steps[step].out, table) if table else earlier_steps[step].out


def _join_output_path(out: str, name: str) -> str:
    """Return the subdirectory `name` of `out`, or for a catalog table, the table OUT_`name`."""
    table = CatalogTable.from_source(out)
    return str(table.with_suffix(name.replace("-", "_"))) if table else f"{out}/{name}"


def _has_same_settings(out: str, command: Command, settings: Settings) -> bool:
    """Return whether `out` was written by `command` with `settings`, or is damaged.

    Such an output is recomputed without --overwrite when its inputs change.
    """
    try:
        previous = find_output(out)
    except DamagedOutputError:
        return True
    return previous is not None and not previous.manifest.describe_settings_difference(
        command.name, settings.get_parameters()
    )
