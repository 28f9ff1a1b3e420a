"""What `paceline exec` asks of a back end, and how it is done on this machine."""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import termios
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import psutil

from paceline.client.base import Job
from paceline.errors import InputError, PacelineError
from paceline.home import Home
from paceline.supervisor import entrance

Slot = tuple[str, int]


class Visit(NamedTuple):
    job: Job
    replica: str | None
    role: str | None
    command: Sequence[str]  # none means a shell
    terminal: bool

    def choose(self, running: Collection[Slot]) -> Slot:
        """By default the first of the role that leads, as rank 0 or the launcher is there."""
        name, roles = self.job["metadata"]["name"], self.job["spec"]["roles"]
        if self.role and self.role not in roles:
            raise InputError(f"{name} has no role {self.role}; it has {', '.join(roles)}")
        if not running:
            phase = self.job["status"]["phase"]
            raise PacelineError(f"{name} is {phase}, and no replica of it runs")
        order = ["launcher", "chief", "master", "worker", *roles]
        slots = sorted(running, key=lambda slot: (order.index(slot[0]), slot[1]))
        for role, index in slots:
            if self.role in (None, role) and self.replica in (None, f"{role}-{index}", str(index)):
                return role, index
        known = ", ".join(f"{role}-{index}" for role, index in slots)
        raise InputError(f"{name} has no running replica {self.replica or self.role}; try {known}")


class CannotRunError(PacelineError):
    def __init__(self, command: str, error: OSError) -> None:
        super().__init__(f"cannot run {error.filename or command}: {error.strerror}")
        self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126  # as in a shell


def enter_here(home: Home, visit: Visit) -> int:
    replicas = os.path.join(home.job_folder(visit.job["metadata"]["uid"]), "replicas")
    running = {}
    with contextlib.suppress(FileNotFoundError):
        for name in filter(None, map(re.compile(r"(.+)-(\d+)").fullmatch, os.listdir(replicas))):
            if _lives(folder := os.path.join(replicas, name[0])):
                running[name[1], int(name[2])] = folder
    if not running and visit.job["status"]["phase"] == "Running":
        raise PacelineError("an earlier release started this job's replicas; suspend and resume it")
    folder = running[visit.choose(running)]
    with open(os.path.join(folder, entrance.FILE)) as file:
        place = json.load(file)
    if place["version"] != entrance.VERSION:
        raise PacelineError("a newer release started this job's replicas; upgrade Paceline")
    env = place["env"] | {name: os.environ[name] for name in ("TERM",) if name in os.environ}
    command = visit.command or [os.environ.get("SHELL") or "/bin/sh"]
    with _terminal_kept():
        try:
            child = subprocess.Popen(command, env=env, cwd=place["cwd"])
        except OSError as error:
            raise CannotRunError(command[0], error) from None
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: child.send_signal(number))
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)  # a terminal sends them to the command too
        threading.Thread(target=_end_with_replica, args=(folder, child), daemon=True).start()
        code = child.wait()
    return code if code >= 0 else 128 - code


def _lives(folder: str, *, wait: bool = False) -> bool:
    try:
        with open(os.path.join(folder, entrance.LOCK)) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _end_with_replica(folder: str, child: "subprocess.Popen[bytes]") -> None:
    """As in a pod. The replica's GPUs may be another job's from now on."""
    _lives(folder, wait=True)
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(child.pid)
        root.suspend()  # or it could end, and we with it, before all that it has started
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.Error):
                process.kill()


@contextlib.contextmanager
def _terminal_kept() -> Iterator[None]:
    """A shell or an editor that is killed leaves the terminal in its own modes."""
    modes = None
    with contextlib.suppress(OSError, termios.error):
        modes = termios.tcgetattr(0) if os.tcgetpgrp(0) == os.getpgrp() and os.isatty(1) else None
    try:
        yield
    finally:
        if modes:
            with contextlib.suppress(OSError, termios.error):
                os.tcsetpgrp(0, os.getpgrp())
                termios.tcsetattr(0, termios.TCSADRAIN, modes)
