"""Copies the job's output to `spec.monitor.logFolder`.

A thread does the writing, because a shared file system may block for minutes.
"""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable

_BACKLOG_BYTES = 16 << 20
_ENTRY_BYTES = 256  # what waiting costs besides the data
_RETRY_SECONDS = 10.0
_CLOSING_SECONDS = 3.0
_OPEN_FILES = 256


class Mirror:
    def __init__(self, cwd: str, warn: Callable[[str], None]) -> None:
        self.prefix = ""
        self._cwd, self._warn = cwd, warn
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[tuple[str, bytes] | None] = queue.SimpleQueue()
        self._given = self._taken = 0  # bytes; each is changed by one thread only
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
        files: dict[str, int] = {}
        broken: dict[str, float] = {}  # the directory, and when to try it again
        while entry := self._queue.get():
            path, data = entry
            directory = os.path.dirname(path)
            try:
                if time.monotonic() >= broken.get(directory, 0):
                    _append(files, path, data)
            except OSError as error:
                broken = {directory: time.monotonic() + _RETRY_SECONDS}
                _close(files)
                text = f"cannot write to logFolder {directory}: {error.strerror}"
                self._loop.call_soon_threadsafe(self._warn, f"{text}; training continues")
            self._taken += len(data) + _ENTRY_BYTES
            # NFS shows other machines what has been written only once the file is closed.
            if self._queue.empty() or len(files) > _OPEN_FILES:
                _close(files)
        _close(files)


def _append(files: dict[str, int], path: str, data: bytes) -> None:
    if path not in files:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        try:
            files[path] = os.open(path, flags, 0o666)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            files[path] = os.open(path, flags, 0o666)
    while data:
        data = data[os.write(files[path], data) :]


def _close(files: dict[str, int]) -> None:
    while files:
        with contextlib.suppress(OSError):
            os.close(files.popitem()[1])
