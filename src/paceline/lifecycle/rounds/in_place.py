"""Recovers a round in place: it changes the membership, and the surviving ranks keep running.

A rank that fails leaves the membership at once, and its replica starts a joiner for it. A replica
that departs ends its attempt, as a member that restarts alone does. All ranks of the next attempt
are joiners, and so are the ranks of a new replica, which is held until they are ready. Joiners
enter the membership when they are ready. Each change of the membership advances `Group.version`.

A fault or a resize that is not handled here stays visible to `end.py`, which restarts the round.
"""

from dataclasses import replace

from paceline.api.status import (
    Attempt,
    Ending,
    Incident,
    MemberState,
    RankAttempt,
    Slot,
    Status,
    from_ranges,
    slot_name,
    to_ranges,
)
from paceline.diagnosis.causes import EVICTED, FALLBACK, RESIZED
from paceline.diagnosis.exits import Blame, describe
from paceline.lifecycle.desired_state import desired_slots, ready_to_join, resize_message
from paceline.lifecycle.failures import failure_policy
from paceline.lifecycle.failures.bad_nodes import must_move
from paceline.lifecycle.failures.fallback import unfinished_incident
from paceline.lifecycle.failures.root_cause import Evidence, all_evidence, culprit
from paceline.lifecycle.inputs import DecisionInput, Replica, Timers
from paceline.lifecycle.rounds import in_place_members as members
from paceline.lifecycle.rounds.hot_spares import SpareEditor
from paceline.lifecycle.rounds.in_place_members import Rank, member_ranks, reported_ranks
from paceline.lifecycle.rounds.membership import is_finishing
from paceline.lifecycle.rounds.ranks import places
from paceline.lifecycle.rounds.start import clear_join_failures
from paceline.protocol.environment import rank_facts

_MAX_JOIN_FAILURES = 4  # in a row
_MAX_ATTEMPTS = 128  # each has an entry in the stored status
_REPLICA_SECONDS = 30.0  # for which ranks that cannot train wait for a new replica
# A joiner gets this long, plus a multiple of the time that the round took to its first step.
_SETUP_SECONDS, _SETUP_FACTOR = 120.0, 4


class _Restart(Exception):
    """The round must restart. The text says why, unless recovery in place was never expected."""


def update_in_place(inputs: DecisionInput, timers: Timers, status: Status) -> tuple[Status, bool]:
    """Returns the status, and whether the round goes on. The round itself must not be ending."""
    assert status.group
    replicas = inputs.members(status.group).values()
    if not status.group.attempts and not any(replica.report.ranks for replica in replicas):
        return status, False
    recovery = _Recovery(inputs, timers, status)
    goes_on = recovery.update()
    return recovery.result(), goes_on


def replace_hung_rank(
    inputs: DecisionInput, timers: Timers, status: Status, hang: Incident
) -> tuple[Status, bool]:
    """Returns the status, and whether the rank that `hang` blames is replaced in place."""
    recovery = _Recovery(inputs, timers, status)
    is_replaced = recovery.replace_hung(hang)
    return recovery.result(), is_replaced


class _Recovery(SpareEditor):
    _cached_ranks: tuple[object, list[Rank]] = None, []

    def update(self) -> bool:
        self._close_ended_attempts()
        try:
            self._check_requests()
        except _Restart as restart:
            return self._fall_back(str(restart))
        try:
            self._remove_faulty()
            if self._status.counts == self._counts:
                self._resize()
            else:
                self._timers.requeue()
        except _Restart as restart:
            self._set(fallback=str(restart) or None)
            return False
        try:
            self._follow_joiners()
            self._check_absence()
        except _Restart as restart:
            return self._fall_back(str(restart))
        if self._inputs.plan.has_spares or self._group.spares:
            self._update_spares(self._setup_seconds(), is_done=self._is_done())
        return True

    def replace_hung(self, hang: Incident) -> bool:
        ranks = self._ranks()
        hung = next((each for each in ranks if each[1].rank == hang.rank), None)
        try:
            self._check_survivors([each for each in ranks if each is not hung], set())
            if hung is None or hung[1].broken:
                raise _Restart("no single rank is the cause of the hang")
            self._count(Evidence(Blame.OWN_ERROR, self._inputs.now, hang))
        except _Restart as restart:
            self._set(fallback=str(restart) or None)
            return False
        self._take_out(hung[0], {hung[1].rank})
        self._advance()
        self._start_joiners()
        return True

    def _ranks(self) -> list[Rank]:
        if self._cached_ranks[0] is not self._group.attempts:  # a job may have thousands of ranks
            self._cached_ranks = self._group.attempts, member_ranks(self._inputs, self.result())
        return self._cached_ranks[1]

    def _fall_back(self, why: str) -> bool:
        inputs, message = self._inputs, f"the ranks could not continue in place: {why}"
        ending = Ending(inputs.now, FALLBACK, message, inputs.plan.grace, kind="disruption")
        self._set(fallback=why)
        self._group = replace(self._group, ending=ending)
        return False

    def _advance(self) -> None:
        """Begins the next membership version."""
        inputs, group = self._inputs, self._group
        lacking = set(members.incomplete_slots(inputs, group))
        roles = [slot[0] for slot in members.sized_slots(inputs, group) if slot not in lacking]
        enough = all(roles.count(name) >= role.least for name, role in inputs.plan.training.items())
        self._group = replace(group, version=group.version + 1)
        self._set(since=inputs.now, enough=enough, broken_since=None)
        if self._status.counts != self._counts:
            self._set(incident_version=self._group.version)

    # What the ranks report.

    def _check_requests(self) -> None:
        status, ranks = self._status, self._ranks()
        for replica in self._inputs.members(self._group).values():
            for state in reported_ranks(status, replica):
                if state.fallback and not self._group.attempt(replica.slot).ending:
                    raise _Restart(state.fallback)
        version = self._in_place.incident_version
        if version is not None and any(state.committed >= version for _, state in ranks):
            self._set(incident_version=None)
        is_broken = any(state.broken and not state.exited for _, state in ranks)
        since = self._in_place.broken_since or self._inputs.now
        self._set(broken_since=since if is_broken else None)

    def _is_done(self) -> bool:
        """Whether training has ended in some rank."""
        exits = (
            exit_
            for replica in members.training_replicas(self._inputs, self._group)
            for exit_ in replica.report.exits
            if replica.report.round == self._status.round
        )
        has_exited = self._group.finished or any(not (e.code or e.asked) for e in exits)
        return bool(has_exited) or any(state.stage == "done" for _, state in self._ranks())

    def _check_survivors(self, survivors: list[Rank], departed: set[Slot]) -> None:
        """Raises _Restart unless these ranks can form a new group."""
        inputs, states = self._inputs, [state for _, state in self._ranks()]
        if not inputs.plan.in_place or self._is_done():
            raise _Restart
        if obstacle := next((state.obstacle for state in states if state.obstacle), ""):
            raise _Restart(obstacle)
        if not any(state.stage == "training" for _, state in survivors):
            had_peers = sum(state.stage == "training" for state in states) > 1
            is_expected = had_peers or self._group.version
            raise _Restart("no rank that holds the training state is left" if is_expected else "")
        rest = [r for r in members.training_replicas(inputs, self._group) if r.slot not in departed]
        is_known = members.all_have_reported(inputs, self._status, rest)
        if not is_known or any(state.stage == "setup" for _, state in survivors):
            raise _Restart("not every rank was known to be training")
        if departed:
            self._check_replicas_can_change(len(departed))

    def _check_replicas_can_change(self, count: int) -> None:
        if any(replica.report.shell for replica in self._inputs.replicas.values()):
            raise _Restart("a shell starts the ranks, and the shells of a job must start together")
        if len(self._group.attempts) + count > _MAX_ATTEMPTS:
            raise _Restart(f"more than {_MAX_ATTEMPTS} replicas would have changed in one round")

    # Faults.

    def _remove_faulty(self) -> None:
        inputs, round_, rules = self._inputs, self._status.round, self._inputs.plan.monitor.rules
        faulty, finished = [], from_ranges(self._group.finished)
        for replica in members.training_replicas(inputs, self._group):
            if replica.slot not in finished and (fault := culprit([replica], round_, rules)):
                if members.has_members(inputs, self._group, replica):
                    faulty.append(replica)
                else:
                    self._end_attempt(replica.slot, fault.incident.reason, fault.incident.message)
        if not (cause := culprit(faulty, round_, rules)):
            return
        departed = {r.slot for r in faulty if r.departing or r.report.broken or r.has_ended(round_)}
        faults = list(all_evidence(faulty, round_, rules))
        failed = {each.incident.rank for each in faults}
        lost = failed | {state.rank for r, state in self._ranks() if r.slot in departed}
        self._check_survivors(
            [each for each in self._ranks() if each[1].rank not in lost], departed
        )
        if cause.blame is Blame.SECONDARY:
            raise _Restart(f"rank {cause.incident.rank} did not survive the failure of a peer")
        # See `pods.replica._with_broken_limit`.
        if unclear := [r for r in faulty if r.report.leaving and r.report.state == "starting"]:
            raise _Restart(f"it was not known yet why {unclear[0].name} was being stopped")
        self._count(cause, faults)
        for replica in faulty:
            if replica.slot in departed:
                fault = culprit([replica], round_, rules) or cause
                self._depart(replica, fault.incident)
            else:
                self._take_out(
                    replica, {e.rank for e in replica.report.exits if e.rank is not None}
                )
        self._close_ended_attempts()
        self._promote_hot_spares()
        self._advance()

    def _count(self, cause: Evidence, others: list[Evidence] | None = None) -> None:
        """Counts the incident. Raises _Restart if the job's policy allows no retry."""
        inputs, status = self._inputs, self._status
        if not unfinished_incident(status, self._group, cause):
            status = failure_policy.count_incident(
                inputs, status, replace(cause.incident, in_place=True)
            )
        assert status.incident
        for each in others or [cause]:
            if failure_policy.fail_after_secondary(inputs, status, status.incident, each):
                raise _Restart
        assert cause.incident.slot
        replica = inputs.replicas.get(cause.incident.slot)
        if replica and must_move(status, replica):
            self._check_replicas_can_change(1)
        self._status = status

    def _take_out(self, replica: Replica, ranks: set[int]) -> None:
        """Removes ranks from the membership, so that their replica starts joiners for them."""
        if must_move(self._status, replica):
            self._end_attempt(replica.slot, "NodeAvoided", f"the job avoids {replica.node}")
            return
        now = self._inputs.now
        for rank in ranks:
            old = (self._group.attempt(replica.slot).ranks or {}).get(rank)
            is_fast = old and now - old.since < failure_policy.FAST_FAILURE_SECONDS
            self._retry(replica.slot, rank, old.failures + 1 if old and is_fast else 0)

    def _retry(self, slot: Slot, rank: int, failures: int) -> None:
        now, old = self._inputs.now, (self._group.attempt(slot).ranks or {}).get(rank)
        due = now + failure_policy.backoff_delay(failures)
        self._put(slot, rank, RankAttempt(old.number if old else 0, now, None, failures, due))

    def _put(self, slot: Slot, rank: int, attempt: RankAttempt) -> None:
        self._amend(slot, ranks=(self._group.attempt(slot).ranks or {}) | {rank: attempt})

    def _depart(self, replica: Replica, fault: Incident) -> None:
        grace = self._inputs.plan.grace if fault.reason == EVICTED else 0
        self._end_attempt(replica.slot, fault.reason, fault.message, grace)

    def _end_attempt(
        self, slot: Slot, reason: str, message: str, grace: float = 0, *, planned: bool = False
    ) -> None:
        self._amend(slot, ending=Ending(self._inputs.now, reason, message, grace, planned))

    def _close_ended_attempts(self) -> None:
        inputs = self._inputs
        for slot, replica in inputs.members(self._group).items() if self._group.attempts else ():
            attempt = self._group.attempt(slot)
            if attempt.ending and replica.has_ended(self._status.round):
                has_joined = attempt.ranks is None or any(r.joined for r in attempt.ranks.values())
                self._close_attempt(replica, has_failed=not (has_joined or attempt.ending.planned))
                self._amend(slot, ranks=None)
                if attempt.ending.planned:
                    self._remove(slot)

    # Resizes.

    def _resize(self) -> None:
        inputs, group = self._inputs, self._group
        target = desired_slots(inputs, self._status)
        if not group.attempts and target == group.slots:
            return
        if is_finishing(inputs, group):
            self._cancel_growth()
            return
        slots = members.sized_slots(inputs, group)
        new = target.difference(slots) - inputs.plan.held
        if removed := [slot for slot in slots if slot not in target]:
            self._cancel_growth()
            self._shrink(slots, removed)
        elif held := group.held:
            self._follow_growth(slots, held, new)
        elif ready := ready_to_join(inputs, new):
            self._grow(slots, ready)

    def _check_resize(self, staying: set[Slot], changing: set[Slot]) -> None:
        ranks = self._ranks()
        self._check_survivors([each for each in ranks if each[0].slot in staying], changing)
        if fixed := next((state.fixed for _, state in ranks if state.fixed), ""):
            raise _Restart(fixed)

    def _shrink(self, slots: list[Slot], removed: list[Slot]) -> None:
        staying = slots[: -len(removed)]
        self._check_resize(set(slots).difference(removed), set(removed))
        if removed != slots[len(staying) :]:
            raise _Restart(f"{slot_name(removed[0])} does not have the highest ranks")
        for slot in removed:
            attempt = self._group.attempt(slot)
            if attempt.state == MemberState.ABSENT:
                self._remove(slot)
            elif attempt.ending:
                self._amend(slot, ending=replace(attempt.ending, planned=True))
            else:
                grace = self._inputs.plan.grace
                self._end_attempt(slot, RESIZED, "removed by a resize", grace, planned=True)
        for slot in members.incomplete_slots(self._inputs, self._group):
            for rank in self._group.attempt(slot).outside:
                self._retry(slot, rank, 0)  # it was started for the earlier world size
        self._count_resize(len(slots), len(staying))
        self._advance()

    def _grow(self, slots: list[Slot], new: set[Slot]) -> None:
        inputs, group = self._inputs, self._group
        if self._is_done() or not group.running:
            return
        self._check_resize(set(slots), new)
        if len(slots) < len(group.slots) or members.incomplete_slots(inputs, group):
            return  # one change at a time, so that each joiner knows its world size
        if not all(map(self._can_join, new)):
            return
        grown = replace(group, members=to_ranges(group.slots | new))
        if list(inputs.rank_order(grown)[: len(slots)]) != slots:
            raise _Restart("the new replicas would not have the highest ranks")
        self._check_replacements(new)
        self._group = grown
        self._begin_attempts(new, MemberState.HELD)

    def _follow_growth(self, slots: list[Slot], held: set[Slot], new: set[Slot]) -> None:
        inputs, group, round_ = self._inputs, self._group, self._status.round
        replicas = [inputs.members(group)[slot] for slot in held]
        is_outdated = not held <= new or ready_to_join(inputs, new - held) or self._is_done()
        if is_outdated or any(r.departing or r.has_ended(round_) for r in replicas):
            self._cancel_growth()
        if any(self._group.attempt(slot).ending for slot in held):
            return
        self._check_resize(set(slots), set())
        if all(map(self._is_ready, replicas)) and not members.incomplete_slots(inputs, group):
            for replica in replicas:
                self._amend(replica.slot, state=MemberState.ACTIVE)
            self._count_resize(len(slots), len(slots) + len(held))
            self._admit(replicas)

    def _cancel_growth(self) -> None:
        for slot in self._group.held:
            if not self._group.attempt(slot).ending:
                self._end_attempt(slot, RESIZED, "the resize has changed", planned=True)
        self._close_ended_attempts()

    def _count_resize(self, old: int, new: int) -> None:
        resize = Incident("resize", RESIZED, resize_message(self._status, old, new), in_place=True)
        self._status = failure_policy.count_incident(self._inputs, self._status, resize)

    # Joiners.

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
                raise _Restart(f"{slot_name(slot)} ended {_MAX_JOIN_FAILURES} times as it joined")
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
                raise _Restart(f"the command of {replica.name} cannot join a running group")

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
                raise _Restart(state.obstacle)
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
                raise _Restart(f"a rank failed to join {_MAX_JOIN_FAILURES} times: {what}")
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

    def _check_absence(self) -> None:
        """Limits how long the members wait for absent ranks."""
        inputs, group, in_place = self._inputs, self._group, self._in_place
        if not (lacking := members.incomplete_slots(inputs, group)):
            self._set(waiting_since=None)
            return
        name, states = slot_name(lacking[0]), [state for _, state in self._ranks()]
        if self._is_done():
            raise _Restart(f"the training ended while a rank of {name} was absent")
        if obstacle := next((state.obstacle for state in states if state.obstacle), ""):
            raise _Restart(obstacle)
        if in_place.enough and not any(state.waiting for state in states):
            self._set(waiting_since=None)
            return
        self._set(waiting_since=(since := in_place.waiting_since or inputs.now))
        limit = _REPLICA_SECONDS + self._setup_seconds()
        if missing := [s for s in lacking if s in group.absent or group.attempt(s).ending]:
            name, limit = slot_name(missing[0]), _REPLICA_SECONDS
        if self._timers.wait_for_replica(since, limit):
            raise _Restart(f"the ranks cannot train without {name}, and waited for {limit:.0f} s")
