"""Detects that a round makes no progress, and takes the ranks' stacks before it acts.

A stack request goes to every member in its order. The answers come back in the reports.
"""

from dataclasses import replace

from paceline.api.status import Ending, Group, Incident, StackRequest, Status, from_ranges
from paceline.diagnosis.causes import HANG
from paceline.lifecycle.failures.fallback import with_time_to_save
from paceline.lifecycle.failures.root_cause import culprit, explain_hang
from paceline.lifecycle.inputs import DecisionInput, Replica, Timers
from paceline.lifecycle.rounds.in_place import replace_hung_rank
from paceline.lifecycle.rounds.in_place_members import has_members, training_replicas
from paceline.lifecycle.rounds.membership import idle_launcher_reason, is_stalled
from paceline.lifecycle.rounds.stop import failure_grace

SUSPECTED = "SuspectedHang"
_AT_THE_END = "end"  # the id of the stacks that are taken when the ranks are stopped
_ANSWER_SECONDS = 3.0  # a frozen or unreachable supervisor never answers
# After a collective has failed, it may take this long to find that a node is lost.
_BROKEN_SECONDS = 10.0


def detect_hang(inputs: DecisionInput, timers: Timers, status: Status) -> Status:
    """Reports a suspected hang, and ends the round after hangTimeoutSeconds."""
    assert status.group
    group, round_, request = status.group, status.round, inputs.plan.requests.stacks
    if group.ending and group.ending.reason == HANG:
        return status
    finished = from_ranges(group.finished)
    working = [replica for slot, replica in inputs.members(group).items() if slot not in finished]
    if group.in_place and group.attempts:
        members = training_replicas(inputs, group)
        working = [r for r in members if has_members(inputs, group, r) and r.slot not in finished]
    runs = group.running and not group.ending and bool(working)
    runs = runs and all(replica.report.round == round_ for replica in working)
    suspect, silent = runs and _is_still(working), runs and all(r.report.silent for r in working)
    if (suspect or silent) and _is_explained(inputs, timers, status, working):
        suspect = silent = False
    suspect = suspect and not idle_launcher_reason(inputs, status)
    hangs = silent and _has_timed_out(inputs, timers, group, round_)
    if runs and (since := group.in_place and group.in_place.broken_since):
        hangs = timers.wait_for_replica(since, _BROKEN_SECONDS)
    if group.suspected_hang and not suspect:
        group = replace(group, suspected_hang=None)
    if group.stack_request is None:
        if hangs or (suspect and not group.suspected_hang) or request != status.internal.stacks:
            status = status.with_internal(stacks=request)
            group = replace(group, stack_request=StackRequest(repr(inputs.now), inputs.now))
            timers.set(inputs.now + _ANSWER_SECONDS)
    elif _is_answered(inputs, timers, group.stack_request, working, round_):
        if hangs:
            return _after_hang(inputs, timers, replace(status, group=group))
        group = _conclude(inputs, status, group, suspect=suspect)
        if request != status.internal.stacks:
            timers.requeue()
    return replace(status, group=group)


def stacks_wanted(inputs: DecisionInput, status: Status) -> str:
    """Returns the id of the stack request that the members must answer, or an empty string."""
    if not (group := status.group):
        return ""
    ending = group.ending
    if ending and ending.grace is not None and not (ending.planned and group.stack_request):
        rules, members = inputs.plan.monitor.rules, inputs.members(group).values()
        evidence = None if ending.planned else culprit(members, status.round, rules)
        if (evidence.incident.cause if evidence else ending.reason) == HANG:
            return _AT_THE_END
    return group.stack_request.id if group.stack_request else ""


def _is_still(working: list[Replica]) -> bool:
    motions = {replica.report.motion for replica in working}
    return "stopped" in motions or motions == {"still"}


def _is_explained(
    inputs: DecisionInput, timers: Timers, status: Status, working: list[Replica]
) -> bool:
    """Whether a fault, or the wait for a replacement, explains why the ranks are silent."""
    if status.group and (in_place := status.group.in_place):
        if in_place.waiting_since or in_place.broken_since:
            return True
        # The reports may be older than the membership, and the new group needs time to form.
        pause = inputs.plan.monitor.hang_timeout_seconds or _BROKEN_SECONDS
        if in_place.since and not timers.wait_for_replica(in_place.since, pause):
            return True
    fault = culprit(working, status.round, inputs.plan.monitor.rules)
    return bool(fault or is_stalled(inputs, status))


def _has_timed_out(inputs: DecisionInput, timers: Timers, group: Group, round_: int) -> bool:
    if (timeout := inputs.plan.monitor.hang_timeout_seconds) is None:
        return False
    # A rank's exit counts as progress, because it may have been the only rank that printed.
    members = inputs.members(group).values()
    exits = [e.time for m in members if m.report.round == round_ for e in m.report.exits]
    # Exits are dated by their nodes' clocks, and our clock may have been set far back.
    latest = max((time for time in exits if time < inputs.now + timeout), default=0)
    return timers.wait_until(latest + timeout)


def _is_answered(
    inputs: DecisionInput,
    timers: Timers,
    request: StackRequest,
    working: list[Replica],
    round_: int,
) -> bool:
    asked = (r for r in working if inputs.plan.roles[r.role].supervised and not r.has_ended(round_))
    answered = all(replica.report.stacks_for == request.id for replica in asked)
    return answered or timers.wait_for_replica(request.since, _ANSWER_SECONDS)


def _after_hang(inputs: DecisionInput, timers: Timers, status: Status) -> Status:
    """Replaces the rank that hangs, or else ends the round."""
    assert status.group
    timeout, is_replaced = inputs.plan.monitor.hang_timeout_seconds, False
    message = f"no rank showed progress for hangTimeoutSeconds ({timeout})"
    if in_place := status.group.in_place:
        if in_place.broken_since:
            message = "a collective failed or timed out, although no rank was lost"
        hang = explain_hang(inputs, status, Incident("failure", HANG, message))
        status, is_replaced = replace_hung_rank(inputs, timers, status, hang)
    assert status.group
    group = replace(status.group, suspected_hang=None)
    if is_replaced:
        return replace(status, group=replace(group, stack_request=None))
    # The stack request stays, so that the reports keep their stacks until the round closes.
    ending = Ending(inputs.now, HANG, message, failure_grace(inputs), True, "failure")
    return replace(status, group=replace(group, ending=with_time_to_save(inputs, status, ending)))


def _conclude(inputs: DecisionInput, status: Status, group: Group, *, suspect: bool) -> Group:
    if suspect and not group.suspected_hang:
        since = max(member.report.still_since for member in inputs.members(group).values())
        found = Incident("failure", SUSPECTED, "the job seems to hang", status.round, since)
        group = replace(group, suspected_hang=explain_hang(inputs, status, found))
    return replace(group, stack_request=None)
