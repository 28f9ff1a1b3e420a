"""Carries the job's output to its log, and the submitter's input to rank 0."""

import asyncio
import contextlib
import os
import termios
import time
from collections.abc import Callable, Iterator
from typing import Any

from paceline.protocol.messages import Order, Setup

from ..controller_client import Link
from ..masking.redaction import Tail
from ..platform.base import Log
from ..process.children import Streams
from ..progress.tracker import Tracker
from .mirror import Mirror

TAIL_BYTES = 32 << 10  # `last_words` picks from these
_CHUNK_BYTES = 1 << 16
_DRAIN_CHUNKS = 32  # more than a pipe holds, and an end to reading from a writer that never stops


class Capture(Tail):
    """One output stream. A terminal if the submitter's was, so that programs draw the same."""

    def __init__(self, terminal: list[int] | None, sink: Callable[[bytes], None]) -> None:
        super().__init__(TAIL_BYTES)
        self._sink = sink
        self.heard = self.erred = 0.0  # when it last printed anything, and a traceback
        self._fd, self.writer = _open_terminal(terminal) or os.pipe()
        status = os.fstat(self.writer)
        self.identity = (status.st_dev, status.st_ino)
        os.set_blocking(self._fd, False)
        asyncio.get_running_loop().add_reader(self._fd, self._read)

    def drain(self) -> None:
        for _ in range(_DRAIN_CHUNKS):
            if self._fd < 0 or not self._read():
                return

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal says that its last writer has gone
            data = b""
        if data:
            self.append(data)
            self.heard = time.time()
            if b"Traceback (most" in data:
                self.erred = self.heard
            self._sink(data)
        else:
            asyncio.get_running_loop().remove_reader(self._fd)
            os.close(self._fd)
            self._fd = -1
        return bool(data)


def _open_terminal(size: list[int] | None) -> tuple[int, int] | None:
    if not size:
        return None
    try:
        reader, writer = os.openpty()
    except OSError:
        return None
    modes = termios.tcgetattr(writer)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(writer, termios.TCSANOW, modes)
    termios.tcsetwinsize(writer, (size[0], size[1]))
    return reader, writer


class Output:
    def __init__(self, log: Log, setup: Setup, link: Link) -> None:
        inherited = setup["inherited"]
        self.log = log
        self.steps = Tracker(link, self.say_once)
        self.mirror = Mirror(setup["main"]["cwd"], self.say_once)
        self.round = 0
        self.last_heard = time.monotonic()
        self.redirects: dict[str, int] = {}
        self._stamps: list[tuple[int, int]] = []  # of those, when last looked at
        self._terminal = inherited.get("terminal")
        self._said: set[str] = set()
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._input = self._null
        with contextlib.suppress(OSError, KeyError):
            # Opening would wait for a writer, and the submitter may have left.
            self._input = os.open(inherited["stdin"], os.O_RDONLY | os.O_NONBLOCK)
            os.set_blocking(self._input, True)

    def follow(self, order: Order) -> None:
        self.steps.follow(order)
        self.mirror.prefix = order.get("mirror", "")

    def told(self, rank: int, round_: int, body: Any) -> None:
        if self.steps.told(rank, round_, body):
            self.last_heard = time.monotonic()

    def quiet_seconds(self) -> float:
        """How long no rank has told of a step or printed, to us or where a shell sent it."""
        outputs = (fd for name, fd in self.redirects.items() if name != "stdin")
        # Only whether they have changed: a file is dated by a clock that may be stepped, or remote.
        stamps = [(each.st_mtime_ns, each.st_size) for each in map(os.fstat, outputs)]
        if stamps != self._stamps:
            self._stamps, self.last_heard = stamps, time.monotonic()
        return time.monotonic() - self.last_heard

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.log.note(self.round, text)

    def sink(self, source: str, *, progress: bool = True) -> Callable[[str, bytes], None]:
        def write(stream: str, data: bytes) -> None:
            if progress:
                self.last_heard = time.monotonic()
                self.steps.printed(source, stream, data)
            self.log.write(self.round, source, stream, data)
            self.mirror.write(self.round, source, data)

        return write

    @contextlib.contextmanager
    def open(
        self, sink: Callable[[str, bytes], None], *, reads_input: bool = False
    ) -> Iterator[tuple[Streams, Capture, Capture]]:
        """Streams for one process, which must have been handed them when the block ends."""
        out = Capture(self._terminal, lambda data: sink("out", data))
        err = Capture(self._terminal, lambda data: sink("err", data))
        try:
            stdin = self._input if reads_input else self._null
            yield Streams(stdin, out.writer, err.writer), out, err
        finally:
            os.close(out.writer)
            os.close(err.writer)
