"""Lets only a few admitted jobs start at a time, so that a burst cannot swamp the machine.

It holds back whole jobs that have nothing yet. So a large job never waits half started, and one
that recovers or grows never waits at all.
"""

import os
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from paceline.api.status import Grant
from paceline.backends.local import limits
from paceline.backends.local.runtime import ProcessRuntime
from paceline.scheduling.lines import IN_LINE

AT_ONCE = max(os.cpu_count() or 1, 4)
_PATIENCE_SECONDS = 20.0  # with a job that is slow to start, as for its init containers
_SPARE_MEMORY = 0.1
_TURN = Grant(reason=IN_LINE, shortfall="waits for its turn, as only a few jobs start at a time")
_MEMORY = Grant(reason=IN_LINE, shortfall="waits for memory, as less than a tenth of it is free")


def _memory_is_short() -> bool:
    memory = psutil.virtual_memory()
    return bool(memory.available < _SPARE_MEMORY * memory.total)


def beyond_limits(admitted: Mapping[str, Grant], replicas: ProcessRuntime) -> dict[str, Grant]:
    """Those that must wait, as the controller could not start all of their replicas."""
    if not admitted:
        return {}
    held, room, gone = {}, replicas.room(), limits.missing_installation()
    for uid, grant in admitted.items():
        size = sum(grant.sizes.values())
        # One that will never fit does not hold up those behind it.
        is_possible = size <= limits.max_replicas()
        room -= size if is_possible else 0
        if gone or room < 0 or not is_possible:
            why = gone or limits.too_few_files()
            held[uid] = Grant(reason=IN_LINE, shortfall=f"waits, because {why}")
    return held


class Pacer:
    def __init__(self, is_starting: Callable[[str], bool]) -> None:
        self._is_starting = is_starting
        self._let_in: dict[str, float] = {}  # when, by uid

    def hold_back(self, admitted: Sequence[str], running: int) -> dict[str, Grant]:
        """Which of the newly admitted must wait, and why. The first have the first right."""
        now = time.monotonic()
        self._let_in = {
            uid: since
            for uid, since in self._let_in.items()
            if now < since + _PATIENCE_SECONDS and (uid in admitted or self._is_starting(uid))
        }
        waiting = [uid for uid in admitted if uid not in self._let_in]
        # A few jobs may fill the machine if they like: that is their owner's business.
        if waiting and running >= AT_ONCE and _memory_is_short():
            return dict.fromkeys(waiting, _MEMORY)
        room = AT_ONCE - len(self._let_in)
        self._let_in |= dict.fromkeys(waiting[:room], now)
        return dict.fromkeys(waiting[room:], _TURN)
