"""Serves the Unix socket on which the ranks send messages to Paceline, one JSON object a line.

A script may use another release of `paceline.train`, so this format may only be extended.

    rank: {"tell": TOPIC, "rank": N, "round": N, "body": …}, which gets no reply
    rank: {"ask": TOPIC, "rank": N, "round": N, "body": …}, answered by {"body": …} or {"error": …}

The supervisor answers the topics that it has a listener for, and the controller answers the rest.
A request waits while the controller is down, and is sent again on each new connection.
"""

import asyncio
import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable
from typing import Any

from paceline.protocol.messages import (
    RANK_SOCKET_VARIABLE,
    RankRequest,
    RankResponse,
    Setup,
    encode,
    rank_socket,
)

from .controller_client import ControllerClient
from .masking.redaction import masked_body
from .tasks import unless

_MAX_LINE_BYTES = 1 << 20
_PROMPT_SECONDS = 0.5
Listener = Callable[[int, int, Any], None]  # rank, round and body, all untrusted


class RankServer:
    def __init__(self, client: ControllerClient) -> None:
        self.listeners: dict[str, Listener] = {}
        self.turn = 0
        self._client = client
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[RankResponse]] = {}
        self._sent_at: dict[int, float] = {}
        self._path = ""

    @property
    def delays_a_rank(self) -> bool:
        """Says whether a rank is waiting for the controller, which does not count as a hang."""
        return any(time.monotonic() > since + _PROMPT_SECONDS for since in self._sent_at.values())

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

    def on_response(self, response: RankResponse) -> None:
        if (waiting := self._waiting.get(response["id"])) and not waiting.done():
            waiting.set_result(response)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        errors = OSError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError
        with contextlib.closing(writer), contextlib.suppress(*errors):
            while line := await reader.readline():
                message = json.loads(line)
                rank, round_ = int(message["rank"]), int(message["round"])
                body = masked_body(message["body"])
                if listener := self.listeners.get(message.get("ask")):
                    listener(rank, round_, body)
                    writer.write(encode({"body": None}))
                    await writer.drain()
                elif "ask" in message:
                    number, topic = next(self._numbers), str(message["ask"])
                    request = RankRequest(
                        id=number, topic=topic, rank=rank, round=round_, body=body
                    )
                    request["turn"] = self.turn
                    if (response := await self._forward(request, reader)) is None:
                        return
                    writer.write(encode(dict(response)))
                    await writer.drain()
                elif listener := self.listeners.get(message["tell"]):
                    listener(rank, round_, body)
                # Lines that are already here would otherwise keep the supervisor from its work.
                await asyncio.sleep(0)

    async def _forward(
        self, request: RankRequest, reader: asyncio.StreamReader
    ) -> RankResponse | None:
        """Sends a request to the controller. Returns None if the rank disconnects first."""
        response = self._waiting[request["id"]] = asyncio.Future()
        self._sent_at[request["id"]] = time.monotonic()
        gone = asyncio.ensure_future(reader.read(1))
        try:
            with self._client.pending_request(request):
                return response.result() if await unless(gone, response) else None
        finally:
            del self._waiting[request["id"]], self._sent_at[request["id"]]
            gone.cancel()
            await asyncio.gather(gone, return_exceptions=True)
