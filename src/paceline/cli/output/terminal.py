"""Prints tables, objects and warnings, and removes control codes from a job's text."""

import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import click

Row = dict[str, str]
_SEQUENCES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")
# It includes line separators, bidirectional controls, and surrogates, which cannot be encoded.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]+")
_COLOURS = {
    "Running": "green",
    "Succeeded": "blue",
    "Failed": "red",
    **dict.fromkeys(["Queued", "Pending", "Starting", "Restarting", "Scaling"], "yellow"),
}


def plain(text: str) -> str:
    """Returns a job's text without anything that could control the terminal or end the line."""
    return _CONTROLS.sub(" ", _SEQUENCES.sub("", text))


def is_screen(*, err: bool = False) -> bool:
    return (sys.stderr if err else sys.stdout).isatty() and os.environ.get("TERM") != "dumb"


def paint(text: str, colour: str | None = None, *, err: bool = False) -> str:
    """Colours the text on a terminal. Without a colour, it makes the text bold."""
    if os.environ.get("NO_COLOR") or not is_screen(err=err):
        return text
    return click.style(text, fg=colour) if colour else click.style(text, bold=True)


def paint_phase(phase: str, text: str) -> str:
    return paint(text, _COLOURS[phase]) if phase in _COLOURS else text


def warn(text: str) -> None:
    click.echo(f"{paint('warning:', 'yellow', err=True)} {plain(text)}", err=True)


def print_error(error: Exception) -> None:
    for line in str(error).split("\n"):
        click.echo(f"{paint('error:', 'red', err=True)} {plain(line)}", err=True)


def print_object(value: Any, output: str) -> None:
    if output == "json":
        click.echo(json.dumps(value, indent=2))
    else:
        from paceline.api.documents import to_yaml

        click.echo(to_yaml(value), nl=False)


def silence(*descriptors: int) -> None:
    """Drops all further output, also what Python would try again to write at exit."""
    for descriptor in descriptors:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def duration(seconds: float) -> str:
    for unit, size, smaller in [("d", 86400, "h"), ("h", 3600, "m"), ("m", 60, "s")]:
        if seconds >= size:
            rest = seconds % size // {"h": 3600, "m": 60, "s": 1}[smaller]
            return f"{seconds // size:.0f}{unit}{rest:.0f}{smaller}"
    return f"{max(seconds, 0):.0f}s"


class Table:
    """Formats rows in columns that never shrink, so that the rows of a watch stay aligned."""

    def __init__(self, **least_widths: int) -> None:
        self._widths = least_widths
        self._has_header = False

    def lines(self, rows: Sequence[Row]) -> list[str]:
        """Returns the formatted rows, after the header on the first call."""
        rows = [{title: plain(text) for title, text in row.items()} for row in rows]
        for title in rows[0]:
            widest = max(len(row[title]) for row in rows)
            self._widths[title] = max(self._widths.get(title, 0), len(title), widest)
        header = [] if self._has_header else [paint(self._line({each: each for each in rows[0]}))]
        self._has_header = True
        return header + [self._line(row) for row in rows]

    def print(self, rows: Sequence[Row]) -> None:
        click.echo("\n".join(self.lines(rows)))

    def _line(self, row: Row) -> str:
        cells = (
            (paint_phase(text, text) if title == "PHASE" else text)
            + " " * (self._widths[title] - len(text))
            for title, text in row.items()
        )
        return "   ".join(cells).rstrip()
