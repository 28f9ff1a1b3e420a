"""Serves the Unix socket on which the ranks send messages to Paceline, one JSON object a line.

A script may use another release of `paceline.train`, so this format may only be extended.

    rank: {"tell": TOPIC, "rank": N, "round": N, "body": …}, which gets no reply
    rank: {"ask": TOPIC, "rank": N, "round": N, "body": …}, answered by {"body": …} or {"error": …}
    rank: {"watch": "membership", …}; see `protocol/membership.py`

The supervisor answers the topics that it has a listener for, and the controller answers the rest.
A request waits while the controller is down, and is sent again on each new connection.
"""

import asyncio
import contextlib
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

from paceline.protocol.messages import RANK_SOCKET_VARIABLE, Setup, encode, rank_socket

from .controller_client import ControllerClient
from .masking.redaction import masked_body
from .membership import MembershipRelay
from .tasks import unless

_MAX_LINE_BYTES = 1 << 20
Listener = Callable[[int, int, Any], None]  # rank, round and body, all untrusted


class RankServer:
    def __init__(self, client: ControllerClient, membership: MembershipRelay) -> None:
        self.listeners: dict[str, Listener] = {}
        self._client, self._membership = client, membership
        self._path = ""

    async def open(self, setup: Setup) -> None:
        self._path = rank_socket(setup["launcher_socket"])
        self.close()  # the socket from before a restart of the container
        # Most jobs never connect, so no job fails to start for the lack of this socket.
        with contextlib.suppress(OSError):
            await asyncio.start_unix_server(self._serve, self._path, limit=_MAX_LINE_BYTES)
            os.chmod(self._path, 0o600)
        setup["main"]["env"][RANK_SOCKET_VARIABLE] = self._path

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        errors = OSError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError
        with contextlib.closing(writer), contextlib.suppress(*errors):
            while line := await reader.readline():
                message = json.loads(line)
                rank, round_ = int(message["rank"]), int(message["round"])
                body = masked_body(message["body"])
                if message.get("watch") == "membership":
                    self._membership.on_state(writer, rank, round_, body)
                elif listener := self.listeners.get(message.get("ask")):
                    listener(rank, round_, body)
                    writer.write(encode({"body": None}))
                    await writer.drain()
                elif "ask" in message:
                    asking = self._client.ask(str(message["ask"]), rank, round_, body)
                    if not await _unless_closed(reader, answer := asyncio.create_task(asking)):
                        return
                    writer.write(encode(dict(answer.result())))
                    await writer.drain()
                elif listener := self.listeners.get(message["tell"]):
                    listener(rank, round_, body)
                # Lines that are already here would otherwise keep the supervisor from its work.
                await asyncio.sleep(0)


async def _unless_closed(reader: asyncio.StreamReader, work: Awaitable[object]) -> bool:
    """Awaits `work`, or cancels it if the rank disconnects first. Returns whether it completed."""
    gone = asyncio.ensure_future(reader.read(1))
    try:
        return await unless(gone, work)
    finally:
        gone.cancel()
        await asyncio.gather(gone, return_exceptions=True)
