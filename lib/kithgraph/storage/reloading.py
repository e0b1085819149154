"""Hold a value that is loaded from inputs, and replace it when their files change."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from kithgraph.errors import UserError
from kithgraph.runtime.result_resources import run_pending_cleanups
from kithgraph.settings import Settings, format_flag
from kithgraph.storage.file_listing import as_path, list_current_files
from kithgraph.storage.file_systems import FileStatus
from kithgraph.storage.resolver import resolve_location

T = TypeVar("T")

_MAX_LOAD_ATTEMPTS = 3

_InputFiles = dict[str, list[FileStatus] | None]
"""The data files of each input, by input name; None for an input that is not a path."""


class Reloader(Generic[T]):
    """The latest result of `load`, which reads the inputs of `settings`. Threads may share it."""

    def __init__(self, settings: Settings, load: Callable[[], T]) -> None:
        self._settings = settings
        self._load = load
        self._lock = threading.Lock()
        self.current, self._input_files = self._load_consistently()
        """`reload` replaces `current`. A caller reads it once, and so sees one version."""

    def reload(self) -> bool:
        """Replace `current`, unless every input is a path with unchanged files; return whether."""
        with self._lock:
            has_only_paths = None not in self._input_files.values()
            if has_only_paths and not self.find_changed_inputs():
                return False
            self.current, self._input_files = self._load_consistently()
            return True

    def find_changed_inputs(self) -> list[str]:
        """Return the names of the inputs whose files have changed since `current` was loaded."""
        return self._compare_files(self._input_files)

    def _load_consistently(self) -> tuple[T, _InputFiles]:
        """Return a new value and its files. Start again if an input is overwritten meanwhile."""
        run_pending_cleanups()
        for _ in range(_MAX_LOAD_ATTEMPTS):
            input_files = self._list_files()
            try:
                value = self._load()
            except Exception:  # An overwritten input can cause any error.
                if not (changed_names := self._compare_files(input_files)):
                    raise
            else:
                if not (changed_names := self._compare_files(input_files)):
                    return value, input_files
        raise UserError(
            f"{format_flag(changed_names[0])} changed during each of {_MAX_LOAD_ATTEMPTS} attempts "
            "to load it. Try again when the job that writes it has finished."
        )

    def _compare_files(self, input_files: _InputFiles) -> list[str]:
        """Return the names of the inputs whose files are no longer `input_files`."""
        return [name for name, files in self._list_files().items() if files != input_files[name]]

    def _list_files(self) -> _InputFiles:
        paths = {name: as_path(source) for name, source in self._settings.get_inputs().items()}
        return {
            name: None if path is None else list_current_files(resolve_location(path)).visible_files
            for name, path in paths.items()
        }
