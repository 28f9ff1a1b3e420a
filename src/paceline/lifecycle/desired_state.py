"""What the spec, the requests and the grant ask for, and what the job still waits for."""

from paceline.api.plan import Plan
from paceline.api.status import HelperStatus, Slot, Status, slot_name
from paceline.lifecycle.inputs import DecisionInput
from paceline.lifecycle.rounds.membership import idle_launcher_reason


def deadlines(plan: Plan, status: Status) -> tuple[float | None, float | None]:
    """Returns when activeDeadlineSeconds and startDeadlineSeconds run out, if they are counting."""
    policy, active, start = plan.policy, None, None
    if policy.suspend or status.final:
        return None, None
    if policy.active_deadline_seconds and status.start_time is not None:
        active = status.start_time + policy.active_deadline_seconds
    since, is_trying = status.internal.waiting_since, status.grant.sizes or is_unplaced(status)
    if policy.start_deadline_seconds and since is not None and is_trying:
        start = since + policy.start_deadline_seconds
    return active, start


def termination_reason(inputs: DecisionInput, status: Status) -> tuple[str, str] | None:
    """Returns the reason and the message with which the job must end now, if it must."""
    policy, requests = inputs.plan.policy, inputs.plan.requests
    if requests.delete:
        return "Deleted", "deleted on request"
    if requests.cancel:
        return "Cancelled", "stopped on request"
    if inputs.plan.invalid:
        return "Invalid", inputs.plan.invalid
    active, start = deadlines(inputs.plan, status)
    if active is not None and inputs.now >= active:
        limit = policy.active_deadline_seconds
        return "DeadlineExceeded", f"ran for longer than activeDeadlineSeconds ({limit})"
    if start is not None and inputs.now >= start:
        why = waiting_for(inputs, status) if status.grant.sizes else f"it {status.grant.shortfall}"
        limit, why = policy.start_deadline_seconds, idle_launcher_reason(inputs, status) or why
        message = f"did not start within startDeadlineSeconds ({limit}): {why}"
        return "StartDeadlineExceeded", message
    return None


def is_unplaced(status: Status) -> bool:
    """Whether the job is between two tries at finding nodes. Its deadlines keep counting then."""
    return status.grant.reason == "PlacementTimeout"


def resize_message(status: Status, old: int, new: int) -> str:
    is_preempted = new < old and status.grant.reason == "Preempted"
    return f"resized from {old} to {new} replicas" + f": it {status.grant.shortfall}" * is_preempted


def desired_slots(inputs: DecisionInput, status: Status) -> set[Slot]:
    """Returns the replicas that should train. Helpers and spares are not among them."""
    if status.final or inputs.plan.policy.suspend:
        return set()
    dropped = status.group.dropped if status.group else set()
    others = desired_spares(inputs, status).union((name, 0) for name in inputs.plan.helpers)
    return status.grant.slots() - dropped - others


def desired_spares(inputs: DecisionInput, status: Status) -> set[Slot]:
    """Returns the granted replicas that should wait as spares."""
    if not inputs.plan.has_spares or status.final or inputs.plan.policy.suspend:
        return set()
    return inputs.plan.spares_among(status.grant.slots())


def waiting_for(inputs: DecisionInput, status: Status) -> str:
    """Says which desired replica cannot take part yet, and why. A blocked replica comes first."""
    known, unknown = status.internal.helpers, HelperStatus()
    first = [(name, 0) for name in inputs.plan.helpers if not known.get(name, unknown).started]
    slots = first or inputs.sorted_slots(desired_slots(inputs, status))
    if blocked := first_blocked(inputs, set(slots)):
        return f"waiting for {blocked}"
    for slot in slots:
        if why := _why_not_ready(inputs, status, slot):
            return f"waiting for {slot_name(slot)}: {why}"
    if held := inputs.plan.held.intersection(slots):
        return f"{slot_name(min(held))} is ready, and waits for its scale request"
    return f"the helper {slot_name(first[0])} is starting" if first else "the ranks are starting"


def _why_not_ready(inputs: DecisionInput, status: Status, slot: Slot) -> str:
    if (replica := inputs.replicas.get(slot)) is None:
        return status.internal.join_failure_message or "it is being created"
    if replica.departing:
        return "the previous replica has not exited yet"
    if replica.runs_in(status.round):
        return ""
    return replica.report.waiting_for or "its supervisor is starting" * (not replica.report.ready)


def ready_to_join(inputs: DecisionInput, new: set[Slot]) -> set[Slot]:
    """Returns the new replicas that are not blocked, but only when all of them are ready."""
    replicas = {slot: inputs.replicas.get(slot) for slot in new}
    coming = {slot: each for slot, each in replicas.items() if not (each and each.blocked_reason)}
    return set(coming) if all(each and each.usable for each in coming.values()) else set()


def first_blocked(inputs: DecisionInput, slots: set[Slot]) -> str:
    """Returns the name and the reason of the first blocked replica, or an empty string."""
    blocked = {slot: each for slot, each in inputs.replicas.items() if each.blocked_reason}
    found = (blocked[slot] for slot in inputs.sorted_slots(s for s in blocked if s in slots))
    return next((f"{each.name}: {each.blocked_reason}" for each in found), "")
