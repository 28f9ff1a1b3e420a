"""Tracks predecessors: pods that no longer count for their job, but whose ranks may still write.

While a job has a predecessor, none of its ranks may start. A job is identified here by its name,
because a job that is deleted and created again writes to the same files.

When a pod is replaced, it is deleted and the operator stops renewing its lease. If its node reaches
the API server, the kubelet kills the pod. If not, its ranks pause when their lease ends (see
`fencing/lease.py`). HOLD_SECONDS is enough for both cases. The wait ends sooner if the pod is
seen to end, or if its node has been isolated for that long.
"""

import math
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import NamedTuple

from paceline.lifecycle.health.liveness import ReplicaState
from paceline.lifecycle.health.node_loss import HOLD_SECONDS
from paceline.lifecycle.pods.replica import PodInfo
from paceline.lifecycle.replica_actions import OVERDUE_SECONDS

_Job = tuple[str, str]  # a namespace and a name


class Hold(NamedTuple):
    """Keeps the ranks of a job from starting."""

    until: float  # infinite if only a change in the cluster can end the hold
    why: str

    def applied_to(self, state: ReplicaState) -> ReplicaState:
        """Returns the state of a replica as not ready, unless it runs the ranks of a member."""
        report = state.report or state.supervisor.report
        if not report.ready or (report.state in ("starting", "running") and not report.spare_rank):
            return state
        return state._replace(report=replace(report, ready=False, waiting_for=self.why))


@dataclass
class _Predecessor:
    pod: PodInfo
    since: float = math.inf  # when its lease was last renewed at the latest, or will be
    is_declared_gone: bool = False  # someone has told Kubernetes that the pod has ended
    is_paused: bool = False


class Predecessors:
    """Nothing here needs to be stored: a new leader sees the same pods, and waits again."""

    def __init__(self, isolated: Container[str], with_quorum: Container[str]) -> None:
        """Takes the nodes on which every lease has ended, and those on which a lease may go on."""
        self._isolated, self._with_quorum = isolated, with_quorum
        self._jobs: dict[_Job, dict[str, _Predecessor]] = {}
        self._untraced: dict[_Job, float] = {}
        self._expiring: deque[tuple[float, PodInfo]] = deque()

    def note_pod(self, pod: PodInfo, now: float, *, job_is_gone: bool) -> None:
        """Takes the latest version of any pod. Call it again when the pod's node is isolated."""
        if _has_ended(pod):
            self._forget(pod)
        elif pod.terminal:
            self._add(pod, now, is_declared_gone=True)
        elif pod.fenced and pod.deletion_grace in (0, 1):
            self._add(pod, now)
        elif pod.fenced or job_is_gone:
            # The pod may be saving its last checkpoint.
            grace = math.inf if pod.deletion_grace is None else pod.deletion_grace
            self._add(pod, now + grace + OVERDUE_SECONDS)

    def note_removal(self, pod: PodInfo, now: float, *, has_left: bool) -> None:
        """Takes a pod whose object is gone. `has_left`: its supervisor said that it has ended."""
        while self._expiring and self._expiring[0][0] < now:
            self._forget(self._expiring.popleft()[1])
        if has_left or _has_ended(pod):
            self._forget(pod)
        else:
            self._add(pod, now, is_declared_gone=True)
            self._expiring.append((now + HOLD_SECONDS, pod))

    def note_missing(self, job: _Job, since: float) -> None:
        """Notes that a member's pod was already gone at `since`, when this leader began."""
        self._untraced[job] = since + HOLD_SECONDS

    def is_replaced(self, pod: PodInfo, now: float) -> bool:
        """Returns whether the pod's lease must not be renewed."""
        found = self._jobs.get((pod.namespace, pod.job_name), {}).get(pod.uid)
        return found is not None and found.since <= now

    def hold(self, job: _Job, now: float) -> Hold | None:
        """Returns the longest hold on the job, or None if its ranks may start."""
        holds = [self._hold(each) for each in self._jobs.get(job, {}).values()]
        if job in self._untraced:
            holds.append(Hold(self._untraced[job], "a pod that has vanished may still write"))
        return max((each for each in holds if each.until > now), default=None)

    def _hold(self, predecessor: _Predecessor) -> Hold:
        pod = predecessor.pod
        why = f"the earlier pod {pod.name} on {pod.node} may still write"
        if cause := self._why_unbounded(predecessor):
            force = f"kubectl delete pod {pod.name} --force"
            return Hold(math.inf, f"{why}, because {cause}; if that node is off, run `{force}`")
        is_paused = self._is_paused(predecessor)
        return Hold(-math.inf if is_paused else predecessor.since + HOLD_SECONDS, why)

    def _why_unbounded(self, predecessor: _Predecessor) -> str:
        """Returns why the end of the lease may not stop the pod's ranks, or an empty text."""
        pod = predecessor.pod
        if predecessor.is_declared_gone:
            return ""
        if cannot_pause(pod) and pod.rank >= 0:
            return "nothing can pause a container with no command"
        if cannot_pause(pod) and pod.mesh_proxy:
            return f"its sidecar {pod.mesh_proxy} can hide a network partition from it"
        if cannot_pause(pod):
            return f"nothing can pause its sidecar {pod.writing_sidecar}, which can write or upload"
        if pod.running and pod.node in self._with_quorum:
            return "most nodes cannot be reached, and they may still reach each other"
        return ""

    def _is_paused(self, predecessor: _Predecessor) -> bool:
        """Paused ranks stay paused, because only the operator could let them continue."""
        pod = predecessor.pod
        is_refused = pod.rank < 0 and (pod.fenced or predecessor.is_declared_gone)
        is_isolated = pod.node in self._isolated and not self._why_unbounded(predecessor)
        return predecessor.is_paused or (is_refused and is_isolated)

    def _add(self, pod: PodInfo, since: float, *, is_declared_gone: bool = False) -> None:
        of_job = self._jobs.setdefault((pod.namespace, pod.job_name), {})
        found = of_job.setdefault(pod.uid, _Predecessor(pod))
        found.pod, found.since = pod, min(found.since, since)
        found.is_declared_gone |= is_declared_gone
        found.is_paused = self._is_paused(found)

    def _forget(self, pod: PodInfo) -> None:
        if of_job := self._jobs.get(job := (pod.namespace, pod.job_name)):
            of_job.pop(pod.uid, None)
            if not of_job:
                del self._jobs[job]


def cannot_pause(pod: PodInfo) -> bool:
    """Returns whether the pod may be writing, and the end of its lease may not stop that."""
    is_unsupervised = pod.rank >= 0 or bool(pod.writing_sidecar or pod.mesh_proxy)
    return is_unsupervised and (pod.running or pod.gate_is_open) and not _has_ended(pod)


def _has_ended(pod: PodInfo) -> bool:
    """A pod that is marked as terminal because its Node was deleted may still be running."""
    return not pod.node or pod.exit is not None or (pod.terminal and not pod.last_seen_running)
