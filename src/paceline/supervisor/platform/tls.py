"""Connects a supervisor to a controller on another machine, over TLS."""

import asyncio
import errno
import itertools
import random
import ssl
import time

from paceline.protocol.messages import (
    HEARTBEAT_SECONDS,
    MAX_MESSAGE_BYTES,
    SERVER_NAME,
    Hello,
    TlsEndpoint,
)

from .base import Platform, StreamPair

_ATTEMPTS, _ATTEMPT_SECONDS = 8, 0.25
_HANDSHAKE_SECONDS = 2.0
_WARN_AFTER_SECONDS = 5.0  # a change of leader takes less, and is not worth a line


async def _open_connection(host: str, port: int) -> StreamPair:
    """Overlaps attempts, because a Service sends some to a dead node for most of a minute."""
    attempts: set[asyncio.Task[StreamPair]] = set()
    failure: OSError = TimeoutError()
    try:
        for _number in range(_ATTEMPTS):
            opening = asyncio.open_connection(host, port, limit=MAX_MESSAGE_BYTES)
            attempts.add(asyncio.create_task(opening))
            done, _ = await asyncio.wait(
                attempts, timeout=_ATTEMPT_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            for attempt in done:
                attempts.remove(attempt)
                try:
                    return attempt.result()
                except OSError as error:
                    if error.errno not in (errno.EHOSTUNREACH, errno.ENETUNREACH):
                        raise
                    failure = error
        raise failure
    finally:
        for attempt in attempts:
            if not attempt.cancel() and not attempt.exception():
                attempt.result()[1].close()


class TlsPlatform(Platform):
    read_timeout = 3.5 * HEARTBEAT_SECONDS

    def __init__(self, endpoint: TlsEndpoint, hello: Hello) -> None:
        self._endpoint, self._hello = endpoint, hello
        self._hosts = itertools.cycle(endpoint["hosts"])
        self._host = next(self._hosts)
        self._trust: tuple[str, ssl.SSLContext] | None = None
        self._lost_since: float | None = None
        self._has_warned = False

    async def connect(self) -> tuple[StreamPair, Hello]:
        # Read each time, because the controller may renew both while the replica runs.
        with open(self._endpoint["authority_file"]) as file:
            authority = file.read()
        with open(self._endpoint["token_file"]) as file:
            token = file.read()
        if self._trust is None or self._trust[0] != authority:
            # Not the default context, which obeys variables that are meant for the job.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.load_verify_locations(cadata=authority)
            self._trust = authority, context
        reader, writer = await _open_connection(self._host, self._endpoint["port"])
        await writer.start_tls(
            self._trust[1], server_hostname=SERVER_NAME, ssl_handshake_timeout=_HANDSHAKE_SECONDS
        )
        return (reader, writer), {**self._hello, "token": token}

    def on_message(self) -> None:
        if self._has_warned:
            self.note("the operator can be reached again")
        self._lost_since, self._has_warned = None, False

    def on_connection_error(self, error: Exception) -> float:
        self._lost_since = self._lost_since or time.monotonic()
        lasted = time.monotonic() - self._lost_since
        if lasted > _WARN_AFTER_SECONDS and not self._has_warned:
            self._has_warned = True
            why = str(error) or "no answer"
            self.note(
                f"cannot reach the operator at {self._host}, port {self._endpoint['port']} "
                f"({why}); no rank starts or recovers until it is back"
            )
        if not isinstance(error, ConnectionError):  # which is what a standby answers
            self._host = next(self._hosts)
        return min(0.05 + lasted / 10, 1) * random.uniform(0.5, 1.5)
