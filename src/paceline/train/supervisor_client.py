"""Sends a rank's messages and requests to its supervisor, over a Unix socket."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from typing import Any

# The environment variables in which each launcher gives a rank, and the number of ranks.
RANK_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
]


class SupervisorError(RuntimeError):
    """Paceline has refused a request, or the supervisor cannot be reached."""


class _Connection(threading.local):
    """The socket for messages. Each thread has its own, and so has each child of a fork."""

    pid = 0
    stream: socket.socket | None = None
    unsent = b""


_connection = _Connection()


def is_available() -> bool:
    """Returns whether this process runs under Paceline."""
    return bool(os.environ.get("PACELINE_SOCKET"))


def tell(topic: str, **body: Any) -> None:
    """Sends a message. It never waits or fails, and drops the message if the socket is full."""
    if not is_available():
        return
    if _connection.pid != os.getpid():
        _connection.pid, _connection.stream = os.getpid(), None
    try:
        if _connection.stream is None:
            _connection.stream, _connection.unsent = connect(blocking=False), b""
        # Half a line must be completed, or it would spoil the next.
        rest, line = _connection.unsent, encode("tell", topic, body)
        sent = _connection.stream.send(rest + line, getattr(socket, "MSG_NOSIGNAL", 0))
        _connection.unsent = rest[sent:] if sent <= len(rest) else line[sent - len(rest) :]
    except BlockingIOError:
        pass
    except OSError:
        _connection.stream = None


def ask(topic: str, **body: Any) -> Any:
    """Sends a request, and waits for the controller's answer. The request may arrive twice."""
    try:
        with connect(blocking=True) as line, line.makefile("rb") as replies:
            line.sendall(encode("ask", topic, body))
            answer = json.loads(replies.readline())
    except (KeyError, OSError, ValueError) as error:
        raise SupervisorError(f"Paceline's supervisor does not answer: {error}") from None
    if "error" in answer:
        raise SupervisorError(answer["error"])
    return answer["body"]


def declare_resumable() -> None:
    """Tells Paceline that this script continues from saved state, so that a retry is safe.

    It waits for the supervisor's answer, so that even a crash in the next line is retried.
    """
    if is_available():
        with contextlib.suppress(SupervisorError):
            ask("resumes")


def connect(*, blocking: bool) -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    try:
        line.setblocking(blocking)
        line.connect(os.environ["PACELINE_SOCKET"])
    except BaseException:
        line.close()
        raise
    return line


def encode(verb: str, topic: str, body: dict[str, Any], rank: str = "") -> bytes:
    rank = rank or next((os.environ[name] for name, _ in RANK_VARIABLES if name in os.environ), "")
    message = {
        verb: topic,
        "rank": int(rank) if rank.isdecimal() else -1,
        "round": int(os.environ.get("PACELINE_ROUND", 0)),
        "body": body,
    }
    return json.dumps(message, default=str).encode() + b"\n"
