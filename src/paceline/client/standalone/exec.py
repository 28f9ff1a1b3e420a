"""Runs the command of `paceline exec` in a replica on this machine."""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import termios
import threading
from collections.abc import Iterator

import psutil

from paceline.client.base import ExecRequest
from paceline.errors import PacelineError
from paceline.home import Home
from paceline.supervisor.files import exec_env


class CannotRunError(PacelineError):
    def __init__(self, command: str, error: OSError) -> None:
        super().__init__(f"cannot run {error.filename or command}: {error.strerror}")
        self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126  # as in a shell


def run_in_replica(home: Home, request: ExecRequest) -> int:
    replicas = os.path.join(home.job_folder(request.job["metadata"]["uid"]), "replicas")
    running = {}
    with contextlib.suppress(FileNotFoundError):
        for name in filter(None, map(re.compile(r"(.+)-(\d+)").fullmatch, os.listdir(replicas))):
            if _is_running(directory := os.path.join(replicas, name[0])):
                running[name[1], int(name[2])] = directory
    directory = running[request.choose(running)]
    with open(os.path.join(directory, exec_env.FILE)) as file:
        place = json.load(file)
    if place["version"] != exec_env.VERSION:
        raise PacelineError("a newer release started this job's replicas; upgrade Paceline")
    env = place["env"] | {name: os.environ[name] for name in ("TERM",) if name in os.environ}
    command = request.command or [os.environ.get("SHELL") or "/bin/sh"]
    with _terminal_kept():
        try:
            child = subprocess.Popen(command, env=env, cwd=place["cwd"])
        except OSError as error:
            raise CannotRunError(command[0], error) from None
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: child.send_signal(number))
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)  # a terminal sends them to the command too
        threading.Thread(target=_end_with_replica, args=(directory, child), daemon=True).start()
        code = child.wait()
    return code if code >= 0 else 128 - code


def _is_running(directory: str, *, wait: bool = False) -> bool:
    try:
        with open(os.path.join(directory, exec_env.LOCK)) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _end_with_replica(directory: str, child: "subprocess.Popen[bytes]") -> None:
    """Kills the command when the replica ends, because its GPUs may go to another job."""
    _is_running(directory, wait=True)
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(child.pid)
        root.suspend()  # or it could end, and we with it, before all that it has started
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.Error):
                process.kill()


@contextlib.contextmanager
def _terminal_kept() -> Iterator[None]:
    """Restores the terminal's modes, which a killed shell or editor leaves changed."""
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
