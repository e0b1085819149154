"""The `kithgraph` command."""

import atexit
import gc
import sys
from collections.abc import Sequence
from typing import Any

import click

from kithgraph.cli.options import (
    build_output_options,
    build_settings_options,
    build_spark_options,
    format_help_text,
)
from kithgraph.cli.terminal import manage_cli_run
from kithgraph.commands import COMMANDS, Command
from kithgraph.result import Result
from kithgraph.settings import format_unknown_name

_GROUP_HELP = {
    "": """Compute user similarity, recommend experts, and rank nodes by graph proximity.

    Example:
        kithgraph similarity --graph follows.csv --top-k 20 --out out/similarity
    """,
    "evaluate": """Compare a method with its baselines on your own data, in a table and a report.

    Example:
        kithgraph evaluate quint --graph follows.csv --out out/evaluation
    """,
    "generate": """Write seeded synthetic data of any size.

    Example:
        kithgraph generate graph --scale 20 --out out/edges
    """,
}


def _make_key_value_option(names: list[str], metavar: str, description: str) -> click.Option:
    """Return a repeatable click option whose KEY=VALUE arguments are parsed into a dict."""

    def parse_pairs(_context: object, _option: object, pairs: tuple[str, ...]) -> dict[str, str]:
        values = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
        if len(values) < len(pairs):
            raise click.BadParameter(f"write each as {metavar}, and give a name only once.")
        return values

    text = f"{description}; may be repeated."
    return click.Option(names, metavar=metavar, multiple=True, callback=parse_pairs, help=text)


_PARTITION_OPTION = _make_key_value_option(
    ["--partition"], "K=V", "With --out table:NAME, the partition to replace"
)
_SET_OPTION = _make_key_value_option(
    ["--set", "variables"], "NAME=VALUE", "The value to substitute for ${NAME} in the file"
)


class _LazyCommandGroup(click.Group):
    """A click group of the commands whose names start with its name, built on demand."""

    def __init__(self, name: str = "", commands: Sequence[click.Command] = ()) -> None:
        super().__init__(name or "kithgraph", commands, help=format_help_text(_GROUP_HELP[name]))
        self._prefix = f"{name} ".lstrip()

    def list_commands(self, ctx: click.Context) -> list[str]:
        names = [n.removeprefix(self._prefix) for n in COMMANDS if n.startswith(self._prefix)]
        return [*dict.fromkeys(name.split()[0] for name in names), *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            ctx.fail(format_unknown_name("command", cmd_name, self.list_commands(ctx)))
        if command := COMMANDS.get(self._prefix + cmd_name):
            return _build_click_command(command)
        return self.commands.get(cmd_name) or _LazyCommandGroup(cmd_name)


def _build_click_command(command: Command) -> click.Command:
    """Return the click command that parses the options of `command` and runs it."""

    def run_job(
        out: str | None,
        partition: dict[str, str],
        overwrite: bool,
        master: str | None,
        conf: dict[str, str],
        **options: Any,
    ) -> None:
        """Publish the command's result to `out`, or compute its estimate, and print a summary."""
        set_options = {name: value for name, value in options.items() if value not in (None, ())}
        if out is None and not set_options.get("estimate"):
            raise click.UsageError("Missing option '--out'.")
        with manage_cli_run(master, conf):
            if out is None:
                click.echo(command.compute(set_options).facts["summary"])
                return
            settings = command.settings_class.from_options(set_options)
            from kithgraph.cli.show import format_summary
            from kithgraph.storage.catalog import with_partition

            output = command.publish(settings, with_partition(out, partition), overwrite)
            click.echo(
                output.facts["summary"] if isinstance(output, Result) else format_summary(output)
            )

    return click.Command(
        command.name.split()[-1],
        callback=run_job,
        params=[
            *build_settings_options(command.settings_class),
            *build_output_options(),
            _PARTITION_OPTION,
            *build_spark_options(),
        ],
        help=format_help_text(command.settings_class.__doc__),
    )


def _run_pipeline_command(
    pipeline: str,
    variables: dict[str, str],
    out: str | None,
    partition: dict[str, str],
    overwrite: bool,
    master: str | None,
    conf: dict[str, str],
) -> None:
    """Run a pipeline file's steps in one Spark application, skipping those that are up to date.

    Example:
        kithgraph run conf/demo.toml
    """
    from kithgraph.cli.pipeline import read_pipeline, run_pipeline

    with manage_cli_run(None, {}):
        plan = read_pipeline(pipeline, out, partition, variables)
    with manage_cli_run(master or plan.master, plan.conf | conf):
        run_pipeline(plan, overwrite)


def _run_show_command(directory: str, rows: int, master: str | None, conf: dict[str, str]) -> None:
    """Print an output's summary and first rows.

    Example:
        kithgraph show out/similarity
    """
    from kithgraph.cli.show import print_output

    with manage_cli_run(master, conf):
        print_output(directory, rows)


cli = _LazyCommandGroup(
    commands=[
        click.Command(
            "run",
            callback=_run_pipeline_command,
            params=[
                click.Argument(["pipeline"]),
                _SET_OPTION,
                *build_output_options(),
                _PARTITION_OPTION,
                *build_spark_options(),
            ],
            help=format_help_text(_run_pipeline_command.__doc__),
        ),
        click.Command(
            "show",
            callback=_run_show_command,
            params=[
                click.Argument(["directory"]),
                click.Option(
                    ["--rows"],
                    type=click.IntRange(1),
                    default=5,
                    help="Number of rows to print per table.",
                ),
                *build_spark_options(),
            ],
            help=format_help_text(_run_show_command.__doc__),
        ),
    ]
)
click.version_option(package_name="kithgraph")(cli)


def main(*command: str) -> None:
    """Run the command line on `sys.argv`, with the words of `command` prepended."""
    # Imports create a million long-lived objects, which the collector would scan many times.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    cli.main(
        [*command, *sys.argv[1:]],
        "kithgraph",
        help_option_names=["-h", "--help"],
        max_content_width=100,
    )
