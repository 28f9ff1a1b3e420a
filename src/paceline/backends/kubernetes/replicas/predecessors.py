"""Pods that no longer count for their job, but whose ranks may still write. Pure.

While a job has one, none of its ranks may start. A job is known here by its name, because one that
is deleted and made again writes to the same files.

Once a pod is given up, it is being deleted and the operator renews its lease no more. From then on
either its node reaches the API server, and its kubelet kills it; or it does not, and its ranks
pause when their lease ends (`supervisor/lease.py`). HOLD_SECONDS is enough for both. The wait ends
sooner if the pod is seen to end, or if its node has been out of everyone's reach for that long.
"""

import math
from collections import deque
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from paceline.backends.kubernetes.replicas.pod_info import Sighting
from paceline.lifecycle.population import OVERDUE_SECONDS
from paceline.supervisor.protocol import LEASE_SECONDS

HOLD_SECONDS = LEASE_SECONDS + 1.0  # the rest is for the pause to take effect
_Job = tuple[str, str]  # a namespace and a name


class Hold(NamedTuple):
    until: float  # infinite if only news can end it
    why: str


@dataclass
class _Predecessor:
    pod: Sighting
    since: float = math.inf  # when it was given up, or will be
    is_written_off: bool = False  # someone has told Kubernetes that it is gone
    is_still: bool = False


class Predecessors:
    """Nothing here needs storing: a new leader sees the same pods, and waits afresh."""

    def __init__(self, isolated: Container[str], outnumbering: Container[str]) -> None:
        """The nodes on which every lease has ended, and those on which any may still hold."""
        self._isolated, self._outnumbering = isolated, outnumbering
        self._jobs: dict[_Job, dict[str, _Predecessor]] = {}
        self._untraced: dict[_Job, float] = {}
        self._expiring: deque[tuple[float, Sighting]] = deque()

    def see(self, pod: Sighting, now: float, *, job_is_gone: bool) -> None:
        if _has_ended(pod):
            self._forget(pod)
        elif pod.over:
            self._note(pod, now).is_written_off = True
        elif pod.fenced and pod.deletion_grace in (0, 1):
            self._note(pod, now)
        elif pod.fenced or job_is_gone:
            # It may be saving its last checkpoint.
            grace = math.inf if pod.deletion_grace is None else pod.deletion_grace
            self._note(pod, now + grace + OVERDUE_SECONDS)

    def see_vanish(self, pod: Sighting, now: float, *, has_left: bool) -> None:
        """The pod's object has gone. `has_left` says that its supervisor took its leave first."""
        while self._expiring and self._expiring[0][0] < now:
            self._forget(self._expiring.popleft()[1])
        if has_left or _has_ended(pod):
            self._forget(pod)
        else:
            self._note(pod, now).is_written_off = True
            self._expiring.append((now + HOLD_SECONDS, pod))

    def miss(self, job: _Job, since: float) -> None:
        """A member's pod had vanished by `since`, when we began to look."""
        self._untraced[job] = since + HOLD_SECONDS

    def is_given_up(self, pod: Sighting, now: float) -> bool:
        found = self._jobs.get((pod.namespace, pod.job_name), {}).get(pod.uid)
        return found is not None and found.since <= now

    def hold(self, job: _Job, now: float) -> Hold | None:
        holds = [self._hold(each) for each in self._jobs.get(job, {}).values()]
        if job in self._untraced:
            holds.append(Hold(self._untraced[job], "a pod that has vanished may still write"))
        return max((each for each in holds if each.until > now), default=None)

    def _hold(self, predecessor: _Predecessor) -> Hold:
        pod, until = predecessor.pod, predecessor.since + HOLD_SECONDS
        why = f"the earlier pod {pod.name} on {pod.node} may still write"
        cause = ""
        if cannot_pause(pod):
            cause = "nothing can pause a container with no command"
        elif pod.running and pod.node in self._outnumbering:
            cause = "most nodes are out of reach, and may still reach each other"
        if cause and not predecessor.is_written_off:
            force = f"kubectl delete pod {pod.name} --force"
            return Hold(math.inf, f"{why}, as {cause}; if that node is off, run `{force}`")
        # For good, since only the operator could continue its ranks.
        is_refused = pod.rank < 0 and (pod.fenced or predecessor.is_written_off)
        predecessor.is_still |= is_refused and pod.node in self._isolated
        return Hold(-math.inf if predecessor.is_still else until, why)

    def _note(self, pod: Sighting, since: float) -> _Predecessor:
        of_job = self._jobs.setdefault((pod.namespace, pod.job_name), {})
        found = of_job.setdefault(pod.uid, _Predecessor(pod))
        found.pod, found.since = pod, min(found.since, since)
        return found

    def _forget(self, pod: Sighting) -> None:
        if of_job := self._jobs.get(job := (pod.namespace, pod.job_name)):
            of_job.pop(pod.uid, None)
            if not of_job:
                del self._jobs[job]


def cannot_pause(pod: Sighting) -> bool:
    """Whether it may be running with no supervisor."""
    return pod.rank >= 0 and (pod.running or pod.let_in) and not _has_ended(pod)


def _has_ended(pod: Sighting) -> bool:
    """A pod that is marked over because its Node was deleted may well run on."""
    return not pod.node or pod.exit is not None or (pod.over and not pod.last_seen_running)
