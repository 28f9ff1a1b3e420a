"""The supervisor's connection to its controller. Losing it disturbs nothing: it is made again."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from paceline.protocol.messages import HEARTBEAT_SECONDS, RankRequest, encode

from .platform.base import Habitat

_FLUSH_SECONDS = 1.0


class Link:
    def __init__(self, habitat: Habitat, receive: Callable[[dict[str, Any]], None]) -> None:
        self._habitat = habitat
        self._receive = receive
        self._latest: dict[str, Any] = {}
        self._questions: dict[int, RankRequest] = {}
        self._writer: asyncio.StreamWriter | None = None

    @property
    def is_congested(self) -> bool:
        return bool(self._writer and self._writer.transport.get_write_buffer_size())

    def publish(self, kind: str, state: Any) -> None:
        """Sends now if possible, and again on every new connection."""
        if self._latest.get(kind) != state:
            self._latest[kind] = state
            self._send({kind: state})

    @contextlib.contextmanager
    def asking(self, question: RankRequest) -> Iterator[None]:
        """Likewise, for as long as the block lasts."""
        self._questions[question["id"]] = question
        self._send({"question": question})
        try:
            yield
        finally:
            del self._questions[question["id"]]

    async def keep_up(self) -> None:
        while True:
            try:
                await self._converse()
            except (OSError, ValueError) as error:
                await asyncio.sleep(self._habitat.lost(error))

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._writer and not self._writer.transport.get_write_buffer_size():
                self._send(self._habitat.news())

    async def flush(self) -> None:
        if writer := self._writer:
            self._send(self._habitat.news(last=True))
            writer.close()
            with contextlib.suppress(OSError):
                await asyncio.wait_for(writer.wait_closed(), _FLUSH_SECONDS)

    def _send(self, message: dict[str, Any]) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(encode(message))

    async def _converse(self) -> None:
        """Ends only by raising."""
        (reader, self._writer), hello = await self._habitat.connect()
        try:
            self._send({"hello": hello})
            for kind, state in self._latest.items():
                self._send({kind: state})
            for question in self._questions.values():
                self._send({"question": question})
            self._send(self._habitat.news(first=True))
            while line := await asyncio.wait_for(reader.readline(), self._habitat.patience):
                self._habitat.reached()
                self._receive(json.loads(line))
            raise ConnectionError("it hung up")
        finally:
            self._writer.transport.abort()
            self._writer = None
