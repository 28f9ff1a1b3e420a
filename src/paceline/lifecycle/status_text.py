"""Sets the fields of a status that users read: phase, message, conditions and role counts."""

from dataclasses import replace

from paceline.api.status import Condition, Phase, RoleStatus, Slot, Status, from_ranges, slot_name
from paceline.lifecycle.desired_state import desired_slots, first_blocked, waiting_for
from paceline.lifecycle.inputs import DecisionInput, Timers
from paceline.lifecycle.rounds import membership
from paceline.lifecycle.rounds.helper_roles import helper_problem, helper_status, is_running
from paceline.lifecycle.rounds.in_place_members import incomplete_slots
from paceline.lifecycle.rounds.stop import COMPLETED
from paceline.lifecycle.spares import spare_note, spare_status

_RESUME = "continue with `paceline resume`"
_CONDITIONS = (Phase.RUNNING, Phase.RESTARTING, Phase.SUSPENDED, Phase.SUCCEEDED, Phase.FAILED)


def describe(inputs: DecisionInput, timers: Timers, status: Status) -> Status:
    alive = sum(not replica.gone for replica in inputs.replicas.values())
    status = replace(status, roles=_roles(inputs, status), replicas=alive)
    if not status.final:
        phase, reason, message = _phase(inputs, timers, status)
        status = replace(status, phase=phase, reason=reason, message=message)
    return replace(status, conditions=_conditions(inputs, status))


def _roles(inputs: DecisionInput, status: Status) -> dict[str, RoleStatus]:
    running = [role for role, _ in membership.active(inputs, status)]
    finished = [role for role, _ in from_ranges(status.group.finished)] if status.group else []
    roles = {}
    for name, plan in inputs.plan.training.items():
        known = status.roles.get(name, RoleStatus())
        succeeded = known.succeeded if status.final else finished.count(name)
        spares = spare_status(inputs, status, name)
        roles[name] = RoleStatus(plan.desired, running.count(name), succeeded, known.failed, spares)
    for name in inputs.plan.helpers:
        helper, runs = helper_status(status, name), is_running(inputs, name)
        roles[name] = RoleStatus(1, int(runs), int(helper.outcome == "succeeded"), helper.failures)
    return roles


def _phase(inputs: DecisionInput, timers: Timers, status: Status) -> tuple[Phase, str, str]:
    group, internal = status.group, status.internal
    runs = any(status.roles[name].active for name in inputs.plan.training)
    if group and (ending := group.ending):
        if ending.kind is None or not desired_slots(inputs, status):
            phase = Phase.RUNNING if runs and ending.planned else Phase.RESTARTING
            if ending.reason == COMPLETED:
                return phase, "Finishing", f"{ending.message}; the other replicas are stopping"
            return phase, "Stopping", f"stopping the ranks: {ending.message}"
        phase = Phase.SCALING if ending.kind == "resize" else Phase.RESTARTING
        return phase, ending.reason, ending.message
    if group and group.running and membership.is_stalled(inputs, status):
        cause = f"{group.replica_incident.message}; " if group.replica_incident else ""
        return Phase.RESTARTING, "WaitingForReplicas", cause + waiting_for(inputs, status)
    if group and group.running and (why := membership.idle_launcher_reason(inputs, status)):
        return Phase.STARTING, "WaitingForRanks", why
    if group and group.running and runs:
        return Phase.RUNNING, *_while_running(inputs, status)
    if inputs.plan.policy.suspend:
        if inputs.plan.requests.rebooted:
            return Phase.SUSPENDED, "Rebooted", f"the machine restarted; {_RESUME}"
        return Phase.SUSPENDED, "Suspended", _RESUME
    if not status.grant.sizes:
        return Phase.QUEUED, status.grant.reason or "WaitingForCapacity", status.grant.shortfall
    cause = f"{status.incident.message}; " if status.incident else ""
    if not timers.wait_for_backoff(internal.not_before):
        return internal.pending_phase, "BackOff", f"{cause}backing off: rounds keep ending early"
    return internal.pending_phase, "WaitingForReplicas", waiting_for(inputs, status)


def _while_running(inputs: DecisionInput, status: Status) -> tuple[str, str]:
    assert status.group
    group, target = status.group, desired_slots(inputs, status)
    members = group.present - group.held
    size = f"{len(members)} replica{'s' if len(members) != 1 else ''}"
    if found := first_blocked(inputs, members):
        return "OutOfTouch", f"last seen training on {size}; {found}"
    if group.suspected_hang:
        return group.suspected_hang.reason, group.suspected_hang.message
    if group.in_place and (lacking := incomplete_slots(inputs, group)):
        return "Recovering", _while_recovering(inputs, status, lacking)
    if target & group.absent & group.slots:
        return "Recovering", f"training on {size}; {waiting_for(inputs, status)}"
    if membership.is_finishing(inputs, group):
        return "Finishing", f"{len(from_ranges(group.finished))} of {size} finished"
    if target - members:
        return "Growing", f"training on {size}; {waiting_for(inputs, status)}"
    if leaving := members - target:
        return "Shrinking", f"training on {size}; waiting for {slot_name(min(leaving))} to stop"
    if dropped := sorted(map(slot_name, group.dropped)):
        return "Degraded", f"training on {size}; {', '.join(dropped[:5])} failed permanently"
    if status.grant.shortfall:
        return "WaitingForCapacity", f"training on {size}; {status.grant.shortfall}"
    avoided = ", ".join((status.avoided_nodes or ())[:5])
    avoiding = avoided and f"avoiding {avoided}, where the job kept failing"
    notes = [avoiding, helper_problem(inputs, status), spare_note(inputs, status)]
    if status.size_fallback:
        notes.append(f"it {status.size_fallback.message}")
    if status.progress and (not_finite := status.progress.not_finite):
        notes.insert(0, not_finite.message)
    return "Running", "; ".join(filter(None, [f"training on {size}", *notes, _unwrapped(inputs)]))


def _while_recovering(inputs: DecisionInput, status: Status, lacking: list[Slot]) -> str:
    assert status.group and status.group.in_place
    attempt, name = status.group.attempt(lacking[0]), slot_name(lacking[0])
    why = waiting_for(inputs, status)
    if attempt.ending:
        why = f"waiting for {name} to stop"
    elif attempt.outside:
        note = status.internal.join_failure_message or "it is starting"
        why = f"waiting for rank {min(attempt.outside)} ({name}): {note}"
    doing = "are paused" if status.group.in_place.waiting_since else "keep training"
    return f"the other ranks {doing}; {why}"


def _unwrapped(inputs: DecisionInput) -> str:
    roles = " and ".join(name for name, role in inputs.plan.training.items() if not role.supervised)
    return roles and (
        f"with no command, {roles} runs unwrapped: every restart replaces its pods, and there is "
        "no warm start, no hang timeout and no training with fewer replicas; add `command`"
    )


def _conditions(inputs: DecisionInput, status: Status) -> tuple[Condition, ...]:
    known = {condition.type: condition for condition in status.conditions}
    facts = {"Admitted": bool(desired_slots(inputs, status))}
    facts |= {phase.value: status.phase is phase for phase in _CONDITIONS}
    conditions, why_now = [], (status.reason, status.message, inputs.now)
    for name, holds in facts.items():
        condition = Condition(name, "True" if holds else "False", *why_now)
        if (old := known.get(name)) and old.status == condition.status:
            current = name == status.phase.value
            since = old.last_transition_time
            condition = replace(condition, last_transition_time=since) if current else old
        conditions.append(condition)
    if why := _unwrapped(inputs):
        new = Condition("Supervised", "False", "NoCommand", why, inputs.now)
        conditions.append(known.get(new.type, new))
    if status.group and (hang := status.group.suspected_hang):
        conditions.append(Condition(hang.reason, "True", hang.reason, hang.message, hang.time))
    return tuple(conditions)
