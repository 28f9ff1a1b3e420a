"""Accepts supervisors' connections, also when thousands come at once after a change of leader.

A supervisor waits only seconds for its handshake, and then calls again. A server that took every
call in turn would spend all its time on callers who have hung up, and never catch up.
"""

import asyncio
import contextlib
import logging
import select
import socket
import ssl
from collections.abc import Awaitable, Callable

from paceline.controller.supervisors.sessions import BUFFER_BYTES
from paceline.controller.supervisors.tls_transport import Handshakes, TlsTransport

log = logging.getLogger(__name__)
_BACKLOG = 4096
_HANDSHAKES_AT_A_TIME = 64  # between two rounds of everything else
MAX_HANDSHAKES = 2048
_REST_SECONDS = 1.0
# A connection that nobody acknowledges is closed, so one that is open and silent means a frozen
# supervisor, not a broken network.
_UNACKNOWLEDGED_MILLISECONDS = 10_000
Converse = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


def open_port(port: int) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)


async def listen(port: socket.socket, tls: ssl.SSLContext, converse: Converse) -> None:
    """Never returns."""
    loop = asyncio.get_running_loop()
    port.setblocking(False)
    handshakes: Handshakes = {}
    while True:
        try:
            callers = _still_there((await loop.sock_accept(port))[0], port)
        except OSError as error:
            log.warning("cannot accept a supervisor: %s", error)
            await asyncio.sleep(_REST_SECONDS)
            continue
        for caller in callers:
            # A supervisor shakes hands at once, so it is never the one that has waited longest.
            if len(handshakes) >= MAX_HANDSHAKES:
                next(iter(handshakes)).abort()
            _answer(caller, tls, converse, handshakes)
        await asyncio.sleep(0)


def _still_there(caller: socket.socket, port: socket.socket) -> list[socket.socket]:
    """Of `caller`, and of the next few behind it."""
    callers: list[socket.socket] = []
    with contextlib.suppress(OSError):
        for left in reversed(range(_BACKLOG)):
            if _has_hung_up(caller):
                caller.close()
            else:
                callers.append(caller)
            if len(callers) == _HANDSHAKES_AT_A_TIME or not left:
                break
            caller, _ = port.accept()
    return callers


def _has_hung_up(caller: socket.socket) -> bool:
    poll = select.poll()
    poll.register(caller, getattr(select, "POLLRDHUP", 0))
    return bool(poll.poll(0))


def _answer(
    caller: socket.socket, tls: ssl.SSLContext, converse: Converse, handshakes: Handshakes
) -> None:
    with contextlib.suppress(AttributeError, OSError):
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MILLISECONDS)
    with caller, contextlib.suppress(OSError):
        caller.setblocking(False)
        connection = tls.wrap_socket(caller, server_side=True, do_handshake_on_connect=False)
        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader(BUFFER_BYTES), converse)
        TlsTransport(connection, protocol, handshakes)
