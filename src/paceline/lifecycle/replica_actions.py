"""Decides which replicas to create, dismiss, kill and forget."""

from dataclasses import dataclass, replace

from paceline.api.status import Group, Rejections, Slot, Status, from_ranges, slot_name, to_ranges
from paceline.lifecycle.desired_state import desired_slots, desired_spares
from paceline.lifecycle.failures.bad_nodes import must_move
from paceline.lifecycle.failures.failure_policy import backoff_delay
from paceline.lifecycle.inputs import MAX_BACKOFF_SECONDS, DecisionInput, Timers
from paceline.lifecycle.rounds.helper_roles import (
    desired_helpers,
    helper_status,
    helpers_have_started,
)
from paceline.lifecycle.rounds.stop import drain_seconds, stop_orders
from paceline.lifecycle.spares import may_create_spares

# A replica is killed this long after the end of its grace period.
OVERDUE_SECONDS = 10.0
_SAVE_SECONDS = 30.0  # for which a supervisor delays the kill of a rank that may be saving


@dataclass(frozen=True)
class Create:
    slot: Slot
    incarnation: int
    devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dismiss:
    """Tells the replica to exit, and kills it if it is still there after `within` seconds."""

    slot: Slot
    within: float


@dataclass(frozen=True)
class Kill:
    """Kills every process of a replica at once."""

    slot: Slot


@dataclass(frozen=True)
class Forget:
    """Removes what is left of a replica that has gone, except for its log."""

    slot: Slot


@dataclass(frozen=True)
class DeleteJob:
    """Removes the job from the store."""


Action = Create | Dismiss | Kill | Forget | DeleteJob


def replica_actions(
    inputs: DecisionInput, timers: Timers, status: Status
) -> tuple[Status, list[Action]]:
    """Returns the actions, and the status with the incarnation of any new replicas."""
    status = _record_rejections(inputs, status)
    internal, helpers = status.internal, desired_helpers(inputs, status)
    trainers = desired_slots(inputs, status) if helpers_have_started(inputs, status) else set()
    target, spares = trainers | helpers, desired_spares(inputs, status)
    members = inputs.members(status.group) if status.group else {}
    kept = _kept(inputs, status)
    suspects = inputs.replicas.items() if status.avoided_nodes else ()
    moving = {slot for slot, replica in suspects if must_move(status, replica)}
    staying = ((target | spares) - moving) | helpers
    overdue = _overdue(inputs, timers, status)
    # Otherwise two jobs could each keep half of a quota, and neither job could start.
    frees_quota = any(replica.lacks_quota for replica in inputs.replicas.values())
    actions: list[Action] = []
    for slot, replica in inputs.replicas.items():
        if replica.gone:
            actions += [] if slot in members or slot in kept else [Forget(slot)]
        elif replica.silent or slot in overdue:
            actions.append(Kill(slot))
        elif frees_quota and not (replica.lacks_quota or replica.dismissed):
            actions.append(Dismiss(slot, within=0))
        elif slot not in members and slot not in staying and not replica.dismissed:
            actions.append(Dismiss(slot, inputs.plan.grace + OVERDUE_SECONDS))
    due = {slot: helper_status(status, slot[0]).not_before for slot in helpers}
    backing_off = {slot for slot, time in due.items() if not timers.wait_for_backoff(time)}
    if internal.rejections and not timers.wait_for_backoff(internal.rejections.not_before):
        backing_off |= from_ranges(internal.rejections.slots)
    if spares and may_create_spares(inputs, timers, status):
        target |= spares
    missing = inputs.sorted_slots(target.difference(inputs.replicas, members, backing_off))
    terminating = status.group and status.group.ending and status.group.ending.kind is None
    not_before = internal.replace_after if status.group else internal.not_before
    if missing and not terminating and timers.wait_for_backoff(not_before):
        incarnation = internal.incarnation + 1
        status = status.with_internal(incarnation=incarnation)
        devices = status.grant.devices
        actions += [Create(slot, incarnation, devices.get(slot_name(slot), ())) for slot in missing]
    if _has_expired(inputs, timers, status) and all(r.gone for r in inputs.replicas.values()):
        actions = [DeleteJob()]
    return status, actions


def _record_rejections(inputs: DecisionInput, status: Status) -> Status:
    """Delays the replacement of rejected replicas, because a node can reject them very quickly.

    A rejection is not a failure of the job, so the job's own back-off does not apply.
    """
    rejected = [each for each in inputs.replicas.values() if each.gone and each.gone.rejected]
    if not rejected or status.final:
        return status
    known = status.internal.rejections
    if known is None or inputs.now > known.not_before + 2 * MAX_BACKOFF_SECONDS:
        known = Rejections({}, 0, 0, 0)
    slots = to_ranges(from_ranges(known.slots) | {each.slot for each in rejected})
    if (latest := max(each.incarnation for each in rejected)) > known.incarnation:
        count = known.count + 1
        known = Rejections(slots, count, latest, inputs.now + backoff_delay(count))
    return status.with_internal(rejections=replace(known, slots=slots))


def _kept(inputs: DecisionInput, status: Status) -> set[Slot]:
    """Returns the replicas whose files outlive the job. Their processes never do."""
    policy = inputs.plan.policy.clean_pod_policy
    if not status.final or policy == "All":
        return set()
    return set(inputs.replicas) if policy == "None" else from_ranges(status.internal.ended_alone)


def _overdue(inputs: DecisionInput, timers: Timers, status: Status) -> set[Slot]:
    """Returns the members that were told to stop too long ago."""
    if not (group := status.group) or not (group.ending or group.attempts):
        return set()
    members = inputs.members(group)
    late = {slot for slot, member in members.items() if not member.has_ended(status.round)}
    # A save has a limit here too, because even SIGKILL may not end a write to a volume that hangs.
    saving = {slot for slot in late if members[slot].report.saving}
    overdue = {slot for slot in saving if _is_overdue(inputs, timers, group, slot, _SAVE_SECONDS)}
    late -= saving
    if group.attempts:
        return overdue | {slot for slot in late if _is_overdue(inputs, timers, group, slot)}
    # Without attempts, all members were told at the same time.
    is_overdue = late and _is_overdue(inputs, timers, group, next(iter(late)))
    return overdue | late if is_overdue else overdue


def _is_overdue(
    inputs: DecisionInput, timers: Timers, group: Group, slot: Slot, extra: float = 0
) -> bool:
    beyond = drain_seconds(inputs, group, slot) + OVERDUE_SECONDS + extra
    stops = stop_orders(group, slot)
    return any(timers.wait_for_replica(since, allowed + beyond) for since, allowed in stops)


def _has_expired(inputs: DecisionInput, timers: Timers, status: Status) -> bool:
    lifetime = 0 if inputs.plan.requests.delete else inputs.plan.policy.ttl_seconds_after_finished
    if status.completion_time is None or lifetime is None:
        return False
    return lifetime == 0 or timers.wait_until(status.completion_time + lifetime)
