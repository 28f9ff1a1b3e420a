"""What /proc tells of the processes below a host's supervisor. Without it, nothing is found."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterator

from ..torchrun import SHELLS

_NAME_CHARACTERS = 15  # all that the kernel keeps
_LISTENING = "0A"


def _family() -> dict[int, list[tuple[int, str]]]:
    """The id and name of each living process, by its parent."""
    family = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
            head, _, rest = stat.read().decode(errors="replace").rpartition(")")
            state, parent = rest.split()[:2]
            if state != "Z":
                family[int(parent)].append((int(pid), head.partition("(")[2]))
    return family


def ranks_below(daemons: Collection[str]) -> set[int]:
    """What our launcher's daemons have started, looking through shells."""
    family, names = _family(), {name[:_NAME_CHARACTERS] for name in daemons}

    def search(parent: int, *, found_daemon: bool) -> Iterator[int]:
        for pid, name in family.get(parent, ()):
            if found_daemon and name not in names and not _is_shell(pid):
                yield pid
            else:
                yield from search(pid, found_daemon=found_daemon or name in names)

    return set(search(os.getpid(), found_daemon=False))


def _is_shell(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")) in (*SHELLS, "busybox")
    return False


def running(programs: Collection[str]) -> list[int]:
    """Those of our descendants that run one of these."""
    family, names = _family(), {name[:_NAME_CHARACTERS] for name in programs}
    descendants = list(family.get(os.getpid(), ()))
    for pid, _ in descendants:
        descendants.extend(family.get(pid, ()))
    return [pid for pid, name in descendants if name in names]


def sshd_port() -> int:
    """On which an sshd below us listens; 0 if none does."""
    listeners = _listeners()
    for pid in running(["sshd"]):
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                if port := listeners.get(os.readlink(f"/proc/{pid}/fd/{fd}")):
                    return port
    return 0


def _listeners() -> dict[str, int]:
    found = {}
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as lines:
            for fields in map(str.split, lines):
                if fields[3] == _LISTENING:
                    found[f"socket:[{fields[9]}]"] = int(fields[1].rpartition(":")[2], 16)
    return found
