"""What a back end has seen of a job's replicas."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from paceline.api.plan import Conduct, Plan
from paceline.api.status import Group, Slot, Status, slot_name
from paceline.protocol.messages import Exit, Report

_AT_ONCE_SECONDS = 0.001
LONGEST_PAUSE_SECONDS = 30.0  # of any back-off


@dataclass(frozen=True)
class Gone:
    """No process of the replica is left."""

    exit: Exit  # the supervisor's
    lost: bool = False  # with its machine, or given up on


@dataclass(frozen=True)
class Replica:
    role: str
    index: int
    incarnation: int
    report: Report = field(default_factory=Report)
    gone: Gone | None = None
    silent: bool = False  # its supervisor has not been heard from for too long
    dismissed: bool = False  # it has been told to go
    fate: str = ""  # what has disrupted it, if the back end knows: "was evicted from node-1"
    trouble: str = ""  # why the back end cannot start it, or cannot reach it
    node: str = ""  # where there is a choice of them, and once it has one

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
    def usable(self) -> bool:
        departing = self.gone or self.silent or self.dismissed or self.report.leaving
        return self.report.ready and not departing and not self.trouble

    def state_in(self, round_: int) -> str:
        return self.report.state if self.report.round == round_ else "idle"

    def is_settled(self, round_: int) -> bool:
        return bool(self.gone) or self.state_in(round_) in ("stopped", "finished", "between")


def last_known(status: Status, slot: Slot, incarnation: int) -> Report:
    """What a new controller takes a replica to be doing, until its supervisor is back to say."""
    group = status.group
    if group and group.running and slot in group.present:
        turn = group.turn(slot)
        if incarnation <= turn.incarnation:
            return Report(round=status.round, state="running", turn=turn.version)
    return Report()


@dataclass(frozen=True)
class World:
    """The inputs of one decision, and the times at which it would come out differently."""

    plan: Plan
    replicas: dict[Slot, Replica]
    now: float
    alarms: list[float] = field(default_factory=list)
    # Since then the controller has been at work, and its clock has not been stepped.
    attentive_since: float = 0.0
    _rosters: list[tuple[object, dict[Slot, Replica]]] = field(default_factory=list)

    def reached(self, time: float | None) -> bool:
        """Whether `time` has come. If it has not, the decision is made again when it does."""
        if time is not None and self.now < time:
            self.alarms.append(time)
            return False
        return True

    def has_waited(self, since: float, seconds: float) -> bool:
        """For a wait that is held against a replica, so only time that was witnessed counts."""
        is_witnessed = self.attentive_since <= since <= self.now
        return self.reached((since if is_witnessed else self.attentive_since) + seconds)

    def has_paused(self, until: float | None) -> bool:
        """For a back-off. One that ends too far ahead was set before the clock was stepped back."""
        return (until or 0) > self.now + LONGEST_PAUSE_SECONDS or self.reached(until)

    def again(self) -> None:
        """There is more to decide, but a decision is stored with one incident at most."""
        self.alarms.append(self.now + _AT_ONCE_SECONDS)

    def conduct(self, slot: Slot) -> Conduct:
        return self.plan.roles[slot[0]].conduct

    def in_rank_order(self, slots: Iterable[Slot]) -> list[Slot]:
        indexes: dict[str, list[int]] = {role: [] for role in self.plan.roles}
        for role, index in slots:
            indexes[role].append(index)
        return [(role, index) for role, own in indexes.items() for index in sorted(own)]

    def members(self, group: Group) -> Mapping[Slot, Replica]:
        """Those that are present. One of which no trace is left counts as lost."""
        # Most steps of a decision ask, and a job may have thousands.
        key = group.members, group.incarnation, group.turns
        if not self._rosters or self._rosters[0][0] != key:
            self._rosters[:] = [(key, self._members(group))]
        return self._rosters[0][1]

    def _members(self, group: Group) -> dict[Slot, Replica]:
        members = {}
        for slot in self.in_rank_order(group.present):
            replica, turn = self.replicas.get(slot), group.turn(slot)
            if replica is None or replica.incarnation > turn.incarnation:
                replica = Replica(*slot, 0, gone=Gone(Exit(None, 1, self.now), lost=True))
            elif replica.report.turn < turn.version and self.plan.roles[slot[0]].supervised:
                # It still speaks of its last turn, which has been dealt with.
                replica = replace(replica, report=replace(replica.report, round=0))
            members[slot] = replica
        return members
