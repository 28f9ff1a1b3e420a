"""Decides whether a replica is alive, frozen, unreachable or lost, for every replica runtime.

All times are on the monotonic clock, unless their name says otherwise.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.api.status import Slot, Status
from paceline.lifecycle.inputs import Gone, Replica
from paceline.protocol.messages import FROZEN_SECONDS, Exit, Report

WITNESS_SECONDS = 10.0  # a witness must have sent a message this recently
# Thousands of supervisors need longer to reconnect than `LivenessLimits.adoption`. So the wait goes
# on while supervisors keep arriving. Both factors multiply that limit.
_LONGEST_GAP_FACTOR, _LONGEST_ADOPTION_FACTOR = 0.3, 5


@dataclass(frozen=True)
class LivenessLimits:
    """How many seconds the controller waits for a supervisor. The defaults suit one machine."""

    frozen: float = FROZEN_SECONDS  # a connected supervisor that sends nothing is replaced
    absent: float = FROZEN_SECONDS  # a supervisor that does not connect is replaced
    # Across a network, an absent supervisor may be healthy and only cut off by a firewall. It is
    # then replaced only if a witness shows that the network works. A witness is a supervisor of the
    # same job, or of the same namespace and node, that has been connected for `absent` seconds.
    needs_witness: bool = False
    unreachable: float = math.inf  # the status says that the supervisor does not connect
    unreachable_message: str = ""  # may contain {name}, for `ReplicaState.name`
    adoption: float = 2.0  # a new controller decides about a job without all of its supervisors


@dataclass(eq=False, slots=True)
class SupervisorState:
    """What is known from one supervisor's connection.

    A runtime creates this record with the replica. Only the supervisor server changes it.
    """

    report: Report = field(default_factory=Report)
    has_reported: bool = False  # to this controller
    connected_since: float | None = None
    last_heard: float = -math.inf


class ReplicaState(NamedTuple):
    """The facts that a runtime has about one replica. `assess` draws the conclusions."""

    slot: Slot
    incarnation: int
    supervisor: SupervisorState
    running_since: float | None = None  # of its supervisor; None while no supervisor runs
    node: str = ""
    name: str = ""  # the runtime's own name for it, such as the name of a pod
    report: Report | None = None  # replaces the supervisor's report, if the runtime knows more
    gone: Gone | None = None  # the runtime has seen it end
    is_dismissed: bool = False
    disruption_reason: str = ""  # such as "was evicted from node-1"
    blocked_reason: str = ""  # why it cannot start
    is_pinned: bool = False  # a replacement would run on the same node
    lacks_quota: bool = False  # see `Replica`
    # The rest matters only where a kill may have no effect, as on a node that does not answer.
    is_killed: bool = False
    has_exited: bool = False  # its processes have ended, even if `gone` is not set yet
    exit_deadline: float = math.inf  # by when it must have ended
    node_is_lost: bool = False


class Moment(NamedTuple):
    """When the controller looks at the replicas, and when it has been unable to hear them."""

    now: float
    wall_time: float
    stalls: Sequence[tuple[float, float]] = ()  # when each stall began and ended, oldest first
    accepting_since: float = -math.inf  # connections; it cannot while it has no free descriptor

    def deadline(self, since: float, seconds: float) -> float:
        """Returns when the controller will have run for `seconds` after `since`, without stalls."""
        deadline = since + seconds
        if self.stalls and since < self.stalls[-1][1]:
            for began, ended in self.stalls:
                if since < ended and began < deadline:
                    deadline += ended - max(began, since)
        return deadline


def assess_job(
    states: Iterable[ReplicaState],
    status: Status,
    limits: LivenessLimits,
    moment: Moment,
    witnessed: Callable[[str], float],
) -> tuple[list[Replica], float]:
    """Applies `assess` to a job's replicas. `witnessed` takes the name of a replica's node."""
    group, replicas, recheck = status.group, [], math.inf
    # Of a round that does not run yet, a new controller knows only the members.
    starting = group.present if group and not group.running else set()
    for state in states:
        supervisor, heard = state.supervisor, -math.inf
        # A witness counts only against a replica that the job waits for.
        if supervisor.connected_since is None and (
            supervisor.report.state == "running" or state.slot in starting
        ):
            heard = witnessed(state.node)
        replica, due = assess(state, limits, moment, heard)
        replicas.append(replica)
        if due < recheck:
            recheck = due
    return replicas, recheck


def assess(
    state: ReplicaState, limits: LivenessLimits, moment: Moment, witnessed: float = -math.inf
) -> tuple[Replica, float]:
    """Returns the replica as the lifecycle sees it, and when time alone may change that.

    `witnessed` is when a witness for this replica last sent a message.
    """
    role, index = state.slot
    report, now = state.report or state.supervisor.report, moment.now
    gone, disruption, blocked = state.gone, state.disruption_reason, state.blocked_reason
    # The runtime will never report the end of a stranded replica.
    is_stranded = not state.has_exited and (
        (state.node_is_lost and not state.is_pinned) or state.exit_deadline <= now
    )
    if state.is_killed and is_stranded:
        gone = gone or lost(moment.wall_time)
    # If a replica ended by itself, what happened to its node afterwards is not the reason.
    if state.node_is_lost and (state.is_killed or not gone):
        disruption = f"was lost with its node {state.node}"
    is_silent, recheck = False, math.inf
    if gone:
        blocked = ""
    else:
        is_frozen, is_unreachable, recheck = _silence(state, limits, moment, witnessed)
        is_silent = is_stranded or state.is_killed or is_frozen
        if state.node_is_lost:
            blocked = f"its node {state.node} does not answer"
        elif is_unreachable:
            blocked = limits.unreachable_message.format(name=state.name)
        if now < state.exit_deadline < recheck:
            recheck = state.exit_deadline
    replica = Replica(
        role,
        index,
        state.incarnation,
        report,
        gone,
        silent=is_silent,
        dismissed=state.is_dismissed,
        disruption_reason=disruption,
        blocked_reason=blocked,
        node=state.node,
        pinned=state.is_pinned,
        lacks_quota=state.lacks_quota,
    )
    return replica, recheck


def _silence(
    state: ReplicaState, limits: LivenessLimits, moment: Moment, witnessed: float
) -> tuple[bool, bool, float]:
    """Returns whether the supervisor is frozen, whether it is unreachable, and when to look again.

    Time in which the controller could not hear the supervisor does not count as silence.
    """
    if state.running_since is None:
        return False, False, math.inf
    now = moment.now
    since = max(state.supervisor.last_heard, state.running_since)
    if state.supervisor.connected_since is not None:
        deadline = moment.deadline(since, limits.frozen)
        return deadline <= now, False, deadline if deadline > now else math.inf
    since = max(since, moment.accepting_since)
    unreachable_at = moment.deadline(since, limits.unreachable)
    absent_at = moment.deadline(since, limits.absent)
    is_unreachable = unreachable_at <= now
    if now < absent_at:
        recheck = absent_at if is_unreachable else min(unreachable_at, absent_at)
        return False, is_unreachable, recheck
    is_frozen = not limits.needs_witness or now - witnessed < WITNESS_SECONDS
    return is_frozen, is_unreachable, math.inf if is_frozen else now + WITNESS_SECONDS


def lost(wall_time: float) -> Gone:
    """Returns the end of a replica that has left no exit code."""
    return Gone(Exit(None, 1, wall_time, what="the pod"), lost=True)


def is_witness(supervisor: SupervisorState, limits: LivenessLimits, now: float) -> bool:
    """Returns whether a message from this supervisor shows that an absent one could connect."""
    since = supervisor.connected_since
    return limits.needs_witness and since is not None and now - since >= limits.absent


def adoption_deadline(
    states: Iterable[ReplicaState], limits: LivenessLimits, began: float, last_return: float
) -> float:
    """Returns until when a new controller waits for a job's supervisors before it decides.

    `last_return` is when a supervisor of any job last connected to this controller for the first
    time, after it had run under an earlier controller.
    """
    expected = (s for s in states if s.running_since is not None and not s.node_is_lost)
    if all(state.supervisor.has_reported for state in expected):
        return -math.inf
    extended = last_return + _LONGEST_GAP_FACTOR * limits.adoption
    latest = began + _LONGEST_ADOPTION_FACTOR * limits.adoption
    return max(began + limits.adoption, min(extended, latest))
