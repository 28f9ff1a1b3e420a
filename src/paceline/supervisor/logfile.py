"""A replica's log: numbered files of bounded size, of which only the latest are kept.

After the header, each line is `TIME ROUND SOURCE STREAM END TEXT`. SOURCE is a rank, or `@` and a
name; STREAM is `out` or `err`; END is `F` where the text ended a line and `P` where it goes on.
"""

import contextlib
import os
import time

HEADER = b"paceline-log 1\n"
FILE_BYTES = 8 << 20
FILES_KEPT = 8


class LogFile:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._number = -1
        self._fd = -1
        self._size = FILE_BYTES
        self._torn = False

    def write(self, round_: int, source: str, stream: str, data: bytes) -> None:
        """Never fails: a full disk costs output, not the job."""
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
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._number, self._size = fd, number, 0
