"""The process that holds a pod's lease, and pauses all else below the supervisor when it lapses.

It is a process of its own because the supervisor may be frozen, or stuck on a volume that the same
network cut has taken away. It reads one JSON object a line from the supervisor, and writes a line,
PAUSED or RESUMED, for each change.
"""

import errno
import json
import os
import select
import socket
import sys
import time
from dataclasses import dataclass, field

from ..freezing import Freezer
from .lease import Answer, Lease, Reach, Target

PAUSED, RESUMED = b"paused\n", b"resumed\n"
_TRY_SECONDS = 0.4
_PATIENCE_SECONDS = 2.5
_SURVEY_TRIES = 3
_REFREEZE_SECONDS = 0.2
_ANSWERS: dict[int, Answer] = {0: "accepted", errno.ECONNREFUSED: "refused"}


@dataclass
class _Try:
    """Connections that were begun at one time."""

    began: float
    open: dict[socket.socket, Target] = field(default_factory=dict)
    answers: dict[Target, Answer] = field(default_factory=dict)

    def ask(self, target: Target) -> None:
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
            self._settle(connection, code)

    def collect(self) -> None:
        for connection in select.select([], list(self.open), [], 0)[1]:
            self._settle(connection, connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def close(self) -> None:
        for connection in self.open:
            connection.close()

    def _settle(self, connection: socket.socket, code: int) -> None:
        target = self.open.pop(connection)
        connection.close()
        if code in _ANSWERS:
            self.answers[target] = _ANSWERS[code]


class Guard:
    def __init__(self, lease: Lease, reach: Reach, freezer: Freezer) -> None:
        self._lease, self._reach, self._freezer = lease, reach, freezer
        self._tries: list[_Try] = []
        self._count = 0  # of tries since witnesses became needed
        self._next_try = 0.0
        self._surveys = _SURVEY_TRIES  # tries left to learn which witnesses this pod can reach
        self._unread = b""
        self._is_paused = False

    def run(self) -> None:
        """Returns when the supervisor has gone."""
        while self._read():
            self._collect()
            self._enforce()
            self._ask()
            connections = [each for attempt in self._tries for each in attempt.open]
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
                    self._reach.follow(message["witnesses"])
                    self._surveys = _SURVEY_TRIES
        return True

    def _collect(self) -> None:
        for attempt in list(self._tries):
            attempt.collect()
            if self._reach.is_proven_by(attempt.answers):
                self._lease.vouch(attempt.began)
            if not attempt.open or time.monotonic() > attempt.began + _PATIENCE_SECONDS:
                attempt.close()
                self._tries.remove(attempt)

    def _enforce(self) -> None:
        was_paused, self._is_paused = self._is_paused, not self._lease.holds(time.monotonic())
        if self._is_paused:
            self._freezer.pause()  # each time, since the supervisor may have started another
        elif was_paused:
            self._freezer.resume()
        if self._is_paused != was_paused:
            os.write(1, PAUSED if self._is_paused else RESUMED)

    def _ask(self) -> None:
        now = time.monotonic()
        is_needed = now >= self._lease.ask_at
        self._count = self._count if is_needed else 0
        self._surveys = 0 if self._reach.knows_all else self._surveys
        if now < self._next_try or not (is_needed or self._surveys):
            return
        self._tries.append(attempt := _Try(now))
        for target in self._reach.targets(
            self._count if is_needed else _SURVEY_TRIES + 1 - self._surveys
        ):
            attempt.ask(target)
        self._next_try, self._count = now + _TRY_SECONDS, self._count + is_needed
        self._surveys -= not is_needed

    def _wake(self) -> float:
        if any(not attempt.open for attempt in self._tries):
            return 0  # it was answered at once
        if self._is_paused:
            return time.monotonic() + _REFREEZE_SECONDS
        return min(self._lease.end, max(self._next_try, 0 if self._surveys else self._lease.ask_at))


def main() -> None:
    given = json.loads(sys.argv[1])
    api, operator = given["api"], given["operator"]
    reach = Reach(api and (api[0], api[1]), (operator[0], operator[1]))
    Guard(Lease(given["lease"]), reach, Freezer(os.getppid())).run()
