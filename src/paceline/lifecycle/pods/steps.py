"""Decides what must be done next to bring a pod to the state that its replica asks for."""

from collections.abc import Mapping, Set
from enum import Enum, auto
from typing import NamedTuple

from paceline.api.status import Slot, Status
from paceline.lifecycle.pods.replica import PodInfo, PodReplica

_SANDBOX_SECONDS = 5.0  # a sandbox that takes longer has probably failed
_FLAVOR_SECONDS = 0.1
_SIDECAR_GRACE_SECONDS = 5


class Step(Enum):
    """One change to a pod. Every step is safe to repeat."""

    CREATE = auto()
    RELEASE = auto()  # store the end of its output, and remove the finalizer
    FORGET = auto()  # release it, delete it, and drop the replica from memory
    FOLLOW_LOG = auto()
    FENCE = auto()
    STOP_SIDECARS = auto()
    STOP_UNWRAPPED = auto()
    DELETE = auto()
    OPEN_GATE = auto()
    UPDATE_AUTHORITY = auto()
    READ_EVENTS = auto()  # only Events say why volumes or the network cannot be set up


class Steps(NamedTuple):
    steps: tuple[Step, ...] = ()
    recheck: float | None = None  # when time alone leads to another step


class JobFacts(NamedTuple):
    """The facts about a job and its cluster on which the steps for a pod depend."""

    is_final: bool = False
    sidecars_until: float = 0.0  # in a final job, until when a sidecar may upload its results
    is_refused: bool = False  # another pod's refusal applies to this pod too
    knows_flavors: bool = True  # without its flavors, a pod could use nodes outside its quota
    avoided_nodes: Set[str] = frozenset()
    authority: str = ""


def next_pod_steps(replica: PodReplica, job: JobFacts, now: float) -> Steps:
    """Returns the steps to take now, in their order."""
    if replica.forget:
        return Steps((Step.FORGET,))
    if (pod := replica.pod) is None:
        return _creation_steps(replica, job, now)
    steps: tuple[Step, ...] = (Step.RELEASE,) if replica.release else ()
    if pod.terminal or replica.vanished:
        return Steps(steps)
    if pod.deleting and pod.running and not replica.supervised:
        # The kubelet removes the log of a deleted pod as soon as its container has ended.
        steps += (Step.FOLLOW_LOG,)
    more = _live_pod_steps(replica, pod, job, now)
    return Steps(steps + more.steps, more.recheck)


def deletion_grace(pod: PodInfo, *, is_replaced: bool) -> int | None:
    """Returns the grace period for a pod that the job no longer needs. None is the pod's own.

    A long upload next to a replacement could put an outdated file over a newer file.
    """
    may_upload = pod.writing_sidecar and not is_replaced
    return _SIDECAR_GRACE_SECONDS if pod.exit and not may_upload else None


def _creation_steps(replica: PodReplica, job: JobFacts, now: float) -> Steps:
    if job.is_refused or not replica.needs_pod:
        return Steps()
    if now < replica.creation.not_before:
        return Steps(recheck=replica.creation.not_before)
    return Steps((Step.CREATE,)) if job.knows_flavors else Steps(recheck=now + _FLAVOR_SECONDS)


def _live_pod_steps(replica: PodReplica, pod: PodInfo, job: JobFacts, now: float) -> Steps:
    order, supervisor = replica.order, replica.supervisor
    if replica.fence:
        return Steps((Step.FENCE,))
    if pod.exit and job.is_final:
        if pod.writing_sidecar and now < job.sidecars_until:
            return Steps(recheck=job.sidecars_until)
        return Steps(() if pod.has_deadline else (Step.STOP_SIDECARS,))
    if order and (replica.is_used_up or (order["verb"] == "stop" and not pod.exit)):
        return Steps((Step.STOP_UNWRAPPED,))
    if replica.dismiss_by is not None and not pod.exit:
        # If the supervisor ends when it is told to, its pod stays for the user to inspect.
        can_hear = supervisor.connected_since is not None or supervisor.report.leaving
        if can_hear and now < replica.dismiss_by:
            return Steps(recheck=replica.dismiss_by)
        return Steps((Step.DELETE,))
    if not pod.node and any(node not in job.avoided_nodes for node in pod.avoided_nodes):
        return Steps((Step.DELETE,))  # it avoids a node that is back, and may fit nowhere else
    if replica.creation.lacks_credential:
        return Steps((Step.DELETE,))  # its replacement gets a new credential
    if replica.open_gate and not pod.gate_is_open:
        return Steps((Step.OPEN_GATE,))
    if replica.supervised and pod.authority != job.authority:
        return Steps((Step.UPDATE_AUTHORITY,))
    if (since := replica.sandbox_pending_since) is None:
        return Steps()
    due = max(since + _SANDBOX_SECONDS, replica.creation.next_event_check)
    return Steps(recheck=due) if now < due else Steps((Step.READ_EVENTS,))


def gates_to_open(status: Status, replicas: Mapping[Slot, PodReplica]) -> list[PodReplica]:
    """Returns the unwrapped replicas that may start now, because their whole group has nodes."""
    group = status.group
    if not group or group.running or group.ending:
        return []
    waiting = []
    for slot in group.present:
        if group.attempt(slot).version:
            continue  # a replica that restarts alone does not wait for the group
        if (replica := replicas.get(slot)) is None or (pod := replica.pod) is None:
            return []
        if not (replica.supervised or pod.at_gate or pod.gate_is_open):
            return []
        if not replica.supervised and not replica.open_gate:
            waiting.append(replica)
    return waiting
