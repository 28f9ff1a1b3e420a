"""Defines the authenticated, encrypted messages between a launcher and a host.

    host:     GREETING and a challenge
    launcher: its proof and a challenge of its own; any mistake here ends the connection
    host:     its proof
    both:     a TLS 1.3 handshake, after which the launcher checks the certificate against the key
    launcher: another proof, since someone in between could have passed the first one on

Frames follow. The launcher's first is RUN, or WATCH after any number of SECRET.

A job that runs through an upgrade may still have a peer without TLS. A host says in its key whether
it has TLS, and a launcher in its first proof, so nobody in between can turn TLS off.
"""

import contextlib
import hmac
import socket
import struct
from enum import IntEnum
from typing import NotRequired, TypedDict

GREETING = b"paceline-relay 1\n"
TOKEN_BYTES = 32  # of a challenge, and of a proof
WITH_TLS, WITHOUT_TLS = b"encrypting", b"launcher"  # the sides of a launcher's first proof
HANDSHAKE_SECONDS = 5.0
CHUNK_BYTES = 1 << 16
MAX_FRAME_BYTES = 4 << 20
HEADER = struct.Struct("!BI")
# A peer whose node has died would otherwise be waited for without end.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class Kind(IntEnum):
    RUN = 1  # JSON of `Request`
    INPUT = 2  # empty at its end. The next waits for TAKEN, so that a SIGNAL is never held up
    TAKEN = 3
    SIGNAL = 4  # its name
    OUTPUT = 5
    ERRORS = 6
    EXIT = 7  # one byte
    WATCH = 8  # answered with FACTS, and later STOPPING; the host hangs up when its turn is over
    FACTS = 9  # JSON of `HostInfo`
    STOPPING = 10
    SECRET = 11  # a value to mask, since each side reports what the other has sent it


class Request(TypedDict):
    """Either a shell line, or the complete command of a rank."""

    line: NotRequired[str]
    rank: NotRequired[int]
    command: NotRequired[list[str]]
    env: NotRequired[dict[str, str]]
    cwd: NotRequired[str]


class HostInfo(TypedDict):
    devices: str | None  # its CUDA_VISIBLE_DEVICES
    sshd_port: int


class HostEntry(TypedDict):
    address: str
    port: int
    key: str
    facts: HostInfo | None  # once the host has answered


class HostTable(TypedDict):
    """What a launcher's supervisor tells its shims, in a file that only its user can read."""

    hosts: dict[str, HostEntry]
    ssh_key: str  # where a host's own sshd is to be used


def frame(kind: Kind, body: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(body)) + body


def proof(key: str, side: bytes, challenge: bytes) -> bytes:
    return hmac.digest(key.encode(), side + challenge, "sha256")


def keep_alive(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def answer(key: str, greeting: bytes, challenge: bytes, *, with_tls: bool) -> bytes:
    """Returns the launcher's part of the handshake."""
    if not greeting.startswith(GREETING):
        raise ConnectionError("something else listens on its port")
    return proof(key, WITH_TLS if with_tls else WITHOUT_TLS, greeting[len(GREETING) :]) + challenge


def confirmation(key: str, greeting: bytes) -> bytes:
    """Returns the launcher's first message inside TLS."""
    return proof(key, b"inside", greeting)


def check_host(key: str, challenge: bytes, offered: bytes) -> None:
    if not hmac.compare_digest(offered, proof(key, b"host", challenge)):
        raise ConnectionError("it does not have the job's key")
