"""Recovers a round in place: it changes the membership, and the surviving ranks keep running.

A rank that fails leaves the membership at once, and its replica starts a joiner for it. A replica
that departs ends its attempt, as a member that restarts alone does. All ranks of the next attempt
are joiners, and so are the ranks of a new replica, which is held until they are ready. Joiners
enter the membership when they are ready. Each change of the membership advances `Group.version`.

A fault or a resize that is not handled here stays visible to `end.py`, which restarts the round.
"""

from dataclasses import replace

from paceline.api.status import (
    Ending,
    Incident,
    Status,
    from_ranges,
)
from paceline.diagnosis.causes import EVICTED, FALLBACK
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.failures import failure_policy
from paceline.lifecycle.failures.bad_nodes import must_move
from paceline.lifecycle.failures.fallback import unfinished_incident
from paceline.lifecycle.failures.root_cause import Evidence, all_evidence, culprit
from paceline.lifecycle.inputs import DecisionInput, Replica, Timers
from paceline.lifecycle.rounds import in_place_members as members
from paceline.lifecycle.rounds.in_place_editor import RestartNeeded
from paceline.lifecycle.rounds.in_place_members import reported_ranks
from paceline.lifecycle.rounds.in_place_resize import ResizeEditor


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


class _Recovery(ResizeEditor):
    def update(self) -> bool:
        self._close_ended_attempts()
        try:
            self._check_requests()
        except RestartNeeded as restart:
            return self._fall_back(str(restart))
        try:
            self._remove_faulty()
            if self._status.counts == self._counts:
                self._resize()
            else:
                self._timers.requeue()
        except RestartNeeded as restart:
            self._set(fallback=str(restart) or None)
            return False
        try:
            self._follow_joiners()
            self._check_absence()
        except RestartNeeded as restart:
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
                raise RestartNeeded("no single rank is the cause of the hang")
            self._count(Evidence(Blame.OWN_ERROR, self._inputs.now, hang))
        except RestartNeeded as restart:
            self._set(fallback=str(restart) or None)
            return False
        self._take_out(hung[0], {hung[1].rank})
        self._advance()
        self._start_joiners()
        return True

    def _fall_back(self, why: str) -> bool:
        inputs, message = self._inputs, f"the ranks could not continue in place: {why}"
        ending = Ending(inputs.now, FALLBACK, message, inputs.plan.grace, kind="disruption")
        self._set(fallback=why)
        self._group = replace(self._group, ending=ending)
        return False

    def _check_requests(self) -> None:
        status, ranks = self._status, self._ranks()
        for replica in self._inputs.members(self._group).values():
            for state in reported_ranks(status, replica):
                if state.fallback and not self._group.attempt(replica.slot).ending:
                    raise RestartNeeded(state.fallback)
        version = self._in_place.incident_version
        if version is not None and any(state.committed >= version for _, state in ranks):
            self._set(incident_version=None)
        is_broken = any(state.broken and not state.exited for _, state in ranks)
        since = self._in_place.broken_since or self._inputs.now
        self._set(broken_since=since if is_broken else None)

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
            raise RestartNeeded(f"rank {cause.incident.rank} did not survive the failure of a peer")
        # See `pods.replica._with_broken_limit`.
        if unclear := [r for r in faulty if r.report.leaving and r.report.state == "starting"]:
            raise RestartNeeded(f"it was not known yet why {unclear[0].name} was being stopped")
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
        """Counts the incident. Raises RestartNeeded if the job's policy allows no retry."""
        inputs, status = self._inputs, self._status
        if not unfinished_incident(status, self._group, cause):
            status = failure_policy.count_incident(
                inputs, status, replace(cause.incident, in_place=True)
            )
        assert status.incident
        for each in others or [cause]:
            if failure_policy.fail_after_secondary(inputs, status, status.incident, each):
                raise RestartNeeded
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

    def _depart(self, replica: Replica, fault: Incident) -> None:
        grace = self._inputs.plan.grace if fault.reason == EVICTED else 0
        self._end_attempt(replica.slot, fault.reason, fault.message, grace)
