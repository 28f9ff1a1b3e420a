"""Exchanges JSON messages and file descriptors with one of the supervisor's own processes."""

import asyncio
import json
import socket
from collections.abc import Sequence
from typing import Any

from paceline.protocol.messages import MAX_MESSAGE_BYTES, encode


class ChildChannel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._buffer = b""

    @classmethod
    def pair(cls) -> tuple["ChildChannel", socket.socket]:
        ours, theirs = socket.socketpair()
        return cls(ours), theirs

    def send(self, message: dict[str, Any], fds: Sequence[int] = ()) -> None:
        """Sends a message. It blocks, which is safe because the other end is always waiting."""
        data = encode(message)
        self._socket.setblocking(True)
        sent = socket.send_fds(self._socket, [data], fds) if fds else 0
        if sent < len(data):
            self._socket.sendall(data[sent:])

    def hung_up(self) -> bool:
        try:
            return not self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            return True

    async def receive(self) -> dict[str, Any]:
        """Returns the next message. Raises ConnectionError at the end, and for invalid data."""
        self._socket.setblocking(False)
        while b"\n" not in self._buffer:
            chunk = await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)
            if not chunk or len(self._buffer) > MAX_MESSAGE_BYTES:
                raise ConnectionError
            self._buffer += chunk
        line, _, self._buffer = self._buffer.partition(b"\n")
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError):
            raise ConnectionError from None

    def close(self) -> None:
        self._socket.close()
