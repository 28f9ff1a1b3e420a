"""A supervisor's end of a relay connection."""

import asyncio
import hmac
import os

from . import wire
from .wire import GREETING, HANDSHAKE_SECONDS, HEADER, TOKEN_BYTES, Kind

# Any of these means that the connection is of no more use.
BROKEN = (OSError, EOFError)


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        wire.keep_alive(writer.get_extra_info("socket"))

    async def admit(self, key: str) -> None:
        """As a host. Until it returns, a caller has cost a fixed number of bytes and seconds."""
        challenge = os.urandom(TOKEN_BYTES)
        self._writer.write(GREETING + challenge)
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            answer = await self._reader.readexactly(2 * TOKEN_BYTES)
        if not hmac.compare_digest(answer[:TOKEN_BYTES], wire.proof(key, b"launcher", challenge)):
            raise ConnectionError("wrong key")
        self._writer.write(wire.proof(key, b"host", answer[TOKEN_BYTES:]))

    async def introduce(self, key: str) -> None:
        """As a launcher."""
        challenge = os.urandom(TOKEN_BYTES)
        greeting = await self._reader.readexactly(len(GREETING) + TOKEN_BYTES)
        self._writer.write(wire.answer(key, greeting, challenge))
        wire.check_host(key, challenge, await self._reader.readexactly(TOKEN_BYTES))

    async def receive(self) -> tuple[int, bytes]:
        kind, size = HEADER.unpack(await self._reader.readexactly(HEADER.size))
        if size > wire.MAX_FRAME_BYTES:
            raise ConnectionError("too long")
        return kind, await self._reader.readexactly(size)

    def send(self, kind: Kind, body: bytes = b"") -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.frame(kind, body))

    def is_congested(self) -> bool:
        transport = self._writer.transport
        return transport.get_write_buffer_size() > transport.get_write_buffer_limits()[1]

    async def drain(self) -> None:
        await self._writer.drain()

    def close(self) -> None:
        """What has been sent is still delivered."""
        self._writer.close()
