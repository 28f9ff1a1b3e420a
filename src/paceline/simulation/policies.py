"""The policies that can be compared. Each policy is a configuration of the one scheduler."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from paceline.errors import InputError
from paceline.scheduling.model import Preemption, Queue, Settings


@dataclass(frozen=True)
class Policy:
    settings: Settings
    sizes: Literal["fixed", "up to replicas", "up to maxReplicas"]
    demoted_after: float = math.inf  # GPU-seconds


_TIRESIAS = Queue(preemption=Preemption("LowerOrNewerEqualPriority"))
POLICIES = {
    "learning": Policy(Settings(), "up to maxReplicas"),
    "edl": Policy(Settings(autoscaler="edl"), "up to maxReplicas"),
    "edl-asked": Policy(Settings(autoscaler="edl"), "up to replicas"),
    "tiresias": Policy(
        Settings(default_queue=_TIRESIAS, overtake_seconds=math.inf), "fixed", 16 * 3600
    ),
    "fcfs": Policy(Settings(default_queue=Queue(), overtake_seconds=math.inf), "fixed"),
    "fcfs-strict": Policy(Settings(default_queue=Queue(strict=True)), "fixed"),
}


def policies_named(names: Sequence[str]) -> dict[str, Policy]:
    for name in names:
        if name not in POLICIES:
            raise InputError(f"there is no policy {name!r}; choose from {', '.join(POLICIES)}")
    return {name: POLICIES[name] for name in names}
