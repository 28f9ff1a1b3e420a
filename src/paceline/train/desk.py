"""The line from a rank to its supervisor. `supervisor/rank_server.py` has the format."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from typing import Any

# The variables in which each launcher gives a rank, and the number of ranks.
PLACES = [
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
]


class DeskError(RuntimeError):
    """Paceline has refused a question, or the supervisor cannot be reached."""


class _Lines(threading.local):
    """Each thread has its own, and so has each child of a fork."""

    pid = 0
    telling: socket.socket | None = None
    unsent = b""


_lines = _Lines()


def is_open() -> bool:
    """Whether this process runs under Paceline."""
    return bool(os.environ.get("PACELINE_SOCKET"))


def tell(topic: str, **body: Any) -> None:
    """Never waits or fails. What a stalled supervisor has no room for is dropped."""
    if not is_open():
        return
    if _lines.pid != os.getpid():
        _lines.pid, _lines.telling = os.getpid(), None
    try:
        if _lines.telling is None:
            _lines.telling, _lines.unsent = _connect(blocking=False), b""
        # Half a line must be completed, or it would spoil the next.
        rest, line = _lines.unsent, _encode("tell", topic, body)
        sent = _lines.telling.send(rest + line, getattr(socket, "MSG_NOSIGNAL", 0))
        _lines.unsent = rest[sent:] if sent <= len(rest) else line[sent - len(rest) :]
    except BlockingIOError:
        pass
    except OSError:
        _lines.telling = None


def ask(topic: str, **body: Any) -> Any:
    """The controller's answer, however long it is away. It may hear the question more than once."""
    try:
        with _connect(blocking=True) as line, line.makefile("rb") as replies:
            line.sendall(_encode("ask", topic, body))
            answer = json.loads(replies.readline())
    except (KeyError, OSError, ValueError) as error:
        raise DeskError(f"Paceline's supervisor does not answer: {error}") from None
    if "error" in answer:
        raise DeskError(answer["error"])
    return answer["body"]


def declare_resumable() -> None:
    """Tells Paceline that this script continues from saved state, so that a retry is safe.

    It waits for the supervisor's answer, so that even a crash in the next line is retried.
    """
    if is_open():
        with contextlib.suppress(DeskError):
            ask("resumes")


def _connect(*, blocking: bool) -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    try:
        line.setblocking(blocking)
        line.connect(os.environ["PACELINE_SOCKET"])
    except BaseException:
        line.close()
        raise
    return line


def _encode(verb: str, topic: str, body: dict[str, Any]) -> bytes:
    rank = next((os.environ[name] for name, _ in PLACES if name in os.environ), "")
    message = {
        verb: topic,
        "rank": int(rank) if rank.isdecimal() else -1,
        "round": int(os.environ.get("PACELINE_ROUND", 0)),
        "body": body,
    }
    return json.dumps(message, default=str).encode() + b"\n"
