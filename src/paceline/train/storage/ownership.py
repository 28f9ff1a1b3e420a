"""Locks a directory for one live run, which DIRECTORY/owner.json names.

The owner holds a lock on that file, which the kernel frees when the owner dies. Not every shared
file system shows a lock to other machines, so the owner also touches the file every second.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

from ..messages import DirectoryError, log_once
from .rounds import current_job

_VERSION = 1
_NAME = "owner.json"
_TOUCH_SECONDS, _SILENT_SECONDS, _POLL_SECONDS = 1.0, 10.0, 0.1

_held: dict[Path, DirectoryLock] = {}


def _text(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _identity(version: int) -> dict[str, Any]:
    job, round_ = current_job()
    return {
        "version": _VERSION,
        "job": job,
        "jobRound": round_,
        "membership": version,
        "host": socket.gethostname(),
        "machine": _text("/etc/machine-id"),
        "boot": _text("/proc/sys/kernel/random/boot_id"),
        "pid": os.getpid(),
        "memory": os.environ.get("PACELINE_MEMORY", ""),
    }


def _try_lock(descriptor: int) -> bool | None:
    """Returns whether it got the lock, or None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return None
    return True


class DirectoryLock:
    """Takes the directory, or raises DirectoryError. One rank does this for its whole run."""

    def __init__(self, directory: Path, version: int = 0) -> None:
        """`version` is that of the round's membership, in which a rank may have a successor."""
        self._path, self._version = directory.resolve() / _NAME, version
        self._descriptor = -1
        self._released = threading.Event()
        self.earlier: dict[str, Any] = {}  # the record of the last owner
        if ours := _held.get(self._path):
            ours.release()
        try:
            while not self._take():
                pass
        except OSError as error:
            # A full or read-only disk takes no checkpoint either, and that is reported later.
            log_once(f"cannot write {self._path}: {error.strerror}")
            return
        _held[self._path] = self
        threading.Thread(target=self._keep_touching, daemon=True).start()

    def release(self) -> None:
        if self._descriptor < 0:
            return
        with contextlib.suppress(OSError):
            os.utime(self._descriptor, (0, 0))  # so that no other machine waits for a touch
        self._forget()

    def _forget(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        _held.pop(self._path, None)
        self._released.set()
        with contextlib.suppress(OSError):
            os.close(descriptor)

    def _take(self) -> bool:
        """Takes the file. Returns False if another process has replaced it in the meantime."""
        me = _identity(self._version)
        is_anothers = self._path.exists() and not os.access(self._path, os.W_OK)
        with self._path.open("rb" if is_anothers else "a+b") as file:
            has_lock = _try_lock(file.fileno())
            file.seek(0)
            try:
                self.earlier = dict(json.load(file))
            except (ValueError, TypeError):
                self.earlier = {}
            is_live = self._is_live(me, has_lock)
            if not os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
                return False
            if is_live:
                raise DirectoryError(self._refusal())
            # A new file, because an earlier round of this job may still hold the old one's lock.
            draft = self._path.with_suffix(f".{os.urandom(4).hex()}.new")
            descriptor = os.open(draft, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                _try_lock(descriptor)
                os.write(descriptor, json.dumps(me).encode())
                os.close(os.dup(descriptor))  # NFS shows a file to other machines when it is closed
                draft.replace(self._path)
            except OSError:
                os.close(descriptor)
                draft.unlink(missing_ok=True)
                raise
        self._descriptor = descriptor
        return True

    def _is_live(self, me: dict[str, Any], has_lock: bool | None) -> bool:
        def is_same(*names: str) -> bool:
            return all(self.earlier.get(name) == me[name] for name in names)

        when = self.earlier.get("jobRound", 0), self.earlier.get("membership", 0)
        if me["job"] and is_same("job") and when < (me["jobRound"], me["membership"]):
            return False  # the controller has ended that round, and rounds.json stops its writes
        if not self.earlier or (is_same("boot") and has_lock is not None):
            return has_lock is False
        if is_same("host", "machine") and not is_same("boot"):
            return False  # this machine has started again since
        return self._is_touched()

    def _is_touched(self) -> bool:
        """Waits for the next touch, unless the file server's clock shows that the last is old."""
        probe = self._path.with_suffix(f".{os.urandom(4).hex()}.new")
        probe.touch()
        now = _touched(probe)
        probe.unlink()
        last = _touched(self._path)
        deadline = time.monotonic() + min(_SILENT_SECONDS, last + _SILENT_SECONDS - now)
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if (latest := _touched(self._path)) != last:
                return latest > last
        return False

    def _refusal(self) -> str:
        owner, who = self.earlier, "another process"
        if owner:
            who = f"process {owner.get('pid')} on {owner.get('host')}"
            who += f" (job {owner['job']})" if owner.get("job") else ""
        return (
            f"{self._path.parent} belongs to a run that is still live: {who}. Give this run its "
            "own directory, or stop that run. To evaluate its model, read a checkpoint "
            "with torch.load"
        )

    def _keep_touching(self) -> None:
        while not self._released.wait(_TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._descriptor)


def _touched(path: Path) -> float:
    with path.open("rb") as file:  # opening a file makes NFS ask the server
        return os.fstat(file.fileno()).st_mtime


def _release_all() -> None:
    for each in list(_held.values()):
        each.release()


def _forget_all() -> None:
    """Closes the locks in a child. A DataLoader worker may outlive a rank that was killed."""
    for each in list(_held.values()):
        each._released = threading.Event()  # a thread of the parent may have held its lock
        each._forget()


atexit.register(_release_all)
os.register_at_fork(after_in_child=_forget_all)
