"""Follows an open round: finds why it must end, waits for every member, and closes it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from paceline.api.status import (
    Ending,
    Group,
    Incident,
    Kind,
    Phase,
    RoleStatus,
    Slot,
    Status,
    from_ranges,
    slot_name,
    to_ranges,
)
from paceline.diagnosis.causes import HANG, RESIZED
from paceline.lifecycle.desired_state import (
    desired_slots,
    ready_to_join,
    resize_message,
    termination_reason,
)
from paceline.lifecycle.failures import failure_policy, fallback
from paceline.lifecycle.failures.failure_policy import FAST_FAILURE_SECONDS, back_off
from paceline.lifecycle.failures.root_cause import Evidence, culprit, earlier_cause, root_cause
from paceline.lifecycle.failures.size_fallback import check_size
from paceline.lifecycle.inputs import DecisionInput, Replica, Timers
from paceline.lifecycle.rounds import membership, stop
from paceline.lifecycle.rounds.in_place import update_in_place
from paceline.lifecycle.rounds.in_place_members import training_replicas
from paceline.lifecycle.rounds.replica_restart import update_attempts

_UNEXPLAINED = "Stopped", "the ranks stopped for no known reason"


def update_round(inputs: DecisionInput, timers: Timers, status: Status) -> Status:
    """Applies the members' reports to the open round, and closes it when they have all ended."""
    assert status.group
    members = inputs.members(status.group)
    status = _record_states(inputs, status, status.group, members)
    assert status.group
    group, round_, monitor = status.group, status.round, inputs.plan.monitor
    finished = from_ranges(group.finished)
    working = [replica for slot, replica in members.items() if slot not in finished]
    all_ended = all(replica.has_ended(round_) for replica in working)
    if (required := membership.required_members(inputs, group)) and required <= finished:
        if all_ended:
            return _complete(inputs, _close(inputs, status), group)
        completing = stop.after_success(inputs, timers, status, working, required)
        return replace(status, group=replace(group, ending=completing))
    goes_on = False
    if group.in_place and not (group.ending or _requested_ending(inputs, status)):
        status, goes_on = update_in_place(inputs, timers, status)
        assert status.group
        inputs = inputs.with_positions(status)
        group, members = status.group, inputs.members(status.group)
        working = [replica for slot, replica in members.items() if slot not in finished]
        all_ended = all(replica.has_ended(round_) for replica in working)
    alone = {name for name, role in inputs.plan.roles.items() if role.policy.restarts_alone}
    gang = [replica for replica in working if replica.role not in alone]
    staying = [r for r in working if not group.is_leaving(r.slot)] if group.attempts else working
    if group.in_place:
        gang = staying = [r for r in training_replicas(inputs, group) if r.slot not in finished]
    critical = gang  # the members whose failure ends the round
    if monitor.restart_scope == "Group" and not group.in_place:
        held = group.held
        critical = [replica for replica in staying if replica.slot not in held]
    is_ending = group.ending or culprit(critical, round_, monitor.rules)
    evidence = culprit(staying, round_, monitor.rules) if is_ending else None
    if working and all(r.state_in(round_) == "between" for r in working) and not evidence:
        status = replace(_close(inputs, status), default_backoff_limit=None)
        return status.with_internal(launch=status.internal.launch + 1, pending_phase=Phase.STARTING)
    ending = _ending(inputs, timers, status, group, evidence, resizes=not goes_on)
    if not ending and gang and all(replica.has_ended(round_) for replica in gang):
        ending = Ending(inputs.now, *_UNEXPLAINED, stop.failure_grace(inputs), kind="disruption")
    if not ending:
        return update_attempts(inputs, timers, status)
    status = replace(status, group=replace(group, ending=ending))
    return _close_with_incident(inputs, timers, status, evidence) if all_ended else status


def _record_states(
    inputs: DecisionInput, status: Status, group: Group, members: Mapping[Slot, Replica]
) -> Status:
    states = {slot: replica.state_in(status.round) for slot, replica in members.items()}
    finished = from_ranges(group.finished) | {s for s, it in states.items() if it == "finished"}
    started = all(states[slot] not in ("idle", "starting") for slot in states.keys() - finished)
    running = group.running or (started and not group.ending)
    trained = any(inputs.role_policy(slot).essential for slot in finished)
    first = (group.first_finish or inputs.now) if trained else None
    group = replace(group, finished=to_ranges(finished), running=running, first_finish=first)
    status = replace(status, group=group)
    if group.ending or not running:
        return status
    waits = membership.is_stalled(inputs, status) or membership.idle_launcher_reason(inputs, status)
    since = (status.internal.waiting_since or inputs.now) if waits else None
    return status.with_internal(waiting_since=since)


def _ending(
    inputs: DecisionInput,
    timers: Timers,
    status: Status,
    group: Group,
    evidence: Evidence | None,
    *,
    resizes: bool,
) -> Ending | None:
    if group.ending and group.ending.grace is not None:
        return replace(group.ending, grace=min(group.ending.grace, inputs.plan.grace))
    planned = _requested_ending(inputs, status)
    if not planned and (late := _finish_timeout(inputs, timers, status, group)):
        planned = Ending(inputs.now, HANG, late, stop.failure_grace(inputs), True, "failure")
    if not planned and resizes:
        planned = _resize_ending(inputs, status, group)
    if evidence is None:
        return planned or group.ending
    ending = stop.after_fault(inputs, timers, evidence, group.ending, wait=not planned)
    return fallback.with_time_to_save(inputs, status, ending)


def _requested_ending(inputs: DecisionInput, status: Status) -> Ending | None:
    def ending(kind: Kind | None, reason: str, message: str) -> Ending:
        return Ending(inputs.now, reason, message, inputs.plan.grace, planned=True, kind=kind)

    plan = inputs.plan
    if why := termination_reason(inputs, status):
        return ending(None, *why)
    if plan.policy.suspend:
        return ending("disruption", "Suspended", "suspended on request")
    if not status.grant.sizes:
        reason = "Preempted" if status.grant.reason == "Preempted" else "Requeued"
        return ending("disruption", reason, f"the job now {status.grant.shortfall}")
    if plan.requests.restart != status.internal.restart:
        return ending("disruption", "RestartRequested", "restarted on request")
    return None


def _resize_ending(inputs: DecisionInput, status: Status, group: Group) -> Ending | None:
    if membership.is_finishing(inputs, group):
        return None
    plan, target = inputs.plan, desired_slots(inputs, status)
    members = membership.staying(group) if group.in_place else group.slots
    changes = {slot for slot in members ^ target if not inputs.role_policy(slot).dynamic}
    new = changes - members - plan.held
    if changes & members or (group.running and ready_to_join(inputs, new)):
        blocked = {slot for slot, each in inputs.replicas.items() if each.blocked_reason}
        size = len(target - ((blocked | plan.held) - members))
        message = resize_message(status, len(members), size)
        return Ending(inputs.now, RESIZED, message, plan.grace, planned=True, kind="resize")
    return None


def _finish_timeout(inputs: DecisionInput, timers: Timers, status: Status, group: Group) -> str:
    """Returns a message if finishTimeoutSeconds has run out, or else an empty string."""
    timeout, first = inputs.plan.monitor.finish_timeout_seconds, group.first_finish
    if not timeout or first is None or membership.is_stalled(inputs, status):
        return ""
    finished = from_ranges(group.finished)
    rest = inputs.sorted_slots(membership.required_members(inputs, group) - finished)
    # A member that had to restart gets the whole timeout again.
    since = max([first, *(group.attempt(slot).since for slot in rest)])
    if not (rest and finished and timers.wait_for_replica(since, timeout)):
        return ""
    who = slot_name(rest[0]) + (f" and {len(rest) - 1} more" if rest[1:] else "")
    leader = slot_name(inputs.sorted_slots(finished)[0])
    return f"{who} did not finish within finishTimeoutSeconds ({timeout}) of {leader}"


def _close(inputs: DecisionInput, status: Status) -> Status:
    assert status.group
    group, internal, members = status.group, status.internal, inputs.members(status.group)
    finished = from_ranges(group.finished)
    alone = finished | {slot for slot, replica in members.items() if _ended_alone(replica, status)}
    succeeded = Counter(role for role, _ in finished)
    roles = {
        name: replace(status.roles.get(name, RoleStatus()), succeeded=succeeded[name])
        for name in inputs.plan.roles
    }
    return replace(status, group=None, roles=roles).with_internal(
        pending_phase=Phase.RESTARTING,
        handled_exits=(*internal.handled_exits, *(r.identity for r in members.values() if r.gone)),
        ended_alone=to_ranges(alone),
        failure_counts=replace(internal.failure_counts, last_round_start=group.since),
    )


def _ended_alone(replica: Replica, status: Status) -> bool:
    exits = replica.report.exits if replica.report.round == status.round else ()
    return bool(replica.gone) or any(not exit_.asked for exit_ in exits)


def _complete(inputs: DecisionInput, status: Status, group: Group) -> Status:
    required = membership.required_members(inputs, group)
    if any(inputs.plan.roles[role].restart_policy == "Always" for role, _ in required):
        fast = inputs.now - group.since < FAST_FAILURE_SECONDS
        return back_off(inputs, status.with_internal(launch=1), fast=fast)
    message = "every rank exited with code 0"
    if group.finished != group.members:
        message = stop.success_message(required)
    if dropped := sorted(map(slot_name, group.dropped)):
        message = f"{', '.join(dropped[:5])} failed permanently; the other replicas did the work"
    if status.progress and (not_finite := status.progress.not_finite):
        message += f", but {not_finite.message}"
    shells = (each.report.shell for each in inputs.members(group).values())
    if failed := sum(shell.failed_calls for shell in shells if shell):
        calls = "1 call" if failed == 1 else f"{failed} calls"
        message += f" in the end, but {calls} of a launcher failed earlier, and the shell continued"
    return failure_policy.finish(inputs, status, stop.COMPLETED, message, 0)


def _close_with_incident(
    inputs: DecisionInput, timers: Timers, status: Status, evidence: Evidence | None
) -> Status:
    assert status.group and status.group.ending
    group, ending, closed = status.group, status.group.ending, _close(inputs, status)
    if ending.planned and ending.kind is None:
        return failure_policy.finish(inputs, closed, ending.reason, ending.message, 1)
    # The evidence can disappear while the round ends, as when a silent replica reports again.
    as_first_seen = Incident("disruption", ending.reason, ending.message)
    incident = root_cause(inputs, status, ending, evidence) or as_first_seen
    if group.in_place:
        incident = replace(incident, fallback=group.in_place.fallback)
    abandoned = fallback.abandoned_incident(inputs, status, group, evidence)
    status, incident = check_size(inputs, timers, closed, group, incident)
    phase = Phase.SCALING if incident.kind == "resize" else Phase.RESTARTING
    status = status.with_internal(pending_phase=phase, waiting_since=None)
    fast = ending.since - group.since < FAST_FAILURE_SECONDS
    may_be_secondary = not ending.planned and incident.kind != "resize"
    cause = earlier_cause(group, evidence, ending.since) if evidence and may_be_secondary else None
    if abandoned:
        status, cause = replace(status, incident=abandoned), abandoned
    if cause:
        failed = evidence and failure_policy.fail_after_secondary(inputs, status, cause, evidence)
        status = failed or back_off(inputs, status, fast=fast)
        return failure_policy.restart_group(inputs, status, cause)
    status = failure_policy.handle_incident(inputs, status, incident, fast=fast)
    return failure_policy.restart_group(inputs, status, incident)
