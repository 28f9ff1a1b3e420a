"""Finds the processes of a run, in whatever container, and signals them."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import psutil

from bench.pods import known_inside_as
from chaos.waiting import until
from paceline.protocol.messages import IDENTITY_VARIABLE

_GONE = (OSError, psutil.Error)


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def where(holds: Callable[[psutil.Process], object]) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(*_GONE):
            if holds(process := psutil.Process(pid)) and is_alive(process):
                found.append(process)
    return found


def namespace(pid: int, kind: str) -> str:
    return os.readlink(f"/proc/{pid}/ns/{kind}")


def noted(note: Mapping[str, Any]) -> psutil.Process | None:
    """Returns the live process with the note's `pid` in the PID namespace `pids`, if any."""
    with contextlib.suppress(*_GONE):
        is_here = note["pids"] == namespace(os.getpid(), "pid")
        for process in [psutil.Process(note["pid"])] if is_here else known_inside_as(note["pid"]):
            with contextlib.suppress(*_GONE):
                # On one machine an unrelated process may have reused the id. Its mounts differ.
                is_ours = not is_here or namespace(process.pid, "mnt") == namespace(
                    os.getpid(), "mnt"
                )
                if is_ours and namespace(process.pid, "pid") == note["pids"] and is_alive(process):
                    return process
    return None


def supervisor_of(rank: psutil.Process) -> psutil.Process:
    process = rank
    while parent := process.parent():
        if IDENTITY_VARIABLE in parent.environ():
            return parent
        process = parent
    raise psutil.NoSuchProcess(rank.pid)


def describe(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return f"{process.pid} ({' '.join(process.cmdline())[-120:]})"
    return str(process.pid)


def end(process: psutil.Process, number: int = signal.SIGKILL) -> None:
    """Sends the signal, and waits until the process has ended."""
    process.send_signal(number)
    until(
        lambda: not is_alive(process), f"process {describe(process)} to end after signal {number}"
    )


def freeze(process: psutil.Process) -> None:
    """Sends SIGSTOP, and waits until the process has stopped."""
    process.suspend()
    until(lambda: process.status() == psutil.STATUS_STOPPED, f"process {process.pid} to stop")


@contextlib.contextmanager
def frozen(process: psutil.Process) -> Iterator[None]:
    try:
        freeze(process)
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
