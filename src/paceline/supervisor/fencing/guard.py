"""Holds a pod's lease, and pauses the container's other processes when the lease expires.

It is a process of its own because the supervisor may be frozen, or stuck on a volume that the same
network cut has taken away. It reads one JSON object a line from the supervisor, and writes a line,
PAUSED or RESUMED, for each change.
"""

import errno
import json
import os
import select
import signal
import socket
import sys
import time
from dataclasses import dataclass, field

from ..process import procfs
from .lease import Lease, ProbeResult, Reachability, Target

PAUSED, RESUMED = b"paused\n", b"resumed\n"
_TRY_SECONDS = 0.4
_TIMEOUT_SECONDS = 2.5
_SCANS = 3
_REFREEZE_SECONDS = 0.2
_ANSWERS: dict[int, ProbeResult] = {0: "accepted", errno.ECONNREFUSED: "refused"}


class Freezer:
    """Pauses, continues or kills what runs beside a supervisor, in any group or session."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._stopped: dict[int, None] = {}  # by us, in order

    def pause(self) -> list[int]:
        """Stops every descendant, and returns them with parents first. May be repeated."""
        seen: set[int] = set()
        # A process may fork until its signal arrives.
        while not seen.issuperset(found := self._processes()):
            for pid in found:
                if pid not in seen and procfs.stat(pid)[:1] != ["T"]:
                    self._stopped[pid] = None
                    procfs.send_signal([pid], signal.SIGSTOP)
            seen.update(found)
        return found

    def resume(self) -> None:
        """Continues the processes, except for any that something else had stopped."""
        procfs.send_signal(reversed(self._stopped), signal.SIGCONT)
        self._stopped.clear()

    def kill(self) -> None:
        """Kills children first: the kernel continues a stopped group that loses its parent."""
        procfs.send_signal(reversed(self.pause()), signal.SIGKILL)

    def _processes(self) -> list[int]:
        found = list(procfs.descendants(self._root))
        if self._root == 1:
            # The container is ours alone. A command of `exec` has its parent outside.
            for session in (pid for pid in procfs.all_pids() if procfs.stat(pid)[1:2] == ["0"]):
                found += [session, *procfs.descendants(session)] if session != 1 else []
        return [pid for pid in found if pid != os.getpid()]


@dataclass
class _Probe:
    """Connections to witnesses that were begun at one time."""

    began: float
    open: dict[socket.socket, Target] = field(default_factory=dict)
    answers: dict[Target, ProbeResult] = field(default_factory=dict)

    def connect(self, target: Target) -> None:
        family = socket.AF_INET6 if ":" in target.host else socket.AF_INET
        try:
            # Never a name: DNS may be away too, and a lookup would block.
            socket.inet_pton(family, target.host)
            connection = socket.socket(family)
        except OSError:
            return
        connection.setblocking(False)
        self.open[connection] = target
        if (code := connection.connect_ex((target.host, target.port))) != errno.EINPROGRESS:
            self._record(connection, code)

    def collect(self) -> None:
        for connection in select.select([], list(self.open), [], 0)[1]:
            self._record(connection, connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def _record(self, connection: socket.socket, code: int) -> None:
        target = self.open.pop(connection)
        connection.close()
        if code in _ANSWERS:
            self.answers[target] = _ANSWERS[code]


class Guard:
    def __init__(self, lease: Lease, reachability: Reachability, freezer: Freezer) -> None:
        self._lease, self._reachability, self._freezer = lease, reachability, freezer
        self._probes: list[_Probe] = []
        self._count = 0  # of tries since witnesses became needed
        self._next_try = 0.0
        self._scans = _SCANS  # probes left to learn which witnesses this pod can reach
        self._unread = b""
        self._is_paused = False

    def run(self) -> None:
        """Runs until the supervisor has exited."""
        while self._read():
            self._collect()
            self._enforce()
            self._probe()
            connections = [each for attempt in self._probes for each in attempt.open]
            select.select([0], connections, [], max(self._wake() - time.monotonic(), 0))

    def _read(self) -> bool:
        while select.select([0], [], [], 0)[0]:
            if not (data := os.read(0, 1 << 16)):
                return False
            *lines, self._unread = (self._unread + data).split(b"\n")
            for message in map(json.loads, lines):
                self._lease.note_supervisor(now := time.monotonic())
                if "lease" in message:
                    self._lease.renew(message["lease"], now)
                if "witnesses" in message:
                    self._reachability.set_witnesses(message["witnesses"])
                    self._scans = _SCANS
        return True

    def _collect(self) -> None:
        for attempt in list(self._probes):
            attempt.collect()
            if self._reachability.is_proven_by(attempt.answers):
                self._lease.extend_by_witness(attempt.began)
            if not attempt.open or time.monotonic() > attempt.began + _TIMEOUT_SECONDS:
                for connection in attempt.open:
                    connection.close()
                self._probes.remove(attempt)

    def _enforce(self) -> None:
        was_paused, self._is_paused = self._is_paused, not self._lease.holds(time.monotonic())
        if self._is_paused:
            self._freezer.pause()  # each time, since the supervisor may have started another
        elif was_paused:
            self._freezer.resume()
        if self._is_paused != was_paused:
            os.write(1, PAUSED if self._is_paused else RESUMED)

    def _probe(self) -> None:
        now = time.monotonic()
        is_needed = now >= self._lease.probe_at
        self._count = self._count if is_needed else 0
        self._scans = 0 if self._reachability.knows_all else self._scans
        if now < self._next_try or not (is_needed or self._scans):
            return
        self._probes.append(attempt := _Probe(now))
        for target in self._reachability.targets(
            self._count if is_needed else _SCANS + 1 - self._scans
        ):
            attempt.connect(target)
        self._next_try, self._count = now + _TRY_SECONDS, self._count + is_needed
        self._scans -= not is_needed

    def _wake(self) -> float:
        if any(not attempt.open for attempt in self._probes):
            return 0  # it was answered at once
        if self._is_paused:
            return time.monotonic() + _REFREEZE_SECONDS
        return min(self._lease.end, max(self._next_try, 0 if self._scans else self._lease.probe_at))


def main() -> None:
    given = json.loads(sys.argv[1])
    reachability = Reachability(given["api"], given["operator"])
    Guard(Lease(given["lease"]), reachability, Freezer(os.getppid())).run()
