"""One replica on a cluster: its pod, what its supervisor has said, and what we mean to do to it."""

import asyncio
import math
import time
from dataclasses import dataclass, field, replace

from paceline.api.status import Slot
from paceline.backends.kubernetes.replicas.pod_info import Sighting
from paceline.lifecycle.observations import Gone, Replica
from paceline.lifecycle.population import OVERDUE_SECONDS
from paceline.supervisor.protocol import FROZEN_SECONDS, Exit, Order, Report

# The port that PyTorch's own launchers default to. Nobody is there to offer a free one.
UNWRAPPED_PORT = 29500
_OUT_OF_TOUCH_SECONDS = 15.0  # more than it takes to find that its node is lost
# One that does not call may be frozen or only cut off. It takes a witness to tell: a neighbour that
# has been in touch for all of this time.
ABSENT_SECONDS, _WITNESS_SECONDS = 60.0, 10.0


@dataclass(eq=False, slots=True)
class Member:
    """Nothing here needs storing: a new leader finds it out again, or decides it again."""

    slot: Slot
    incarnation: int
    supervised: bool
    pod: Sighting | None = None
    vanished: bool = False  # the pod's object has gone without our letting it go
    refusal: str = ""  # why the pod could not be created
    refusals: int = 0
    inexact: bool = False  # it could not have its exact name, and must not try that again
    create_after: float = 0.0
    unready_since: float | None = None
    obstacle: str = ""  # why it is unready
    look_after: float = 0.0
    # What the supervisor has said.
    report: Report = field(default_factory=Report)
    reported: bool = False
    connected: bool = False
    has_left: bool = False  # it has said that none of its processes is left
    connected_since: float = 0.0
    heard: float = field(default_factory=time.monotonic)  # or last had no reason to be
    tail: str = ""
    tail_complete: bool = False
    tail_stored: bool = False
    follower: asyncio.Task[None] | None = None  # of the log, where there is no supervisor
    # What is to become of it.
    ordered: object = None  # what the latest order on its connection followed from
    order: Order | None = None  # only where there is no supervisor to send it to
    let_in: bool = False
    dismiss_by: float | None = None
    fence: bool = False
    release: bool = False  # its result is stored
    forget: bool = False
    deleting_since: float | None = None

    def see(self, pod: Sighting) -> None:
        now = time.monotonic()
        if (seen := self.pod) and seen.uid == pod.uid and seen.over and seen.vanished:
            # A kubelet that has not heard of the pod's end yet writes its own view over it.
            why = seen.disruption
            pod = replace(pod, over=True, running=False, vanished=True, fault="", disruption=why)
        if pod.deleting and self.deleting_since is None:
            self.deleting_since = now
        if not (self.pod and self.pod.running):
            self.heard = now
        self.pod, self.refusal = pod, ""
        self.unready_since = (self.unready_since or now) if pod.unready else None
        if pod.result and pod.result.round >= self.report.round:
            self.report = pod.result

    @property
    def spent(self) -> bool:
        """An unwrapped pod serves one round only."""
        return bool(self.order and self.order["verb"] == "prepare" and self.report.round)

    def alarm(self, now: float) -> float:
        """When, on the monotonic clock, `observed` will change by the passing of time alone."""
        overdue, silent = self._overdue_at() or 0, 0.0
        if self.supervised and self.pod and self.pod.running:
            silent = self.heard + (FROZEN_SECONDS if self.connected else _OUT_OF_TOUCH_SECONDS)
            if silent <= now and not self.connected:
                silent = now + _WITNESS_SECONDS
        return min(overdue if overdue > now else math.inf, silent if silent > now else math.inf)

    def is_stranded(self, lost_nodes: set[str]) -> bool:
        """Whether nobody will ever tell us that its containers have ended."""
        pod, overdue = self.pod, self._overdue_at()
        if pod is None or pod.over:
            return False
        # One that is tied to a node known to be lost would only be replaced by another like it.
        lost = pod.node in lost_nodes and pod.node not in pod.avoids
        return lost or (overdue is not None and overdue <= time.monotonic())

    def observed(self, lost_nodes: set[str], *, final: bool, vouched: float = -math.inf) -> Replica:
        """`vouched` is when a witness was last heard, if its absence holds the job up."""
        pod, report = self.pod, self.report
        if pod and self._is_untroubled(pod) and pod.node not in lost_nodes:
            return Replica(*self.slot, self.incarnation, report, node=pod.node)
        replica = Replica(*self.slot, self.incarnation, dismissed=self.dismiss_by is not None)
        if not self.supervised:
            report = self.report = self._report_on_its_behalf()
            replica = replace(replica, dismissed=replica.dismissed or self.spent)
        if pod is None:
            gone = Gone(_no_exit()) if replica.dismissed or self.fence else None
            waiting = report.waiting_for or "its pod is being created"
            report = replace(report, waiting_for=waiting)
            return replace(replica, report=report, gone=gone, trouble=self.refusal)
        quiet = time.monotonic() - self.heard if self.supervised and pod.running else 0
        stranded = self.is_stranded(lost_nodes)
        if not replica.dismissed:
            report = _with_own_fault(report, pod)
        fate = "" if pod.stopped or pod.fenced else pod.disruption
        replica = replace(
            replica,
            node=pod.node,
            report=report if pod.running else replace(report, waiting_for=pod.waiting),
            dismissed=replica.dismissed or bool(fate),
            fate=f"was lost with its node {pod.node}" if pod.node in lost_nodes else fate,
            silent=stranded or pod.fenced or self._is_frozen(quiet, vouched),
        )
        if gone := self._gone(pod, replica, stranded=stranded, final=final):
            # What became of its node afterwards is not why it ended.
            fate = replica.fate if pod.fenced else fate
            return replace(replica, gone=gone, silent=False, fate=fate)
        trouble = "" if pod.running else pod.trouble or (self.obstacle if pod.unready else "")
        if pod.node in lost_nodes:
            trouble = f"its node {pod.node} does not answer"
        elif not self.connected and quiet >= _OUT_OF_TOUCH_SECONDS:
            trouble = f"its supervisor cannot reach the operator; see `kubectl logs {pod.name}`"
        return replace(replica, trouble=trouble)

    def _is_frozen(self, quiet: float, vouched: float) -> bool:
        if self.connected:
            return quiet >= FROZEN_SECONDS
        return quiet >= ABSENT_SECONDS and time.monotonic() - vouched < _WITNESS_SECONDS

    def _is_untroubled(self, pod: Sighting) -> bool:
        """A short cut for what nearly every replica is, nearly always."""
        return (
            self.supervised
            and pod.running
            and not (self.dismiss_by is not None or self.vanished or self.report.leaving)
            and not (pod.deleting or pod.fenced or pod.exit or pod.fault or pod.disruption)
            and time.monotonic() - self.heard < _OUT_OF_TOUCH_SECONDS
        )

    def _gone(self, pod: Sighting, replica: Replica, *, stranded: bool, final: bool) -> Gone | None:
        # A sidecar that lives on must not hold up a restart, but the job's end waits for it.
        ended = pod.over or (pod.exit is not None and not final)
        if self.vanished or (pod.fenced and (ended or stranded)):
            return Gone(_no_exit(), lost=True)
        # To the lifecycle an unwrapped container is a rank, whose replica lasts for the round.
        is_rank = not self.supervised and not replica.dismissed and not pod.vanished
        if not ended or is_rank:
            return None
        return Gone(pod.exit or _no_exit(), lost=pod.vanished and not pod.deleting)

    def _overdue_at(self) -> float | None:
        if self.pod is None or self.pod.over or self.deleting_since is None:
            return None
        return self.deleting_since + (self.pod.deletion_grace or 0) + OVERDUE_SECONDS

    def _report_on_its_behalf(self) -> Report:
        pod, order = self.pod, self.order
        if pod is None:
            if order is None or order["verb"] == "prepare":
                return replace(self.report, ready=not self.report.round, port=UNWRAPPED_PORT)
            return Report(
                round=order["round"], state="starting" if order["verb"] == "run" else "stopped"
            )
        report = Report(address=pod.address, round=pod.round, state="starting")
        if pod.exit and not pod.vanished:
            well = not pod.exit.code and not pod.stopped and not pod.disruption
            exits = (replace(pod.exit, asked=pod.stopped),)
            return replace(report, state="finished" if well else "stopped", exits=exits)
        if pod.over:
            return replace(report, state="stopped")
        return replace(report, state="running") if pod.running else report


def _with_own_fault(report: Report, pod: Sighting) -> Report:
    """The supervisor takes any SIGTERM for an eviction, but the kubelet may know better."""
    if report.state == "finished" or pod.deleting:
        return report
    if pod.fault:
        fault = Exit(None, pod.exit.code if pod.exit else 1, 0, what="the pod", tail=pod.fault)
        return replace(report, broken=replace(fault, code=fault.code or 1))
    if report.leaving and pod.limited and not (pod.exit or pod.over):
        return replace(report, state="starting")  # so that nothing is judged until it has said
    return report


def _no_exit() -> Exit:
    return Exit(None, 1, time.time(), what="the pod")
