"""Writes a local replica's log as numbered files of bounded size, and keeps the latest files.

After the header, each line is `TIME ROUND SOURCE STREAM END TEXT`. SOURCE is a rank, or `@` and a
name; STREAM is `out` or `err`; END is `F` where the text ended a line and `P` where it goes on.
"""

import contextlib
import os
import re
import time

HEADER = b"paceline-log 1\n"
FILE_BYTES = 8 << 20
FILES_KEPT = 8
EARLIER_FILES_KEPT = 256  # of a replica's earlier incarnations, which share one size limit
NAME = re.compile(
    r"(?P<life>(?P<role>.+)-(?P<index>\d+)\.(?P<incarnation>\d+))\.(?P<number>\d+)\.log"
)


class LogFile:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._number = -1
        self._fd = -1
        self._size = FILE_BYTES
        self._torn = False
        self._has_trimmed = _trim_earlier_incarnations(prefix)

    def write(self, round_: int, source: str, stream: str, data: bytes) -> None:
        """Appends output. It never fails: a full disk loses output, and the job continues."""
        if self._has_trimmed:
            self._has_trimmed = False
            self.note(
                round_, "the oldest output of this replica was deleted, to keep its log small"
            )
        head = f"{time.time():.4f} {round_} {source} {stream} ".encode()
        lines, newline, rest = data.rpartition(b"\n")
        record = b"\n" if self._torn else b""
        if newline:
            record += head + b"F " + lines.replace(b"\n", b"\n" + head + b"F ") + b"\n"
        if rest:
            record += head + b"P " + rest + b"\n"
        with contextlib.suppress(OSError):
            if self._size >= FILE_BYTES:
                self._rotate()
            written = os.write(self._fd, record)
            self._size += written
            self._torn = written < len(record)

    def note(self, round_: int, text: str) -> None:
        self.write(round_, "@paceline", "err", text.encode(errors="replace") + b"\n")

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)

    def _rotate(self) -> None:
        number = self._number + 1
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._prefix}.{number - FILES_KEPT}.log")
        fd = os.open(f"{self._prefix}.{number}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            os.write(fd, HEADER)
        except OSError:
            os.close(fd)
            raise
        self.close()
        self._fd, self._number, self._size = fd, number, 0


def _trim_earlier_incarnations(prefix: str) -> bool:
    """Deletes the oldest logs of earlier incarnations. Returns whether it deleted any."""
    directory, life = os.path.split(prefix)
    replica = life.rpartition(".")[0]
    room, trimmed = FILES_KEPT * FILE_BYTES, False
    with contextlib.suppress(OSError):
        names = (NAME.fullmatch(n) for n in os.listdir(directory) if n.startswith(f"{replica}."))
        files = [(int(n["incarnation"]), int(n["number"]), n[0]) for n in names if n]
        for count, (*_, name) in enumerate(sorted(files, reverse=True), 1):
            path = os.path.join(directory, name)
            # A file ends a little beyond its limit, and all files of one incarnation must fit.
            room -= min(os.path.getsize(path), FILE_BYTES)
            if room < 0 or count > EARLIER_FILES_KEPT:
                os.unlink(path)
                trimmed = True
    return trimmed


def _logs_in(directory: str) -> list[str]:
    try:
        return [f"{directory}/{name}" for name in os.listdir(directory) if NAME.fullmatch(name)]
    except OSError:
        return []


def bytes_in(directory: str) -> int:
    total = 0
    for path in _logs_in(directory):
        with contextlib.suppress(OSError):
            total += os.path.getsize(path)
    return total


def discard(directory: str, why: str) -> None:
    """Replaces all of a finished job's logs with one line."""
    paths = sorted(_logs_in(directory))
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
    if paths:
        with contextlib.closing(LogFile(paths[0].rsplit(".", 2)[0])) as log:
            log.note(0, why)
