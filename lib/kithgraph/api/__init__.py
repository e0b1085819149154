"""The Python API: the public names of `kithgraph`, each loaded on first use.

- `signatures`: a settings class as Python parameters and their documentation.
- `functions`: one function per command, and `publish`.

Editors and type checkers read `kithgraph/__init__.pyi`, which `make docs` generates from these.
"""

import pkgutil
from typing import Any

from kithgraph.commands import COMMANDS

OBJECT_PATHS = {
    "Input": "api.signatures:Input",
    "OutputType": "result:OutputType",
    "Proximity": "proximity.online:Proximity",
    "Result": "result:Result",
    "Router": "experts.routing.online:Router",
    "UserError": "errors:UserError",
    "configure": "runtime.launch_settings:configure",
    "publish": "api.functions:publish",
}
"""The public names that are defined in the source, with their import paths below `kithgraph`."""

CONSTRUCTOR_SETTINGS_PATHS = {
    "Proximity": "proximity.settings:QuerySettings",
    "Router": "experts.settings:RouterSettings",
}
"""The settings class of each public class whose constructor takes `**settings`."""

FUNCTION_NAMES = [*(c.function_name for c in COMMANDS.values()), "rwr", "similarity_graph"]
"""The public functions that are built from a command's settings class."""

__all__ = sorted([*OBJECT_PATHS, *FUNCTION_NAMES])


def __getattr__(name: str) -> Any:
    if name in FUNCTION_NAMES:
        value = pkgutil.resolve_name("kithgraph.api.functions:build_function")(name)
    elif name in OBJECT_PATHS:
        value = pkgutil.resolve_name(f"kithgraph.{OBJECT_PATHS[name]}")
    else:
        raise AttributeError(f"module 'kithgraph' has no attribute {name!r}")
    if name in CONSTRUCTOR_SETTINGS_PATHS:
        from kithgraph.api.signatures import declare_constructor

        settings_class = pkgutil.resolve_name(f"kithgraph.{CONSTRUCTOR_SETTINGS_PATHS[name]}")
        declare_constructor(value, settings_class)
    return globals().setdefault(name, value)
