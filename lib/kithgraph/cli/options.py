"""Build click options from a command's settings class."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from kithgraph.settings import Settings, SourceList, format_flag
from kithgraph.tables.settings import PER_INPUT_OPTIONS, ReadOptions

READ_OPTION_NAMES = {"columns", *PER_INPUT_OPTIONS}


def build_settings_options(settings_class: type[Settings]) -> list[click.Parameter]:
    """Return click options for the fields of `settings_class`, which validates the values."""
    return [
        option
        for name in settings_class.list_option_names()
        for option in _build_field_options(settings_class, name)
    ]


def build_spark_options() -> list[click.Parameter]:
    """Return the options --master and --conf."""
    return [
        click.Option(["--master"], metavar="URL", help="Spark's master.  [default: this machine]"),
        click.Option(
            ["--conf"],
            metavar="K=V",
            multiple=True,
            callback=_parse_spark_conf,
            help="A Spark setting; may be repeated.",
        ),
    ]


def build_output_options() -> list[click.Parameter]:
    """Return the options --out and --overwrite."""
    return [
        click.Option(["--out"], metavar="PATH", help="The output directory, or table:NAME."),
        click.Option(["--overwrite"], is_flag=True, help="Replace another job's result in --out."),
    ]


def format_help_text(docstring: str | None) -> str:
    """Return `docstring` dedented, with its example marked so that click does not wrap it."""
    return inspect.cleandoc(docstring or "").replace("Example:", "\b\nExample:")


def _build_field_options(settings_class: type[Settings], name: str) -> list[click.Option]:
    """Return the click options for the field `name`. A read option is repeatable, per input."""
    field, text = settings_class.model_fields[name], settings_class.describe_option(name)
    flag, types = format_flag(name), list(_iter_annotation_types(field.annotation))
    is_source = name in settings_class.get_input_names()
    is_read_option = issubclass(settings_class, ReadOptions) and name in READ_OPTION_NAMES
    has_negation = field.default is not False
    if bool in types and is_read_option:
        on = _build_per_input_flag(flag, name, True, text)
        off = _build_per_input_flag(f"--no-{flag[2:]}", name, False, f"The opposite of {flag}.")
        return [on, off] if has_negation else [on]
    if bool in types:
        flags = f"{flag}/--no-{flag[2:]}" if has_negation else flag
        return [click.Option([flags, name], is_flag=True, default=None, help=text)]
    notes = [*_describe_default(field), *settings_class.list_bounds(name)]
    is_repeatable = name in settings_class.repeatable_inputs
    option = click.Option(
        [flag, name],
        metavar="PATH" if is_source else _choose_metavar(types),
        multiple=is_read_option or is_repeatable or list in types or tuple in types,
        callback=(lambda _context, _option, paths: SourceList(paths)) if is_repeatable else None,
        required=field.is_required(),
        help=f"{text}  [{'; '.join(notes)}]" if notes else text,
    )
    return [option]


def _build_per_input_flag(flag: str, name: str, value: bool, text: str) -> click.Option:
    """Return a flag that sets `name` to `value` for all inputs, or for the input it names."""

    def append_values(context: click.Context, _option: object, inputs: tuple[str, ...]) -> None:
        """Append one entry per use of the flag to the click parameter `name`."""
        values = (
            name_or_pair
            if "=" in name_or_pair
            else {name_or_pair: value}
            if name_or_pair
            else value
            for name_or_pair in inputs
        )
        context.params[name] = (*context.params.get(name, ()), *values)

    return click.Option(
        [flag],
        is_flag=False,
        flag_value="",
        multiple=True,
        metavar="[INPUT]",
        expose_value=False,
        callback=append_values,
        help=text,
    )


def _iter_annotation_types(annotation: Any) -> Iterator[Any]:
    """Yield `annotation` and its nested type arguments, with generics as their origins."""
    origin = get_origin(annotation)
    yield annotation if origin in (None, Literal) else origin
    if origin is not Literal:
        for argument in get_args(annotation):
            yield from _iter_annotation_types(argument)


def _choose_metavar(types: list[Any]) -> str:
    """Return the `--help` placeholder for an option that accepts `types`."""
    if choices := [str(c) for t in types if get_origin(t) is Literal for c in get_args(t)]:
        return "|".join(choices)
    return "N" if int in types else "X" if float in types else "TEXT"


def _describe_default(field: FieldInfo) -> Iterator[str]:
    """Yield the `--help` note for the default of `field`, if it has one."""
    if not field.is_required() and field.default not in (None, ()):
        values = field.default if isinstance(field.default, tuple | list) else [field.default]
        yield f"default: {', '.join(map(str, values))}"


def _parse_spark_conf(_context: object, _option: object, pairs: tuple[str, ...]) -> dict[str, str]:
    """Parse the KEY=VALUE `pairs` of --conf into a dict."""
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("write each setting as KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)
