"""A grace period that several steps of a stop share."""

import asyncio


class Countdown:
    def __init__(self) -> None:
        self.over: asyncio.Future[None] = asyncio.Future()
        self._grace = float("inf")
        self._started = False
        self._timer: asyncio.TimerHandle | None = None

    def stop(self, grace: float) -> None:
        """As `Group.stop`, so that a round can shorten it."""
        self._grace = min(grace, self._grace)
        if self._started:
            self._run_out_in(grace)

    def start(self, usual: float) -> None:
        self._started = True
        self._run_out_in(min(usual, self._grace))

    def _run_out_in(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if self._timer is None or loop.time() + seconds < self._timer.when():
            self._timer = loop.call_later(seconds, self._end)

    def _end(self) -> None:
        if not self.over.done():
            self.over.set_result(None)
