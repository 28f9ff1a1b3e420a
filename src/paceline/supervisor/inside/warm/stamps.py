"""Tells whether the files that the preloaded imports read are still the same."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from typing import Optional

Stamp = Optional[tuple[int, int, int]]
_SMALL_BYTES = 1 << 16
_UNSETTLED = (0, 0, 0)


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # Not the time of the last change of status, which a new hard link moves.
    return status.st_ino, status.st_size, status.st_mtime_ns


def content(path: str) -> object:
    """Returns a small file's content, as a script may rewrite its settings in every round."""
    found = stamp(path)
    if found is None or found[1] > _SMALL_BYTES or not os.path.isfile(path):
        return found
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return found


def _listing(directory: str) -> set[str]:
    try:
        return set(os.listdir(directory)) - {"__pycache__"}
    except OSError:
        return set()


class Stamps:
    def __init__(self, directories: Iterable[str]) -> None:
        """Lists `directories`, which change when a package is installed, upgraded or removed."""
        self._listings = {directory: _listing(directory) for directory in directories}
        self._files: dict[str, Stamp] = {}
        self.contents: dict[str, object] = {}  # of files that are not code

    def add(self, paths: Iterable[str], read_since_ns: int) -> None:
        for path in paths:
            found = stamp(path)
            # Which of its two versions was read is unknown.
            unsettled = found and read_since_ns <= found[2] <= time.time_ns()
            self._files.setdefault(path, _UNSETTLED if unsettled else found)

    def changed(self) -> str | None:
        for directory, names in self._listings.items():
            if _listing(directory) != names:
                return directory
        for path, known in self.contents.items():
            if content(path) != known:
                return path
        return next((path for path, known in self._files.items() if stamp(path) != known), None)
