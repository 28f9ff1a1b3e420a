"""A queue of keys, each of which means "look at this again"."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable

from paceline.errors import PacelineError

_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.02, 30.0

_log = logging.getLogger(__name__)


class WorkQueue:
    """A key waits at most once, and is never in two workers' hands.

    One that is added while it is being handled is handled again. One whose handling raises comes
    back later and later, but news about it is still handled at once.
    """

    def __init__(
        self,
        handle: Callable[[str], Awaitable[None]],
        workers: int,
        can_wait: Callable[[str], bool] = lambda key: False,
    ) -> None:
        """A key that `can_wait` lets all others go first. That is asked each time it is added."""
        self._handle, self._workers, self._can_wait = handle, workers, can_wait
        self._ready: asyncio.PriorityQueue[tuple[bool, int, str]] = asyncio.PriorityQueue()
        self._tickets = itertools.count()
        self._places: dict[str, tuple[bool, int]] = {}
        self._wanted: set[str] = set()
        self._active: set[str] = set()
        self._alarms: dict[str, asyncio.TimerHandle] = {}
        self._back_offs: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: str) -> None:
        self._wanted.add(key)
        place = self._places.get(key)
        moves_up = place and place[0] and not self._can_wait(key)
        if key not in self._active and (place is None or moves_up):
            self._line_up(key)

    def add_after(self, key: str, seconds: float) -> None:
        """Of two times for one key, the earlier wins."""
        loop = asyncio.get_running_loop()
        when = loop.time() + seconds
        if alarm := self._alarms.get(key):
            if alarm.when() <= when:
                return
            alarm.cancel()
        self._alarms[key] = loop.call_at(when, self._ring, key)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(self._workers):
                tasks.create_task(self._work())

    def _line_up(self, key: str) -> None:
        self._places[key] = place = self._can_wait(key), next(self._tickets)
        self._ready.put_nowait((*place, key))

    def _ring(self, key: str) -> None:
        del self._alarms[key]
        self.add(key)

    async def _work(self) -> None:
        while True:
            can_wait, ticket, key = await self._ready.get()
            if self._places.get(key) != (can_wait, ticket):
                continue  # it has moved up since
            del self._places[key]
            self._wanted.remove(key)
            self._active.add(key)
            try:
                await self._handle(key)
                self._back_offs.pop(key, None)
            except Exception as error:
                self._back_off(key, error)
            finally:
                self._active.remove(key)
                if key in self._wanted:
                    self._line_up(key)
            await asyncio.sleep(0)  # neither a full queue nor a handler need ever give way

    def _back_off(self, key: str, error: Exception) -> None:
        pause = self._back_offs.get(key, _FIRST_BACK_OFF)
        self._back_offs[key] = min(2 * pause, _LONGEST_BACK_OFF)
        trace = None if isinstance(error, PacelineError) else error
        _log.warning("%s: %s; trying again in %.2g s", key, error, pause, exc_info=trace)
        self.add_after(key, pause)
