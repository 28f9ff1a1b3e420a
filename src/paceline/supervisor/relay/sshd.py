"""Finds the port on which a host's own sshd listens."""

import contextlib
import os
from typing import NamedTuple

from ..process.procfs import all_pids, running

_LISTENING = "0A"
_SSH_PORTS = (22, 2222)


class _Listener(NamedTuple):
    port: int
    uid: int


def sshd_port(own_port: int) -> int:
    """Returns the port on which an sshd among our descendants listens, or 0."""
    listeners, is_hidden = _listeners(), False
    for pid in running(["sshd"]):
        held = _held_by(pid)
        is_hidden |= held is None
        for link in held or ():
            if link in listeners:
                return listeners[link].port
    if not is_hidden:
        return 0
    # A file capability, which lets it bind port 22 without root, hides its descriptors even from
    # its own user. So it has that user's listener which nobody else is seen to have.
    taken = {link for pid in all_pids() for link in _held_by(pid) or ()}
    ports = {
        port for link, (port, uid) in listeners.items() if uid == os.getuid() and link not in taken
    }
    return min(ports - {own_port}, key=lambda port: (port not in _SSH_PORTS, port), default=0)


def _held_by(pid: int) -> list[str] | None:
    """Lists the targets of a process's descriptors, or returns None if they are hidden."""
    links = []
    try:
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                links.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    except PermissionError:
        return None
    except OSError:
        return []
    return links


def _listeners() -> dict[str, _Listener]:
    found = {}
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as lines:
            for fields in map(str.split, lines):
                if fields[3] == _LISTENING:
                    port = int(fields[1].rpartition(":")[2], 16)
                    found[f"socket:[{fields[9]}]"] = _Listener(port, int(fields[7]))
    return found
