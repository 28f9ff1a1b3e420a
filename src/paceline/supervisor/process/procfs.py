"""What /proc tells of the processes below a supervisor. Without it, nothing is found."""

import contextlib
import os
import signal
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from paceline.protocol.commands.torchrun import SHELLS

_NAME_CHARACTERS = 15  # all that the kernel keeps
_LISTENING = "0A"
_SSH_PORTS = (22, 2222)


class _Listener(NamedTuple):
    port: int
    uid: int


def family() -> dict[int, list[tuple[int, str]]]:
    """The id and name of each living process, by its parent."""
    found = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
            head, _, rest = stat.read().decode(errors="replace").rpartition(")")
            state, parent = rest.split()[:2]
            if state != "Z":
                found[int(parent)].append((int(pid), head.partition("(")[2]))
    return found


def ranks_below(daemons: Collection[str]) -> set[int]:
    """What our launcher's daemons have started, looking through shells."""
    below, names = family(), {name[:_NAME_CHARACTERS] for name in daemons}

    def search(parent: int, *, found_daemon: bool) -> Iterator[int]:
        for pid, name in below.get(parent, ()):
            if found_daemon and name not in names and not is_shell(pid):
                yield pid
            else:
                yield from search(pid, found_daemon=found_daemon or name in names)

    return set(search(os.getpid(), found_daemon=False))


def is_shell(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")) in (*SHELLS, "busybox")
    return False


def descendants() -> list[tuple[int, str]]:
    below = family()
    found = list(below.get(os.getpid(), ()))
    for pid, _ in found:
        found.extend(below.get(pid, ()))
    return found


def running(programs: Collection[str]) -> list[int]:
    """Those of our descendants that run one of these."""
    names = {name[:_NAME_CHARACTERS] for name in programs}
    return [pid for pid, name in descendants() if name in names]


def terminate(pids: Collection[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGTERM)


def command_of(pid: int) -> list[str]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read()).split("\0")
    return []


def sshd_port(own_port: int) -> int:
    """On which an sshd below us listens; 0 if none does."""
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
    taken = {link for each in family().values() for pid, _ in each for link in _held_by(pid) or ()}
    ports = {
        port for link, (port, uid) in listeners.items() if uid == os.getuid() and link not in taken
    }
    return min(ports - {own_port}, key=lambda port: (port not in _SSH_PORTS, port), default=0)


def _held_by(pid: int) -> list[str] | None:
    """What its descriptors refer to; None if we may not know."""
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
