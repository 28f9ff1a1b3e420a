"""Decides for a job that has no open round: it ends, waits, or opens its next round."""

from dataclasses import replace

from paceline.api.status import Ending, Group, Incident, InPlace, Phase, Slot, Status, to_ranges
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.desired_state import desired_slots, is_unplaced, termination_reason
from paceline.lifecycle.failures import failure_policy
from paceline.lifecycle.failures.bad_nodes import must_move
from paceline.lifecycle.failures.root_cause import culprit
from paceline.lifecycle.failures.size_fallback import awaits_grant
from paceline.lifecycle.inputs import DecisionInput, Timers
from paceline.lifecycle.rounds.helper_roles import helpers_have_started
from paceline.lifecycle.rounds.membership import is_stalled, with_ports
from paceline.lifecycle.rounds.stop import failure_grace


def between_rounds(
    inputs: DecisionInput, timers: Timers, status: Status, may_count: bool
) -> Status:
    """Opens the next round if it can. `may_count` is False if this decision has an incident."""
    if status.internal.restart != (restart := inputs.plan.requests.restart):
        # A user who asks for a restart has fixed something, and should not wait for a back-off.
        status = status.with_internal(restart=restart, fast_failures=0, not_before=None)
    if reason := termination_reason(inputs, status):
        return failure_policy.finish(inputs, status.with_internal(ended_alone={}), *reason, 1)
    if not desired_slots(inputs, status):
        # Like a new job, it will wait for all of its replicas, and its deadlines start again.
        status = status.with_internal(
            pending_phase=Phase.STARTING, fast_failures=0, not_before=None
        ).with_internal(positions=None, spare_failures=None)
        if inputs.plan.policy.suspend or not is_unplaced(status):
            status = replace(status, start_time=None).with_internal(waiting_since=None)
        return _handle_exits(inputs, status)[0]
    if status.start_time is None:
        status = replace(status, start_time=inputs.now)
    if group := _next_group(inputs, timers, status):
        status = replace(status, round=status.round + 1, group=group)
        status = clear_join_failures(status).with_internal(not_before=None)
    else:
        status, incident = _handle_exits(inputs, status)
        if incident and may_count:
            assert incident.slot
            status = status.with_internal(ended_alone=to_ranges([incident.slot]))
            status = failure_policy.handle_incident(inputs, status, incident, fast=True)
    if status.internal.waiting_since is None:
        since = max(inputs.now, status.internal.not_before or 0)
        status = status.with_internal(waiting_since=since)
    return status


def record_join_failures(
    inputs: DecisionInput, timers: Timers, status: Status, may_count: bool
) -> Status:
    """Delays the replacement of a replica that died while it was joining an open round.

    This is not an incident, unless the job cannot train without that replica.
    """
    status, incident = _handle_exits(inputs, status)
    if incident is None:
        return status
    group, failures = status.group, status.internal.join_failures + 1
    assert group
    is_replacement = incident.slot in group.absent & group.slots
    if may_count and is_replacement and not group.ending and is_stalled(inputs, status):
        status = failure_policy.count_incident(inputs, status, incident)
        if failed := failure_policy.fail_unless_retried(inputs, status, incident):
            why = failed.reason, failed.message
            ending = Ending(inputs.now, *why, failure_grace(inputs), planned=True)
            status = replace(status, group=replace(group, ending=ending))
            timers.requeue()
    return status.with_internal(
        join_failures=failures,
        join_failure_message=f"it will be tried again, after {incident.message}",
        replace_after=inputs.now + failure_policy.backoff_delay(failures),
    )


def clear_join_failures(status: Status) -> Status:
    return status.with_internal(replace_after=None, join_failures=0, join_failure_message="")


def _handle_exits(inputs: DecisionInput, status: Status) -> tuple[Status, Incident | None]:
    """Records the replicas that died outside a round. Returns the first new failure among them."""
    members = status.group.present if status.group else set()
    outside = (r for slot, r in inputs.replicas.items() if slot not in members)
    dead = [r for r in outside if r.gone and not inputs.role_policy(r.slot).helper]
    new = (r for r in dead if r.identity not in status.internal.handled_exits)
    faults = (culprit([r], None, inputs.plan.monitor.rules) for r in new)
    failure = next((f.incident for f in faults if f and f.blame is not Blame.DISRUPTION), None)
    return status.with_internal(handled_exits=tuple(sorted(r.identity for r in dead))), failure


def _in_place(inputs: DecisionInput, slots: set[Slot]) -> InPlace | None:
    """The ranks must all behave alike, so every supervisor must be able to replace a rank."""
    reports = [inputs.replicas[slot].report for slot in slots] if inputs.plan.in_place else []
    is_alike = len({bool(report.shell) for report in reports}) == 1
    is_possible = is_alike and all(report.replaceable for report in reports)
    return InPlace(nccl=bool(inputs.plan.monitor.in_place)) if is_possible else None


def _next_group(inputs: DecisionInput, timers: Timers, status: Status) -> Group | None:
    target, replicas = desired_slots(inputs, status) - inputs.plan.held, inputs.replicas
    ready = {slot for slot, r in replicas.items() if r.usable and not must_move(status, r)} & target
    # A first round waits for all replicas, except for blocked replicas, which may never start.
    coming = target - ready - {slot for slot, replica in replicas.items() if replica.blocked_reason}
    if (status.is_first_start and coming) or not helpers_have_started(inputs, status):
        return None
    for name, role in inputs.plan.training.items():
        if sum(slot[0] == name for slot in ready) < role.least:
            return None
    if awaits_grant(inputs, status) or not timers.wait_for_backoff(status.internal.not_before):
        return None
    group = Group(to_ranges(ready), status.internal.incarnation, 0, inputs.now)
    group = replace(group, in_place=_in_place(inputs, ready))
    first = next(slot for slot in inputs.rank_order(group) if slot in ready)
    return with_ports(inputs, replace(group, port=replicas[first].report.port), ready)
