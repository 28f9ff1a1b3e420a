"""Reads a job's log files in time order while they grow and rotate, and joins their lines."""

import contextlib
import heapq
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from paceline.errors import PacelineError
from paceline.supervisor.output.logfile import HEADER, NAME

_LINE = re.compile(rb"(\d+\.\d+) (\d+) (\S+) (out|err) ([FP]) (.*)\n", re.DOTALL)
_LONGEST_BYTES = 1 << 20


class Record(NamedTuple):
    time: float
    round: int
    role: str
    replica: str
    source: str  # a rank, or @ and a name
    stream: str
    complete: bool
    text: bytes


class _IncarnationLog:
    """The files of one incarnation of one replica."""

    def __init__(self, prefix: str, role: str, replica: str) -> None:
        self._prefix, self._role, self._replica = prefix, role, replica
        self._number = 0
        self._offset = 0
        self._last = Record(0, 0, role, replica, "@paceline", "err", True, b"")

    def read(self, sizes: dict[int, int]) -> Iterator[Record]:
        for number in sorted(n for n in sizes if n >= self._number):
            if number > self._number:
                if self._number not in sizes or number > self._number + 1:
                    text = b"earlier output is gone: only the latest part of a log is kept"
                    yield self._last._replace(source="@paceline", complete=True, text=text)
                self._number, self._offset = number, 0
            if sizes[number] > self._offset:
                with contextlib.suppress(FileNotFoundError):
                    yield from self._records(f"{self._prefix}.{number}.log", sizes[number])

    def _records(self, path: str, size: int) -> Iterator[Record]:
        with open(path, "rb") as file:
            file.seek(self._offset)
            while self._offset < size and (line := file.readline()).endswith(b"\n"):
                if not self._offset and line != HEADER:
                    raise PacelineError(f"{path} is in a newer format; upgrade Paceline")
                self._offset += len(line)
                if found := _LINE.fullmatch(line):
                    time, round_, source, stream, end, text = found.groups()
                    self._last = Record(
                        float(time),
                        int(round_),
                        self._role,
                        self._replica,
                        source.decode(errors="replace"),
                        stream.decode(),
                        end == b"F",
                        text,
                    )
                    yield self._last


class LogReader:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._incarnations: dict[str, _IncarnationLog] = {}

    def read(self) -> Iterator[Record]:
        """Returns all that has been written since the previous call."""
        sizes: dict[str, dict[int, int]] = {}
        with contextlib.suppress(FileNotFoundError):
            for name in filter(None, map(NAME.fullmatch, os.listdir(self._directory))):
                life, role, replica = name["life"], name["role"], f"{name['role']}-{name['index']}"
                if life not in self._incarnations:
                    prefix = os.path.join(self._directory, life)
                    self._incarnations[life] = _IncarnationLog(prefix, role, replica)
                with contextlib.suppress(FileNotFoundError):
                    size = os.path.getsize(os.path.join(self._directory, name[0]))
                    sizes.setdefault(life, {})[int(name["number"])] = size
        readers = [self._incarnations[life].read(files) for life, files in sizes.items()]
        return heapq.merge(*readers, key=lambda record: record.time)


class LineJoiner:
    """Joins pieces of output into lines, as a terminal would show them."""

    def __init__(self, *, cut: int | None = None) -> None:
        """Cuts each line at `cut` bytes. Without `cut`, a huge line is split instead."""
        self.unended: dict[tuple[str, str, str], Record] = {}
        self._cut = cut
        self._round = 0

    def add(self, record: Record) -> list[Record]:
        """Adds a piece, and returns the lines that it completes."""
        ended = []
        if record.round > self._round and not record.source.startswith("@"):
            self._round = record.round
            ended = self.end_all()  # their ranks have gone
        key = record.replica, record.source, record.stream
        text = begun.text + record.text if (begun := self.unended.pop(key, None)) else record.text
        # If a progress bar is redrawn, only its latest state is kept.
        text = text[text.rstrip(b"\r").rfind(b"\r") + 1 :][: self._cut]
        if text != record.text:
            record = record._replace(text=text)
        if record.complete or len(text) > _LONGEST_BYTES:
            ended.append(record)
        else:
            self.unended[key] = record
        return ended

    def end_all(self) -> list[Record]:
        unended, self.unended = self.unended, {}
        return [record for record in unended.values() if record.text.strip()]
