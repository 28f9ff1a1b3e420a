"""Watches the ranks of one round for signs of life, and takes their stacks when asked.

It only reports. Whether the job as a whole hangs is for the controller to say.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Literal

from paceline.protocol.messages import Order, Stack

from ..context import Context
from ..tasks import background
from . import stacks

_RECHECK_SECONDS = 0.25
LOOK_SECONDS = 2.5
# Silent ranks are `still` after this long with no work done, or this long on one line. Work proves
# little, because ranks that wait for a GPU's collective spin.
IDLE_SECONDS, SAME_PLACE_SECONDS = 60.0, 300.0
_STACKS_SECONDS = 20.0
_IDLE_SHARE = 0.1  # of a core; a library's threads are never quite at rest
_PAUSES = 3  # a job that has come back from a pause is allowed this many of that length


class Watchdog:
    def __init__(self, context: Context, is_excused: Callable[[], bool]) -> None:
        """`is_excused` says that a rank is held up through no fault of the job's."""
        self._context, self._is_excused = context, is_excused
        self._answered = ""
        self._pulses: dict[int, stacks.Pulse] = {}
        self._places: list[object] = []
        self._longest_pause = self._quiet = 0.0
        self._worked = self._moved = self._sampled = self._looked = time.monotonic()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Once the ranks run."""
        self._task = self._task or background(self._watch())

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def follow(self, order: Order) -> None:
        """Before the order is carried out, as it may be one to stop."""
        if (wanted := order.get("stacks", "")) != self._answered:
            self._answered = wanted
            self._context.report(stacks=self._take() if wanted else (), stacks_for=wanted)

    async def _watch(self) -> None:
        context, since = self._context, 0.0
        while True:
            eager = context.order()["hang_timeout"]
            await asyncio.sleep(_RECHECK_SECONDS if eager else LOOK_SECONDS)
            if self._is_excused():
                context.output.last_heard = time.monotonic()
            timeout, quiet = context.order()["hang_timeout"], context.output.quiet_seconds()
            context.report(silent=bool(timeout and quiet > timeout))
            if not eager or time.monotonic() >= self._looked + LOOK_SECONDS:
                motion = self._look(quiet)
                since = 0.0 if motion == "moving" else since or time.time() - quiet
                context.report(motion=motion, still_since=since)

    def _look(self, quiet: float) -> Literal["moving", "still", "stopped"]:
        now, before = time.monotonic(), self._pulses
        elapsed, self._looked = now - self._looked, now
        spoke = quiet < elapsed
        if spoke:
            self._longest_pause = max(self._longest_pause, self._quiet)
            self._worked = self._moved = self._sampled = now
        self._quiet = quiet
        self._pulses = {} if spoke else {pid: stacks.pulse(pid) for _, pid in self._ranks()}
        pairs = [(before.get(pid), pulse) for pid, pulse in self._pulses.items()]
        if any(old and old.state == new.state == "stopped" for old, new in pairs):
            return "stopped"
        if not all(old and _is_idle(old, new, elapsed) for old, new in pairs):
            self._worked = now
        if now >= self._sampled + _STACKS_SECONDS:
            # Of another program we cannot tell where it is, so there only idleness counts.
            places: list[object] = [stack.frames or now for stack in self._take()]
            self._moved = self._moved if places == self._places else now
            self._places, self._sampled = places, now
        if not pairs and self._context.setup.get("duty") != "launcher":
            return "moving"  # we cannot see its ranks, so we cannot tell
        still = now > min(self._worked + IDLE_SECONDS, self._moved + SAME_PLACE_SECONDS)
        return "still" if still and quiet > _PAUSES * self._longest_pause else "moving"

    def _ranks(self) -> list[stacks.Process]:
        relay = self._context.order()["wiring"].get("relay")
        names = relay.get("rank_names", []) if relay else []
        return stacks.find_ranks(self._context.children.ranks, names)

    def _take(self) -> tuple[Stack, ...]:
        return stacks.take(self._ranks())


def _is_idle(old: stacks.Pulse, new: stacks.Pulse, elapsed: float) -> bool:
    rests = new.wakeups == old.wakeups and new.busy - old.busy <= _IDLE_SHARE * elapsed
    return rests and new.state != "unknown"
