"""Handles members that fail, leave and join individually, while their round continues."""

from dataclasses import replace
from typing import Any

from paceline.api.status import (
    Attempt,
    Ending,
    Incident,
    MemberState,
    Slot,
    Status,
    from_ranges,
    slot_name,
    to_ranges,
)
from paceline.diagnosis.causes import RESIZED
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.desired_state import desired_slots, ready_to_join, resize_message
from paceline.lifecycle.failures import failure_policy
from paceline.lifecycle.failures.bad_nodes import must_move
from paceline.lifecycle.failures.root_cause import Evidence, culprit, earlier_cause
from paceline.lifecycle.inputs import DecisionInput, Replica, Timers
from paceline.lifecycle.rounds import membership
from paceline.lifecycle.rounds.start import clear_join_failures
from paceline.lifecycle.rounds.stop import after_fault, failure_grace


def update_attempts(inputs: DecisionInput, timers: Timers, status: Status) -> Status:
    """Ends and starts the attempts of single members. The round itself must not be ending."""
    assert status.group
    if status.group.in_place:
        return status
    # Attempts may be left from a restartScope that has been changed.
    if status.group.attempts or any(r.policy.restarts_alone for r in inputs.plan.roles.values()):
        return _Attempts(inputs, timers, status).update()
    return status


class AttemptEditor:
    """Changes the attempts of an open round, during one decision."""

    def __init__(self, inputs: DecisionInput, timers: Timers, status: Status) -> None:
        assert status.group
        self._inputs, self._timers, self._status, self._group = inputs, timers, status, status.group
        self._counts = status.counts

    def result(self) -> Status:
        return replace(self._status, group=self._group)

    def _close_attempt(self, member: Replica, *, has_failed: bool = False) -> None:
        """`has_failed` says that the attempt was useless, however long it lasted."""
        now, attempt = self._inputs.now, self._group.attempt(member.slot)
        lasted = (attempt.ending.since if attempt.ending else now) - attempt.since
        is_fast = has_failed or lasted < failure_policy.FAST_FAILURE_SECONDS
        fast = attempt.fast_failures + 1 if is_fast else 0
        delay = failure_policy.backoff_delay(fast)
        self._amend(
            member.slot,
            state=MemberState.ABSENT,
            ending=None,
            fast_failures=fast,
            not_before=now + delay if delay else None,
        )
        finished = to_ranges(from_ranges(self._group.finished) - {member.slot})
        self._group = replace(self._group, finished=finished)
        if member.gone:
            handled = (*self._status.internal.handled_exits, member.identity)
            self._status = self._status.with_internal(handled_exits=handled)

    def _can_join(self, slot: Slot) -> bool:
        replica, attempt = self._inputs.replicas.get(slot), self._group.attempt(slot)
        is_ready = replica and replica.usable and not must_move(self._status, replica)
        return bool(is_ready) and self._timers.wait_for_backoff(attempt.not_before)

    def _remove(self, slot: Slot) -> None:
        """Removes a member. Its attempt stays, so that a later attempt counts as rejoined."""
        members = to_ranges(self._group.slots - {slot})
        self._group = replace(self._group, members=members)
        self._timers.requeue()  # the slot may be desired again, and no event would tell us

    def _amend(self, slot: Slot, **changes: Any) -> None:
        attempt = {slot_name(slot): replace(self._group.attempt(slot), **changes)}
        self._group = replace(self._group, attempts=self._group.attempts | attempt)


class _Attempts(AttemptEditor):
    def update(self) -> Status:
        self._resize()
        for member, evidence in self._culprits_first():
            if not self._group.ending:
                self._update_member(member, evidence)
        if not self._group.ending:
            absent = self._group.absent & self._group.slots
            self._join(absent & desired_slots(self._inputs, self._status))
        return self.result()

    def _resize(self) -> None:
        inputs, held, before = self._inputs, self._inputs.plan.held, membership.staying(self._group)
        self._release_dropped()
        members, target = self._group.slots, desired_slots(inputs, self.result())
        for slot in members - target:
            self._scale_in(slot)
        for slot in self._group.held - held:
            if not self._group.is_leaving(slot):
                self._amend(slot, state=MemberState.ACTIVE)
        if self._group.running and not membership.is_finishing(inputs, self._group):
            new = {slot for slot in target - members if inputs.role_policy(slot).dynamic}
            self._join(ready_to_join(inputs, new - held))
            # A scale request's script may need to reach new hosts before they are listed.
            hosts = {slot for slot in new & held if inputs.role_policy(slot).duty == "host"}
            self._join(hosts, MemberState.HELD)
        if (after := membership.staying(self._group)) != before:
            message = resize_message(self._status, len(before), len(after))
            resize = Incident("resize", RESIZED, message)
            self._status = failure_policy.count_incident(inputs, self._status, resize)

    def _release_dropped(self) -> None:
        """Frees a dropped index if a resize removes it, or leaves too few members without it."""
        granted = self._status.grant.slots()
        for slot in sorted(self._group.dropped):
            others = sum(each[0] == slot[0] for each in desired_slots(self._inputs, self.result()))
            is_needed = not self._are_enough(slot, others)
            if self._inputs.role_policy(slot).dynamic and (slot not in granted or is_needed):
                self._amend(slot, state=MemberState.ABSENT)

    def _scale_in(self, slot: Slot) -> None:
        inputs, attempt = self._inputs, self._group.attempt(slot)
        is_absent = attempt.state == MemberState.ABSENT
        if not inputs.role_policy(slot).dynamic:
            # The round is too near its end for a resize, but this member will not be replaced.
            if is_absent:
                self._drop(slot)
        elif is_absent:
            self._remove(slot)
        elif not attempt.ending:
            why = RESIZED, "removed by a resize"
            self._amend(slot, ending=Ending(inputs.now, *why, inputs.plan.grace, True, "resize"))

    def _culprits_first(self) -> list[tuple[Replica, Evidence | None]]:
        found = [
            (member, culprit([member], self._status.round, self._inputs.plan.monitor.rules))
            for slot, member in self._inputs.members(self._group).items()
            if self._inputs.role_policy(slot).restarts_alone
        ]
        return sorted(found, key=lambda e: (e[1].blame, e[1].time) if e[1] else (-1, 0))

    def _update_member(self, member: Replica, evidence: Evidence | None) -> None:
        slot, role = member.slot, self._inputs.plan.roles[member.role]
        attempt, has_ended = self._group.attempt(slot), member.has_ended(self._status.round)
        if self._group.is_leaving(slot):
            if has_ended:
                self._close_attempt(member)
                self._remove(slot)
            return
        if slot in from_ranges(self._group.finished):
            if role.restart_policy == "Always" and role.policy.must_succeed == "none":
                self._close_attempt(member)
            return
        ending = attempt.ending
        if evidence and not (ending and ending.grace is not None):
            wait = not self._earlier_cause(evidence)
            ending = after_fault(self._inputs, self._timers, evidence, ending, wait=wait)
            self._amend(slot, ending=ending)
        if not has_ended or (ending and ending.grace is None):
            return
        if attempt.state == MemberState.HELD:  # it has not trained yet, so this is no incident
            self._close_attempt(member)
            self._remove(slot)
        elif evidence:
            self._handle_fault(member, evidence)
        else:
            self._close_attempt(member)

    def _earlier_cause(self, evidence: Evidence) -> Incident | None:
        assert evidence.incident.slot
        ending = self._group.attempt(evidence.incident.slot).ending
        return earlier_cause(self._group, evidence, ending.since if ending else self._inputs.now)

    def _handle_fault(self, member: Replica, evidence: Evidence) -> None:
        inputs, status, group, incident = self._inputs, self._status, self._group, evidence.incident
        if cause := self._earlier_cause(evidence):
            failed = failure_policy.fail_after_secondary(inputs, status, cause, evidence)
        elif status.counts != self._counts:
            self._timers.requeue()
            return
        else:
            status = failure_policy.count_incident(inputs, status, incident)
            failed = failure_policy.fail_unless_retried(inputs, status, incident)
            group = replace(
                group, replica_incident=status.incident, replica_incident_version=group.version
            )
        if evidence.blame is Blame.OWN_ERROR and (cause or incident).kind == "failure":
            status = failure_policy.count_failed_replica(inputs, status, member.slot)
        too_many = failed and failure_policy.failure_rate_exceeded(inputs, status)
        if too_many or (failed and not self._can_drop(member.slot)):
            # The incident is counted later, when the whole round closes.
            why = incident.reason, incident.message
            ending = Ending(inputs.now, *why, failure_grace(inputs), kind="failure")
            self._group = replace(self._group, ending=ending)
            self._timers.requeue()
            return
        self._status, self._group = status, group
        self._close_attempt(member)
        if failed:
            self._drop(member.slot)

    def _can_drop(self, slot: Slot) -> bool:
        inputs, policy = self._inputs, self._inputs.role_policy(slot)
        required = membership.required_members(inputs, self._group)
        leads = policy.must_succeed == "first" and slot in required
        leads = leads or membership.saves_the_model(inputs, self.result(), slot)
        others = sum(each[0] == slot[0] for each in membership.staying(self._group) - {slot})
        return policy.optional and not leads and self._are_enough(slot, others)

    def _are_enough(self, slot: Slot, others: int) -> bool:
        role = self._inputs.plan.roles[slot[0]]
        # Under maxFailureRate, a role of fixed size continues with the members that are left.
        tolerant = self._inputs.plan.monitor.max_failure_rate is not None
        least = 1 if tolerant and not role.policy.dynamic else role.least
        return others >= least or not (role.policy.essential or role.policy.must_succeed != "none")

    def _drop(self, slot: Slot) -> None:
        self._remove(slot)
        self._amend(slot, state=MemberState.DROPPED)

    def _join(self, candidates: set[Slot], state: MemberState = MemberState.ACTIVE) -> None:
        """Starts an attempt for each candidate that is ready."""
        if not (slots := set(filter(self._can_join, candidates))):
            return
        inputs, group, attempts = self._inputs, self._group, dict(self._group.attempts)
        new = Attempt(group.version + 1, self._status.internal.incarnation, inputs.now, state)
        for slot in slots:
            name, fast = slot_name(slot), group.attempt(slot).fast_failures
            attempts[name] = replace(new, rejoined=name in group.attempts, fast_failures=fast)
        members = to_ranges(group.slots | slots)
        group = replace(group, members=members, version=new.version, attempts=attempts)
        # In other roles the peers already know a port, and the replacement must use that port.
        dynamic = {slot for slot in slots if inputs.role_policy(slot).dynamic}
        self._group = membership.with_ports(inputs, group, dynamic)
        self._status = clear_join_failures(self._status)
