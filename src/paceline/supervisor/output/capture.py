"""Captures the job's output for its log, and passes the submitter's input to rank 0."""

import asyncio
import contextlib
import os
import re
import stat
import termios
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from paceline.protocol.messages import Order, Setup

from ..controller_client import ControllerClient
from ..masking.redaction import MARGIN_BYTES, Tail, masked_data
from ..platform.base import Log
from ..process.children import Streams
from ..progress.tracker import ProgressTracker
from .mirror import Mirror

TAIL_BYTES = 32 << 10  # `error_tail` picks from these
_CHUNK_BYTES = 1 << 16
_DRAIN_CHUNKS = 32  # more than a pipe holds, and an end to reading from a writer that never stops
_MARKED = re.compile(rb"\[rank(\d+)\]: .*\n")


class Capture(Tail):
    """Reads one output stream. It is a terminal if the submitter's stream was a terminal."""

    def __init__(self, terminal: list[int] | None, sink: Callable[[bytes], None]) -> None:
        super().__init__(TAIL_BYTES)
        self._sink = sink
        self.output_at = self.error_at = 0.0  # the times of its last output and traceback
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
            self.output_at = time.time()
            if b"Traceback (most" in data:
                self.error_at = self.output_at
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
    """Sends all of a replica's output to its log, its mirror and its progress tracker."""

    def __init__(self, log: Log, setup: Setup, client: ControllerClient) -> None:
        inherited = setup["inherited"]
        self.log = log
        self.steps = ProgressTracker(client, self.note_once)
        self.mirror = Mirror(setup["main"]["cwd"], self.note_once)
        self.round = 0
        self.last_activity = time.monotonic()
        self.redirects: dict[str, int] = {}
        self._stamps: list[tuple[int, int]] = []  # of the redirected files, at the last check
        self._terminal = inherited.get("terminal")
        self._noted: set[str] = set()
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._input = self._null
        with contextlib.suppress(OSError, KeyError):
            # Opening would wait for a writer, and the submitter may have left.
            self._input = os.open(inherited["stdin"], os.O_RDONLY | os.O_NONBLOCK)
            os.set_blocking(self._input, True)

    def on_order(self, order: Order) -> None:
        self.steps.on_order(order)
        self.mirror.prefix = order.get("mirror", "")

    def on_rank_progress(self, rank: int, round_: int, body: Any) -> None:
        if self.steps.on_rank_progress(rank, round_, body):
            self.last_activity = time.monotonic()

    def quiet_seconds(self) -> float:
        """Returns the time since any rank reported a step or printed, even to a redirected file."""
        outputs = (fd for name, fd in self.redirects.items() if name != "stdin")
        # Only whether they have changed: a file is dated by a clock that may be stepped, or remote.
        stamps = [(each.st_mtime_ns, each.st_size) for each in map(os.fstat, outputs)]
        if stamps != self._stamps:
            self._stamps, self.last_activity = stamps, time.monotonic()
        return time.monotonic() - self.last_activity

    def note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.log.note(self.round, text)

    def sink(self, source: str, *, progress: bool = True) -> Callable[[str, bytes], None]:
        def write(stream: str, data: bytes) -> None:
            if progress:
                self.last_activity = time.monotonic()
                self.steps.on_output(source, stream, data)
            self.log.write(self.round, source, stream, data)
            self.mirror.write(self.round, source, data)

        return write

    @contextlib.contextmanager
    def open(
        self, sink: Callable[[str, bytes], None], *, reads_input: bool = False
    ) -> Iterator[tuple[Streams, Capture, Capture]]:
        """Opens the streams of one process, which must be started within the block."""
        out = Capture(self._terminal, lambda data: sink("out", data))
        err = Capture(self._terminal, lambda data: sink("err", data))
        try:
            stdin = self._input if reads_input else self._null
            yield Streams(stdin, out.writer, err.writer), out, err
        finally:
            os.close(out.writer)
            os.close(err.writer)


class RedirectedOutput:
    """Finds a rank's error where a shell has sent it, as in `torchrun train.py 2>&1 | tee log`.

    All of the replica's ranks write there. PyTorch marks each line of a traceback with its rank.
    """

    def __init__(self, rank: int, fd: int, shell: Sequence[Capture]) -> None:
        """Reads a file back. What goes into a pipe may come out in the `shell`'s own streams."""
        self.tail = b""
        self.output_at = self.error_at = 0.0
        self._rank, self._shell = rank, shell
        self._path, self._start = "", 0
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.fstat(fd)).st_mode):
                self._path, self._start = os.readlink(f"/proc/self/fd/{fd}"), status.st_size

    def drain(self) -> None:
        text = self._read()
        marked = list(_MARKED.finditer(text))
        own = b"".join(line[0] for line in marked if line[1] == b"%d" % self._rank)
        self.tail, self.output_at = own if marked else text, time.time()
        self.error_at = self.error_at or (self.output_at if b"Traceback (most" in own else 0)

    def _read(self) -> bytes:
        if not self._path:
            for capture in self._shell:
                capture.drain()
            return b"".join(
                each.tail for each in sorted(self._shell, key=lambda each: each.output_at)
            )
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            size = 2 * TAIL_BYTES + MARGIN_BYTES
            file.seek(max(self._start, file.seek(0, os.SEEK_END) - size))
            return masked_data(file.read(size))[-2 * TAIL_BYTES :]
        return b""
