"""The inputs of one decision, and the timers that the decision sets."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from paceline.api.plan import Plan, RolePolicy
from paceline.api.status import Group, Slot, Status, from_ranges, from_runs, slot_name
from paceline.protocol.messages import Exit, Report

_REQUEUE_SECONDS = 0.001
MAX_BACKOFF_SECONDS = 30.0


@dataclass(frozen=True)
class Gone:
    """No process of the replica is left."""

    exit: Exit  # of the supervisor
    lost: bool = False  # its machine was lost, or the back end stopped waiting for it
    rejected: bool = False  # its node ended it before its supervisor had reported


@dataclass(frozen=True)
class Replica:
    """One replica, as the controller has observed it."""

    role: str
    index: int
    incarnation: int
    report: Report = field(default_factory=Report)
    gone: Gone | None = None
    silent: bool = False  # its supervisor has sent nothing for too long
    dismissed: bool = False  # it has been told to exit
    disruption_reason: str = ""  # if the back end knows it: "was evicted from node-1"
    blocked_reason: str = ""  # why the back end cannot start or reach the replica
    node: str = ""  # empty until it is scheduled
    pinned: bool = False  # a replacement would run on the same node
    lacks_quota: bool = False  # it is not created, as a quota is too small for the job's minimum

    @property
    def slot(self) -> Slot:
        return self.role, self.index

    @property
    def name(self) -> str:
        return slot_name(self.slot)

    @property
    def identity(self) -> str:
        return f"{self.name}.{self.incarnation}"

    @property
    def departing(self) -> bool:
        return bool(self.gone or self.silent or self.dismissed or self.report.leaving)

    @property
    def usable(self) -> bool:
        return self.report.ready and not self.departing and not self.blocked_reason

    def state_in(self, round_: int) -> str:
        return self.report.state if self.report.round == round_ else "idle"

    def runs_in(self, round_: int) -> bool:
        return not self.gone and self.report.round == round_ and self.report.state == "running"

    def has_ended(self, round_: int) -> bool:
        """Whether the replica's ranks of that round have all exited."""
        return bool(self.gone) or self.state_in(round_) in ("stopped", "finished", "between")


def last_known(status: Status, slot: Slot, incarnation: int) -> Report:
    """Returns the report that a new controller assumes until the supervisor reconnects."""
    group = status.group
    if group and group.running and slot in group.present:
        attempt = group.attempt(slot)
        if incarnation <= attempt.incarnation:
            return Report(round=status.round, state="running", turn=attempt.version)
    return Report()


class Timers:
    """Collects the times at which the job must be decided again.

    Each `wait_` method returns True if the wait is over. Otherwise it sets a timer for its end.
    """

    def __init__(self, now: float, attentive_since: float = 0.0) -> None:
        self._now, self._attentive_since = now, attentive_since
        self.earliest: float | None = None

    def set(self, time: float | None) -> None:
        """Sets a timer, unless `time` is None or has passed."""
        if time is not None and time > self._now:
            self.earliest = min(time, self.earliest or time)

    def requeue(self) -> None:
        """Asks for another decision at once, because one decision counts only one incident."""
        self.set(self._now + _REQUEUE_SECONDS)

    def wait_until(self, time: float) -> bool:
        self.set(time)
        return self._now >= time

    def wait_for_replica(self, since: float, seconds: float) -> bool:
        """Waits for a replica's timeout. Time in which the controller stalled does not count."""
        was_running = self._attentive_since <= since <= self._now
        return self.wait_until((since if was_running else self._attentive_since) + seconds)

    def wait_for_backoff(self, until: float | None) -> bool:
        """Waits for a back-off, unless it is so long that the clock must have been set back."""
        return until is None or until > self._now + MAX_BACKOFF_SECONDS or self.wait_until(until)


@dataclass(frozen=True)
class DecisionInput:
    """The plan, the observed replicas and the time."""

    plan: Plan
    replicas: dict[Slot, Replica]
    now: float
    _members_cache: list[tuple[object, dict[Slot, Replica]]] = field(default_factory=list)

    def with_positions(self, status: Status) -> "DecisionInput":
        """Returns the inputs after a promotion of a spare."""
        plan = self.plan.with_positions(status)
        return self if plan is self.plan else replace(self, plan=plan)

    def role_policy(self, slot: Slot) -> RolePolicy:
        return self.plan.roles[slot[0]].policy

    def sorted_slots(self, slots: Iterable[Slot]) -> list[Slot]:
        """Sorts by the plan's order of roles, and then by position."""
        indexes: dict[str, list[int]] = {role: [] for role in self.plan.roles}
        for role, index in slots:
            indexes[role].append(index)
        for role, own in indexes.items():
            own.sort(key=self.plan.roles[role].position if self.plan.roles[role].moved else None)
        return [(role, index) for role, own in indexes.items() for index in own]

    def rank_order(self, group: Group) -> Sequence[Slot]:
        """Returns the round's slots by group rank, including the unused ranks of dynamic roles.

        This is the stored order, adjusted for members that joined or left since it was stored.
        """
        training = self.plan.training.items()
        roles = tuple((name, r.policy.dynamic, tuple(r.moved.items())) for name, r in training)
        members = tuple(group.members.items())
        return _rank_order(group.rank_order, members, frozenset(group.dropped), roles)

    def members(self, group: Group) -> Mapping[Slot, Replica]:
        """Returns the present members in rank order. A member without a replica counts as lost."""
        # Most steps of a decision call this, and a job may have thousands of members.
        key = group.members, group.incarnation, group.attempts
        if not self._members_cache or self._members_cache[0][0] != key:
            self._members_cache[:] = [(key, self._members(group))]
        return self._members_cache[0][1]

    def _members(self, group: Group) -> dict[Slot, Replica]:
        members = {}
        for slot in filter(group.present.__contains__, self.rank_order(group)):
            replica, attempt = self.replicas.get(slot), group.attempt(slot)
            if replica is None or replica.incarnation > attempt.incarnation:
                replica = Replica(*slot, 0, gone=Gone(Exit(None, 1, self.now), lost=True))
            elif replica.report.turn < attempt.version and self.plan.roles[slot[0]].supervised:
                # The report is about the previous attempt, which has been handled.
                replica = replace(replica, report=replace(replica.report, round=0))
            elif replica.report.spare_rank and attempt.ranks:
                # The replica was a spare, and has not taken its new numbers yet.
                replica = replace(replica, report=_renumbered(replica.report, min(attempt.ranks)))
            if outside := attempt.outside:
                # Only a rank in the membership can be the cause of an incident.
                exits = tuple(each for each in replica.report.exits if each.rank not in outside)
                stacks = tuple(each for each in replica.report.stacks if each.rank not in outside)
                replica = replace(
                    replica, report=replace(replica.report, exits=exits, stacks=stacks)
                )
            members[slot] = replica
        return members


def _renumbered(report: Report, first: int) -> Report:
    shift = first - report.spare_rank
    return replace(
        report,
        ranks=tuple(replace(each, rank=each.rank + shift) for each in report.ranks),
        exits=tuple(e if e.rank is None else replace(e, rank=e.rank + shift) for e in report.exits),
    )


@functools.lru_cache(maxsize=8)  # the order of a large job is read for every report
def _rank_order(
    stored: tuple[str, ...],
    members: tuple[tuple[str, str], ...],
    dropped: frozenset[Slot],
    roles: tuple[tuple[str, bool, tuple[tuple[int, int], ...]], ...],
) -> tuple[Slot, ...]:
    slots = from_ranges(dict(members)) | dropped
    for name in (name for name, is_dynamic, _ in roles if is_dynamic):
        # Unused indexes keep their ranks, so that a member that joins never takes a rank in use.
        highest = max((index for role, index in slots if role == name), default=0)
        slots.update((name, index) for index in range(highest))
    order = [slot for slot in from_runs(stored) if slot in slots]
    positions = {(name, index): (name, at) for name, _, moved in roles for index, at in moved}
    new, earlier_roles = sorted(slots.difference(order), key=lambda s: positions.get(s, s)), set()
    for name, *_ in roles if new else ():
        earlier_roles.add(name)
        at = max((n for n, slot in enumerate(order, 1) if slot[0] in earlier_roles), default=0)
        order[at:at] = [slot for slot in new if slot[0] == name]
    return tuple(order)
