"""Implements a supervisor's end of a relay connection."""

import asyncio
import hmac
import os
import ssl
from collections.abc import Iterable

from ..masking.redaction import add_secrets
from . import tls, wire
from .wire import GREETING, HANDSHAKE_SECONDS, HEADER, TOKEN_BYTES, Kind

# Any of these means that the connection is of no more use.
BROKEN = (OSError, EOFError)
_TLS_SECONDS = 60.0  # a launcher may be starting hundreds of shims at once


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._is_encrypted = False
        wire.keep_alive(writer.get_extra_info("socket"))

    async def authenticate_as_host(self, key: str, context: ssl.SSLContext | None) -> None:
        """Checks the caller's key, within a fixed number of bytes and seconds."""
        challenge = os.urandom(TOKEN_BYTES)
        self._writer.write(GREETING + challenge)
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            answer = await self._reader.readexactly(2 * TOKEN_BYTES)
        with_tls, without_tls = (
            hmac.compare_digest(answer[:TOKEN_BYTES], wire.proof(key, side, challenge))
            for side in (wire.WITH_TLS, wire.WITHOUT_TLS)
        )
        if not (with_tls or without_tls):
            raise ConnectionError("wrong key")
        self._writer.write(wire.proof(key, b"host", answer[TOKEN_BYTES:]))
        if with_tls and context:
            async with asyncio.timeout(_TLS_SECONDS):
                await self._writer.start_tls(context)
                offered = await self._reader.readexactly(TOKEN_BYTES)
            if not hmac.compare_digest(offered, wire.confirmation(key, GREETING + challenge)):
                raise ConnectionError("wrong key")
            self._is_encrypted = True

    async def authenticate_as_launcher(self, key: str) -> None:
        """Proves that we have the key, and checks that the host has it too."""
        challenge, with_tls = os.urandom(TOKEN_BYTES), tls.offers_tls(key)
        greeting = await self._reader.readexactly(len(GREETING) + TOKEN_BYTES)
        self._writer.write(wire.answer(key, greeting, challenge, with_tls=with_tls))
        wire.check_host(key, challenge, await self._reader.readexactly(TOKEN_BYTES))
        if with_tls:
            await self._writer.start_tls(tls.client_context())
            tls.check_certificate(key, self._writer.get_extra_info("ssl_object"))
            self._writer.write(wire.confirmation(key, greeting))
            self._is_encrypted = True

    def send_secrets(self, values: Iterable[str]) -> None:
        for value in values if self._is_encrypted else ():
            self.send(Kind.SECRET, os.fsencode(value))

    async def receive_after_secrets(self) -> tuple[int, bytes]:
        while (received := await self.receive())[0] == Kind.SECRET:
            add_secrets([os.fsdecode(received[1])])
        return received

    async def receive(self) -> tuple[int, bytes]:
        kind, size = HEADER.unpack(await self._reader.readexactly(HEADER.size))
        if size > wire.MAX_FRAME_BYTES:
            raise ConnectionError("too long")
        return kind, await self._reader.readexactly(size)

    def send(self, kind: Kind, body: bytes = b"") -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.frame(kind, body))

    def is_congested(self) -> bool:
        if (transport := self._writer.transport).is_closing():
            return False
        return transport.get_write_buffer_size() > transport.get_write_buffer_limits()[1]

    async def drain(self) -> None:
        await self._writer.drain()

    def close(self) -> None:
        """Closes the connection. What has been sent is still delivered."""
        if not self._writer.is_closing():  # a TLS transport that is closed twice forgets its state
            self._writer.close()
