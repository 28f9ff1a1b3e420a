"""The supervisor's connection to its controller. Losing it disturbs nothing: it is made again."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from typing import Any

from .protocol import HEARTBEAT_SECONDS, MAX_MESSAGE_BYTES, Identity, encode

_RETRY_SECONDS = 0.1
_FLUSH_SECONDS = 1.0


class Link:
    def __init__(self, identity: Identity, receive: Callable[[dict[str, Any]], None]) -> None:
        self._identity = identity
        self._receive = receive
        self._latest: dict[str, Any] = {}
        self._writer: asyncio.StreamWriter | None = None

    def publish(self, kind: str, state: Any) -> None:
        """Sends now if possible, and again on every new connection."""
        if self._latest.get(kind) != state:
            self._latest[kind] = state
            self._send({kind: state})

    async def keep_up(self) -> None:
        while True:
            with contextlib.suppress(OSError, ValueError):
                await self._converse()
            await asyncio.sleep(_RETRY_SECONDS)

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._writer and not self._writer.transport.get_write_buffer_size():
                self._send({})

    async def flush(self) -> None:
        if writer := self._writer:
            writer.close()
            with contextlib.suppress(OSError, TimeoutError):
                await asyncio.wait_for(writer.wait_closed(), _FLUSH_SECONDS)

    def _send(self, message: dict[str, Any]) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(encode(message))

    async def _converse(self) -> None:
        address = self._identity["address"]
        reader, self._writer = await asyncio.open_unix_connection(address, limit=MAX_MESSAGE_BYTES)
        try:
            self._send({"hello": self._identity["hello"]})
            for kind, state in self._latest.items():
                self._send({kind: state})
            while line := await reader.readline():
                self._receive(json.loads(line))
        finally:
            self._writer.close()
            self._writer = None
