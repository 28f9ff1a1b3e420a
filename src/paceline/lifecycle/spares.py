"""Keeps a role's spares, and puts a spare in the place of a replica that is missing.

Each replica of a role has a position, which at first equals its index. The lowest positions train,
and the next positions are the spares. A promotion exchanges two positions, so the missing replica's
successor becomes the next spare. The grant stays the same, so nothing waits for the scheduler.
"""

from paceline.api.status import (
    MemberState,
    Slot,
    SpareFailures,
    SpareStatus,
    Status,
    slot_name,
    to_ranges,
)
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.desired_state import desired_spares
from paceline.lifecycle.failures.bad_nodes import must_move
from paceline.lifecycle.failures.failure_policy import backoff_delay
from paceline.lifecycle.failures.root_cause import culprit
from paceline.lifecycle.inputs import MAX_BACKOFF_SECONDS, DecisionInput, Timers
from paceline.lifecycle.rounds.membership import is_finishing


def promote_spares(inputs: DecisionInput, status: Status) -> tuple[DecisionInput, Status]:
    """Gives a spare to each position that has lost its grant, or that no ready replica can fill."""
    if not (spares := free_spares(inputs, status)):
        return inputs, status
    granted, members = status.grant.slots(), status.group.slots if status.group else set()
    wanted = inputs.plan.desired - inputs.plan.held - (members & granted)
    for slot in inputs.sorted_slots(wanted):
        if slot in granted and is_ready(inputs, status, slot):
            continue
        own = [each for each in spares if each[0] == slot[0]]
        ready = [each for each in own if is_ready(inputs, status, each)]
        if able := ready if slot in granted else ready or own:
            spares.remove(able[0])
            inputs, status = exchange(inputs, status, slot, able[0])
    return inputs, status


def exchange(
    inputs: DecisionInput, status: Status, member: Slot, spare: Slot
) -> tuple[DecisionInput, Status]:
    """Exchanges the positions of two replicas of one role."""
    name, role = member[0], inputs.plan.roles[member[0]]
    moved = {**role.moved, member[1]: role.position(spare[1]), spare[1]: role.position(member[1])}
    own = {name: {index: position for index, position in moved.items() if index != position}}
    status = status.with_internal(positions=(status.internal.positions or {}) | own)
    return inputs.with_positions(status), status


def record_spare_failures(inputs: DecisionInput, status: Status) -> Status:
    """Delays the replacement of a spare that has died. That is never an incident of the job."""
    spares = (inputs.replicas.get(slot) for slot in free_spares(inputs, status))
    dead = [r for r in spares if r and r.gone and r.identity not in status.internal.handled_exits]
    if not (evidence := culprit(dead, None, inputs.plan.monitor.rules)):
        return status
    status = status.with_internal(
        handled_exits=(*status.internal.handled_exits, *(each.identity for each in dead))
    )
    if evidence.blame is Blame.DISRUPTION:
        return status
    known = status.internal.spare_failures
    is_recent = known and inputs.now < known.not_before + 2 * MAX_BACKOFF_SECONDS
    count = known.count + 1 if known and is_recent else 1
    failures = SpareFailures(count, inputs.now + backoff_delay(count), evidence.incident.message)
    return status.with_internal(spare_failures=failures)


def may_create_spares(inputs: DecisionInput, timers: Timers, status: Status) -> bool:
    """Spares start after the members, so that they take no quota or processor time from them."""
    group, failures = status.group, status.internal.spare_failures
    if not group or not group.running or group.ending or is_finishing(inputs, group):
        return False
    if group.in_place and group.in_place.incident_version is not None:
        return False
    return timers.wait_for_backoff(failures.not_before if failures else None)


def spare_status(inputs: DecisionInput, status: Status, name: str) -> SpareStatus | None:
    if not (desired := inputs.plan.roles[name].spares):
        return None
    own = [slot for slot in free_spares(inputs, status) if slot[0] == name]
    ready = sum(is_ready(inputs, status, slot) for slot in own)
    hot = sum(is_hot(inputs, status, slot) for slot in own)
    return SpareStatus(desired, ready, hot, to_ranges(own).get(name, ""))


def spare_note(inputs: DecisionInput, status: Status) -> str:
    """Says how many spares are ready, and why the first of the other spares is not."""
    if not (desired := sum(role.spares for role in inputs.plan.roles.values())):
        return ""
    spares = free_spares(inputs, status)
    late = [slot for slot in spares if not is_ready(inputs, status, slot)]
    note = f"{len(spares) - len(late)} of {desired} spare{'s' * (desired > 1)} ready"
    group, hot = status.group, [slot for slot in spares if is_hot(inputs, status, slot)]
    note += f", {len(hot)} hot" * bool(hot)
    if late:
        return f"{note} ({slot_name(late[0])}: {_why_not_ready(inputs, status, late[0])})"
    if group and (starting := group.spares.difference(hot)):
        return f"{note} ({slot_name(min(starting))} runs the script's set-up)"
    if group and group.in_place and (failures := group.in_place.spare_failures) and not hot:
        return f"{note} (not hot: {failures.message})"
    return note + " (there is no capacity for more)" * (len(spares) < desired)


def _why_not_ready(inputs: DecisionInput, status: Status, slot: Slot) -> str:
    replica, failures = inputs.replicas.get(slot), status.internal.spare_failures
    if failures and inputs.now < failures.not_before + MAX_BACKOFF_SECONDS:
        return f"it will be tried again, after {failures.message}"
    return (replica and (replica.blocked_reason or replica.report.waiting_for)) or "it is starting"


def free_spares(inputs: DecisionInput, status: Status) -> list[Slot]:
    """Returns the granted spares, except for a member that a resize is still removing."""
    if not (spares := desired_spares(inputs, status)):
        return []
    return inputs.sorted_slots(spares - status.group.slots if status.group else spares)


def is_hot(inputs: DecisionInput, status: Status, slot: Slot) -> bool:
    """Whether all ranks of a spare have run the script's set-up, and wait for a membership."""
    attempt = status.group.attempt(slot) if status.group and not status.group.ending else None
    if not (attempt and attempt.state == MemberState.SPARE and is_ready(inputs, status, slot)):
        return False
    report = inputs.replicas[slot].report
    is_current = (report.round, report.turn) == (status.round, attempt.version)
    waits = all(s.stage == "ready" and not (s.exited or s.fallback) for s in report.ranks)
    return is_current and bool(report.ranks) and waits and report.motion != "stopped"


def is_ready(inputs: DecisionInput, status: Status, slot: Slot) -> bool:
    replica = inputs.replicas.get(slot)
    return bool(replica and replica.usable and not must_move(status, replica))
