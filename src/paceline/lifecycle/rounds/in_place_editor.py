"""Changes the membership of a round, and checks that its ranks can follow the change."""

from dataclasses import replace

from paceline.api.status import (
    Ending,
    RankAttempt,
    Slot,
)
from paceline.lifecycle.failures import failure_policy
from paceline.lifecycle.rounds import in_place_members as members
from paceline.lifecycle.rounds.hot_spares import SpareEditor
from paceline.lifecycle.rounds.in_place_members import Rank, member_ranks

_MAX_ATTEMPTS = 128  # each has an entry in the stored status


class RestartNeeded(Exception):
    """The round must restart. The text says why, unless recovery in place was never expected."""


class MembershipEditor(SpareEditor):
    """What the handling of faults, resizes and joiners shares, during one decision."""

    _cached_ranks: tuple[object, list[Rank]] = None, []

    def _ranks(self) -> list[Rank]:
        if self._cached_ranks[0] is not self._group.attempts:  # a job may have thousands of ranks
            self._cached_ranks = self._group.attempts, member_ranks(self._inputs, self.result())
        return self._cached_ranks[1]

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
        """Raises RestartNeeded unless these ranks can form a new group."""
        inputs, states = self._inputs, [state for _, state in self._ranks()]
        if not inputs.plan.in_place or self._is_done():
            raise RestartNeeded
        if obstacle := next((state.obstacle for state in states if state.obstacle), ""):
            raise RestartNeeded(obstacle)
        if not any(state.stage == "training" for _, state in survivors):
            had_peers = sum(state.stage == "training" for state in states) > 1
            is_expected = had_peers or self._group.version
            raise RestartNeeded(
                "no rank that holds the training state is left" if is_expected else ""
            )
        rest = [r for r in members.training_replicas(inputs, self._group) if r.slot not in departed]
        is_known = members.all_have_reported(inputs, self._status, rest)
        if not is_known or any(state.stage == "setup" for _, state in survivors):
            raise RestartNeeded("not every rank was known to be training")
        if departed:
            self._check_replicas_can_change(len(departed))

    def _check_replicas_can_change(self, count: int) -> None:
        if any(replica.report.shell for replica in self._inputs.replicas.values()):
            raise RestartNeeded(
                "a shell starts the ranks, and the shells of a job must start together"
            )
        if len(self._group.attempts) + count > _MAX_ATTEMPTS:
            raise RestartNeeded(
                f"more than {_MAX_ATTEMPTS} replicas would have changed in one round"
            )

    def _retry(self, slot: Slot, rank: int, failures: int) -> None:
        now, old = self._inputs.now, (self._group.attempt(slot).ranks or {}).get(rank)
        due = now + failure_policy.backoff_delay(failures)
        self._put(slot, rank, RankAttempt(old.number if old else 0, now, None, failures, due))

    def _put(self, slot: Slot, rank: int, attempt: RankAttempt) -> None:
        self._amend(slot, ranks=(self._group.attempt(slot).ranks or {}) | {rank: attempt})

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
