"""What each supervisor should be doing. It follows from stored status alone."""

from dataclasses import dataclass
from typing import Literal

from paceline.api.plan import Plan
from paceline.api.status import Slot, Status, from_ranges
from paceline.lifecycle.observations import Replica, World
from paceline.lifecycle.wishes import grace, wanted
from paceline.supervisor.protocol import Place


@dataclass(frozen=True)
class Directive:
    verb: Literal["prepare", "run", "stop"]
    round: int
    place: Place
    port: int
    grace: float


def directives(plan: Plan, status: Status, replicas: list[Replica]) -> dict[Slot, Directive]:
    world = World(plan, {replica.slot: replica for replica in replicas if not replica.gone}, 0)
    expected = places(world, wanted(world, status) or set(world.replicas))
    alone: Place = {"first_rank": 0, "world_size": 1, "group_rank": 0, "group_size": 1}
    found = {
        slot: Directive("prepare", status.round + 1, expected.get(slot, alone), 0, grace(world))
        for slot in world.replicas
    }
    if group := status.group:
        stop = group.ending.grace if group.ending else None
        for slot, place in places(world, from_ranges(group.members)).items():
            if slot in found and world.replicas[slot].incarnation <= group.incarnation:
                found[slot] = Directive(
                    "run" if stop is None else "stop",
                    status.round,
                    place,
                    group.port,
                    grace(world) if stop is None else stop,
                )
    return found


def places(world: World, slots: set[Slot]) -> dict[Slot, Place]:
    ordered = world.in_rank_order(slots)
    size = sum(world.plan.roles[role].processes for role, _ in ordered)
    found: dict[Slot, Place] = {}
    first = 0
    for at, slot in enumerate(ordered):
        found[slot] = Place(
            first_rank=first, world_size=size, group_rank=at, group_size=len(ordered)
        )
        first += world.plan.roles[slot[0]].processes
    return found
