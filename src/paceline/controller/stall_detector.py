"""Detects when the controller has stalled, or its wall clock has been stepped."""

import asyncio
import time

_TICK_SECONDS = 1.0
_STALL_SECONDS = 3.0


class StallDetector:
    """A step of the clock, a stalled process and a machine that slept all show as a late tick."""

    def __init__(self) -> None:
        self._since = self._last = time.time()
        self._tick()

    def since(self, now: float) -> float:
        """Returns the time since which there has been no stall and no step of the clock."""
        # The smallest step back counts, because it leaves stored times that are in the future.
        if not 0 <= now - self._last <= _STALL_SECONDS:
            self._since = now
        self._last = now
        return self._since

    def _tick(self) -> None:
        self.since(time.time())
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
