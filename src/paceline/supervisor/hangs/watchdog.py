"""Watches the ranks of one round for activity, and takes their stacks when asked.

It only reports. The controller decides whether the job as a whole hangs.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Literal

from paceline.protocol.messages import Order, Stack

from ..context import Context
from ..process.procfs import is_python
from ..tasks import background
from . import stacks

_RECHECK_SECONDS = 0.25
SAMPLE_SECONDS = 2.5
# Silent ranks are `still` after this long with no work done, or this long on one line. Work proves
# little, because ranks that wait for a GPU's collective spin.
IDLE_SECONDS, SAME_LINE_SECONDS = 60.0, 300.0
_STACKS_SECONDS = 20.0
_IDLE_SHARE = 0.1  # of a core; a library's threads are never quite at rest
_PAUSES = 3  # a job that has come back from a pause is allowed this many of that length


class Watchdog:
    def __init__(self, context: Context, is_held_up: Callable[[], bool]) -> None:
        """`is_held_up` says that a rank is waiting for Paceline, and not for the job."""
        self._context, self._is_held_up = context, is_held_up
        self._answered = ""
        self._activity: dict[int, stacks.Activity] = {}
        self._unreadable: dict[int, str] = {}  # by process id, why the last sample had no stack
        self._locations: list[object] = []
        self._longest_pause = self._quiet = 0.0
        self._worked_at = self._moved_at = self._stacks_at = self._sampled_at = time.monotonic()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Starts watching. Call it once the ranks run."""
        self._task = self._task or background(self._watch())

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def on_order(self, order: Order) -> None:
        """Takes any stacks that the order asks for, before the order can stop the ranks."""
        if (wanted := order.get("stacks", "")) != self._answered:
            self._answered = wanted
            taken = stacks.take(stacks.find_ranks(self._context)) if wanted else ()
            self._context.report(stacks=taken, stacks_for=wanted)

    async def _watch(self) -> None:
        context, since = self._context, 0.0
        while True:
            has_timeout = context.order()["hang_timeout"]
            await asyncio.sleep(_RECHECK_SECONDS if has_timeout else SAMPLE_SECONDS)
            if self._is_held_up():
                context.output.last_activity = time.monotonic()
            timeout, quiet = context.order()["hang_timeout"], context.output.quiet_seconds()
            context.report(silent=bool(timeout and quiet > timeout))
            if not has_timeout or time.monotonic() >= self._sampled_at + SAMPLE_SECONDS:
                motion = self._sample(quiet)
                since = 0.0 if motion == "moving" else since or time.time() - quiet
                context.report(motion=motion, still_since=since)

    def _sample(self, quiet: float) -> Literal["moving", "still", "stopped"]:
        now, before = time.monotonic(), self._activity
        elapsed, self._sampled_at = now - self._sampled_at, now
        had_output = quiet < elapsed
        if had_output:
            self._longest_pause = max(self._longest_pause, self._quiet)
            self._worked_at = self._moved_at = self._stacks_at = now
        self._quiet = quiet
        ranks = [] if had_output else stacks.find_ranks(self._context)
        self._activity = {pid: stacks.activity_of(pid) for _, pid in ranks}
        pairs = [(before.get(pid), activity) for pid, activity in self._activity.items()]
        if any(old and old.state == new.state == "stopped" for old, new in pairs):
            return "stopped"
        if not all(old and _is_idle(old, new, elapsed) for old, new in pairs):
            self._worked_at = now
        if now >= self._stacks_at + _STACKS_SECONDS:
            self._warn_of_unreadable(taken := stacks.take(ranks))
            # Without a stack we cannot tell where a rank is, so there only idleness counts.
            locations: list[object] = [stack.frames or now for stack in taken]
            self._moved_at = self._moved_at if locations == self._locations else now
            self._locations, self._stacks_at = locations, now
        if not pairs and self._context.setup.get("duty") != "launcher":
            return "moving"  # we cannot see its ranks, so we cannot tell
        still = now > min(self._worked_at + IDLE_SECONDS, self._moved_at + SAME_LINE_SECONDS)
        return "still" if still and quiet > _PAUSES * self._longest_pause else "moving"

    def _warn_of_unreadable(self, taken: tuple[Stack, ...]) -> None:
        """Warns at the second failure, because a rank that starts or exits has no stack either."""
        before = self._unreadable
        self._unreadable = {s.pid: s.note for s in taken if not s.frames and is_python(s.pid)}
        for _, why in self._unreadable.items() & before.items():
            self._context.output.note_once(
                f"cannot read a rank's stack trace: {why}. A rank that is stuck but still uses "
                "the CPU will not be reported; set hangTimeoutSeconds to detect that"
            )


def _is_idle(old: stacks.Activity, new: stacks.Activity, elapsed: float) -> bool:
    is_idle = new.wakeups == old.wakeups and new.busy - old.busy <= _IDLE_SHARE * elapsed
    return is_idle and new.state != "unknown"
