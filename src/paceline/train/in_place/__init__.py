"""Lets the ranks of a job lose and gain peers without a restart. `recovery` is the centre."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from .membership import JOIN_VARIABLE, VARIABLE

if TYPE_CHECKING:
    from ..state import State
    from .recovery import Recovery

_has_state = False


def is_joining() -> bool:
    return bool(os.environ.get(JOIN_VARIABLE))


def recovery_of(state: State, earlier: list[State]) -> Recovery | None:
    """Returns None if the State cannot recover in place, and then tells the supervisor why."""
    global _has_state
    if not os.environ.get(VARIABLE):
        return None
    from . import obstacles, startup  # they need PyTorch, which the script may import later

    for each in earlier:
        if each._recovery:
            each._recovery.close(each)
    obstacle = "the script has more than one State" if _has_state else ""
    _has_state = True
    if obstacle := obstacle or obstacles.of_objects(state._registry):
        startup.record.obstacle = obstacle
        obstacles.report(obstacle)
        return None
    from .recovery import Recovery

    return Recovery(state)
