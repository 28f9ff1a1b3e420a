"""All that depends on where the supervisor lives. This is the case of a local process."""

import asyncio
import contextlib
import json
import os
import sys
from dataclasses import asdict
from typing import Any, Protocol

from paceline.protocol.messages import MAX_MESSAGE_BYTES, Hello, Identity, Report, Setup

from ..output.logfile import LogFile

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Log(Protocol):
    def write(self, round_: int, source: str, stream: str, data: bytes) -> None: ...
    def note(self, round_: int, text: str) -> None: ...


class Habitat:
    address = "127.0.0.1"
    # How long the controller may be silent before the connection is made anew.
    patience: float | None = None

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self.interpreter = [sys.executable, "-I", "-S"]

    async def connect(self) -> tuple[Connection, Hello]:
        path = self._identity["address"]
        connection = await asyncio.open_unix_connection(path, limit=MAX_MESSAGE_BYTES)
        return connection, self._identity["hello"]

    def reached(self) -> None:
        """The controller has answered."""

    def refused(self, why: str) -> None:
        """The controller has answered that we must go."""

    def lost(self, error: Exception) -> float:
        """Returns how long to wait before connecting again."""
        return 0.1

    def news(self, *, first: bool = False, last: bool = False) -> dict[str, Any]:
        """What a heartbeat carries. `first` and `last` are those of a connection."""
        return {}

    def first_witnesses(self) -> dict[str, Any]:
        """The addresses that a lease's guard can ask without being told of any."""
        return {}

    def note(self, text: str) -> None:
        """Says something about the link, in the replica's log."""

    def complete(self, setup: Setup) -> Setup:
        return setup

    def open_log(self, setup: Setup) -> Log:
        return LogFile(setup["log_prefix"])

    def out_of_memory_kills(self) -> int:
        """A count that rises with each, where the replica has a memory limit of its own."""
        return 0

    def keep_result(self, setup: Setup, report: Report) -> None:
        """For a controller that is away until after we have gone."""
        path = setup["result_file"]
        with contextlib.suppress(OSError):
            with open(path + ".new", "w") as file:
                json.dump(asdict(report), file)
            os.replace(path + ".new", path)

    def farewell(self, report: Report, signal_number: int) -> int:
        """Returns our exit code. 0 tells the controller that we have left no process behind."""
        return 0
