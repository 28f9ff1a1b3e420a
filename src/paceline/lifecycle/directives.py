"""What each supervisor should be doing. It follows from stored status alone."""

from typing import Literal, NamedTuple

from paceline.api.plan import Plan
from paceline.api.status import Group, Slot, Status, from_ranges
from paceline.lifecycle import helpers
from paceline.lifecycle.observations import Replica, World
from paceline.lifecycle.stopping import drain
from paceline.lifecycle.wishes import grace, wanted
from paceline.protocol.messages import Place

ALONE: Place = {"first_rank": 0, "world_size": 1, "group_rank": 0, "group_size": 1}


class Directive(NamedTuple):
    verb: Literal["prepare", "run", "stop"]
    round: int
    place: Place
    port: int
    grace: float
    turn: int = 0
    drain: float = 0


def directives(plan: Plan, status: Status, replicas: list[Replica]) -> dict[Slot, Directive]:
    world = World(plan, {replica.slot: replica for replica in replicas if not replica.gone}, 0)
    found = _of_members(world, status.round, status.group) if status.group else {}
    on_duty = helpers.on_duty(world, status)
    for slot in world.replicas.keys() & {(name, 0) for name in plan.helpers}:
        verb: Literal["run", "stop"] = "run" if slot in on_duty else "stop"
        found[slot] = Directive(verb, helpers.ROUND, ALONE, 0, grace(world))
    if rest := [slot for slot in world.replicas if slot not in found]:
        expected = places(world, wanted(world, status) or set(world.replicas))
        round_, allowed = status.round + 1, grace(world)
        found |= {s: Directive("prepare", round_, expected.get(s, ALONE), 0, allowed) for s in rest}
    return found


def _of_members(world: World, round_: int, group: Group) -> dict[Slot, Directive]:
    placed = places(world, from_ranges(group.members) | group.standing("retired"))
    present, found, terms = group.present & world.replicas.keys(), {}, None
    for slot, place in placed.items():
        turn = group.turn(slot)
        if slot in present and world.replicas[slot].incarnation <= turn.incarnation:
            if terms is None or group.turns:  # with no turns, they are the same for all
                terms = _terms(world, group, slot)
            verb, allowed, drains = terms
            found[slot] = Directive(verb, round_, place, group.port, allowed, turn.version, drains)
    return found


def _terms(world: World, group: Group, slot: Slot) -> tuple[Literal["run", "stop"], float, float]:
    endings = group.ending, group.turn(slot).ending
    stops = [each.grace for each in endings if each and each.grace is not None]
    return "stop" if stops else "run", min(stops, default=grace(world)), drain(world, group, slot)


def places(world: World, slots: set[Slot]) -> dict[Slot, Place]:
    roles = world.plan.training
    slots = {slot for slot in slots if slot[0] in roles}
    # Holes are kept where members come and go, so that no two that overlap in time share a rank.
    transient = {name for name, role in roles.items() if role.conduct.transient}
    highest = dict(sorted(slot for slot in slots if slot[0] in transient))
    holes = {(role, index) for role, end in highest.items() for index in range(end)}
    ordered = world.in_rank_order(slots | holes)
    size = sum(roles[role].processes for role, _ in ordered)
    found: dict[Slot, Place] = {}
    first = 0
    for at, slot in enumerate(ordered):
        if slot in slots:
            found[slot] = Place(
                first_rank=first, world_size=size, group_rank=at, group_size=len(ordered)
            )
        first += roles[slot[0]].processes
    return found
