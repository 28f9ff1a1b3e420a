"""Accepts connections on a Unix socket, also in a process that is short of descriptors.

asyncio's own server takes every descriptor that is left, and then logs a traceback for each caller.
"""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Callable

from paceline.backends.local.limits import has_free_descriptors, too_few_files

log = logging.getLogger(__name__)
_BACKLOG = 1024
_PAUSE_SECONDS = 0.1
Converse = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Listener:
    def __init__(
        self, path: str, converse: Converse, *, limit: int, leave_free: int = 0, spares: int = 0
    ) -> None:
        """It leaves so many descriptors to others, or else keeps so many for its own callers."""
        self.is_starved = False  # callers are waiting, because no descriptor is free for them
        self._converse, self._limit = converse, limit
        self._leave_free, self._wanted_spares = leave_free, spares
        self._spares: list[int] = []
        self._has_complained = False
        self._arriving: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._socket.bind(path)
        self._socket.listen(_BACKLOG)
        self._socket.setblocking(False)
        self._keep_spares(margin=0)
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
            # The caller's request needs some too.
            while self._spares and not has_free_descriptors(self._wanted_spares):
                os.close(self._spares.pop())
            try:
                if not has_free_descriptors(self._leave_free + 1):
                    return None if accepted else self._pause()  # which knows that one waits
                connection = self._socket.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                self.is_starved = False
                return None
            except OSError:
                return self._pause()
            self.is_starved = False
            task = self._loop.create_task(self._take(connection))
            self._arriving.add(task)
            task.add_done_callback(self._arriving.discard)
        return None

    def _pause(self) -> None:
        if not self._has_complained:
            log.warning("connections have to wait: %s", too_few_files())
        self.is_starved = self._has_complained = True
        self._loop.remove_reader(self._socket)
        self._loop.call_later(_PAUSE_SECONDS, self._listen)

    async def _take(self, connection: socket.socket) -> None:
        def protocol() -> asyncio.StreamReaderProtocol:
            return asyncio.StreamReaderProtocol(asyncio.StreamReader(self._limit), self._converse)

        with contextlib.suppress(OSError):
            await self._loop.connect_accepted_socket(protocol, connection)
