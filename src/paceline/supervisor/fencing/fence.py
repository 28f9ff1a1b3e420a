"""Runs the guard of a pod's lease, and forwards the lease's renewals to the guard."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from paceline.protocol.messages import HEARTBEAT_SECONDS, LEASE_SECONDS, encode

from ..paths import PACKAGE_DIR
from ..process.children import Children, Streams
from ..tasks import background
from .guard import PAUSED, Freezer

_ROOT = os.path.dirname(PACKAGE_DIR)
_GUARD = f"import sys; sys.path.append({_ROOT!r}); from {__package__}.guard import main; main()"
_RESTART_SECONDS = 0.1


class Fencing:
    """Does nothing until a lease is granted. A local controller never grants a lease."""

    def __init__(
        self,
        children: Children,
        interpreter: Sequence[str],
        addresses: Callable[[], dict[str, Any]],
        on_change: Callable[[], None],
        on_failure: Callable[[], None],
    ) -> None:
        """`on_failure` is called if paused processes can never be continued."""
        self.is_paused = False
        self._children, self._interpreter, self._addresses = children, interpreter, addresses
        self._on_change, self._on_failure = on_change, on_failure
        self._latest: dict[str, Any] = {}
        self._pipe = -1
        self._task: asyncio.Task[None] | None = None

    def on_message(self, message: dict[str, Any]) -> None:
        if news := {kind: each for kind, each in message.items() if kind in ("lease", "witnesses")}:
            self._latest |= news
            self._send(news)
            if "lease" in news and self._task is None:
                self._task = background(self._keep_guard_running())

    def kill(self) -> None:
        """Kills all descendants without SIGTERM, whose handler might save, and starts no more."""
        self.close()
        self._children.fatal_error = "this replica may have been replaced"
        Freezer(os.getpid()).kill()

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def _send(self, message: dict[str, Any]) -> None:
        if self._pipe >= 0:
            with contextlib.suppress(OSError):
                os.write(self._pipe, encode(message))

    async def _keep_guard_running(self) -> None:
        """Restarts the guard, which a script may kill by mistake with `pkill python`."""
        stamp = self._latest["lease"]
        while not self.is_paused:
            with contextlib.suppress(OSError):
                await self._run_guard(stamp)
            await asyncio.sleep(_RESTART_SECONDS)
            # The witnesses' answers are lost, so the next guard gets the time to probe them again.
            stamp = time.monotonic() - LEASE_SECONDS / 2
        self._on_failure()

    async def _run_guard(self, stamp: float) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            its_input, ours, news, its_output = ends = (*os.pipe(), *os.pipe())
            for end in ends:
                stack.callback(os.close, end)
            given = json.dumps(self._addresses() | {"lease": stamp})
            command = [*self._interpreter, "-c", _GUARD, given]
            guard = self._children.spawn(command, {}, "/", Streams(its_input, its_output, 2))
            os.set_blocking(ours, False)
            loop.add_reader(news, self._read_state, news)
            stack.callback(loop.remove_reader, news)
            self._pipe = ours
            try:
                self._send(self._latest)
                while not (await asyncio.wait([guard.ended], timeout=HEARTBEAT_SECONDS))[0]:
                    self._send({})
                guard.kill_group()
            finally:
                self._pipe = -1

    def _read_state(self, news: int) -> None:
        for line in os.read(news, 1 << 16).splitlines(keepends=True):
            self.is_paused = line == PAUSED
            self._on_change()
