"""Signals and inspects the processes of jobs.

Conformance tests reach processes only through `user.host`, and name them by their ids. A back end
whose replicas run on another machine gives its `User` another class with these methods.
"""

import contextlib
import os
import signal
from pathlib import Path

import psutil


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class LocalHost:
    """This machine. The pods of the test cluster also run here."""

    alive = staticmethod(alive)

    def kill(self, pid, number=signal.SIGKILL):
        os.kill(pid, number)

    def is_stopped(self, pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() == psutil.STATUS_STOPPED
        return False

    def command_line(self, pid):
        """Returns no words if the process has ended."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).cmdline()
        return []

    def resident_bytes(self, pid):
        return psutil.Process(pid).memory_info().rss

    def parent(self, pid):
        return psutil.Process(pid).ppid()

    def children(self, pid, naming, *, recursive=False):
        """Returns the children with a word that ends in `naming`, the oldest first."""
        found = psutil.Process(pid).children(recursive)
        found.sort(key=lambda process: (process.create_time(), process.pid))
        return [p.pid for p in found if any(w.endswith(naming) for w in self.command_line(p.pid))]

    def read(self, pid, path):
        """Returns the mode and the text of a file, as the process sees that file."""
        file = Path(f"/proc/{pid}/root{path}")
        return file.stat().st_mode, file.read_text()
