"""Runs a supervisor as a process on the controller's machine."""

import asyncio
import contextlib
import json
import sys
from dataclasses import asdict

from paceline.protocol.messages import MAX_MESSAGE_BYTES, Hello, Identity, Report, Setup

from ..files.replica_files import write_atomically
from ..output.logfile import LogFile
from .base import Log, Platform, StreamPair


class LocalPlatform(Platform):
    address = "127.0.0.1"

    def __init__(self, identity: Identity) -> None:
        self.interpreter = [sys.executable, "-I", "-S"]
        self._path, self._hello = identity["address"], identity["hello"]

    async def connect(self) -> tuple[StreamPair, Hello]:
        return await asyncio.open_unix_connection(self._path, limit=MAX_MESSAGE_BYTES), self._hello

    def open_log(self, setup: Setup) -> Log:
        return LogFile(setup["log_prefix"])

    def save_result(self, setup: Setup, report: Report) -> None:
        with contextlib.suppress(OSError):
            write_atomically(setup["result_file"], json.dumps(asdict(report)))

    def finish(self, report: Report, signal_number: int) -> int:
        return 0  # which tells the controller that no process is left behind
