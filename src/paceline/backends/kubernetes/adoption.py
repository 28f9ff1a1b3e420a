"""A new leader decides nothing about a job until its supervisors are back, or overdue."""

import time
from collections.abc import Container

from paceline.backends.kubernetes.replicas.job_pods import Crew

_SECONDS = 10.0
# It goes on waiting while others keep coming back, as thousands take longer than that.
_LULL_SECONDS, _LONGEST_SECONDS = 3.0, 50.0


class Adoption:
    def __init__(self) -> None:
        self._began, self._is_over = time.monotonic(), False

    def seconds_left(self, crew: Crew, last_return: float, lost_nodes: Container[str]) -> float:
        """Zero for good, once it has been. `last_return` is that of any job's supervisor."""
        if self._is_over:
            return 0
        extended = min(last_return + _LULL_SECONDS, self._began + _LONGEST_SECONDS)
        left = max(self._began + _SECONDS, extended) - time.monotonic()
        self._is_over = left <= 0 or all(
            m.reported
            for m in crew.members.values()
            if m.supervised and m.pod and m.pod.running and m.pod.node not in lost_nodes
        )
        return 0 if self._is_over else left
