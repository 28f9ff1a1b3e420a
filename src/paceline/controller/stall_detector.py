"""Tells since when the controller has been at work on a clock that ran evenly."""

import asyncio
import time

_TICK_SECONDS = 1.0
_LAPSE_SECONDS = 3.0


class Attention:
    """A step of the clock, a stalled process and a machine that slept all show as a late tick."""

    def __init__(self) -> None:
        self._since = self._last = time.time()
        self._tick()

    def since(self, now: float) -> float:
        # Even the least step back, since it leaves times stored that seem yet to come.
        if not 0 <= now - self._last <= _LAPSE_SECONDS:
            self._since = now
        self._last = now
        return self._since

    def _tick(self) -> None:
        self.since(time.time())
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
