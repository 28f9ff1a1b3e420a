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
from paceline.controller.supervisors.tls_transport import Handshakes, TlsTransport

log = logging.getLogger(__name__)
_BACKLOG = 4096
_HANDSHAKES_AT_A_TIME = 64  # before other tasks run
MAX_HANDSHAKES = 2048
_RETRY_SECONDS = 1.0
# A connection with unacknowledged data is closed after this time. So an open and silent connection
# means that the supervisor is frozen, not that the network is broken.
_UNACKNOWLEDGED_MILLISECONDS = 10_000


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
