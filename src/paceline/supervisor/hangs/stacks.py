"""Finds a replica's ranks among its processes, and reports what each rank is doing."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline.protocol.messages import Frame, Stack

from ..context import Context
from ..masking.redaction import masked
from ..paths import LAUNCHER_SHIM, SSH_SHIM, SUPERVISOR_DIR
from ..pinning.installer import running_version
from ..process import procfs
from .cpython import Location, UnreadableError, read_stacks

_STATES = {"R": "running", "D": "blocked", "T": "stopped", "t": "traced", "Z": "exiting"}
_MAX_FRAMES, _MAX_THREADS, _MAX_THREAD_FRAMES = 40, 8, 8
_FRAMES_IN_ALL = 2000  # of one replica, so that its report stays small
_MAX_CODE, _MAX_READ = 160, 4096  # characters of a line, after and before it is masked
_READ_SECONDS = 2.0
_reading = threading.Lock()


class Process(NamedTuple):
    rank: int
    pid: int


class Activity(NamedTuple):
    state: str
    busy: float = 0.0  # seconds of processor time, in all threads
    wakeups: int = 0  # of the main thread


def find_ranks(context: Context) -> list[Process]:
    """Finds the ranks that the supervisor has started, and those that a launcher has started."""
    started, relay = context.children.ranks, context.order()["wiring"].get("relay")
    rank_names = relay.get("rank_names", []) if relay else []
    found = [Process(rank, pid) for leader, rank in started.items() for pid in _workers_of(leader)]
    if rank_names:
        found += _launched(os.getpid(), rank_names, set(started))
    return sorted(found)


def activity_of(pid: int) -> Activity:
    fields = procfs.stat(pid)
    if len(fields) < 13:
        return Activity("unknown")
    sleeps = fields[0] == "S" and "nanosleep" in procfs.read(pid, "wchan")
    waits = "sleeping" if sleeps else "waiting"
    switches = procfs.read(pid, "status").partition("\nvoluntary_ctxt_switches:")[2].split()[:1]
    busy = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return Activity(_STATES.get(fields[0], waits), busy, sum(map(int, switches)))


def take(ranks: list[Process]) -> tuple[Stack, ...]:
    """Reads the stacks in a thread, since a process stuck in the kernel blocks its reader."""
    stuck = "its memory cannot be read now"
    stacks = [Stack(rank, pid, activity_of(pid).state, note=stuck) for rank, pid in ranks]

    def read() -> None:
        try:
            for at, stack in enumerate(stacks):
                stacks[at] = _filled(stack, max(_FRAMES_IN_ALL // len(stacks), 4))
        finally:
            _reading.release()

    if _reading.acquire(blocking=False):
        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        reader.join(_READ_SECONDS)
    return tuple(replace(stack, frames=tuple(map(_shortened, stack.frames))) for stack in stacks)


def _shortened(frame: Frame) -> Frame:
    """Masks and cuts a long line. The report is masked later, but a cut value could be missed."""
    is_long = len(frame.code) > _MAX_CODE
    return replace(frame, code=masked(frame.code)[:_MAX_CODE]) if is_long else frame


def _filled(stack: Stack, room: int) -> Stack:
    if not os.path.isdir("/proc/self"):
        return replace(stack, note="stacks can be read only on Linux")
    if not procfs.is_python(stack.pid):
        name = procfs.read(stack.pid, "comm").strip()
        return replace(stack, note=f"{name} is not Python" if name else "it has ended")
    try:
        main, *others = [_trimmed(each) for each in read_stacks(stack.pid) or [[]]]
    except UnreadableError as error:
        return replace(stack, note=str(error))
    main = main[-min(room, _MAX_FRAMES) :]
    others = [each[-_MAX_THREAD_FRAMES:] for each in others if each]
    others = others[: min((room - len(main)) // _MAX_THREAD_FRAMES, _MAX_THREADS)]
    return replace(
        stack,
        frames=tuple(Frame(*location, _source(stack.pid, location)) for location in main),
        threads=tuple(tuple(Frame(*location) for location in each) for each in others),
        note="" if main else "its main thread is not in Python code",
    )


def _trimmed(locations: list[Location]) -> list[Location]:
    return [location for location in locations if not location[0].startswith(f"{SUPERVISOR_DIR}/")]


def _source(pid: int, location: Location) -> str:
    path = running_version(pid, os.path.join(f"/proc/{pid}/cwd", location[0]))
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, errors="replace") as file:
                code = next(itertools.islice(file, location[1] - 1, None), "").strip()
            return code[:_MAX_READ]
    return ""


def _workers_of(leader: int) -> list[int]:
    """Finds the processes that do a rank's work. The rank itself may be a shell or a wrapper."""
    if procfs.is_python(leader):
        return [leader]
    pythons, others, queue = [], [], [leader]
    for pid in queue:
        if not procfs.is_python(pid):
            others += [] if procfs.is_shell(pid) else [pid]
            queue += procfs.children_of(pid)
        elif _is_ours(pid):
            return []  # it has called a launcher, whose ranks are known by themselves
        else:
            pythons.append(pid)
    stopped = [pid for pid in queue if activity_of(pid).state == "stopped"]
    return pythons or stopped[:1] or others[:1] or [leader]


def _launched(parent: int, names: Sequence[str], known: set[int]) -> Iterator[Process]:
    for pid in set(procfs.children_of(parent)) - known:
        variables = dict(v.partition("=")[::2] for v in procfs.read(pid, "environ").split("\0"))
        rank = next((variables[name] for name in names if name in variables), "")
        if rank.isdecimal():
            yield from (
                Process(int(rank[:9]), each) for each in _workers_of(pid) if not _is_ours(each)
            )
        else:
            yield from _launched(pid, names, known)


def _is_ours(pid: int) -> bool:
    return not {LAUNCHER_SHIM, SSH_SHIM}.isdisjoint(procfs.command_of(pid))
