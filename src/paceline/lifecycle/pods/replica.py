"""One replica on a cluster: what is known of its pod, and what the lifecycle wants for it.

Nothing here needs to be stored. A new leader observes or decides all of it again.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field, replace

from paceline.api.status import Slot
from paceline.lifecycle.health.liveness import ReplicaState, SupervisorState, lost
from paceline.lifecycle.inputs import Gone
from paceline.lifecycle.replica_actions import OVERDUE_SECONDS, Dismiss, Forget, Kill
from paceline.protocol.messages import Exit, Order, Report

# The default of PyTorch's launchers. An unwrapped pod has no supervisor to offer a free port.
UNWRAPPED_PORT = 29500


@dataclass(frozen=True, slots=True)
class PodInfo:
    """The part of a pod that the operator keeps in memory."""

    uid: str
    namespace: str
    name: str
    job_uid: str
    job_name: str
    slot: Slot
    incarnation: int
    credential: str  # the digest of its token
    authority: str  # the certificate that its supervisor trusts
    avoided_nodes: tuple[str, ...]
    round: int  # this field and the next four are only for an unwrapped pod
    rank: int  # -1 for a pod with a supervisor
    stopped: bool  # the operator has deleted it to stop its round
    at_gate: bool  # it waits in the init container that makes a group start together
    gate_is_open: bool
    node: str
    node_address: str
    address: str
    has_finalizer: bool  # the operator's
    finalizers: tuple[str, ...]  # all that the operator removes together
    fenced: bool
    deletion_grace: int | None  # None unless it is being deleted
    has_deadline: bool  # the operator has set activeDeadlineSeconds, to stop the sidecars
    running: bool  # its main container
    last_seen_running: bool  # by its kubelet, even if another component has marked it terminal
    terminal: bool  # every container has ended
    exit: Exit | None  # of the main container, or of the init container that failed
    container: str  # the container of `exit`, or else the main container
    writing_sidecar: str  # the name of a sidecar that can write or upload outside the pod
    mesh_proxy: str  # the name of a sidecar that accepts every connection of the pod
    private: bool  # its output may contain a Secret, whose value the operator does not know
    written_credentials: tuple[str, ...]  # in its spec
    result: Report | None  # the supervisor's last report, from the termination message
    has_limits: bool  # its own spec may make the kubelet end it
    broken_limit: str  # which of these limits it has broken
    disruption_reason: str
    sandbox_pending: bool  # it has a node, but no volumes or no network yet
    lost: bool  # it ended without a real exit code, and the job did not cause that
    waiting_for: str
    blocked_reason: str

    @property
    def deleting(self) -> bool:
        return self.deletion_grace is not None


@dataclass(slots=True)
class Creation:
    """The attempts to create a pod and to find out why it does not start."""

    not_before: float = 0.0
    refusal: str = ""  # why the pod could not be created
    refusals: int = 0
    exact_name_failed: bool = False  # so the pod must have a generated name
    sandbox_error: str = ""
    lacks_credential: bool = False  # the Secret with the supervisor's token has been deleted
    next_event_check: float = 0.0


@dataclass(eq=False, slots=True, weakref_slot=True)
class PodReplica:
    slot: Slot
    incarnation: int
    supervised: bool
    supervisor: SupervisorState = field(default_factory=SupervisorState)
    creation: Creation = field(default_factory=Creation)
    # What has been observed.
    pod: PodInfo | None = None
    vanished: bool = False  # the pod's object was removed before the operator released it
    running_since: float | None = None
    sandbox_pending_since: float | None = None
    deleting_since: float | None = None
    # What the lifecycle wants.
    order: Order | None = None  # only for an unwrapped pod
    open_gate: bool = False
    dismiss_by: float | None = None
    fence: bool = False
    release: bool = False  # its result is stored, so the finalizer can be removed
    forget: bool = False
    _unwrapped_round: int = 0  # of the latest order to run or to stop

    def update(self, pod: PodInfo, now: float) -> None:
        """Takes a new version of the pod."""
        if (old := self.pod) and old.uid == pod.uid:
            if old.terminal and old.lost:
                # A kubelet that does not know of the pod's end yet overwrites the pod's status.
                pod = replace(pod, terminal=True, running=False, lost=True, broken_limit="")
                pod = replace(pod, disruption_reason=old.disruption_reason)
            if old.result and not pod.result:
                pod = replace(pod, result=old.result)
        self.pod, self.creation.refusal = pod, ""
        self.running_since = _since(self.running_since, pod.running, now)
        self.sandbox_pending_since = _since(self.sandbox_pending_since, pod.sandbox_pending, now)
        self.deleting_since = _since(self.deleting_since, pod.deleting, now)

    def apply(self, action: Dismiss | Kill | Forget, now: float) -> None:
        """Notes an action of the lifecycle. `next_pod_steps` says how it is carried out."""
        if isinstance(action, Kill):
            self.fence = True
        elif isinstance(action, Forget):
            self.release = self.forget = True
        elif self.dismiss_by is None:
            self.dismiss_by = now + action.within

    def take_order(self, order: Order) -> None:
        """Notes the order of an unwrapped pod."""
        self.order = order
        if order["verb"] != "prepare":
            self._unwrapped_round = order["round"]

    @property
    def address(self) -> str:
        return (self.supervisor.report.address or self.pod.address) if self.pod else ""

    @property
    def needs_pod(self) -> bool:
        """An unwrapped pod has its rank in its spec, so it is created only for an open round."""
        if self.fence or self.dismiss_by is not None:
            return False
        return self.supervised or bool(self.order and self.order["verb"] == "run")

    @property
    def is_alive(self) -> bool:
        """Whether the replica has a pod that uses capacity, or is about to get such a pod."""
        return not (self.release or self.vanished or (self.pod and self.pod.terminal))

    @property
    def is_used_up(self) -> bool:
        """Whether an unwrapped replica has had its round. It can serve only one round."""
        has_run = self.pod.round if self.pod else self._unwrapped_round
        return bool(self.order and self.order["verb"] == "prepare" and has_run)

    @property
    def report(self) -> Report:
        """The latest report of the supervisor, or the report that a supervisor would send."""
        if not self.supervised:
            return self._unwrapped_report()
        report, result = self.supervisor.report, self.pod and self.pod.result
        return result if result and result.round >= report.round else report

    def state(
        self,
        lost_nodes: Container[str],
        wall_time: float,
        *,
        final: bool,
        is_quota_short: bool = False,
    ) -> ReplicaState:
        """Returns the facts about the replica. `final` says that the job has ended."""
        pod, report = self.pod, self.report
        identity = self.slot, self.incarnation, self.supervisor
        is_dismissed = self.dismiss_by is not None or self.is_used_up
        if pod is None:
            return ReplicaState(
                *identity,
                report=replace(
                    report, waiting_for=report.waiting_for or "its pod is being created"
                ),
                gone=Gone(lost(wall_time).exit) if is_dismissed or self.fence else None,
                is_dismissed=is_dismissed,
                blocked_reason=self.creation.refusal,
                lacks_quota=is_quota_short,
            )
        running_since = self.running_since if self.supervised else None
        is_well = pod.running and not (pod.deleting or pod.fenced or pod.exit or self.vanished)
        is_disturbed = is_dismissed or report.leaving or pod.broken_limit or pod.disruption_reason
        if is_well and not is_disturbed and pod.node not in lost_nodes:  # nearly always
            return ReplicaState(*identity, running_since, pod.node, pod.name, report)
        report = report if is_dismissed else _with_broken_limit(report, pod)
        disruption = "" if pod.stopped or pod.fenced else pod.disruption_reason
        is_dismissed = is_dismissed or bool(disruption)
        sandbox_error = self.creation.sandbox_error if pod.sandbox_pending else ""
        return ReplicaState(
            *identity,
            running_since,
            pod.node,
            pod.name,
            report if pod.running else replace(report, waiting_for=pod.waiting_for),
            gone=self._gone(pod, wall_time, is_dismissed=is_dismissed, final=final),
            is_dismissed=is_dismissed,
            disruption_reason=disruption,
            blocked_reason="" if pod.running else pod.blocked_reason or sandbox_error,
            is_killed=pod.fenced,
            has_exited=pod.terminal,
            exit_deadline=self._exit_deadline(pod),
            node_is_lost=pod.node in lost_nodes,
            is_pinned=pod.node in pod.avoided_nodes,
        )

    def _gone(
        self, pod: PodInfo, wall_time: float, *, is_dismissed: bool, final: bool
    ) -> Gone | None:
        # A sidecar that still runs must not delay a restart, but the job's end waits for it.
        has_ended = pod.terminal or (pod.exit is not None and not final)
        if self.vanished or (pod.fenced and has_ended):
            return lost(wall_time)
        # For the lifecycle an unwrapped container is a rank, whose replica lasts for the round.
        is_rank = not (self.supervised or is_dismissed or pod.lost)
        if not has_ended or is_rank:
            return None
        is_rejected = pod.lost and not self.supervisor.has_reported
        return Gone(pod.exit or lost(wall_time).exit, pod.lost and not pod.deleting, is_rejected)

    def _exit_deadline(self, pod: PodInfo) -> float:
        if pod.terminal or self.deleting_since is None:
            return math.inf
        return self.deleting_since + (pod.deletion_grace or 0) + OVERDUE_SECONDS

    def _unwrapped_report(self) -> Report:
        pod, round_ = self.pod, self._unwrapped_round
        if pod is None:
            if not round_:
                return Report(ready=True, port=UNWRAPPED_PORT)
            is_starting = self.order and self.order["verb"] == "run"
            return Report(round=round_, state="starting" if is_starting else "stopped")
        report = Report(address=pod.address, round=pod.round, state="starting")
        if pod.exit and not pod.lost:
            has_finished = not (pod.exit.code or pod.stopped or pod.disruption_reason)
            exits = (replace(pod.exit, asked=pod.stopped),)
            return replace(report, state="finished" if has_finished else "stopped", exits=exits)
        if pod.terminal:
            return replace(report, state="stopped")
        return replace(report, state="running") if pod.running else report


def _since(since: float | None, is_true: bool, now: float) -> float | None:
    return None if not is_true else now if since is None else since


def _with_broken_limit(report: Report, pod: PodInfo) -> Report:
    """Corrects a supervisor, which takes every SIGTERM for an eviction. The kubelet knows why."""
    if report.state == "finished" or pod.deleting:
        return report
    if pod.broken_limit:
        code = (pod.exit and pod.exit.code) or 1
        return replace(report, broken=Exit(None, code, 0, what="the pod", tail=pod.broken_limit))
    if report.leaving and pod.has_limits and not (pod.exit or pod.terminal):
        return replace(report, state="starting")  # nothing is judged until the kubelet reports
    return report
