"""Writes a pod's log to standard output, as lines of `[SOURCE, round N] TEXT`."""

import asyncio
import contextlib
import os
from datetime import UTC, datetime

from paceline.protocol.messages import TAIL_CHARACTERS, last_lines

from ..masking.redaction import MARGIN_BYTES, masked, masked_data

# A log of lines cannot redraw, so a progress bar or a prompt is shown as it stands this often.
_UNENDED_SECONDS = 5.0
_MAX_LINE_BYTES = 1 << 20
_Key = tuple[int, str, str]


def prefix(round_: int, source: str) -> str:
    """Returns the start of a log line. `source` is a rank, or `@` and a name."""
    return f"[{source[1:] if source.startswith('@') else f'rank {source}'}, round {round_}] "


def _ready_to_cut(line: bytes) -> bytes:
    """Masks a line that may be cut. Shorter lines are masked only when the tail is taken."""
    if len(line) < TAIL_CHARACTERS // 2:
        return line
    return masked_data(line[:-1][: TAIL_CHARACTERS + MARGIN_BYTES]) + b"\n"


class Console:
    def __init__(self) -> None:
        self.round = 0
        self._unended: dict[_Key, bytes] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._tail = ""
        self._untaken = ""

    def write(self, round_: int, source: str, stream: str, data: bytes) -> None:
        if round_ > self.round:
            self.round = round_
            self.end_lines()
        key = round_, source, stream
        *lines, rest = (self._unended.pop(key, b"") + data).split(b"\n")
        if len(rest) > _MAX_LINE_BYTES:
            lines, rest = [*lines, rest], b""
        if rest:
            self._unended[key] = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
            loop = asyncio.get_running_loop()
            self._timer = self._timer or loop.call_later(_UNENDED_SECONDS, self.end_lines)
        elif self._timer and not self._unended:
            self._timer.cancel()
            self._timer = None
        self._print(key, lines)

    def note(self, round_: int, text: str) -> None:
        self.write(round_, "@paceline", "err", text.encode(errors="replace") + b"\n")

    def end_lines(self) -> None:
        if self._timer:
            self._timer.cancel()
        unended, self._unended, self._timer = self._unended, {}, None
        for key, text in unended.items():
            self._print(key, [text] if text.strip() else [])

    def take(self, *, whole: bool) -> str:
        """Returns the whole tail, or what has been added to it since the last call."""
        text, self._untaken = self._tail if whole else self._untaken, ""
        return masked(text) if text else ""

    def _print(self, key: _Key, lines: list[bytes]) -> None:
        if not lines:
            return
        head = prefix(*key[:2]).encode()
        lines = [head + line.rstrip(b"\r").rpartition(b"\r")[2] + b"\n" for line in lines]
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ ").encode()
        stamped = (stamp + stamp.join(map(_ready_to_cut, lines))).decode(errors="replace")
        self._tail = last_lines(self._tail + stamped)
        self._untaken = last_lines(self._untaken + stamped)
        # One descriptor for both streams, because a runtime keeps order only within each.
        data = b"".join(lines)
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(1, data) :]
