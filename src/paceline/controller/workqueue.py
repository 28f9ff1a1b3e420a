"""Queues of keys. A key in a queue means that its object must be reconciled again."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable

from paceline.errors import PacelineError

# Timers run on the monotonic clock and deadlines on the wall clock, which may be stepped.
MAX_SLEEP_SECONDS = 60.0
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.02, 30.0
_THROTTLE_FACTOR = 4  # so that such a job takes at most a fifth of the processor
_SHORTEST_PAUSE = 0.01

_log = logging.getLogger(__name__)


class WorkQueue:
    """Hands keys to workers. A key waits at most once, and only one worker handles it at a time.

    A key that is added while it is being handled is handled again. A key whose handler raises is
    retried with a growing back-off, but `add` still has it handled at once.
    """

    def __init__(
        self,
        handle: Callable[[str], Awaitable[None]],
        workers: int,
        can_wait: Callable[[str], bool] = lambda key: False,
        max_back_off: float = _LONGEST_BACK_OFF,
    ) -> None:
        """Other keys go before a key that `can_wait`, which is asked each time a key is added."""
        self._max_back_off = max_back_off
        self._handle, self._workers, self._can_wait = handle, workers, can_wait
        self._ready: asyncio.PriorityQueue[tuple[bool, int, str]] = asyncio.PriorityQueue()
        self._tickets = itertools.count()
        self._places: dict[str, tuple[bool, int]] = {}
        self._wanted: set[str] = set()
        self._active: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._back_offs: dict[str, tuple[float, str]] = {}  # the next pause, and the last error

    def __len__(self) -> int:
        return len(self._wanted)

    def __contains__(self, key: str) -> bool:
        return key in self._wanted

    def add(self, key: str) -> None:
        self._wanted.add(key)
        place = self._places.get(key)
        moves_up = place and place[0] and not self._can_wait(key)
        if key not in self._active and (place is None or moves_up):
            self._push(key)

    def add_after(self, key: str, seconds: float) -> None:
        """Adds the key after a delay, or sooner. Of two times for one key, the earlier wins."""
        loop = asyncio.get_running_loop()
        when = loop.time() + min(seconds, MAX_SLEEP_SECONDS)
        if timer := self._timers.get(key):
            if timer.when() <= when:
                return
            timer.cancel()
        self._timers[key] = loop.call_at(when, self._expire, key)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(self._workers):
                tasks.create_task(self._work())

    def _push(self, key: str) -> None:
        self._places[key] = place = self._can_wait(key), next(self._tickets)
        self._ready.put_nowait((*place, key))

    def _expire(self, key: str) -> None:
        del self._timers[key]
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
                    self._push(key)
            await asyncio.sleep(0)  # a full queue with quick handlers would block the event loop

    def _back_off(self, key: str, error: Exception) -> None:
        pause, logged = self._back_offs.get(key, (_FIRST_BACK_OFF, ""))
        self._back_offs[key] = min(2 * pause, self._max_back_off), repr(error)
        if repr(error) != logged:
            trace = None if isinstance(error, PacelineError) else error
            _log.warning("%s: %s; trying again", key, error, exc_info=trace)
        self.add_after(key, pause)


class JobQueue(WorkQueue):
    """The uids of the jobs that need a reconcile. It is how a back end reaches the reconciler."""

    def __init__(self, workers: int, max_back_off: float = _LONGEST_BACK_OFF) -> None:
        super().__init__(lambda uid: asyncio.sleep(0), workers, max_back_off=max_back_off)
        self.decision_seconds: dict[str, float] = {}  # processor time of each job's last decision
        self._forget: Callable[[str, bool], None] = lambda uid, is_deleted: None

    def attach(
        self,
        handle: Callable[[str], Awaitable[None]],
        can_wait: Callable[[str], bool],
        forget: Callable[[str, bool], None],
    ) -> None:
        """Connects the reconciler, which is made after the parts of the back end."""
        self._handle, self._can_wait, self._forget = handle, can_wait, forget

    def add_throttled(self, uid: str) -> None:
        """Adds a job that has many small changes, after a pause if its decisions are slow."""
        pause = _THROTTLE_FACTOR * self.decision_seconds.get(uid, 0)
        if pause > _SHORTEST_PAUSE:
            self.add_after(uid, pause)
        else:
            self.add(uid)

    def remove(self, uid: str, *, is_deleted: bool) -> None:
        """Frees all that the controller holds for a job that is deleted, or has nothing to do."""
        self.decision_seconds.pop(uid, None)
        if timer := self._timers.pop(uid, None):
            timer.cancel()
        self._forget(uid, is_deleted)
