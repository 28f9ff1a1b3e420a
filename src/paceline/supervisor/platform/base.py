"""Defines what a supervisor needs from the place where it runs."""

import asyncio
from typing import TYPE_CHECKING, Any, Protocol

from paceline.protocol.messages import Hello, Report, Setup

if TYPE_CHECKING:
    from ..context import Context

StreamPair = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Log(Protocol):
    """Stores a replica's output. `source` is a rank, or `@` and a name."""

    def write(self, round_: int, source: str, stream: str, data: bytes) -> None: ...
    def note(self, round_: int, text: str) -> None: ...


class Platform(Protocol):
    """Holds everything that differs between a local process and a pod."""

    address: str  # at which peers reach this replica
    interpreter: list[str]  # the command that runs the supervisor's own Python
    read_timeout: float | None = None  # after this much silence, the supervisor connects again

    async def connect(self) -> tuple[StreamPair, Hello]:
        """Tries once to reach the controller. Also returns the first message. Raises OSError."""

    def on_connection_error(self, error: Exception) -> float:
        """Notes a failed or broken connection. Returns the seconds to wait before the next."""
        return 0.1

    def on_message(self) -> None:
        """Notes that the controller has answered."""
        return

    def open_log(self, setup: Setup) -> Log: ...

    def save_result(self, setup: Setup, report: Report) -> None:
        """Stores the last report for a controller that is down until after the supervisor exits."""

    def finish(self, report: Report, signal_number: int) -> int:
        """Flushes the log, and returns the supervisor's exit code."""

    def complete(self, setup: Setup) -> Setup:
        """Adds the parts of the setup that the controller does not send."""
        return setup

    async def share_caches(self, context: "Context") -> None:
        """Gets the job's compiler caches, and begins to share this replica's caches."""
        return

    def heartbeat(self, *, first: bool = False, last: bool = False) -> dict[str, Any]:
        """Returns the next heartbeat message, which may be a connection's first or last."""
        return {}

    def first_witnesses(self) -> dict[str, Any]:
        """Returns the addresses that the lease's guard can probe before the operator names any."""
        return {}

    def note(self, text: str) -> None:
        """Logs a change of the connection or the lease, on a platform that has a lease."""
        return

    def out_of_memory_kills(self) -> int:
        """Counts the kills by the kernel, where the replica has a memory limit of its own."""
        return 0
