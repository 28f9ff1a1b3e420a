"""Detects when the controller has stalled, or its wall clock has been stepped."""

import asyncio
import math
import time
from collections import deque

_TICK_SECONDS = 1.0
_STALL_SECONDS = 3.0
_MAX_STALLS = 100  # a tick lies between two stalls, so they span more than any limit of silence


class StallDetector:
    """A step of the clock, a stalled process and a machine that slept all show as a late tick."""

    def __init__(self) -> None:
        self._since = self._last = time.time()
        self._last_monotonic = time.monotonic()
        # When each stall began and ended, on the monotonic clock. The first is before the start.
        self.stalls = deque([(-math.inf, self._last_monotonic)], _MAX_STALLS)
        self._tick()

    def since(self, now: float) -> float:
        """Returns the time since which there has been no stall and no step of the clock."""
        # The smallest step back counts, because it leaves stored times that are in the future.
        if not 0 <= now - self._last <= _STALL_SECONDS:
            self._since = now
        if (monotonic := time.monotonic()) > self._last_monotonic + _STALL_SECONDS:
            self.stalls.append((self._last_monotonic + _TICK_SECONDS, monotonic))
        self._last, self._last_monotonic = now, monotonic
        return self._since

    def _tick(self) -> None:
        self.since(time.time())
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
