"""Notices a launcher that waits, with no rank started, though its command runs."""

import asyncio
import os
import time
from collections.abc import Callable

from paceline.protocol.messages import IdleLauncher

from ..context import Context
from ..hangs import stacks
from ..process import procfs

LOOK_SECONDS, _LOOKS = 2.0, 2
_IDLE_SHARE = 0.1  # of a core; one that takes more is still importing


async def tell_of_idling(
    context: Context, idling: IdleLauncher, starts_rank: Callable[[int], bool]
) -> None:
    before: dict[int, float] = {}
    looks, looked = 0, time.monotonic()
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        below = [pid for pid, _ in procfs.descendants()]
        launchers = [pid for pid in below if _is_launcher(pid, idling)]
        busy, now = {pid: stacks.pulse(pid).busy for pid in launchers}, time.monotonic()
        rests = busy.keys() == before.keys() and all(
            busy[pid] - before[pid] < _IDLE_SHARE * (now - looked) for pid in busy
        )
        looks = looks + 1 if launchers and rests and not any(map(starts_rank, below)) else 0
        before, looked = busy, now
        context.report(waiting_for=idling["note"] if looks >= _LOOKS else "")


def _is_launcher(pid: int, idling: IdleLauncher) -> bool:
    """An interpreter comes first among the words of a script."""
    return idling["program"] in map(os.path.basename, procfs.command_of(pid)[:2])
