"""Starts the local controller in the background, unless one is running.

Standard output stays open until a controller serves. Any text on it says why none can start.
"""

import contextlib
import fcntl
import gc
import os
import socket
import sys
import time

from paceline.errors import PacelineError
from paceline.home import Home

_TIMEOUT_SECONDS = 60


def _main() -> None:
    if os.fork():
        os._exit(0)  # the controller must outlive the command that has started it
    os.umask(0o077)
    home = Home()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not _is_served(home):
        if (file_locks := _lock(home)) is not None:
            return _serve(home, file_locks)
        if time.monotonic() > deadline:
            raise PacelineError(f"another controller holds {home.state} but does not answer")
        time.sleep(0.02)
    return None


def _serve(home: Home, file_locks: bool) -> None:
    with open(home.controller_log, "ab") as log:
        os.dup2(log.fileno(), 2)
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # looking for them reads every installed package
    gc.disable()  # until it serves, because imports make no garbage
    # Only now, so that a process that loses the lock does not wait for the imports.
    from paceline.backends.standalone.daemon import serve

    serve(home, file_locks, on_ready=lambda: os.dup2(2, 1))


def _is_served(home: Home) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return home.has_runtime() and probe.connect_ex(home.api_socket) == 0


def _lock(home: Home) -> bool | None:
    """Takes the locks for the life of this process. Returns None if another process holds them.

    Otherwise it returns whether the state directory's file system has locks. There are two locks,
    because /tmp can be emptied or be another container's, and not all NFS mounts have locks.
    """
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
    return file_locks


try:
    _main()
except (PacelineError, OSError) as error:
    sys.stdout.write(str(error))
    sys.exit(1)
