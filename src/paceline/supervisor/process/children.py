"""Starts and reaps the supervisor's processes, and leaves no process behind."""

import asyncio
import contextlib
import ctypes
import errno
import fcntl
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.protocol.messages import Inherited

from . import procfs
from .sigterm_handlers import SigtermHandlers

_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> bool:
    """Makes this process adopt its orphaned descendants. Returns False where that is impossible."""
    if sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


class Streams(NamedTuple):
    stdin: int
    stdout: int
    stderr: int


@dataclass(eq=False)
class Child:
    """The leader of a process group. `ended` gets its exit code, or minus its signal."""

    pid: int
    kill_pipe: int
    ended: asyncio.Future[int] = field(default_factory=asyncio.Future)
    popen: subprocess.Popen[bytes] | None = None

    def signal(self, number: int) -> None:
        if not self.ended.done():
            os.kill(self.pid, number)

    def kill_group(self) -> None:
        if self.kill_pipe >= 0:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self.signal(signal.SIGKILL)
            os.close(self.kill_pipe)
            self.kill_pipe = -1


def _kill_on_close(kill_pipe: int, group: int) -> None:
    """Makes the kernel kill `group` when our end of the pipe closes, even if we are killed."""
    if sys.platform == "linux":
        fcntl.fcntl(kill_pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(kill_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(kill_pipe, fcntl.F_SETFL, os.O_ASYNC)


class Children:
    """Starts and reaps all child processes. It must be the only user of `waitpid`."""

    def __init__(self, out_of_memory_kills: Callable[[], int]) -> None:
        self.out_of_memory_kills = out_of_memory_kills
        self.adopts_orphans = become_subreaper()
        self.ranks: dict[int, int] = {}  # the rank of each child that is a rank, by process id
        self.fatal_error = ""  # why nothing may be started any more
        # It returns the command to run, and may raise OSError.
        self.before_spawn: Callable[[Sequence[str], Mapping[str, str], str], Sequence[str]] = (
            lambda command, *_: command
        )
        self.on_saving: Callable[[], None] = lambda: None  # a kill waits for a process
        self.handlers = SigtermHandlers()
        self._living: dict[int, Child] = {}
        self._reaped = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def spawn(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        streams: Streams,
        keep: Sequence[int] = (),
        umask: int = -1,
    ) -> Child:
        """Raises OSError if the command cannot be started."""
        if self.fatal_error:
            raise OSError(errno.ECANCELED, self.fatal_error, command[0])
        command = self.before_spawn(command, env, cwd)
        theirs, ours = os.pipe()
        try:
            popen = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=streams.stdin,
                stdout=streams.stdout,
                stderr=streams.stderr,
                pass_fds=[theirs, *keep],
                process_group=0,
                umask=umask,
            )
            _kill_on_close(theirs, popen.pid)
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        child = self._living[popen.pid] = Child(popen.pid, ours, popen=popen)
        return child

    def adopt(self, pid: int) -> tuple[Child, int]:
        """Adopts a fork of a warm parent. The caller must send the fork the returned descriptor."""
        os.setpgid(pid, pid)
        theirs, ours = os.pipe()
        _kill_on_close(theirs, pid)
        child = self._living[pid] = Child(pid, ours)
        return child, theirs

    def adopt_orphans(self, leader: Child) -> list[Child]:
        """Adopts the orphans that are left in a process group."""
        found = [pid for pid, group in self._orphans() if group == leader.pid]
        return [self._living.setdefault(pid, Child(pid, -1)) for pid in found]

    def strays(self) -> set[int]:
        """Finds our children that are in no process group of a living child that we started."""
        return {pid for pid, group in self._orphans() if group not in self._living}

    def _orphans(self) -> Iterator[tuple[int, int]]:
        """Yields each child that we have not started or adopted, with its process group."""
        for pid in procfs.own_children() if self.adopts_orphans else ():
            with contextlib.suppress(ProcessLookupError):
                if pid not in self._living:
                    yield pid, os.getpgid(pid)

    async def kill_strays(self, ignored: frozenset[int] = frozenset()) -> None:
        """Returns once the strays are gone. Each death may give us further orphans."""
        while strays := self.strays() - ignored:
            self._reaped.clear()
            procfs.send_signal(strays, signal.SIGKILL)
            await self._reaped.wait()

    async def kill_all(self) -> None:
        living = list(self._living.values())
        for child in living:
            child.kill_group()
            child.signal(signal.SIGKILL)
        if living:
            await asyncio.wait([child.ended for child in living])
        await self.kill_strays()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._living.pop(waited[0], None):
                    code = os.waitstatus_to_exitcode(waited[1])
                    if child.popen:
                        # Otherwise Popen would later wait on an id that may have been reused.
                        child.popen.returncode = code
                    child.ended.set_result(code)
        self._reaped.set()


def apply_inherited(inherited: Inherited) -> None:
    """Applies the submitter's settings to this process and its children, as far as is allowed."""
    os.umask(inherited.get("umask", 0o022))
    if "cpus" in inherited and hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, inherited["cpus"])
    with contextlib.suppress(OSError, KeyError):
        os.setpriority(os.PRIO_PROCESS, 0, inherited["nice"])
    for name, soft in inherited.get("limits", {}).items():
        with contextlib.suppress(OSError, ValueError, AttributeError):
            limit = getattr(resource, name)
            hard = resource.getrlimit(limit)[1]
            resource.setrlimit(limit, (hard if _exceeds(soft, hard) else soft, hard))


def unattainable_settings(inherited: Inherited) -> list[str]:
    """Lists the submitter's settings that no child of this process can have."""
    found = [
        name
        for name, soft in inherited.get("limits", {}).items()
        if _exceeds(soft, resource.getrlimit(getattr(resource, name))[1])
    ]
    nice = os.getpriority(os.PRIO_PROCESS, 0)
    return found + ["niceness"] * (inherited.get("nice", nice) < nice and os.geteuid() != 0)


def _exceeds(soft: int, hard: int) -> bool:
    return hard != resource.RLIM_INFINITY and (soft == resource.RLIM_INFINITY or soft > hard)
