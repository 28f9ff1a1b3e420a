"""Runs the script's set-up in spares, and gives a spare a lost replica's ranks within the round.

A hot spare has an attempt in the state SPARE, but it is not in `Group.members`. Its ranks run with
the numbers of the last member as placeholders. A promotion keeps that attempt and its processes.
"""

from dataclasses import replace
from typing import Any

from paceline.api.status import (
    Attempt,
    InPlace,
    MemberState,
    RankAttempt,
    Slot,
    SpareFailures,
    slot_name,
    to_ranges,
)
from paceline.diagnosis.exits import describe
from paceline.lifecycle import spares
from paceline.lifecycle.desired_state import desired_slots
from paceline.lifecycle.failures.failure_policy import backoff_delay
from paceline.lifecycle.inputs import Replica
from paceline.lifecycle.rounds import in_place_members as members
from paceline.lifecycle.rounds.ranks import places
from paceline.lifecycle.rounds.replica_restart import AttemptEditor
from paceline.protocol.environment import rank_facts

_MAX_HOT = 32  # each has an entry in the stored status
_MAX_FAILURES = 3  # in a row; the spares then stay warm for the rest of the round


class SpareEditor(AttemptEditor):
    """Changes the spares of a round that recovers in place, during one decision."""

    @property
    def _in_place(self) -> InPlace:
        assert self._group.in_place
        return self._group.in_place

    def _set(self, **changes: Any) -> None:
        self._group = replace(self._group, in_place=replace(self._in_place, **changes))

    def _numbers(self, slot: Slot, replica: Replica) -> range:
        """Returns the ranks that `replica` would have in the place of a member."""
        place = places(self._inputs, members.sized_slots(self._inputs, self._group))[slot]
        planned, actual = self._inputs.plan.roles[slot[0]].processes, replica.report.replaceable
        first = rank_facts(place, planned, actual, 0)["rank"]
        return range(first, first + actual)

    # Promotions.

    def _promote_hot_spares(self) -> bool:
        """Puts hot spares in the next membership version. Returns whether there must be one."""
        inputs, version, promoted = self._inputs, self._group.version + 1, False
        if not self._group.spares or members.leaving_ranks(inputs, self.result()):
            return False
        for slot in () if self._in_place.spare_refused else self._vacated():
            hot = (s for s in self._ready_spares(slot) if spares.is_hot(inputs, self.result(), s))
            if spare := next(filter(self._has_current_numbers, hot), None):
                ranks = self._numbers(slot, inputs.replicas[spare])
                joined = dict.fromkeys(ranks, RankAttempt(1, inputs.now, version))
                self._exchange(slot, spare)
                self._amend(spare, state=MemberState.ACTIVE, since=inputs.now, ranks=joined)
                self._set(spare_failures=None)
                promoted = True
        return promoted

    def _promote_warm_spares(self) -> None:
        """Lets any ready spare start the joiners of a member that has no ready replica."""
        for slot in self._vacated() if self._inputs.plan.has_spares else ():
            if slot in self._group.absent and not spares.is_ready(self._inputs, self._status, slot):
                for spare in self._ready_spares(slot)[:1]:
                    failures = self._group.attempt(slot).fast_failures
                    self._exchange(slot, spare)
                    self._amend(spare, state=MemberState.ABSENT, ranks=None, fast_failures=failures)

    def _vacated(self) -> list[Slot]:
        """Returns the members in which no process is left that has trained, and so could write."""
        inputs, group, found = self._inputs, self._group, []
        wanted, present = desired_slots(inputs, self._status), inputs.members(group)
        for slot in filter(wanted.__contains__, members.incomplete_slots(inputs, group)):
            if replica := present.get(slot):
                attempt, states = group.attempt(slot), members.reported_ranks(self._status, replica)
                if not states or (
                    not attempt.ending and members.has_members(inputs, group, replica)
                ):
                    continue
                alive = (state for state in states if not state.exited)
                if any(s.stage != "setup" or s.rank not in attempt.outside for s in alive):
                    continue
            found.append(slot)
        return found

    def _ready_spares(self, member: Slot) -> list[Slot]:
        inputs, status = self._inputs, self.result()
        own = (slot for slot in spares.free_spares(inputs, status) if slot[0] == member[0])
        return [slot for slot in own if spares.is_ready(inputs, status, slot)]

    def _exchange(self, member: Slot, spare: Slot) -> None:
        group = self._group
        order = [spare if slot == member else slot for slot in self._inputs.rank_order(group)]
        group = replace(group, members=to_ranges(group.slots - {member} | {spare}))
        self._group = group.with_placement(order, group.nodes())
        self._inputs, self._status = spares.exchange(self._inputs, self._status, member, spare)
        self._end_run(member)

    # The set-up.

    def _update_spares(self, setup_seconds: float, *, is_done: bool) -> None:
        """Ends the set-ups that have failed or are outdated, and starts those that are missing."""
        inputs = self._inputs
        ranks = members.member_ranks(inputs, self.result())
        is_possible = inputs.plan.in_place and not (is_done or any(s.obstacle for _, s in ranks))
        free = spares.free_spares(inputs, self.result()) if is_possible else []
        for slot in self._group.spares:
            replica, attempt = inputs.replicas.get(slot), self._group.attempt(slot)
            is_there = (
                replica and not replica.departing and replica.incarnation <= attempt.incarnation
            )
            if not (is_there and slot in free and self._has_current_numbers(slot)):
                self._end_run(slot)
            elif replica and (replica.report.round, replica.report.turn) == self._run_of(slot):
                self._check_run(replica, setup_seconds)
        if members.incomplete_slots(inputs, self._group) or self._group.held:
            return
        self._set(spare_refused=None)
        is_steady = members.all_have_reported(
            inputs, self._status, members.training_replicas(inputs, self._group)
        ) and all(s.stage == "training" and s.committed >= self._group.version for _, s in ranks)
        failures = self._in_place.spare_failures
        if not is_steady or (failures and failures.count >= _MAX_FAILURES):
            return
        if self._timers.wait_for_backoff(failures.not_before if failures else None):
            for slot in free[:_MAX_HOT]:
                self._start_run(slot)

    def _run_of(self, slot: Slot) -> tuple[int, int]:
        return self._status.round, self._group.attempt(slot).version

    def _placeholders(self, slot: Slot) -> range:
        """Returns the ranks of the last member, or nothing if the spare must not run with them."""
        *others, last = members.sized_slots(self._inputs, self._group)
        replica = self._inputs.replicas[slot]
        is_alike = last[0] == slot[0] and not replica.report.shell
        return self._numbers(last, replica) if others and is_alike else range(0)

    def _has_current_numbers(self, slot: Slot) -> bool:
        # After a restart of the controller, the supervisor may not have reported yet.
        is_known = self._inputs.replicas[slot].report.replaceable
        return not is_known or set(self._placeholders(slot)) == set(
            self._group.attempt(slot).outside
        )

    def _start_run(self, slot: Slot) -> None:
        inputs, old = self._inputs, self._group.attempt(slot)
        if old.state == MemberState.SPARE or not spares.is_ready(inputs, self._status, slot):
            return
        if ranks := dict.fromkeys(self._placeholders(slot), RankAttempt(1, inputs.now)):
            incarnation = self._status.internal.incarnation
            run = Attempt(old.version + 1, incarnation, inputs.now, MemberState.SPARE, ranks=ranks)
            attempts = self._group.attempts | {slot_name(slot): run}
            self._group = replace(self._group, attempts=attempts)

    def _end_run(self, slot: Slot) -> None:
        """The attempt stays, because the next attempt of the replica needs a higher version."""
        cleared = {"ranks": None, "ending": None, "not_before": None, "fast_failures": 0}
        self._amend(slot, state=MemberState.ABSENT, **cleared)

    def _check_run(self, replica: Replica, setup_seconds: float) -> None:
        inputs, report, since = (
            self._inputs,
            replica.report,
            self._group.attempt(replica.slot).since,
        )
        exits = (replace(e, rank=None, what="the set-up") for e in report.exits if not e.asked)
        errors = [describe(each, replica.name, inputs.plan.monitor.rules) for each in exits]
        errors += [why for state in report.ranks if (why := state.fallback or state.obstacle)]
        was_ready = bool(report.ranks) and all(state.stage == "ready" for state in report.ranks)
        is_old = self._timers.wait_for_replica(since, setup_seconds)
        if is_old and not was_ready:
            errors.append(f"{replica.name} was not ready after {setup_seconds:.0f} s")
        if errors:
            earlier = None if is_old and was_ready else self._in_place.spare_failures
            count = earlier.count + 1 if earlier else 1
            not_before = inputs.now + backoff_delay(count + 2)
            self._set(spare_failures=SpareFailures(count, not_before, errors[0]))
            self._end_run(replica.slot)
