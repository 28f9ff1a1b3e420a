"""Accepts supervisors' TLS connections, also when thousands arrive at once for a new leader.

A supervisor waits only seconds for its handshake, and then connects again. A server that handled
every connection in order would spend all its time on callers that have left, and never catch up.
"""

import asyncio
import contextlib
import logging
import math
import select
import socket
import ssl
import time

from paceline.controller.backend import ServeConnection
from paceline.controller.supervisors.sessions import BUFFER_BYTES

log = logging.getLogger(__name__)
_BACKLOG = 4096
_HANDSHAKES_AT_A_TIME = 64  # before other tasks run
MAX_HANDSHAKES = 2048
_RETRY_SECONDS = 1.0
# A connection with unacknowledged data is closed after this time. So an open and silent connection
# means that the supervisor is frozen, not that the network is broken.
_UNACKNOWLEDGED_MILLISECONDS = 10_000
_RECORD_BYTES = 16 << 10  # the size of a TLS record, so that OpenSSL keeps nothing unread
_HANDSHAKE_SECONDS, _LINGER_SECONDS = 10.0, 2.0
Handshakes = dict["TlsTransport", None]  # that are under way, the oldest first
_WOULD_BLOCK = ssl.SSLWantReadError, ssl.SSLWantWriteError


class TlsListener:
    """Implements `Listener` on a TCP port of every address."""

    needs_heartbeats = True
    starved_at = -math.inf

    def __init__(self, port: int, tls: ssl.SSLContext) -> None:
        self._port, self._tls = port, tls

    async def serve(self, handle: ServeConnection) -> None:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        with socket.create_server(
            ("", self._port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
        ) as port:
            await self.accept(port, handle)

    async def accept(self, port: socket.socket, handle: ServeConnection) -> None:
        """Serves a listening socket until it is cancelled."""
        loop = asyncio.get_running_loop()
        port.setblocking(False)
        handshakes: Handshakes = {}
        while True:
            try:
                callers = _open_connections((await loop.sock_accept(port))[0], port)
            except OSError as error:
                log.warning("cannot accept a supervisor: %s", error)
                self.starved_at = time.monotonic()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            for caller in callers:
                # A supervisor answers at once, so it is never the caller that has waited longest.
                if len(handshakes) >= MAX_HANDSHAKES:
                    next(iter(handshakes)).abort()
                _start_handshake(caller, self._tls, handle, handshakes)
            await asyncio.sleep(0)


def _open_connections(caller: socket.socket, port: socket.socket) -> list[socket.socket]:
    """Returns `caller` and the next few connections, without those that are closed already."""
    callers: list[socket.socket] = []
    with contextlib.suppress(OSError):
        for left in reversed(range(_BACKLOG)):
            if _is_closed(caller):
                caller.close()
            else:
                callers.append(caller)
            if len(callers) == _HANDSHAKES_AT_A_TIME or not left:
                break
            caller, _ = port.accept()
    return callers


def _is_closed(caller: socket.socket) -> bool:
    poll = select.poll()
    poll.register(caller, getattr(select, "POLLRDHUP", 0))
    return bool(poll.poll(0))


def _start_handshake(
    caller: socket.socket, tls: ssl.SSLContext, handle: ServeConnection, handshakes: Handshakes
) -> None:
    with contextlib.suppress(AttributeError, OSError):
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MILLISECONDS)
    with caller, contextlib.suppress(OSError):
        caller.setblocking(False)
        connection = tls.wrap_socket(caller, server_side=True, do_handshake_on_connect=False)
        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader(BUFFER_BYTES), handle)
        TlsTransport(connection, protocol, handshakes)


class TlsTransport(asyncio.Transport):
    """The server side of one connection. Closing it drops data that the kernel has not taken.

    It holds no buffer while it is idle. asyncio's TLS transport holds 256 KiB for each connection.
    """

    def __init__(
        self, connection: ssl.SSLSocket, protocol: asyncio.Protocol, handshakes: Handshakes
    ) -> None:
        """Starts the handshake. The transport is in `handshakes` until `protocol` is connected."""
        super().__init__()
        self._connection, self._protocol, self._number = connection, protocol, connection.fileno()
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._is_open = self._is_closed = False
        self._deadline = self._loop.call_later(_HANDSHAKE_SECONDS, self.abort)
        self._handshakes = handshakes
        handshakes[self] = None
        self._handshake()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._is_closed:
            is_waiting = bool(self._unsent)
            self._unsent += data
            if not is_waiting and not self._send():
                self._loop.add_writer(self._number, self._on_writable)

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    def pause_reading(self) -> None:
        if not self._is_closed:
            self._loop.remove_reader(self._number)

    def resume_reading(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._number, self._read)

    def is_closing(self) -> bool:
        return self._is_closed

    def close(self) -> None:
        """Keeps reading for a moment, because a reset could make the peer lose the last message."""
        if not self._is_closed:
            self.resume_reading()
            self._loop.remove_writer(self._number)
            self._is_closed = True
            self._deadline = self._loop.call_later(_LINGER_SECONDS, self.abort)
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)

    def abort(self) -> None:
        if self._connection.fileno() < 0:
            return
        self._is_closed = True
        self._deadline.cancel()
        self._handshakes.pop(self, None)
        self._loop.remove_reader(self._number)
        self._loop.remove_writer(self._number)
        self._unsent.clear()
        self._connection.close()
        if self._is_open:
            self._loop.call_soon(self._protocol.connection_lost, None)

    def _handshake(self) -> None:
        self._loop.remove_writer(self._number)
        try:
            self._connection.do_handshake()
        except ssl.SSLWantReadError:
            self._loop.add_reader(self._number, self._handshake)
        except ssl.SSLWantWriteError:
            self._loop.add_writer(self._number, self._handshake)
        except OSError:
            self.abort()
        else:
            self._deadline.cancel()
            del self._handshakes[self]
            self._is_open = True
            self.resume_reading()
            self._protocol.connection_made(self)

    def _read(self) -> None:
        """Reads one record. The socket stays readable while there are more."""
        try:
            data = self._connection.recv(_RECORD_BYTES)
        except (*_WOULD_BLOCK, BlockingIOError):  # the second after a shutdown
            return
        except OSError:
            data = b""
        if not data:
            self.abort()
        elif not self._is_closed:
            self._protocol.data_received(data)

    def _send(self) -> bool:
        """Sends what the kernel takes, and returns whether that was everything."""
        try:
            while self._unsent:
                del self._unsent[: self._connection.send(self._unsent)]
        except _WOULD_BLOCK:
            return False
        except OSError:
            self.abort()
        return True

    def _on_writable(self) -> None:
        if self._send() and not self._is_closed:
            self._loop.remove_writer(self._number)
