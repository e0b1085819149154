"""Follow similarity, expert recommendation (GRMC) and graph proximity (QUINT) on Spark.

Each command is also a function here; see `kithgraph.api`. They are imported lazily, so that the
command line and Spark's workers do not pay their import time.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(f"module 'kithgraph' has no attribute {name!r}")
    return getattr(importlib.import_module("kithgraph.api"), name)


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *(name for name in globals() if name.startswith("__"))]
