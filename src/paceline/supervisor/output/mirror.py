"""Copies the job's output to `spec.monitor.logFolder`.

A thread does the writing, because a shared file system may block for minutes.
"""

import asyncio
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable

_BACKLOG_BYTES = 16 << 20
_ENTRY_BYTES = 256  # what waiting costs besides the data
_RETRY_SECONDS = 10.0
_CLOSING_SECONDS = 3.0


class Mirror:
    def __init__(self, cwd: str, warn: Callable[[str], None]) -> None:
        self.prefix = ""
        self._cwd, self._warn = cwd, warn
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[tuple[str, bytes] | None] = queue.SimpleQueue()
        self._given = self._taken = 0  # bytes; each is changed by one thread only
        self._retry_at: dict[str, float] = {}  # by directory
        self._thread: threading.Thread | None = None

    def write(self, round_: int, source: str, data: bytes) -> None:
        if not self.prefix:
            return
        if self._given - self._taken > _BACKLOG_BYTES:
            self._warn("logFolder is too slow, so some output is not copied there")
            return
        name = source[1:] if source.startswith("@") else f"rank-{source}"
        self._given += len(data) + _ENTRY_BYTES
        self._queue.put((os.path.join(self._cwd, f"{self.prefix}.{name}.round-{round_}.log"), data))
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()

    async def close(self) -> None:
        if self._thread:
            self._queue.put(None)
            await asyncio.to_thread(self._thread.join, _CLOSING_SECONDS)

    def _work(self) -> None:
        entries: list[tuple[str, bytes] | None] = []
        while None not in entries:
            entries = [self._queue.get() for _ in range(self._queue.qsize() or 1)]
            by_path: dict[str, list[bytes]] = defaultdict(list)
            for path, data in filter(None, entries):
                by_path[path].append(data)
            for path, chunks in by_path.items():
                self._append(path, data := b"".join(chunks))
                self._taken += len(data) + len(chunks) * _ENTRY_BYTES

    def _append(self, path: str, data: bytes) -> None:
        directory = os.path.dirname(path)
        if time.monotonic() < self._retry_at.get(directory, 0):
            return
        try:
            if not os.path.isdir(directory):
                os.makedirs(directory, exist_ok=True)
            # NFS shows other machines what has been written only once the file is closed.
            with open(path, "ab") as file:
                file.write(data)
        except OSError as error:
            self._retry_at = {directory: time.monotonic() + _RETRY_SECONDS}
            text = f"cannot write to logFolder {directory}: {error.strerror}"
            self._loop.call_soon_threadsafe(self._warn, f"{text}; training continues")
