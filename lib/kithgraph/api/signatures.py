"""Present a settings class as the parameters and the docstring of a Python callable."""

import inspect
import os
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, get_args, get_origin

from typing_extensions import TypeAliasType

from kithgraph.settings import Accepts, Settings
from kithgraph.tables.settings import PER_INPUT_OPTIONS, ReadOptions

_DOCSTRING_WIDTH = 92


class _Subscriptable(Protocol):
    """A DataFrame of any library, a sparse matrix, a NetworkX graph or a `Result`."""

    def __getitem__(self, key: Any, /) -> Any: ...


class _GraphFrame(Protocol):
    @property
    def triplets(self) -> Any: ...


Input = TypeAliasType(
    "Input", "os.PathLike[str] | str | Collection[Any] | _Subscriptable | _GraphFrame"
)
"""What an input may be. It is structural, since none of those libraries has to be installed."""

T = TypeVar("T")
PerInput = TypeAliasType("PerInput", T | Mapping[str, T] | list[Any], type_params=(T,))
"""A read option's value for every input, its values by input name, or a list of those."""


class DocumentedParameter(NamedTuple):
    """A parameter of a public callable, with its text for the docstring."""

    parameter: inspect.Parameter
    description: str


def build_parameters(
    settings_class: type[Settings], positional_names: Sequence[str]
) -> list[DocumentedParameter]:
    """Return a parameter for each option of `settings_class`, with `positional_names` first."""
    parameters = []
    for name in dict.fromkeys([*positional_names, *settings_class.list_option_names()]):
        field = settings_class.model_fields[name]
        parameter = inspect.Parameter(
            name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD
            if name in positional_names
            else inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if field.is_required() else field.default,
            annotation=_build_annotation(settings_class, name),
        )
        description = replace_flags_with_keywords(settings_class.describe_option(name))
        if bounds := settings_class.list_bounds(name):
            description += f" Must be {' and '.join(bounds)}."
        parameters.append(DocumentedParameter(parameter, description))
    return parameters


def declare_signature(
    function: Any,
    parameters: Sequence[DocumentedParameter],
    summary: str,
    return_annotation: Any = None,
) -> None:
    """Set the signature, annotations and docstring of `function` from `parameters`."""
    signature = inspect.Signature(
        [parameter for parameter, _ in parameters], return_annotation=return_annotation
    )
    function.__signature__ = signature
    function.__annotations__ = {
        name: parameter.annotation
        for name, parameter in signature.parameters.items()
        if parameter.annotation is not parameter.empty
    } | {"return": return_annotation}
    entries = [
        textwrap.fill(
            f"{parameter.name}: {description}",
            _DOCSTRING_WIDTH,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
            break_on_hyphens=False,
        )
        for parameter, description in parameters
        if description
    ]
    function.__doc__ = "\n".join([summary, "", "Args:", *entries])


def declare_constructor(public_class: Any, settings_class: type[Settings]) -> None:
    """Replace `**settings` in the signature of `public_class` with those of `settings_class`."""
    instance, *own_parameters = inspect.signature(public_class.__init__).parameters.values()
    positional_names = [p.name for p in own_parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    declare_signature(
        public_class.__init__,
        [DocumentedParameter(instance, ""), *build_parameters(settings_class, positional_names)],
        "Validate the settings, and load the inputs. Raise `UserError` if any is invalid.",
    )


def replace_flags_with_keywords(text: str) -> str:
    """Return the help `text` with `top_k` for --top-k, and `rerank=False` for --no-rerank."""

    def format_keyword(flag: re.Match[str]) -> str:
        keyword = flag["name"].replace("-", "_") + ("=False" if flag["negation"] else "")
        is_in_code_span = text.count("`", 0, flag.start()) % 2
        return keyword if is_in_code_span else f"`{keyword}`"

    return re.sub(r"--(?P<negation>no-)?(?P<name>[a-z][a-z0-9-]*)", format_keyword, text)


def _build_annotation(settings_class: type[Settings], name: str) -> Any:
    """Return the type of the Python values that the setting `name` accepts."""
    field = settings_class.model_fields[name]
    if name in settings_class.get_input_names():
        return Input if field.is_required() else Input | None
    annotation: Any = field.annotation
    if get_origin(annotation) in (tuple, list):
        annotation = Sequence[get_args(annotation)[0]]  # type: ignore[misc]
    for marker in field.metadata:
        if isinstance(marker, Accepts):
            annotation |= marker.annotation
    if issubclass(settings_class, ReadOptions) and name in PER_INPUT_OPTIONS:
        annotation = PerInput[annotation]
    return annotation
