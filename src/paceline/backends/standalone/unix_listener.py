"""Accepts connections on a Unix socket, also in a process that has few free file descriptors.

asyncio's own server takes every descriptor that is left, and then logs a traceback for each caller.
"""

import asyncio
import contextlib
import logging
import math
import os
import socket
import time

from paceline.backends.local.limits import has_free_descriptors, too_few_files
from paceline.controller.backend import ServeConnection

log = logging.getLogger(__name__)
_BACKLOG = 1024
_PAUSE_SECONDS = 0.1


class UnixListener:
    """Implements `Listener`. Callers can connect as soon as it is constructed."""

    needs_heartbeats = False

    def __init__(self, path: str, *, limit: int, leave_free: int = 0, spares: int = 0) -> None:
        """It leaves `leave_free` descriptors to others, and reserves `spares` for its callers."""
        self.starved_at, self._limit = -math.inf, limit
        self._leave_free, self._wanted_spares = leave_free, spares
        self._spares: list[int] = []
        self._arriving: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._socket.bind(path)
        self._socket.listen(_BACKLOG)
        self._socket.setblocking(False)
        self._keep_spares(margin=0)

    async def serve(self, handle: ServeConnection) -> None:
        self.open(handle)
        try:
            await asyncio.Event().wait()
        finally:
            self.close()

    def open(self, handle: ServeConnection) -> None:
        self._handle = handle
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket, self._accept)

    def _keep_spares(self, margin: int) -> None:
        while len(self._spares) < self._wanted_spares and has_free_descriptors(margin + 1):
            self._spares.append(os.open(os.devnull, os.O_RDONLY))

    def _accept(self) -> None:
        self._keep_spares(margin=2 * self._wanted_spares)
        for accepted in range(_BACKLOG):
            # The caller's request needs descriptors too.
            while self._spares and not has_free_descriptors(self._wanted_spares):
                os.close(self._spares.pop())
            try:
                if not has_free_descriptors(self._leave_free + 1):
                    return None if accepted else self._pause()  # only then a caller surely waits
                connection = self._socket.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return None
            except OSError:
                return self._pause()
            task = self._loop.create_task(self._take(connection))
            self._arriving.add(task)
            task.add_done_callback(self._arriving.discard)
        return None

    def _pause(self) -> None:
        if self.starved_at == -math.inf:
            log.warning("connections have to wait: %s", too_few_files())
        self.starved_at = time.monotonic()
        self._loop.remove_reader(self._socket)
        self._loop.call_later(_PAUSE_SECONDS, self._listen)

    async def _take(self, connection: socket.socket) -> None:
        def protocol() -> asyncio.StreamReaderProtocol:
            return asyncio.StreamReaderProtocol(asyncio.StreamReader(self._limit), self._handle)

        with contextlib.suppress(OSError):
            await self._loop.connect_accepted_socket(protocol, connection)
