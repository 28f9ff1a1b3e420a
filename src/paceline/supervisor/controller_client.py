"""Keeps the supervisor connected to its controller. A lost connection does not affect the ranks."""

import asyncio
import contextlib
import itertools
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.protocol import caches
from paceline.protocol.messages import HEARTBEAT_SECONDS, RankRequest, RankResponse, encode

from .platform.base import Platform

_FLUSH_SECONDS = 1.0
_PROMPT_SECONDS = 0.5


class _Pending(NamedTuple):
    request: RankRequest
    since: float
    response: asyncio.Future[RankResponse]


class ControllerClient:
    """Sends the replica's state and the ranks' requests, and receives the controller's messages."""

    def __init__(self, platform: Platform, receive: Callable[[dict[str, Any]], None]) -> None:
        self.turn = 0
        self._platform = platform
        self._receive = receive
        self._latest: dict[str, Any] = {}
        self._numbers = itertools.count(1)
        self._pending: dict[int, _Pending] = {}
        self._writer: asyncio.StreamWriter | None = None

    @property
    def is_congested(self) -> bool:
        return bool(self._writer and self._writer.transport.get_write_buffer_size())

    @property
    def delays_a_rank(self) -> bool:
        """Says whether a rank is waiting for the controller, which does not count as a hang."""
        waits = (p.since for p in self._pending.values() if p.request["topic"] != caches.TOPIC)
        return any(time.monotonic() > since + _PROMPT_SECONDS for since in waits)

    def publish(self, kind: str, state: Any) -> None:
        """Sends a changed state now if possible, and again on every new connection."""
        if self._latest.get(kind) != state:
            self._latest[kind] = state
            self._send({kind: state})

    async def ask(self, topic: str, rank: int, round_: int, body: Any) -> RankResponse:
        """Sends a request now if possible, and again on every new connection until its answer."""
        number = next(self._numbers)
        request = RankRequest(
            id=number, topic=topic, rank=rank, round=round_, body=body, turn=self.turn
        )
        pending = self._pending[number] = _Pending(request, time.monotonic(), asyncio.Future())
        try:
            self._send({"question": request})
            return await pending.response
        finally:
            del self._pending[number]

    def on_response(self, response: RankResponse) -> None:
        if (pending := self._pending.get(response["id"])) and not pending.response.done():
            pending.response.set_result(response)

    async def stay_connected(self) -> None:
        while True:
            try:
                await self._run_connection()
            except (OSError, ValueError) as error:
                await asyncio.sleep(self._platform.on_connection_error(error))

    async def send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._writer and not self.is_congested:
                self._send(self._platform.heartbeat())

    async def flush(self) -> None:
        if writer := self._writer:
            self._send(self._platform.heartbeat(last=True))
            writer.close()
            with contextlib.suppress(OSError):
                await asyncio.wait_for(writer.wait_closed(), _FLUSH_SECONDS)

    def _send(self, message: dict[str, Any]) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(encode(message))

    async def _run_connection(self) -> None:
        """Connects and handles messages, until the connection fails and this raises."""
        (reader, self._writer), hello = await self._platform.connect()
        try:
            self._send({"hello": hello})
            for kind, state in self._latest.items():
                self._send({kind: state})
            for pending in self._pending.values():
                self._send({"question": pending.request})
            self._send(self._platform.heartbeat(first=True))
            while line := await asyncio.wait_for(reader.readline(), self._platform.read_timeout):
                self._platform.on_message()
                self._receive(json.loads(line))
            raise ConnectionError("the connection was closed")
        finally:
            self._writer.transport.abort()
            self._writer = None
