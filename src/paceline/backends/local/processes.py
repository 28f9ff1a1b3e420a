"""Starts and watches supervisor processes, and kills what a dead supervisor has left behind.

A process id alone is never trusted: another process may have got it since it was stored.
"""

import asyncio
import contextlib
import errno
import os
import signal
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence

import psutil

from paceline.backends.local.limits import max_replicas
from paceline.protocol.messages import IDENTITY_VARIABLE, MARK_VARIABLE
from paceline.supervisor.process.children import become_subreaper

_POLL_SECONDS = 0.1
_PIDFD_SHARE = 16  # pidfds take at most 1/16 of the descriptors, as connections need them
OnExit = Callable[[int | None], None]  # with the exit status, where we are the parent


class Processes:
    def __init__(self) -> None:
        # The orphans of a killed supervisor become our children, even if they have no mark.
        become_subreaper()
        self._children: dict[int, tuple[subprocess.Popen[bytes], OnExit]] = {}
        self._adopted: dict[int, psutil.Process] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(self, command: Sequence[str], env: Mapping[str, str], on_exit: OnExit) -> int:
        # Whoever started us waits for our standard output to close, so no child may hold it.
        child = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True
        )
        self._children[child.pid] = child, on_exit
        return child.pid

    async def run(self, command: Sequence[str]) -> int:
        """Runs a command. `subprocess` cannot get an exit status, as this class reaps children."""
        ended: asyncio.Future[int | None] = asyncio.Future()
        self.start(command, os.environ, ended.set_result)
        return await asyncio.shield(ended) or 0

    def adopt(self, pid: int, mark: str, on_exit: OnExit) -> bool:
        """Watches an earlier controller's supervisor. Returns False unless `pid` has this mark."""
        try:
            process = psutil.Process(pid)
            env = process.environ()
        except (psutil.Error, ValueError):
            return False
        if env.get(MARK_VARIABLE) != mark or IDENTITY_VARIABLE not in env:
            return False
        self._adopted[pid] = process
        loop = asyncio.get_running_loop()

        def ended(fd: int | None = None) -> None:
            if fd is not None:
                loop.remove_reader(fd)
                os.close(fd)
            del self._adopted[pid]
            on_exit(None)

        def poll() -> None:
            try:
                is_alive = _is_alive(process)
            except OSError:  # out of descriptors
                is_alive = True
            loop.call_later(_POLL_SECONDS, poll) if is_alive else ended()

        if _PIDFD_SHARE * len(self._adopted) > max_replicas():
            loop.call_soon(poll)
            return True
        try:
            fd = os.pidfd_open(pid)
            loop.add_reader(fd, ended, fd)
        except (AttributeError, OSError):
            loop.call_soon(poll)
        return True

    def signal(self, pid: int, number: int) -> None:
        if pid in self._children:
            os.kill(pid, number)  # not reaped yet, so the id is still its own
        elif pid in self._adopted:
            with contextlib.suppress(psutil.Error, OSError):
                self._adopted[pid].send_signal(number)  # psutil checks that it is the same one

    async def sweep(self, marks: Collection[str], sessions: Collection[int]) -> None:
        """Kills all orphans and all processes with these marks or session ids, and waits."""
        pause = 0.002
        while True:
            try:
                found = await asyncio.to_thread(_candidates, marks, sessions)
            except OSError:  # out of descriptors, so nothing is known yet
                await asyncio.sleep(_POLL_SECONDS)
                continue
            orphans = [process for process in found if process.pid not in self._children]
            if not orphans:
                return
            for process in orphans:
                with contextlib.suppress(psutil.Error, OSError):
                    process.kill()
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                if waited[0] in self._children:
                    child, on_exit = self._children.pop(waited[0])
                    child.returncode = os.waitstatus_to_exitcode(waited[1])
                    on_exit(child.returncode)


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose first thread has ended shows as a zombie while the others go on.
        ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not ended
    except psutil.Error:
        return False


def _candidates(marks: Collection[str], sessions: Collection[int]) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        try:
            process = psutil.Process(pid)
            ours = os.getsid(pid) in sessions or process.ppid() == os.getpid()
            if (ours or process.environ().get(MARK_VARIABLE) in marks) and _is_alive(process):
                found.append(process)
        except (psutil.Error, OSError) as error:
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                raise
    return found
