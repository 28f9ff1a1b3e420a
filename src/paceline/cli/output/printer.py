"""Prints the output of many ranks as prefixed lines, and keeps progress bars and prompts usable."""

import os
import time
from dataclasses import dataclass
from typing import BinaryIO

from paceline.client.logs import Record

# Python writes a line's text and its end separately. Only what stays unended is a bar or a prompt.
_SETTLE_SECONDS = 0.1
_MAX_LINE_BYTES = 1 << 20
_ERASE = b"\r\x1b[K"
PREFIX_WIDTH = len("[rank 10] ")


@dataclass(eq=False)
class _Line:
    prefix: bytes
    file: BinaryIO
    since: float
    text: bytes = b""
    shown: bytes = b""  # what is on the screen, if this line has the cursor
    is_bar: bool = False

    def add(self, text: bytes) -> None:
        """Appends the text. If the line is redrawn, only its latest state is kept."""
        self.text += text
        if (at := self.text.rstrip(b"\r").rfind(b"\r")) >= 0:
            self.text, self.is_bar = self.text[at + 1 :], True


class Printer:
    def __init__(
        self, out: BinaryIO, err: BinaryIO, *, prefixes: bool = True, job: str = ""
    ) -> None:
        # Two streams that go to the same place share one cursor.
        shared = os.path.sameopenfile(out.fileno(), err.fileno())
        self._files = {"out": out, "err": out if shared else err}
        self._prefixes = prefixes
        self._job = f"[{job}] ".encode() if job else b""
        self._round = 0
        self._lines: dict[tuple[str, str, str], _Line] = {}
        self._cursor: dict[BinaryIO, _Line] = {}
        self._terminals = {file for file in self._files.values() if file.isatty()}

    def add(self, record: Record) -> None:
        if record.round > self._round and not record.source.startswith("@"):
            self._round = record.round
            self.end_all()  # the ranks of the earlier round cannot finish their lines
        key = record.replica, record.source, record.stream
        if (line := self._lines.get(key)) is None:
            prefix = self._job + self._prefix(record)
            line = _Line(prefix, self._files[record.stream], time.monotonic())
            self._lines[key] = line
        line.add(record.text)
        if record.complete or len(line.text) > _MAX_LINE_BYTES:
            self._end(self._lines.pop(key))

    def say(self, text: str) -> None:
        line = _Line(b"paceline: ", self._files["err"], 0, text.encode(errors="replace"))
        self._end(line)

    def show_unended(self) -> None:
        """Draws unfinished lines. Only one line has the cursor, and a prompt comes before a bar."""
        settled = time.monotonic() - _SETTLE_SECONDS
        for line in sorted(self._lines.values(), key=lambda line: line.is_bar):
            holder = self._cursor.get(line.file, line)
            may_draw = holder is line or not line.is_bar or not holder.is_bar
            if line.since <= settled and line.text.strip(b"\r") != line.shown and may_draw:
                self._draw(line)
        self.flush()

    def typed_line(self) -> None:
        """Ends the prompt's line, because the terminal has echoed the user's Enter."""
        for file in self._terminals:
            if (holder := self._cursor.pop(file, None)) and not holder.is_bar:
                self._lines = {key: line for key, line in self._lines.items() if line is not holder}

    def end_all(self) -> None:
        for key in list(self._lines):
            if (line := self._lines.pop(key)).text.strip() or self._cursor.get(line.file) is line:
                self._end(line)
        self.flush()

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def _prefix(self, record: Record) -> bytes:
        if not record.source.startswith("@"):
            return f"[rank {record.source}] ".encode() if self._prefixes else b""
        if record.source == "@paceline":
            return f"paceline: {record.replica}: ".encode()
        return f"[{record.replica} {record.source[1:]}] ".encode()

    def _draw(self, line: _Line) -> None:
        file, text = line.file, line.text.strip(b"\r")
        holder = self._cursor.get(file)
        if holder is line and text.startswith(line.shown) and not line.is_bar:
            file.write(text[len(line.shown) :])
        else:
            if holder is line or (holder and holder.is_bar and file in self._terminals):
                file.write(_ERASE if file in self._terminals else b"\r")
                holder.shown = b""
            elif holder:
                file.write(b"\n")
                if not holder.is_bar:
                    holder.text, holder.shown = holder.text[len(holder.shown) :], b""
            file.write(line.prefix + text)
        line.shown, self._cursor[file] = text, line

    def _end(self, line: _Line) -> None:
        self._draw(line)
        line.file.write(b"\n")
        del self._cursor[line.file]
