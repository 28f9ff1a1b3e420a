"""Reads facts about processes from Linux's /proc. On other systems it finds no processes."""

import contextlib
import glob
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from paceline.protocol.commands.torchrun import SHELLS

_NAME_CHARACTERS = 15  # the kernel keeps no more of a process's name
_LOG_SUFFIXES = (".log", ".out", ".err", ".txt", ".csv", ".tsv", ".jsonl")


def read(pid: int, name: str) -> str:
    """Returns the text of /proc/PID/NAME, or "" if the file cannot be read."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read().decode(errors="replace")
    return ""


def read_link(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/{name}")
    return ""


def all_pids() -> list[int]:
    with contextlib.suppress(FileNotFoundError):
        return [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    return []


def stat(pid: int) -> list[str]:
    """Returns the fields that follow the process's name: its state, its parent, and so on."""
    return read(pid, "stat").rpartition(")")[2].split()


def command_of(pid: int) -> list[str]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read()).split("\0")
    return []


def program_of(pid: int) -> str:
    return os.path.basename(read_link(pid, "exe"))


def is_shell(pid: int) -> bool:
    return program_of(pid) in (*SHELLS, "busybox")


def is_python(pid: int) -> bool:
    return (program_of(pid) or read(pid, "comm")).startswith("python")


def parent_of(pid: int) -> int:
    """Returns 0 for a process that has ended."""
    fields = stat(pid)
    return int(fields[1]) if fields[1:] and fields[0] != "Z" else 0


def ancestors(pid: int) -> list[int] | None:
    """Lists the processes between this process and `pid`, or returns None if `pid` is not below."""
    found: list[int] = []
    while (pid := parent_of(pid)) > 0:
        if pid == os.getpid():
            return found
        found.insert(0, pid)
    return None


def own_children() -> list[int]:
    """Lists the children of this process, including children that have not been reaped."""
    me = os.getpid()
    if os.path.exists(f"/proc/{me}/task/{me}/children"):  # not every kernel has this file
        return [int(pid) for pid in read(me, f"task/{me}/children").split()]
    return [pid for pid in all_pids() if stat(pid)[1:2] == [str(me)]]


def children_of(pid: int) -> list[int]:
    if listings := glob.glob("task/*/children", root_dir=f"/proc/{pid}"):
        return [int(child) for name in listings for child in read(pid, name).split()]
    return [child for child, _ in _by_parent().get(pid, ())]


def descendants(root: int = 0) -> dict[int, str]:
    """Maps each process below `root`, or below this process, to its name. Parents come first."""
    children = _by_parent()
    found = list(children.get(root or os.getpid(), ()))
    for pid, _ in found:
        found.extend(children.get(pid, ()))
    return dict(found)


def running(programs: Collection[str]) -> list[int]:
    """Lists the descendants of this process that run one of the programs."""
    names = {name[:_NAME_CHARACTERS] for name in programs}
    return [pid for pid, name in descendants().items() if name in names]


def ranks_below(daemons: Collection[str]) -> set[int]:
    """Finds the processes that a launcher's daemons have started, directly or through shells."""
    below, names = _by_parent(), {name[:_NAME_CHARACTERS] for name in daemons}

    def search(parent: int, *, found_daemon: bool) -> Iterator[int]:
        for pid, name in below.get(parent, ()):
            if found_daemon and name not in names and not is_shell(pid):
                yield pid
            else:
                yield from search(pid, found_daemon=found_daemon or name in names)

    return set(search(os.getpid(), found_daemon=False))


def end_of_pipeline(pid: int, shells: Collection[int]) -> int:
    """Finds `b` in `torchrun | a | b`. The shell takes the exit code of that process."""
    readers = {_pipe(child, 0): child for child in all_pids() if parent_of(child) in shells}
    # After `exec > >(tee log)`, that pipe is no part of a pipeline, and the traps print to it.
    for shared in ("", *(_pipe(shell, 1) for shell in shells)):
        readers.pop(shared, None)
    last = 0
    while reader := readers.pop(_pipe(last or pid, 1), 0):
        last = reader
    return last


def is_writing(pid: int, seconds: float) -> bool:
    """Says whether a process has written to an open file in the last `seconds`, except a log."""
    for path in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError, IndexError):
            fd = int(os.path.basename(path))
            flags = int(read(pid, f"fdinfo/{fd}").split()[3], 8) & (os.O_ACCMODE | os.O_APPEND)
            is_file = fd > 2 and flags == os.O_WRONLY and os.path.isfile(path)
            is_log = os.readlink(path).endswith(_LOG_SUFFIXES)
            if is_file and not is_log and time.time() - os.path.getmtime(path) < seconds:
                return True
    return False


def send_signal(pids: Iterable[int], number: int) -> None:
    """Skips a process that has ended, or that belongs to another user."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _pipe(pid: int, fd: int) -> str:
    target = read_link(pid, f"fd/{fd}")
    return target if target.startswith("pipe:") else ""


def _by_parent() -> dict[int, list[tuple[int, str]]]:
    found = defaultdict(list)
    for pid in all_pids():
        head, _, rest = read(pid, "stat").rpartition(")")
        fields = rest.split()
        if fields[1:] and fields[0] != "Z":
            found[int(fields[1])].append((pid, head.partition("(")[2]))
    return found
