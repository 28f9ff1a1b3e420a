"""The processes that wait for a call of a launcher, as Linux shows them. Elsewhere none is seen."""

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Collection


def peer_of(connection: socket.socket) -> int:
    """The id of the process at the other end, or 0."""
    if sys.platform != "linux":
        return 0
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])


def parent_of(pid: int) -> int:
    """0 for a process that has ended."""
    with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
        state, parent = stat.read().rpartition(b")")[2].split()[:2]
        return 0 if state == b"Z" else int(parent)
    return 0


def ancestors(pid: int) -> list[int] | None:
    """Those below the supervisor, the outermost first. None unless `pid` descends from it."""
    found: list[int] = []
    while (pid := parent_of(pid)) > 0:
        if pid == os.getpid():
            return found
        found.insert(0, pid)
    return None


def end_of_pipeline(pid: int, shells: Collection[int]) -> int:
    """In `torchrun | a | b` that is b, whose exit code the shell takes for that of the call."""
    children = (int(name) for name in os.listdir("/proc") if name.isdecimal())
    readers = {_pipe(child, 0): child for child in children if parent_of(child) in shells}
    # After `exec > >(tee log)`, that pipe is no part of a pipeline, and the traps print to it.
    for shared in ("", *(_pipe(shell, 1) for shell in shells)):
        readers.pop(shared, None)
    last = 0
    while reader := readers.pop(_pipe(last or pid, 1), 0):
        last = reader
    return last


def _pipe(pid: int, fd: int) -> str:
    with contextlib.suppress(OSError):
        if (target := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith("pipe:"):
            return target
    return ""
