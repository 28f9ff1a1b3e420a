"""Lets the ranks of a job lose and gain peers without a restart. `recovery` is the centre."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .membership import JOIN_VARIABLE, VARIABLE, client

if TYPE_CHECKING:
    from ..objects.registry import Registry
    from ..state import State
    from .recovery import Recovery

_has_state = False


def is_joining() -> bool:
    return bool(os.environ.get(JOIN_VARIABLE))


def obstacle_of(registry: Registry) -> str:
    """Returns why this rank's State cannot recover in place, or an empty string."""
    if not os.environ.get(VARIABLE):
        return "the command of some replica cannot join a running group"
    from . import obstacles  # it needs PyTorch, which the script may import later

    return "the script has more than one State" if _has_state else obstacles.of_objects(registry)


def recovery_of(state: State, earlier: list[State], found: Iterable[str]) -> Recovery | None:
    """`found` has each rank's obstacle. With an obstacle, it tells the supervisor why."""
    global _has_state
    if not os.environ.get(VARIABLE):
        return None
    from . import obstacles, startup

    for each in earlier:
        if each._recovery:
            each._recovery.close(each)
    _has_state = True
    if obstacle := next(filter(None, found), ""):
        if is_joining():  # it must not train by itself
            client().exit_for_restart(obstacle)
        startup.record.obstacle = obstacle
        obstacles.report(obstacle)
        return None
    from .recovery import Recovery

    return Recovery(state)
