"""A timer for a deadline on the wall clock."""

import asyncio
from collections.abc import Callable

# Timers run on the monotonic clock and deadlines on the wall clock, which may be stepped.
MAX_SLEEP_SECONDS = 60.0


class Timer:
    def __init__(self) -> None:
        self._handle: asyncio.TimerHandle | None = None

    def set(self, delay: float | None, callback: Callable[[], None]) -> None:
        """Replaces any earlier setting. The callback may come early. A delay of None cancels it."""
        if self._handle:
            self._handle.cancel()
        if delay is not None:
            loop = asyncio.get_running_loop()
            self._handle = loop.call_later(min(delay, MAX_SLEEP_SECONDS), callback)
