"""Keeps the supervisor connected to its controller. A lost connection does not affect the ranks."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from paceline.protocol.messages import HEARTBEAT_SECONDS, RankRequest, encode

from .platform.base import Platform

_FLUSH_SECONDS = 1.0


class ControllerClient:
    """Sends the replica's state and the ranks' requests, and receives the controller's messages."""

    def __init__(self, platform: Platform, receive: Callable[[dict[str, Any]], None]) -> None:
        self._platform = platform
        self._receive = receive
        self._latest: dict[str, Any] = {}
        self._requests: dict[int, RankRequest] = {}
        self._writer: asyncio.StreamWriter | None = None

    @property
    def is_congested(self) -> bool:
        return bool(self._writer and self._writer.transport.get_write_buffer_size())

    def publish(self, kind: str, state: Any) -> None:
        """Sends a changed state now if possible, and again on every new connection."""
        if self._latest.get(kind) != state:
            self._latest[kind] = state
            self._send({kind: state})

    @contextlib.contextmanager
    def pending_request(self, request: RankRequest) -> Iterator[None]:
        """Sends a request now if possible, and again on every new connection within the block."""
        self._requests[request["id"]] = request
        self._send({"question": request})
        try:
            yield
        finally:
            del self._requests[request["id"]]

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
            for request in self._requests.values():
                self._send({"question": request})
            self._send(self._platform.heartbeat(first=True))
            while line := await asyncio.wait_for(reader.readline(), self._platform.read_timeout):
                self._platform.on_message()
                self._receive(json.loads(line))
            raise ConnectionError("the connection was closed")
        finally:
            self._writer.transport.abort()
            self._writer = None
