"""Assembles one pod's output from reads that overlap. Pure."""

import functools
import itertools
import re
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime

from paceline.client.logs import Record

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[-+]\d\d:\d\d)(?: |$)")
_PREFIX = re.compile(rb"\[(?:rank (\d{1,9})|([^\s,\]]+)), round (\d{1,9})\](?: |$)")
# More lines than a tail holds, and enough of each to tell it from its neighbours.
_RECENT_LINES, _RECENT_BYTES = 2000, 512

_Line = tuple[int, bytes]  # nanoseconds, and the text


@functools.lru_cache(maxsize=64)
def _seconds(stamp: bytes) -> int:
    return int(datetime.fromisoformat(stamp.decode()).timestamp())


def _parse(line: bytes) -> _Line | None:
    if not (found := _STAMP.match(line := line.removesuffix(b"\n"))):
        return None
    nanoseconds = int((found[2] or b"").ljust(9, b"0"))
    return _seconds(found[1] + found[3]) * 10**9 + nanoseconds, line[found.end() :]


def _prefix_of(text: bytes) -> str:
    """Returns a key that is equal for a line and for its copy in a stored tail."""
    return text[:_RECENT_BYTES].decode(errors="replace")[: _RECENT_BYTES // 4 - 1]


class Transcript:
    """Identifies a line by its time, and by the number of earlier lines with that time."""

    def __init__(self, role: str, index: str) -> None:
        self.role, self.replica = role, f"{role}-{index}"
        self._latest = (0, 0)  # a time, and the number of lines seen with it
        self._repeats: int | None = None  # None once this reading has come to new lines
        self._recent: deque[_Line] = deque(maxlen=_RECENT_LINES)
        self._unread: list[_Line] = []
        self._round = 0

    def begin(self) -> str | None:
        """Begins a reading. Returns the time from which it must be, if not from the start."""
        self._repeats, seconds = 0, self._latest[0] // 10**9
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}" if seconds else None

    def add(self, line: bytes, prefix: bytes = b"") -> bool:
        """Adds a line. Returns False for a kubelet's own error, which has no timestamp."""
        if not (parsed := _parse(line)):
            return False
        time, text = parsed[0], prefix + parsed[1]
        latest, count = self._latest
        if self._repeats is not None:
            self._repeats += time == latest
            if time < latest or (time == latest and self._repeats <= count):
                return True
            self._repeats = None
        if time >= latest:  # a container's two streams can be a little out of order
            self._latest = time, 1 + count * (time == latest)
        if _PREFIX.match(text):  # no other line is in a tail
            self._recent.append((time, text[:_RECENT_BYTES]))
        self._unread.append((time, text))
        return True

    def end_with(self, tail: str) -> bool:
        """Adds what is new in the tail; nothing may follow. True if a gap may come before it."""
        lines = list(filter(None, map(_parse, tail.encode(errors="replace").split(b"\n"))))
        seen = self._overlap(lines) or sum(time <= self._latest[0] for time, _ in lines)
        self._unread += lines[seen:]
        return bool(lines) and not seen

    def _overlap(self, tail: list[_Line]) -> int:
        """Counts the tail's known lines by their text, as a supervisor's timestamps are earlier."""
        ours = [(time, _prefix_of(text)) for time, text in self._recent]
        theirs = [(time, _prefix_of(text)) for time, text in tail]
        for start in range(len(ours)):
            pairs = zip(itertools.islice(ours, start, None), theirs, strict=False)
            if all(a[1] == b[1] and a[0] >= b[0] for a, b in pairs):
                return min(len(ours) - start, len(theirs))
        return 0

    def take(self) -> Iterator[Record]:
        """Returns the lines that have been added since the last call."""
        unread, self._unread = self._unread, []
        return (self._record(time, text) for time, text in unread)

    def _record(self, time: int, text: bytes) -> Record:
        source = "@paceline"  # a supervisor that fails cannot prefix its last lines
        if found := _PREFIX.match(text):
            source = (found[1] or b"@" + found[2]).decode(errors="replace")
            self._round, text = int(found[3]), text[found.end() :]
        stream = "err" if source == "@paceline" else "out"
        return Record(time / 1e9, self._round, self.role, self.replica, source, stream, True, text)
