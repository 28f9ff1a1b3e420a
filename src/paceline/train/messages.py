"""Writes the library's messages to standard error."""

from __future__ import annotations

import sys

_logged: set[str] = set()


class DirectoryError(RuntimeError):
    """The directory belongs to another run. Paceline knows this name, and does not retry."""


def log(text: str) -> None:
    """Writes a line in one call, so that the lines of several ranks do not mix."""
    sys.stderr.write(f"paceline.train: {text}\n")
    sys.stderr.flush()


def log_once(text: str) -> None:
    if text not in _logged:
        _logged.add(text)
        log(text)
