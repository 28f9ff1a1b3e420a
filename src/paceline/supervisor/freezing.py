"""Pauses, continues or kills all the processes below one, in whatever group or session they are."""

import contextlib
import os
import signal

from .process.procfs import family


def _below(root: int) -> list[int]:
    """Parents come before their children. The calling process is left out."""
    children = family()
    found = [pid for pid, _ in children.get(root, ()) if pid != os.getpid()]
    for pid in found:
        found.extend(child for child, _ in children.get(pid, ()))
    return found


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()[:1] == [b"T"]
    return False


class Freezer:
    def __init__(self, root: int) -> None:
        self._root = root
        self._stopped: dict[int, None] = {}  # by us, in order

    def pause(self) -> list[int]:
        """May be repeated. Returns the processes, parents first."""
        seen: set[int] = set()
        # A process may fork until its signal arrives.
        while not seen.issuperset(found := _below(self._root)):
            for pid in found:
                if pid not in seen and not _is_stopped(pid):
                    self._stopped[pid] = None
                    _send(pid, signal.SIGSTOP)
            seen.update(found)
        return found

    def resume(self) -> None:
        """One that somebody else had stopped stays so."""
        for pid in reversed(self._stopped):
            _send(pid, signal.SIGCONT)
        self._stopped.clear()

    def kill(self) -> None:
        """Children first: the kernel continues a stopped group that loses its parent."""
        for pid in reversed(self.pause()):
            _send(pid, signal.SIGKILL)
