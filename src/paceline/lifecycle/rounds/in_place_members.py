"""Answers questions about the ranks of a round that recovers in place."""

from collections.abc import Callable, Sequence

from paceline.api.status import Group, Slot, Status
from paceline.diagnosis.causes import EVICTED, RESIZED
from paceline.lifecycle.inputs import DecisionInput, Replica
from paceline.protocol.membership import Membership, RankReport

Rank = tuple[Replica, RankReport]


def training_replicas(inputs: DecisionInput, group: Group) -> list[Replica]:
    """Returns the present members that are neither new nor departing, in rank order."""
    members = inputs.members(group)
    if not group.attempts:
        return list(members.values())
    held = group.held
    return [r for slot, r in members.items() if slot not in held and not group.attempt(slot).ending]


def sized_slots(inputs: DecisionInput, group: Group) -> list[Slot]:
    """Returns the slots whose ranks count for the world size, in rank order."""
    held = group.held
    return [s for s in inputs.rank_order(group) if s not in held and not group.is_leaving(s)]


def processes_of(inputs: DecisionInput, replica: Replica) -> int:
    return replica.report.replaceable or inputs.plan.roles[replica.role].processes


def has_members(inputs: DecisionInput, group: Group, replica: Replica) -> bool:
    """Whether any rank of the replica is in the membership."""
    return len(group.attempt(replica.slot).outside) < processes_of(inputs, replica)


def reported_ranks(status: Status, replica: Replica) -> tuple[RankReport, ...]:
    return replica.report.ranks if replica.report.round == status.round else ()


def member_ranks(inputs: DecisionInput, status: Status) -> list[Rank]:
    """Returns the ranks of the membership, as far as they have reported."""
    assert status.group
    return [
        (replica, state)
        for replica in training_replicas(inputs, status.group)
        for state in _inside(status, replica)
    ]


def all_have_reported(inputs: DecisionInput, status: Status, replicas: list[Replica]) -> bool:
    assert status.group
    silent = (replica for replica in replicas if not reported_ranks(status, replica))
    return not any(has_members(inputs, status.group, replica) for replica in silent)


def incomplete_slots(inputs: DecisionInput, group: Group) -> list[Slot]:
    """Returns the slots that count for the world size, and have a rank that is not a member."""
    if not group.attempts:
        return []
    absent, attempts = group.absent, ((s, group.attempt(s)) for s in sized_slots(inputs, group))
    return [slot for slot, each in attempts if slot in absent or each.ending or each.outside]


def leaves(group: Group, slot: Slot) -> bool:
    """Whether the replica's ranks finish their step and then exit, while the round goes on."""
    ending = group.attempt(slot).ending if group.in_place and not group.ending else None
    return bool(ending and ending.grace and ending.reason in (EVICTED, RESIZED))


def leaving_ranks(inputs: DecisionInput, status: Status) -> list[int]:
    assert status.group
    group = status.group
    replicas = (r for slot, r in inputs.members(group).items() if leaves(group, slot))
    alive = (replica for replica in replicas if not (replica.gone or replica.silent))
    return [state.rank for each in alive for state in _inside(status, each) if not state.exited]


def can_save(inputs: DecisionInput, status: Status) -> bool:
    """Whether some rank survives a failed collective, and saves its state when the round ends."""
    alive = (state for replica, state in member_ranks(inputs, status) if not replica.gone)
    return any(s.stage == "training" and not (s.exited or s.obstacle) for s in alive)


def current_membership(
    inputs: DecisionInput, status: Status, address: Callable[[Slot], str]
) -> Membership | None:
    """Returns what the supervisors must be told, or None if they need nothing new.

    Only the version is stored. The ports are in the reports, which a new controller waits for.
    """
    group = status.group
    if not (group and group.in_place and group.attempts) or group.ending:
        return None
    if not all_have_reported(inputs, status, training_replicas(inputs, group)):
        return None
    slots, ranks = sized_slots(inputs, group), member_ranks(inputs, status)
    return Membership(
        round=status.round,
        version=group.version,
        world_size=sum(inputs.plan.roles[role].processes for role, _ in slots),
        group_size=len(slots),
        members=[(state.rank, address(replica.slot), state.port) for replica, state in ranks],
        leaving=leaving_ranks(inputs, status),
        enough=group.in_place.enough,
        key=next((state.key for _, state in ranks if state.key), ""),
    )


def _inside(status: Status, replica: Replica) -> Sequence[RankReport]:
    assert status.group
    states, outside = reported_ranks(status, replica), status.group.attempt(replica.slot).outside
    return [state for state in states if state.rank not in outside] if outside else states
