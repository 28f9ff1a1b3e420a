"""What the library says to the user."""

from __future__ import annotations

import sys

_said: set[str] = set()


class DirectoryError(RuntimeError):
    """The directory is another run's. Paceline knows this name, and does not retry the job."""


def say(text: str) -> None:
    """In one write, so that the lines of several ranks do not mix."""
    sys.stderr.write(f"paceline.train: {text}\n")
    sys.stderr.flush()


def say_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        say(text)
