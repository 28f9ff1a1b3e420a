"""Makes sure that a state directory has one controller, however many are started at once."""

import contextlib
import fcntl
import os
import socket
import time
from dataclasses import dataclass

from paceline.errors import PacelineError
from paceline.home import Home

_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Held:
    file_locks: bool  # whether the state directory's file system has them


def acquire(home: Home) -> Held | None:
    """None if another controller is serving. The locks last as long as this process."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not _is_served(home):
        if held := _try(home):
            return held
        if time.monotonic() > deadline:
            raise PacelineError(f"another controller holds {home.state} but does not answer")
        time.sleep(0.02)
    return None


def _is_served(home: Home) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return home.has_runtime() and probe.connect_ex(home.api_socket) == 0


def _try(home: Home) -> Held | None:
    """Two locks: /tmp can be emptied or be another container's, and not all NFS mounts lock."""
    home.make_runtime()
    with contextlib.ExitStack() as on_failure:
        try:
            # Locking the directory itself also keeps systemd-tmpfiles from clearing it.
            runtime = os.open(home.runtime, os.O_RDONLY)
            on_failure.callback(os.close, runtime)
            fcntl.flock(runtime, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(runtime), os.stat(home.runtime)):
                return None
        except (BlockingIOError, FileNotFoundError):
            return None
        state = os.open(os.path.join(home.state, "controller.lock"), os.O_RDWR | os.O_CREAT, 0o600)
        on_failure.callback(os.close, state)
        try:
            fcntl.flock(state, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file_locks = True
        except BlockingIOError:
            return None
        except OSError:
            file_locks = False
        on_failure.pop_all()
    return Held(file_locks)
