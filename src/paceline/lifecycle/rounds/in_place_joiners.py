"""Starts joiners, includes them when they are ready, and limits the wait for absent ranks."""

from dataclasses import replace

from paceline.api.status import (
    Attempt,
    MemberState,
    RankAttempt,
    Slot,
    slot_name,
)
from paceline.diagnosis.exits import describe
from paceline.lifecycle.desired_state import desired_slots
from paceline.lifecycle.inputs import Replica
from paceline.lifecycle.rounds import in_place_members as members
from paceline.lifecycle.rounds.in_place_editor import MembershipEditor, RestartNeeded
from paceline.lifecycle.rounds.in_place_members import reported_ranks
from paceline.lifecycle.rounds.ranks import places
from paceline.lifecycle.rounds.start import clear_join_failures
from paceline.protocol.environment import rank_facts

_MAX_JOIN_FAILURES = 4  # in a row
_REPLICA_SECONDS = 30.0  # for which ranks that cannot train wait for a new replica
# A joiner gets this long, plus a multiple of the time that the round took to its first step.
_SETUP_SECONDS, _SETUP_FACTOR = 120.0, 4


class JoinerEditor(MembershipEditor):
    def _follow_joiners(self) -> None:
        if not self._group.attempts:
            return
        if self._rerun_spares() or self._promote_hot_spares():
            self._advance()
        self._promote_warm_spares()
        inputs, group = self._inputs, self._group
        absent = group.absent & group.slots & desired_slots(inputs, self._status)
        for slot in absent:
            if group.attempt(slot).fast_failures >= _MAX_JOIN_FAILURES:
                raise RestartNeeded(
                    f"{slot_name(slot)} ended {_MAX_JOIN_FAILURES} times as it joined"
                )
        replacements = set(filter(self._can_join, absent))
        self._check_replacements(replacements)
        self._begin_attempts(replacements, MemberState.ACTIVE)
        for replica in inputs.members(self._group).values():
            if not self._group.attempt(replica.slot).ending:
                self._check_joiners(replica)
        self._start_joiners()
        ready = list(filter(self._is_ready, members.training_replicas(inputs, self._group)))
        if ready and not members.leaving_ranks(inputs, self.result()):
            self._admit(ready)

    def _rerun_spares(self) -> bool:
        """Starts a joiner for each rank that a spare could not take. That is no incident."""
        refusing = [(replica, state) for replica, state in self._ranks() if state.rerun]
        for replica, state in refusing:
            self._retry(replica.slot, state.rank, 0)
            self._set(spare_refused=True)
            why = f"it starts again, because the spare could not take it: {state.rerun}"
            self._status = self._status.with_internal(join_failure_message=why)
        return bool(refusing)

    def _check_replacements(self, slots: set[Slot]) -> None:
        for replica in map(self._inputs.replicas.__getitem__, slots):
            if replica.report.shell or not replica.report.replaceable:
                raise RestartNeeded(f"the command of {replica.name} cannot join a running group")

    def _begin_attempts(self, slots: set[Slot], state: MemberState) -> None:
        inputs, group, now = self._inputs, self._group, self._inputs.now
        known = places(inputs, inputs.rank_order(group)) if slots else {}
        for slot in slots:
            old, replica = group.attempt(slot), inputs.replicas[slot]
            sizes = inputs.plan.roles[slot[0]].processes, replica.report.replaceable
            first = rank_facts(known[slot], *sizes, 0)["rank"]
            attempt = Attempt(
                max(group.version, old.version + 1),
                self._status.internal.incarnation,
                now,
                state,
                rejoined=slot_name(slot) in group.attempts,
                fast_failures=old.fast_failures,
                ranks={first + local: RankAttempt(1, now) for local in range(sizes[1])},
            )
            attempts = self._group.attempts | {slot_name(slot): attempt}
            self._group = replace(self._group, attempts=attempts)

    def _check_joiners(self, replica: Replica) -> None:
        """Tries a joiner again that has exited, or whose set-up does not end."""
        attempt, rules = self._group.attempt(replica.slot), self._inputs.plan.monitor.rules
        if not attempt.ranks:
            return
        states = {state.rank: state for state in reported_ranks(self._status, replica)}
        for rank, own in attempt.ranks.items():
            state = states.get(rank)
            if own.joined or own.not_before or not state or state.attempt != own.number:
                continue
            if state.obstacle:
                raise RestartNeeded(state.obstacle)
            who, limit = f"rank {rank} ({replica.name})", self._setup_seconds()
            if state.exited:
                exits = (e for e in self._inputs.replicas[replica.slot].report.exits)
                found = (describe(e, replica.name, rules) for e in exits if e.rank == rank)
                what = next(found, f"{who} exited")
            elif state.stage == "setup" and self._timers.wait_for_replica(own.since, limit):
                what = f"{who} was not ready after {limit:.0f} s"
            else:
                continue
            if own.failures + 1 >= _MAX_JOIN_FAILURES:
                raise RestartNeeded(f"a rank failed to join {_MAX_JOIN_FAILURES} times: {what}")
            self._retry(replica.slot, rank, own.failures + 1)
            self._status = self._status.with_internal(
                join_failure_message=f"it will be tried again, after {what}"
            )

    def _start_joiners(self) -> None:
        for slot in self._inputs.members(self._group):
            for rank, own in (self._group.attempt(slot).ranks or {}).items():
                if own.not_before and self._timers.wait_for_backoff(own.not_before):
                    started = RankAttempt(own.number + 1, self._inputs.now, None, own.failures)
                    self._put(slot, rank, started)

    def _is_ready(self, replica: Replica) -> bool:
        """Whether the replica has joiners, and all of them are ready. They join together."""
        attempt = self._group.attempt(replica.slot)
        if not (attempt.ranks and (outside := attempt.outside)):
            return False
        states = reported_ranks(self._status, replica)
        ready = {(s.rank, s.attempt) for s in states if s.stage == "ready" and not s.exited}
        own = [(rank, attempt.ranks[rank]) for rank in outside]
        return all((rank, each.number) in ready and not each.not_before for rank, each in own)

    def _admit(self, replicas: list[Replica]) -> None:
        now, version = self._inputs.now, self._group.version + 1
        for replica in replicas:
            for rank, own in (self._group.attempt(replica.slot).ranks or {}).items():
                if not own.joined:
                    self._put(replica.slot, rank, replace(own, joined=version, since=now))
        self._status = clear_join_failures(self._status)
        self._advance()

    def _setup_seconds(self) -> float:
        progress, first = self._status.progress, self._group.since
        if progress and progress.round == self._status.round:
            first = progress.first_time
        return _SETUP_SECONDS + _SETUP_FACTOR * max(first - self._group.since, 0)

    def _is_missing(self, slot: Slot) -> bool:
        """Whether no replica is coming. A supervisor that imports libraries is coming."""
        if slot not in self._group.absent:
            return bool(self._group.attempt(slot).ending)
        new = self._inputs.replicas.get(slot)
        return not (new and new.report.waiting_for and not (new.report.ready or new.departing))

    def _check_absence(self) -> None:
        """Limits how long the members wait for absent ranks."""
        inputs, group, in_place = self._inputs, self._group, self._in_place
        if not (lacking := members.incomplete_slots(inputs, group)):
            self._set(waiting_since=None)
            return
        name, states = slot_name(lacking[0]), [state for _, state in self._ranks()]
        if self._is_done():
            raise RestartNeeded(f"the training ended while a rank of {name} was absent")
        if obstacle := next((state.obstacle for state in states if state.obstacle), ""):
            raise RestartNeeded(obstacle)
        if in_place.enough and not any(state.waiting for state in states):
            self._set(waiting_since=None)
            return
        self._set(waiting_since=(since := in_place.waiting_since or inputs.now))
        limit = _REPLICA_SECONDS + self._setup_seconds()
        if missing := list(filter(self._is_missing, lacking)):
            name, limit = slot_name(missing[0]), _REPLICA_SECONDS
        if self._timers.wait_for_replica(since, limit):
            raise RestartNeeded(
                f"the ranks cannot train without {name}, and waited for {limit:.0f} s"
            )
