"""Keeps the end of each rank's output in each round, while a page shows it."""

import heapq
import itertools
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from paceline.client.base import ReadLog
from paceline.client.logs import LineJoiner, Record
from paceline.json_types import Json

SHOWN_LINES = 1000
LINE_BYTES = 4000
# Lines are kept by rank and round, so that one rank's output cannot displace another rank's lines.
_ALL_LINES, _MOST_LINES, _LEAST_LINES = 100_000, 5000, 20
_READING_SECONDS = 0.5  # a long log is read over several requests
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class _Stream(NamedTuple):
    round: int
    replica: str
    source: str


@dataclass(frozen=True)
class Choice:
    source: str = ""
    round: int | None = None
    text: str = ""

    def selects(self, stream: _Stream) -> bool:
        return self.source in ("", stream.source) and self.round in (None, stream.round)

    def finds(self, record: Record) -> bool:
        return not self.text or self.text.casefold() in _text(record).casefold()


class Tail:
    def __init__(self, read: ReadLog) -> None:
        self.used = time.monotonic()
        self._read = read
        self._lock = threading.Lock()
        self._epoch = os.urandom(4).hex()
        self._count = 0
        self._unread: Iterator[Record] | None = None
        self._has_ended = False
        self._limit = _MOST_LINES
        self._lines: dict[_Stream, deque[tuple[int, Record]]] = {}
        self._joiner = LineJoiner(cut=LINE_BYTES + 1)

    def since(self, cursor: str, choice: Choice, *, is_over: bool) -> Json:
        """Returns the lines after the answer with this cursor, or else a `whole` screen."""
        with self._lock:
            self._catch_up(is_over)
            epoch, _, number = cursor.partition(".")
            known = epoch == self._epoch and number.isdecimal() and len(number) < 20
            seen = int(number) if known else 0
            tails = (reversed(own) for stream, own in self._lines.items() if choice.selects(stream))
            fresh = itertools.takewhile(lambda e: e[0] > seen, heapq.merge(*tails, reverse=True))
            found = filter(choice.finds, (record for _, record in fresh))
            lines = [_shown(record) for record in itertools.islice(found, SHOWN_LINES)]
            unended = (e for e in self._joiner.unended.values() if choice.selects(_stream(e)))
            return {
                "cursor": f"{self._epoch}.{self._count}",
                "whole": not known,
                "lines": lines[::-1],
                "unended": [_shown(each) for each in unended if choice.finds(each)][:SHOWN_LINES],
                "behind": self._unread is not None,
                "sources": sorted({stream.source for stream in self._lines}, key=_ranks_first),
                "rounds": sorted({stream.round for stream in self._lines} - {0}),
            }

    def close(self) -> None:
        """Closes the reader, which on a cluster would otherwise keep following the pods."""
        with self._lock:
            if not self._has_ended:
                self._has_ended = True
                self._read(True)

    def _catch_up(self, is_over: bool) -> None:
        if self._unread is None:
            if self._has_ended:
                return
            self._unread = self._read(is_over)
            self._has_ended = is_over
        deadline = time.monotonic() + _READING_SECONDS
        for record in self._unread:
            self._add(record)
            if time.monotonic() > deadline:
                return
        self._unread = None
        if self._has_ended:
            self._keep(self._joiner.end_all())

    def _add(self, record: Record) -> None:
        self._keep(self._joiner.add(record))
        if not record.complete:
            self._of(_stream(record))  # so that its rank and round can be chosen

    def _keep(self, lines: list[Record]) -> None:
        for record in lines:
            self._count += 1
            self._of(_stream(record)).append((self._count, record))

    def _of(self, stream: _Stream) -> deque[tuple[int, Record]]:
        if stream not in self._lines:
            if len(self._lines) * self._limit >= _ALL_LINES:
                self._make_room()
            self._lines[stream] = deque(maxlen=self._limit)
        return self._lines[stream]

    def _make_room(self) -> None:
        if self._limit == _LEAST_LINES:
            del self._lines[next(iter(self._lines))]
            return
        self._limit = max(self._limit // 2, _LEAST_LINES)
        self._lines = {stream: deque(own, self._limit) for stream, own in self._lines.items()}


def _stream(record: Record) -> _Stream:
    return _Stream(record.round, record.replica, record.source)


def _ranks_first(source: str) -> tuple[bool, int, str]:
    return source.startswith("@"), len(source) * source.isdecimal(), source


def _text(record: Record) -> str:
    text = _ESCAPES.sub("", record.text[:LINE_BYTES].decode(errors="replace").strip("\r"))
    return _CONTROLS.sub("\ufffd", text) + "…" * (len(record.text) > LINE_BYTES)


def _shown(record: Record) -> Json:
    return _stream(record)._asdict() | {"time": record.time, "text": _text(record)}
