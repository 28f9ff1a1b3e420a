"""Tells the supervisor what this rank is doing, and learns from it which ranks form the group."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from .. import sigterm, supervisor_client

VARIABLE, JOIN_VARIABLE = "PACELINE_IN_PLACE", "PACELINE_JOIN"
_SIGNAL_SECONDS = 0.1  # between two looks at the flag of SIGTERM
_ENDING_SECONDS = 10.0


class Member(NamedTuple):
    """One process of a rank. Its replacement has another port."""

    rank: int
    host: str
    port: int  # of its store


class Membership(NamedTuple):
    """As `Membership` in Paceline's protocol."""

    version: int = 0
    size: int = 0
    members: tuple[Member, ...] = ()
    rank: int | None = None
    leaving: tuple[int, ...] = ()
    enough: bool = True
    ending: bool = False
    address: str = ""
    key: str = ""


class MembershipClient:
    """The connection to the supervisor. A thread receives each new membership."""

    def __init__(self) -> None:
        self.latest = Membership()
        self.on_change: Callable[[Membership], None] = lambda _: None
        self._changed = threading.Condition()
        self._state: dict[str, Any] = {}
        self._socket = supervisor_client.connect(blocking=True)
        self._encode = functools.partial(
            supervisor_client.encode, "watch", "membership", rank=os.environ["RANK"]
        )
        # The supervisor takes an open connection for a live rank, so a worker must not keep it.
        os.register_at_fork(after_in_child=lambda: _close(self._socket.detach()))
        self.report(stage="setup")
        threading.Thread(target=self._receive, daemon=True).start()
        self.wait(lambda latest: bool(latest.size))

    def report(self, **changes: Any) -> None:
        if (state := {**self._state, **changes}) != self._state:
            self._state = state
            with contextlib.suppress(OSError):  # the thread notices that the supervisor is gone
                self._socket.sendall(self._encode(state))

    def wait(self, holds: Callable[[Membership], object], seconds: float = math.inf) -> Membership:
        """Returns the membership when the condition holds, the round ends, or the time is over."""
        deadline = time.monotonic() + seconds
        with self._changed:
            while not (holds(self.latest) or self.latest.ending) and time.monotonic() < deadline:
                self._changed.wait(min(_SIGNAL_SECONDS, seconds))
            return self.latest

    def ask_for_restart(self, reason: str) -> None:
        if not self.latest.ending:
            self.report(fallback=reason)

    def exit_for_restart(self, reason: str) -> NoReturn:
        """Exits when the round is ending. An earlier exit would count as a failure of this rank."""
        self.ask_for_restart(reason)
        self.wait(lambda _: sigterm.is_received(), _ENDING_SECONDS)
        exit_stopped()

    def _receive(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._socket.makefile("rb") as lines:
            for line in lines:
                told = {k: v for k, v in json.loads(line).items() if k in Membership._fields}
                told["members"] = tuple(sorted(Member(*each) for each in told.get("members", ())))
                self._set(Membership(**told))
        self._set(self.latest._replace(ending=True))

    def _set(self, membership: Membership) -> None:
        with self._changed:
            self.latest = membership
            self.on_change(membership)
            self._changed.notify_all()


def exit_stopped() -> NoReturn:
    """A joiner runs no `finally` block or exit handler, which could save its untrained weights."""
    if not os.environ.get(JOIN_VARIABLE):
        sigterm.exit_stopped()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(sigterm.EXIT_CODE)


def _close(descriptor: int) -> None:
    if descriptor >= 0:
        os.close(descriptor)


@functools.cache
def client() -> MembershipClient:
    return MembershipClient()
