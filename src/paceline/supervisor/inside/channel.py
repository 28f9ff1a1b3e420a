"""Exchanges JSON messages and file descriptors with the supervisor."""

from __future__ import annotations

import _socket
import json
import os
import struct
import sys
from typing import Any

_MAX_FDS = 4


class Channel:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self.fd = fd
        self.writes = 0

    def send(self, **message: Any) -> None:
        data = json.dumps(message).encode() + b"\n"
        while data:
            data = data[os.write(self.fd, data) :]
            self.writes += 1

    def receive(self) -> tuple[dict[str, Any], list[int]]:
        """Returns the next message, or exits on a disconnect. Only one message is ever pending."""
        connection = _socket.socket(fileno=self.fd)
        connection.settimeout(None)  # a library may have set a default one
        data, fds = b"", []
        try:
            while not data.endswith(b"\n"):
                chunk, attached, _, _ = connection.recvmsg(
                    1 << 16, _socket.CMSG_SPACE(4 * _MAX_FDS)
                )
                if not chunk:
                    os._exit(0)
                data += chunk
                for _, _, packed in attached:
                    fds += [fd for (fd,) in struct.iter_unpack("i", packed)]
        except ConnectionError:
            os._exit(0)
        finally:
            connection.detach()
        return json.loads(data), fds


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 - contextlib would be loaded for this alone
            stream.flush()
        except Exception:
            pass
